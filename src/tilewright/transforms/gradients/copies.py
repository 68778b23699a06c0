"""The launches that take a gradient to the type in which it is summed, and back."""

from __future__ import annotations

from tilewright.dtypes import DType
from tilewright.errors import Location
from tilewright.ir.core import Shape
from tilewright.ir.program import Program
from tilewright.ir.roots import Root
from tilewright.language import views
from tilewright.language.functions import next_power_of_2
from tilewright.transforms.gradients.writing import finish, plain_root, writing

COPY = "gradient_copy"  # their programs' name
_ELEMENTS = 2048


def piece_for(shape: Shape) -> Shape:
    """It takes its elements from the last axes first."""
    piece: list[int] = []
    room = _ELEMENTS
    for length in reversed(shape):
        piece.insert(0, min(next_power_of_2(length), room))
        room //= piece[0]
    return tuple(piece)


def copy(target: str, dtype: DType, source: Root, piece: Shape, location: Location | None) -> Program:
    """It writes all of `target`, which has the shape of `source`."""
    out = plain_root(target, dtype, len(piece), piece=piece, grid_axes=tuple(range(len(piece))))
    program = Program(COPY, {target: out, source.name: source}, len(piece), location=location)
    with writing(program):
        own = views.Out(out)
        own.store(views.whole(source).load_like(own).astype(dtype))
    return finish(program)
