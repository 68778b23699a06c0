"""Draws a class from each row of logits, with no sort.

One pass finds the greatest logit and the weight of each *run* of a row. A block then takes the row, with a thread for
each run, and reads again only the runs that a filter cuts into. It draws a run, and then a class within it. Top-p tests
the class that was drawn, and if those ahead of it already weigh enough, draws again among them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, require, reshaped, wide
from tilewright.ops.kernels.argmax import argmax
from tilewright.ops.kernels.rows import widened
from tilewright.tensor_ops.ordering.order import ascending

_WARP, _ITEMS = 32, 8
_STRETCH = _WARP * _ITEMS  # what a warp loads at a time. A run is one or more of them.
_MOST_RUNS = 1024
_MOST_CLASSES = 2**30  # so that places have 32 bits
_SUMMARISED = 8  # the runs that one block summarises
_DIGITS = 256


def _without_nan(logit: Any) -> Any:
    return tw.where(tw.isnan(logit), math.inf, widened(logit))


def _weight(logit: Any, top: Any, scale: float) -> Any:
    """Return an unnormalised probability. `top` weighs 1, even if it is infinite, and so does NaN."""
    return tw.where(logit < top, tw.exp2(((logit - top) * scale).astype(tw.float32)), 1)


def _stretch(row: Any, start: Any) -> list[tuple[Any, Any]]:
    """This lane's logits among those that its warp loads from `start` on, each with its place."""
    warp = tw.this_warp()
    items = tw.coop.load(warp, row, _ITEMS, offset=start, valid=row.shape[0] - start, default=-math.inf)
    first = tw.int32(start + warp.rank * _ITEMS)
    if row.dtype == tw.float8_e4m3fn:  # which has no infinity
        return [(tw.where(first + i < row.shape[0], widened(x), -math.inf), first + i) for i, x in enumerate(items)]
    return [(widened(x), first + i) for i, x in enumerate(items)]


def _sum_of_run(row: Any, run: Any, length: int, term: Callable[..., Any]) -> Any:
    """A warp adds up `term(logit, place)`."""
    total = tw.float32(0)
    for start in range(0, length, _STRETCH):
        total += sum([term(logit, place) for logit, place in _stretch(row, run * length + start)])
    return tw.coop.reduce(tw.this_warp(), total, "sum")


@tw.thread_kernel(threads=_WARP)
def _summarise(tops: tw.Out, weights: tw.Out, logits: tw.In, scale: float, LENGTH: tw.Const) -> None:
    """A run's weight is relative to its own top."""
    warp = tw.this_warp()
    row, run = logits[tops.offset[0]], tops.offset[1] + warp.index
    if warp.index < tops.extent[1]:
        top, weight = tops.dtype(-math.inf), tw.float32(0)
        for start in range(0, LENGTH, _STRETCH):
            own = [logit for logit, _ in _stretch(row, run * LENGTH + start)]
            before, top = top, max(top, _without_nan(tw.coop.reduce(warp, max(own), "max")))
            weight = weight * _weight(before, top, scale) + sum([_weight(logit, top, scale) for logit in own])
        weight = weight if weights is None else tw.coop.reduce(warp, weight, "sum")
        if warp.rank == 0:
            tops[0, warp.index] = top
            if weights is not None:
                weights[0, warp.index] = weight


