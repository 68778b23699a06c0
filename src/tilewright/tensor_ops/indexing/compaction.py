"""The elements that a mask selects.

The mask is cut into runs. One launch counts each run's true elements and another sums the counts, which tells the host
the result's size and each run where its part starts. A warp then moves each run, 32 elements at a time.
"""

from __future__ import annotations

from typing import Any

from tilewright.dtypes import bool_, int32, int64, require_numeric, uint32, words_of
from tilewright.language.atomics import Atomic
from tilewright.language.functions import cdiv, minimum, popcount
from tilewright.language.groups import this_warp
from tilewright.language.reductions import cumsum
from tilewright.language.shapes import positions
from tilewright.language.views import In, Out, block_index
from tilewright.launch.decorators import kernel, thread_kernel
from tilewright.runtime.recording import CaptureError, is_recording
from tilewright.tensor_ops.arrangement import merged_axes, piece_for
from tilewright.tensor_ops.indexing.index_arrays import as_tensor, element, flattest, shape_carrier, size_of, unravel
from tilewright.tensor_ops.indexing.readback import read_later
from tilewright.tensors.tensor import Tensor, allocate, allocate_unfilled

_RUN, _RUNS_IN_A_BLOCK, _WARP = 1024, 8, 32
_LOADS_IN_FLIGHT = 8
_COUNTS_AT_ONCE = 8192


@kernel
def _count(counts: Out, mask: In) -> None:
    shape = _RUNS_IN_A_BLOCK, _RUN
    numbers = (counts.offset[0] + positions(shape, 0)) * _RUN + positions(shape, 1)
    counts.store(element(mask, numbers).astype(bool_).sum(1))


@kernel
def _accumulate(ends: Out, counts: In) -> None:
    pieces, total = ends.tiles(_COUNTS_AT_ONCE), int64(0)
    for i in range(pieces.count[0]):
        some = counts.load(i * _COUNTS_AT_ONCE, _COUNTS_AT_ONCE)
        pieces[i] = total + cumsum(some)
        total += some.sum()


def _move_run(mask: Any, ends: Any, total: Any, load: Any, store: Any) -> None:
    """Call `store(place, load(number), is_chosen)` for each element of this warp's run."""
    warp = this_warp()
    run = block_index()[0] * _RUNS_IN_A_BLOCK + warp.index
    if run >= ends.shape[0]:
        return
    start, end = ends.gather(run - 1, mask=run > 0), ends[run]
    if start == end:
        return
    lower_lanes = (uint32(1) << warp.rank.astype(uint32)) - 1
    for first in range(run * _RUN, minimum((run + 1) * _RUN, size_of(mask)), _LOADS_IN_FLIGHT * _WARP):
        numbers = [first + i * _WARP + warp.rank for i in range(_LOADS_IN_FLIGHT)]
        for is_chosen, value in [(element(mask, number).astype(bool_), load(number)) for number in numbers]:
            votes = warp.ballot(is_chosen)
            place = start + popcount(votes & lower_lanes)
            store(place, value, is_chosen & (place >= 0) & (place < total))
            start += popcount(votes)
    # The result was not zeroed, and another thread of the host may have cleared some of the mask since it was counted.
    for place in range(start + warp.rank, end, _WARP):
        store(place, load(run * _RUN), (place >= 0) & (place < total))


@thread_kernel(threads=_RUNS_IN_A_BLOCK * _WARP)
def _compact(out: Atomic, x: In, mask: In, ends: In) -> None:
    def store(place: Any, value: Any, is_chosen: Any) -> None:
        out.store(place, value, mask=is_chosen)

    _move_run(mask, ends, out.shape[0], lambda number: element(x, number), store)


@thread_kernel(threads=_RUNS_IN_A_BLOCK * _WARP)
def _locate(out: Atomic, axes: In, mask: In, ends: In) -> None:
    def store(place: Any, number: Any, is_chosen: Any) -> None:
        for axis, coordinate in enumerate(unravel(number, axes.shape[:-1])):
            out.store((axis, place), coordinate, mask=is_chosen)

    _move_run(mask, ends, out.shape[1], lambda number: number, store)


def _run_ends(mask: Tensor) -> tuple[Tensor, int]:
    """Count the true elements up to the end of each run, and wait for the total."""
    device, runs = mask._geometry.device, cdiv(mask.size, _RUN)
    if is_recording(device):
        raise CaptureError("a graph cannot record what a mask selects, since data decides its size; try tw.where")
    counts = allocate_unfilled((runs,), int32, device)
    _count(counts.partition(_RUNS_IN_A_BLOCK), mask)
    ends = allocate_unfilled((runs,), int64, device)
    _accumulate(ends.partition((None,)), counts)
    (total,) = read_later(ends._view((1,), (1,), runs - 1))()
    return ends, total


def compress(x: Tensor, mask: Tensor) -> Tensor:
    """`x[mask]`, for a mask of the same shape and elements of one word."""
    if not x.size:
        return allocate((0,), x.dtype, x._geometry.device)
    (flat_mask,) = flattest([mask], x.shape)
    (flat,) = flattest([x if x.dtype.is_real else x._in_words()], x.shape)
    ends, total = _run_ends(flat_mask)
    out = allocate_unfilled((total,), x.dtype, x._geometry.device)
    if total:
        words = out if x.dtype.is_real else out._in_words()
        _compact.using(grid=cdiv(ends.size, _RUNS_IN_A_BLOCK))(words, flat, flat_mask, ends)
    return out


@kernel
def _assign_where(target: Out, mask: In, value: In) -> None:
    target.store(value.load_like(target), mask=mask.load_like(target))


def assign_where(target: Tensor, mask: Tensor, value: Tensor) -> None:
    """Store `value` where `mask` is true. Both broadcast to the target, and neither overlaps it."""
    if not target.size or not target.dtype.size:
        return
    if words_of(target.dtype)[1] > 1:
        mask = mask[..., None]
    target, value = target._in_words(), value.broadcast_to(target.shape)._in_words()
    shape, strides = merged_axes(target.shape, [x._broadcast_strides(target.shape) for x in (target, mask, value)])
    # An axis that an input repeats along gets length 1, which `load_like` then reads once.
    inputs = (
        x._borrow(tuple(size if step else 1 for size, step in zip(shape, steps, strict=True)), steps)
        for x, steps in zip((mask, value), strides[1:], strict=True)
    )
    _assign_where(target._borrow(shape, strides[0]).partition(piece_for(shape, strides, target.dtype.size)), *inputs)


def nonzero(x: Any) -> tuple[Tensor, ...]:
    """The int64 coordinates of the elements that are not zero, in row-major order: one tensor for each axis.

    The host waits, to learn how many there are.
    """
    x = as_tensor(x)
    require_numeric(x.dtype)
    if not x.ndim:
        raise ValueError("nonzero needs a tensor with at least one axis")
    device = x._geometry.device
    if not x.size:
        return tuple(allocate((x.ndim, 0), int64, device))
    (mask,) = flattest([x], x.shape)
    ends, total = _run_ends(mask)
    out = allocate_unfilled((x.ndim, total), int64, device)
    if total:
        _locate.using(grid=cdiv(ends.size, _RUNS_IN_A_BLOCK))(out, shape_carrier(x.shape, mask), mask, ends)
    return tuple(out)
