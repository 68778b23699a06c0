"""Reads a sequence's keys or values from a paged cache, which is (pages, page size, heads, size)."""

from __future__ import annotations

from typing import Any

import tilewright as tw
from tilewright.ops.kernels.attention.sequences import positions


def cached_length(lengths: Any, number: Any, most: Any, queries: Any = None) -> Any:
    """Return a sequence's length, or 0 if its pages cannot hold it. A nonzero one must include the new `queries`."""
    given = lengths[number]
    length = tw.int64(given)
    fits = 0 <= length <= most
    if not fits:
        raise tw.BoundsError(f"`lengths[{number}]` is {given}, but a row of `pages` holds from 0 to {most} tokens")
    if queries is not None and 0 < length < queries:
        raise tw.BoundsError(f"`lengths[{number}]` is {given}, but must count the sequence's {queries} new tokens")
    return length if fits else 0


@tw.kernel
def copy_lengths(checked: tw.Out, lengths: tw.In, most: int) -> None:
    """Check every length here, since attention runs no block for a sequence with no queries."""
    checked.store(cached_length(lengths, checked.index[0], most))


def cached_rows(
    cache: Any, pages: Any, page_size: int, head: Any, seen: tuple[Any, Any], first: Any, count: int, size: int
) -> Any:
    """Load `count` tokens from a multiple of it on. Those after the `seen` range read as zeros.

    A page that holds none of that range is not looked at, so a server may have given it to another sequence.
    """
    start, stop = seen
    if page_size % count == 0:
        before = first // page_size * page_size
        used = cache[pages[first // page_size], : min(stop - before, page_size), head]
        return used.load((first - before, 0), (count, size))
    at = positions(first, count)[:, None]
    is_used = (at >= tw.int32(start)) & (at < tw.int32(stop))
    page, columns = pages.gather(at // page_size, mask=is_used), tw.arange(size, dtype=tw.int32)
    return cache.gather((page, at % page_size, head, columns), mask=is_used & (columns < cache.shape[3]))