def _run_of(lane: Any) -> Any:
    """Neighbouring runs go to different warps, since a vocabulary's likely tokens often lie together."""
    return tw.int32(lane * (tw.this_block().size // _WARP) + tw.this_warp().index)


def _for_own_run(is_wanted: Any, function: Callable[[Any], Any]) -> Any:
    """The whole warp calls `function` on each wanted lane's run. That lane gets the result, and the rest get 0."""
    warp, result = tw.this_warp(), tw.float32(0)
    waiting = warp.ballot(is_wanted)
    for _ in range(tw.popcount(waiting)):
        lane = 31 - tw.int32(tw.clz(waiting)) & 31
        waiting ^= tw.uint32(1) << tw.uint32(lane)
        result = tw.where(warp.rank == lane, function(_run_of(lane)), result)
    return result


def _kth_greatest(k: Any, visit: Callable[..., Any], dtype: tw.DType) -> Any:
    """Find the k-th greatest logit by radix select. `visit(count)` must call `count` on each candidate.

    It gives a bound that only logits less than the k-th are less than, which is -inf if there are fewer than k.
    """
    block, warp = tw.this_block(), tw.this_warp()
    key_type = ascending(wide(dtype)(0)).dtype
    bits = 8 * key_type.size
    found, rank = key_type(0), tw.int32(k)
    for known in range(0, 16 if dtype == tw.bfloat16 else min(bits, 16 * dtype.size), 8):
        counts, shift = tw.shared(_DIGITS, tw.types.atomic(tw.int32, "block")), key_type(bits - 8 - known)

        def count(logit: Any, is_wanted: Any) -> None:
            digit = (ascending(logit) ^ found) >> shift  # noqa: B023, since it is called at once
            counts.add(digit & _DIGITS - 1, 1, mask=is_wanted & (digit < _DIGITS))  # noqa: B023

        visit(count)
        block.sync()
        each = _DIGITS // _WARP
        own = [counts.load(_DIGITS - 1 - warp.rank * each - i) for i in range(each)]
        before = tw.coop.scan(warp, sum(own), "sum", exclusive=True)
        reached = [before + sum(own[: i + 1]) for i in range(each)]
        passed = tw.coop.reduce(warp, sum([tw.int32(total < rank) for total in reached]), "sum")
        rank -= tw.coop.reduce(warp, sum([tw.where(reached[i] < rank, own[i], 0) for i in range(each)]), "sum")
        found |= key_type(max(_DIGITS - 1 - passed, 0)) << shift
    sign = key_type(1) << bits - 1
    bound = tw.where(found >= sign, found ^ sign, ~found).reinterpret(wide(dtype))
    return tw.where(tw.isnan(bound), -math.inf, bound)


def _least_of_top_k(row: Any, own_top: Any, k: Any, length: int) -> Any:
    """At least k logits reach the k-th greatest of the runs' tops, so no lower run need be read."""
    bound = _kth_greatest(k, lambda count: count(own_top, True), row.dtype)

    def count_run(run: Any, count: Callable[..., None]) -> float:
        for start in range(0, length, _STRETCH):
            for logit, _ in _stretch(row, run * length + start):
                count(_without_nan(logit), ~(logit < bound))
        return 0

    is_live = (own_top >= bound) & (own_top > -math.inf)
    return _kth_greatest(k, lambda count: _for_own_run(is_live, lambda run: count_run(run, count)), row.dtype)


def _arrival(weight: Any, seed: Any, counter: Any) -> Any:
    """Draw an exponential arrival time. The chance that it is the earliest is proportional to its weight."""
    chance = (tw.random.bits(seed, ~counter).astype(tw.float32) + 0.5) * 2.0**-32  # `tw.randn` counts up from 0
    return -tw.log1p(-tw.minimum(chance, 1 - 2.0**-24)) / weight


def _earlier(a: Any, b: Any) -> Any:
    return b if b[0] < a[0] else a


def _logit_at(row: Any, place: Any) -> Any:
    return widened(row.gather(place, mask=(place >= 0) & (place < row.shape[0])))  # the mask spares a check


def _race(row: Any, own_weight: Any, weigh: Callable[..., Any], seed: Any, counter: Any, length: int) -> Any:
    """A block draws a run, and then a place in it."""
    block = tw.this_block()
    own = _arrival(own_weight, seed, counter + block.rank), _run_of(tw.this_warp().rank)
    _, run = tw.coop.reduce(block, own, _earlier)
    first = tw.float32(math.inf), tw.int32(0)
    for i in range(block.rank, min(length, row.shape[0] - run * length), block.size):
        place = tw.int32(run * length + i)
        weight = weigh(_logit_at(row, place), place)
        first = _earlier(first, (_arrival(weight, seed, counter + _MOST_RUNS + i), place))
    _, place = tw.coop.reduce(block, first, _earlier)
    return place


@tw.thread_kernel(threads=_WARP)
def _draw(
    tokens: tw.Out, logits: tw.In, tops: tw.In, weights: tw.In, seeds: tw.In, seed: int, scale: float, k: int, p: float,
    LENGTH: tw.Const, HAS_TOP_P: tw.Const,
) -> None:  # fmt: skip
    """Draw one row's token. With top-k, `weights` is None, since the filter changes the runs' weights."""
    block, (index,) = tw.this_block(), tokens.offset
    row, own_run = logits[index], _run_of(tw.this_warp().rank)
    counter = index << 32
    if seeds is not None:
        seed = seeds[min(index, seeds.shape[0] - 1)].astype(tw.int64)
        counter = counter if seeds.shape[0] == 1 else 0
    own_top = tops[index].gather(own_run, mask=own_run < tops.shape[1], fill=-math.inf)
    top = tw.coop.reduce(block, own_top, "max")

    # What is left are the logits above `least`, and those equal to it that lie before `end`.
    def weight_left(logit: Any, place: Any) -> Any:
        return tw.where((logit > least) | ~(logit < least) & (place < end), _weight(logit, top, scale), 0)

    token, least, end = tw.int32(0), tops.dtype(-math.inf), tw.int32(row.shape[0])
    if weights is None:
        least, own_weight = _least_of_top_k(row, own_top, k, LENGTH), tw.float32(0)
    else:
        own_weight = weights[index].gather(own_run, mask=own_run < tops.shape[1]) * _weight(own_top, top, scale)
    enough = tw.float32(0)  # for top-p, once it is known
    while top > -math.inf:
        if weights is None or (HAS_TOP_P and enough > 0):
            is_live = (own_top >= least) & (own_top > -math.inf)
            own_weight = _for_own_run(is_live, lambda run: _sum_of_run(row, run, LENGTH, weight_left))
        if HAS_TOP_P:
            total = tw.coop.reduce(block, own_weight, "sum")
            if total < enough:
                break
            enough = tw.maximum(enough, tw.maximum(tw.float32(p * tw.float64(total)), 1))  # the first is always kept
        token = _race(row, own_weight, weight_left, seed, counter, LENGTH)
        if not HAS_TOP_P:
            break
        least, end, counter = _without_nan(_logit_at(row, token)), token, counter + _MOST_RUNS + LENGTH
    if block.rank == 0:
        tokens[0] = token


def check_sample(
    logits: Array, seeds: Array | None, seed: int, temperature: float, top_k: int | None, top_p: float | None
) -> None:
    arrays.require_floats(logits=logits)
    require(logits.ndim, "`logits` needs an axis of classes")
    if not 0 < logits.shape[-1] <= _MOST_CLASSES:
        raise ValueError(f"`logits` must have from 1 to 2**30 classes, not {logits.shape[-1]}")
    if seeds is not None:
        arrays.require_integers("seed", seeds)
        if math.prod(seeds.shape) != 1 and tuple(seeds.shape) != tuple(logits.shape[:-1]):
            wanted = f"one element, or the shape {tuple(logits.shape[:-1])} of the rows"
            raise ValueError(f"`seed` must have {wanted}, not the shape {tuple(seeds.shape)}")
    for name, number in (("seed", seed), ("top_k", 1 if top_k is None else top_k)):
        if not hasattr(type(number), "__index__"):
            raise TypeError(f"`{name}` must be an integer, not {number!r}")
    if not -(2**63) <= seed < 2**63:
        raise ValueError(f"`seed` must fit in 64 bits, and {seed} does not")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"`temperature` must be finite and at least 0, not {temperature}")
    if top_k is not None and top_k < 1:
        raise ValueError(f"`top_k` must be at least 1, or None for all classes, not {top_k}")
    if top_p is not None and not 0 <= top_p <= 1:
        raise ValueError(f"`top_p` must be from 0 to 1, not {top_p}")


def sample(
    logits: Array, seeds: Array | None, seed: int, temperature: float, top_k: int | None, top_p: float | None
) -> Array:
    check_sample(logits, seeds, seed, temperature, top_k, top_p)
    if temperature == 0:
        return argmax(logits, -1)
    rows = as_rows(logits)
    count, classes = rows.shape
    length = _STRETCH * tw.next_power_of_2(tw.cdiv(classes, _STRETCH * _MOST_RUNS))
    runs = tw.cdiv(classes, length)
    k = classes if top_k is None else min(operator.index(top_k), classes)
    p = 1.0 if top_p is None else float(top_p)
    scale = max(math.log2(math.e) / float(temperature), 2.0**-126)  # never 0, which would make NaN of -inf

    tops = empty(logits, (count, runs), wide(dtype_of(logits)))
    weights = empty(logits, (count, runs), tw.float32) if k == classes else None
    together = min(tw.next_power_of_2(runs), _SUMMARISED)
    pieces = (None if x is None else tw.partition(x, (1, together)) for x in (tops, weights))
    _summarise.using(threads=_WARP * together)(*pieces, rows, scale, length)

    tokens = empty(logits, (count,), tw.int64)
    seeds = None if seeds is None else reshaped(seeds, math.prod(seeds.shape))
    # A warp for each run, but never 16 of them: ptxas then spills, to fit a third block on an SM.
    draw = _draw.using(threads=_WARP * tw.next_power_of_2(runs) if runs <= 8 else _MOST_RUNS)
    draw(tw.partition(tokens, 1), rows, tops, weights, seeds, seed, scale, k, p, length, p < 1)
    return tokens.reshape(tuple(logits.shape[:-1]))
