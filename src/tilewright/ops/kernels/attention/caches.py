"""Reads a sequence's keys or values from a paged cache, which is (pages, page size, heads, size)."""

from __future__ import annotations

from typing import Any

import tilewright as tw
from tilewright.ops.kernels.attention.sequences import positions


def cached_length(pages: Any, length: Any, queries: Any, page_size: int) -> Any:
    """Check that a length other than 0 counts the new `queries`, and that its `pages` hold it. A bad one gives 0."""
    length, most = tw.int64(length), pages.shape[0] * page_size
    is_too_short = length != 0 and length < max(queries, 1)
    pages_for_length = pages[: -1 if is_too_short else (length - 1) // page_size + 1]  # noqa: F841 (it is checked)
    return length if 0 <= length <= most else 0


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
