"""The launches that gather and scatter elements by index arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.dtypes import bool_, words_of
from tilewright.language.atomics import Atomic
from tilewright.language.shapes import positions
from tilewright.language.views import In, Out, block_index
from tilewright.launch.decorators import kernel
from tilewright.launch.kernel import Kernel
from tilewright.tensor_ops.arrangement import piece_for
from tilewright.tensor_ops.indexing.index_arrays import as_arguments, from_arguments, from_start, merged, regrouped
from tilewright.tensor_ops.indexing.index_checks import IndexedAxis
from tilewright.tensor_ops.indexing.repeats import claim
from tilewright.tensors.geometry import Geometry, Shape
from tilewright.tensors.tensor import Tensor
from tilewright.tensors.views import broadcast


class Selection(NamedTuple):
    """Some elements of `x`, as an array of `shape`, to which the index arrays broadcast.

    One lies at its coordinates times `strides`, plus each indexed axis's stride times the index there.
    """

    x: Tensor
    axes: Sequence[IndexedAxis]
    shape: Shape
    strides: Shape


class _Tiling(NamedTuple):
    """The shapes of a block's tiles. An operand's is 1 along the axes where it repeats."""

    piece: Shape
    indices: tuple[Shape, ...]
    value: Shape
    sliced: tuple[int, ...]  # the piece's axes that `x` has too, after its indexed ones


def _locate(x: Any, indices: Any, offset: Any, shape: Any, findings: Any, tiling: _Tiling) -> tuple[Any, Any]:
    """Give a piece's coordinates in `x`, and the mask of those that are to be moved."""
    places = [start + positions(tiling.piece, axis) for axis, start in enumerate(offset)]
    chosen = [from_start(index.load(offset, tiling.indices[i]), x.shape[i])[0] for i, index in enumerate(indices)]
    # Only a mask that is computed from the very tiles that index `x` proves them in range.
    coordinates = tuple([place.broadcast_to(tiling.piece) for place in (*chosen, *[places[i] for i in tiling.sliced])])
    is_moved: Any = True
    for place, size in zip(coordinates, x.shape, strict=True):
        is_moved &= (place >= 0) & (place < size)
    for axis, place in enumerate(places):
        if axis not in tiling.sliced:
            is_moved &= place < shape[axis]
    if findings is not None:
        is_moved &= all(findings[which] == 0 for which in range(len(indices)))
    return coordinates, is_moved


@functools.cache
def _gather_kernel(tiling: _Tiling) -> Kernel:
    @kernel
    def gather(out: Out, x: In, findings: In, first: In, second: In, third: In, others: In) -> None:
        indices = from_arguments(first, second, third, others, x.ndim - len(tiling.sliced))
        coordinates, is_moved = _locate(x, indices, out.offset, out.whole_shape, findings, tiling)
        out.store(x.gather(coordinates, mask=is_moved))

    return gather


@functools.cache
def _scatter_kernel(tiling: _Tiling) -> Kernel:
    @kernel
    def scatter(
        x: Atomic, value: In, findings: In, skipped: In, bitmap: Atomic, first: In, second: In, third: In, others: In
    ) -> None:
        if bitmap is not None and bitmap.load(0):  # there are repeats, so the assignment will be made again
            return
        count = x.ndim - len(tiling.sliced)
        indices = from_arguments(first, second, third, others, count)
        offset = [block * size for block, size in zip(block_index(), tiling.piece, strict=True)]
        coordinates, is_moved = _locate(x, indices, offset, value.shape, findings, tiling)
        if skipped is not None:
            is_moved &= ~skipped.load(offset, tiling.indices[-1])
        x.store(coordinates, value.load(offset, tiling.value), mask=is_moved)
        if bitmap is not None and (findings is None or findings[count]):
            for place in coordinates[count:]:
                is_moved &= place == 0  # an entry claims its position once, however many words it moves
            claim(bitmap, coordinates[:count], x.shape[:count], is_moved)

    return scatter


@functools.lru_cache(maxsize=1024)
def _layout(
    shape: Shape, strides: Shape, indexed: tuple[tuple[int, int], ...], x: Geometry, value: Geometry, *indices: Geometry
) -> tuple[_Tiling, list[Geometry]]:
    """Merge the operands' axes, and take elements as words. `indexed` has each indexed axis's size and stride."""
    word, count = (bool_, 1) if x.dtype is bool_ else words_of(x.dtype)  # a foreign bool may be any byte
    word_strides = [(*(step * count for step in steps), 1) for steps in (broadcast(value, shape)[1], strides)]
    index_strides = [(*broadcast(index, shape)[1], 0) for index in indices]
    shape, (value_steps, x_steps, *index_steps) = merged((*shape, count), [*word_strides, *index_strides])
    piece = piece_for(shape, (value_steps, x_steps), word.size if x_steps[-1] else max(word.size, 4))
    value_tile, *index_tiles = (
        tuple(size if step else 1 for size, step in zip(piece, steps, strict=True))
        for steps in (value_steps, *index_steps)
    )
    sliced = tuple(axis for axis, step in enumerate(x_steps) if step)
    x_axes = [*((size, step * count) for size, step in indexed), *((shape[axis], x_steps[axis]) for axis in sliced)]
    return _Tiling(piece, tuple(index_tiles), value_tile, sliced), [
        regrouped(x, word, *zip(*x_axes, strict=True)),
        regrouped(value, word, shape, value_steps),
        *(regrouped(index, index.dtype, shape, steps) for index, steps in zip(indices, index_steps, strict=True)),
    ]


def _arrange(selection: Selection, value: Tensor, skipped: Tensor | None = None) -> tuple[_Tiling, list[Tensor]]:
    """Give a launch's views of `x`, of the elements that are read or written, of each index, and of any `skipped`."""
    x, axes, shape, strides = selection
    operands = [x, value, *[axis.array for axis in axes], *([] if skipped is None else [skipped])]
    indexed = tuple([(axis.size, axis.stride) for axis in axes])
    tiling, layouts = _layout(shape, strides, indexed, *[operand._geometry for operand in operands])
    return tiling, list(map(Tensor._borrow_as, operands, layouts))


def gather(out: Tensor, selection: Selection, findings: Tensor | None) -> None:
    tiling, (x, out, *indices) = _arrange(selection, out)
    _gather_kernel(tiling)(out.partition(tiling.piece), x, findings, *as_arguments(indices))


def scatter(
    selection: Selection,
    value: Tensor,
    findings: Tensor | None,
    skipped: Tensor | None = None,
    bitmap: Tensor | None = None,
) -> None:
    """Write `value` except where `skipped` is true. With a `bitmap`, look for repeats too, and give up at one."""
    tiling, (x, value, *indices) = _arrange(selection, value, skipped)
    if skipped is not None:
        skipped = indices.pop()
    grid = value._geometry.cut(tiling.piece).grid
    _scatter_kernel(tiling).using(grid=grid)(x, value, findings, skipped, bitmap, *as_arguments(indices))
