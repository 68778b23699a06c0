"""Lets these passes write IR with the language's own functions, so that it is built as a user's kernel is."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright.dtypes import DType, float32, float64, int64, tfloat32
from tilewright.ir.builder import Builder
from tilewright.ir.core import Level, Op, Region, Shape, Value
from tilewright.ir.ops.control import For
from tilewright.ir.ops.faults import Fallible
from tilewright.ir.ops.memory import MemoryAccess, View
from tilewright.ir.ops.values import LaunchArgument
from tilewright.ir.program import Program
from tilewright.ir.rewrite import has_effect, needed, prune, relabel
from tilewright.ir.roots import Argument, Root
from tilewright.ir.untyped import UntypedBuilder
from tilewright.ir.verify import verify
from tilewright.language import functions, shapes, trace
from tilewright.language.methods import TILE_SEMANTICS
from tilewright.language.tile import Tile


class TypedBuilder(UntypedBuilder):
    """Every float here has its final type, so equal values can be shared again."""

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._share = True
        self.finite: dict[bool, set[Value]] = {True: set(), False: set()}  # what `finiteness` has found so far

    def untyped_const(self, number: Any) -> Value:
        return self.const(number, float32)

    def untyped_cast(self, value: Value) -> Value:
        return self.cast(value, float32)

    def typed(self, value: Value) -> Value:
        return value


@contextmanager
def writing(program: Program) -> Iterator[Builder]:
    """Inside, the language's functions append to this program."""
    builder = TypedBuilder(program.body)
    builder.location = program.location
    token = trace.ACTIVE.set(trace.Trace(program, builder, TILE_SEMANTICS, lambda function, *args: function(*args)))
    try:
        yield builder
    finally:
        trace.ACTIVE.reset(token)


def current_builder() -> TypedBuilder:
    builder = trace.current().builder
    assert isinstance(builder, TypedBuilder)
    return builder


def empty_like(program: Program) -> Program:
    return Program(program.name, dict(program.roots), program.rank, sites=[*program.sites], location=program.location)


def finish(program: Program, temporaries: Collection[str] = ()) -> Program:
    """Drop, in place, what no result needs: operations, the writes to temporaries that nothing reads, and tensors."""
    relabel(program.body)
    unread = set(temporaries)

    def is_root(op: Op) -> bool:
        return has_effect(op) and not (isinstance(op, MemoryAccess) and op.root.name in unread)

    while read := unread & {op.root.name for op in needed(program.body, is_root)[0] if isinstance(op, MemoryAccess)}:
        unread -= read
    prune(program.body, is_root)
    _number_checks(program)
    names = {op.root.name for op in program.body.find(MemoryAccess)}
    names |= {op.which.name for op in program.body.find(LaunchArgument) if op.which.kind == "shape"}
    names |= {table for name, root in program.roots.items() if name in names for table in (root.splits, root.rows)}
    program.roots = {name: root for name, root in program.roots.items() if name in names}
    verify(program, Level.TILE)
    return program


def _number_checks(program: Program) -> None:
    """Give each copy of a check a site of its own. Later passes prove a site, or move it to a producer, as one."""
    checks = program.body.find(Fallible)
    program.sites = [program.sites[check.site] for check in checks]
    for site, check in enumerate(checks):
        check.site = site


def wide(dtype: DType) -> DType:
    """The type in which the gradient of such a float is computed and summed."""
    return float64 if dtype is float64 else float32


def stored_as(dtype: DType) -> DType:
    """Other libraries have no tfloat32."""
    return float32 if dtype is tfloat32 else dtype


def zero_gradient(value: Value) -> Tile:
    return shapes.zeros(value.shape, wide(value.dtype))


def plain_root(name: str, dtype: DType, ndim: int, **fields: Any) -> Root:
    return Root(name, dtype, dtype, (False,) * ndim, **fields)


def view_on(root: Root, window: View) -> Value:
    """The same window on another tensor of the same shape."""
    builder = trace.current().builder

    def own(extent: Value) -> Value:  # TMA needs to see that an axis is the tensor's whole one
        if isinstance(op := extent.op, LaunchArgument) and op.which[:2] == ("shape", window.root.name):
            return builder.argument(Argument("shape", root.name, op.which.axis))
        return extent

    view = window.with_operands([window.enabled, *window.starts, *map(own, window.extents)])
    if (root.piece, root.grid_axes) != (window.root.piece, window.root.grid_axes):
        view.is_piece, view.sliced = False, tuple(range(len(window.axes)))
    view.root = root
    return builder.shared(view, root.dtype)


def inside(window: View, offsets: Sequence[Value], shape: Shape) -> Tile:
    """Mask the elements of a tile at these offsets that lie in the view."""
    mask = Tile(window.enabled)
    for axis, (offset, extent) in enumerate(zip(offsets, window.extents, strict=True)):
        index = Tile(offset) + shapes.positions(shape, axis)
        mask &= (index >= 0) & (index < Tile(extent))
    return mask


def trip_count(loop: For, mapped: dict[Value, Value]) -> Tile:
    return functions.maximum(functions.cdiv(_distance(loop, mapped, loop.stop), abs(loop.step)), 0)


def trip_number(loop: For, mapped: dict[Value, Value]) -> Tile:
    return _distance(loop, mapped, loop.index) // abs(loop.step)


def _distance(loop: For, mapped: dict[Value, Value], to: Value) -> Tile:
    start, end = (Tile(mapped[value]).astype(int64) for value in (loop.start, to))
    return end - start if loop.step > 0 else start - end
