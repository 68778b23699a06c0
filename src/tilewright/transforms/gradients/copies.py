"""The launches that take a gradient to the type in which it is summed, and back."""

from __future__ import annotations

from tilewright.dtypes import DType
from tilewright.errors import Location
from tilewright.ir.core import Shape
from tilewright.ir.program import Program
from tilewright.ir.roots import Root
from tilewright.language import views
from tilewright.transforms.gradients.writing import finish, plain_root, writing

COPY = "gradient_copy"  # their programs' name


def copy(target: str, dtype: DType, source: Root, piece: Shape, location: Location | None) -> Program:
    """It writes all of `target`, which has the shape of `source`."""
    out = plain_root(target, dtype, len(piece), piece=piece, grid_axes=tuple(range(len(piece))))
    program = Program(COPY, {target: out, source.name: source}, len(piece), location=location)
    with writing(program):
        own = views.Out(out)
        own.store(views.whole(source).load_like(own).astype(dtype))
    return finish(program)
