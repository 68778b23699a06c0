"""The launches that gather and scatter elements by index arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.dtypes import bool_, words_of
from tilewright.language.atomics import Atomic
from tilewright.language.functions import cdiv
from tilewright.language.shapes import positions
from tilewright.language.views import In, Out, block_index
from tilewright.launch.decorators import kernel
from tilewright.launch.signature import Const
from tilewright.runtime.overlap import Strided
from tilewright.tensor_ops.arrangement import piece_for
from tilewright.tensor_ops.index_arrays import as_arguments, from_arguments, from_start, merged
from tilewright.tensor_ops.index_checks import IndexedAxis, note_if_bad
from tilewright.tensors.geometry import Shape
from tilewright.tensors.tensor import Tensor, view_of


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
    """Give a piece's coordinates in `x`, and the mask of those that exist."""
    coordinates: Any = ()
    exists: Any = True
    for which, index in enumerate(indices):
        given = index.load(offset, tiling.indices[which])
        place, is_inside = from_start(given, x.shape[which])
        if findings is not None:
            note_if_bad(findings, which, given, is_inside)
        coordinates, exists = (*coordinates, place), exists & is_inside
    for axis, start in enumerate(offset):
        place = start + positions(tiling.piece, axis)
        if axis in tiling.sliced:
            coordinates, exists = (*coordinates, place), exists & (place < x.shape[len(coordinates)])
        else:
            exists &= place < shape[axis]
    return coordinates, exists


@kernel
def _gather(out: Out, findings: Atomic, x: In, first: In, second: In, third: In, others: In, TILING: Const) -> None:
    indices = from_arguments(first, second, third, others, len(TILING.indices))
    coordinates, exists = _locate(x, indices, out.offset, out.whole_shape, findings, TILING)
    out.store(x.gather(coordinates, mask=exists))


@kernel
def _scatter(
    target: Atomic, value: In, skipped: In, findings: In, first: In, second: In, third: In, others: In, TILING: Const
) -> None:
    indices = from_arguments(first, second, third, others, target.ndim - len(TILING.sliced))
    offset = tuple([block * size for block, size in zip(block_index(), TILING.piece, strict=True)])
    coordinates, is_stored = _locate(target, indices, offset, value.shape, None, TILING)
    if skipped is not None:
        is_stored &= ~skipped.load(offset, TILING.indices[-1])
    if findings is not None:
        for which in range(len(indices)):
            is_stored &= findings[which] == 0
    target.store(coordinates, value.load(offset, TILING.value), mask=is_stored)


def _arrange(
    selection: Selection, value: Tensor, indices: list[Tensor]
) -> tuple[Tensor, Tensor, list[Tensor], _Tiling]:
    """View a launch's operands with merged axes, and the elements as words. `value` is what is read or written."""
    x, axes, shape, strides = selection
    word, count = (bool_, 1) if x.dtype is bool_ else words_of(x.dtype)  # a foreign bool may be any byte

    def in_words(array: Tensor, shape: Shape, strides: Shape) -> Tensor:
        region = Strided(array._pointer, shape, strides, word.size)
        return view_of(array._storage, region, word, None, readonly=array._geometry.readonly)

    element_strides = [(*(step * count for step in steps), 1) for steps in (value._broadcast_strides(shape), strides)]
    index_strides = [(*index._broadcast_strides(shape), 0) for index in indices]
    shape, (value_steps, x_steps, *index_steps) = merged((*shape, count), [*element_strides, *index_strides])
    piece = piece_for(shape, (value_steps, x_steps), max(word.size, 4))
    value_tile, *index_tiles = (
        tuple(size if step else 1 for size, step in zip(piece, steps, strict=True))
        for steps in (value_steps, *index_steps)
    )
    sliced = tuple(axis for axis, step in enumerate(x_steps) if step)
    x_shape = (*(axis.size for axis in axes), *(shape[axis] for axis in sliced))
    x_strides = (*(axis.stride * count for axis in axes), *(x_steps[axis] for axis in sliced))
    return (
        in_words(x, x_shape, x_strides),
        in_words(value, shape, value_steps),
        [index._borrow(shape, steps) for index, steps in zip(indices, index_steps, strict=True)],
        _Tiling(piece, tuple(index_tiles), value_tile, sliced),
    )


def gather(out: Tensor, selection: Selection, findings: Tensor | None) -> None:
    """An index that is out of range gives zero, and is noted in `findings`."""
    x, out, indices, tiling = _arrange(selection, out, [axis.index for axis in selection.axes])
    _gather(out.partition(tiling.piece), findings, x, *as_arguments(indices), tiling)


def scatter(selection: Selection, value: Tensor, skipped: Tensor | None, findings: Tensor | None) -> None:
    """Write `value` except where `skipped` is true, or nothing at all if `findings` has a bad index."""
    indices = [axis.index for axis in selection.axes]
    target, value, indices, tiling = _arrange(selection, value, indices if skipped is None else [*indices, skipped])
    if skipped is not None:
        skipped = indices.pop()
    grid = tuple(map(cdiv, value.shape, tiling.piece))
    _scatter.using(grid=grid)(target, value, skipped, findings, *as_arguments(indices), tiling)
