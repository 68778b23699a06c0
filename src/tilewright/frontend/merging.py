"""Where paths of control meet, each variable stays a constant or becomes run-time values of one type."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.dtypes import DType, bool_, float64
from tilewright.errors import CompileError
from tilewright.frontend.constants import fingerprint
from tilewright.ir.builder import Builder, Type
from tilewright.ir.core import Label, Region, Shape, Value, next_serial
from tilewright.ir.roots import Array
from tilewright.language import arithmetic, arrays, composite, operands
from tilewright.language.indexing import Axis
from tilewright.language.tile import Tile
from tilewright.language.views import Out
from tilewright.language.windows import Grid, View

Variables = dict[str, Any]
_MAX_COPIED = 256


@dataclass(frozen=True)
class Unusable:
    """A variable that has no one meaning here. Only reading it is an error."""

    reason: str
    advice: str = ""

    def error(self, what: str) -> CompileError:
        return CompileError(f"{what} {self.reason}", self.advice)


UNASSIGNED = Unusable("may not be assigned here", "Give it a value before the branch or loop that assigns it.")


@dataclass(frozen=True, eq=False)
class Fixed:
    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and _same(self.value, other.value)


@dataclass(frozen=True)
class Slot:
    dtype: DType
    shape: Shape
    weak: bool = False


@dataclass(frozen=True)
class Compound:
    kind: Any
    parts: tuple[Form, ...]


@dataclass(frozen=True)
class Copied:
    """Different local arrays of one shape: their elements are passed, and a new array takes them."""

    dtype: DType
    shape: Shape
    has_flags: bool
    sources: frozenset[Array] = field(compare=False)

    @property
    def slots(self) -> list[Slot]:
        return [
            Slot(dtype, ()) for dtype in (self.dtype, bool_)[: 1 + self.has_flags] for _ in range(math.prod(self.shape))
        ]


Form = Fixed | Slot | Compound | Copied | Unusable


def _split(value: Any) -> tuple[Any, Sequence[Any]] | None:
    """A compound value's constant kind, and its parts."""
    if isinstance(value, tuple):
        return type(value), value
    if isinstance(value, View):
        return (value._plain_class(), value._root), (value._starts, value._axes, value._enabled)
    if isinstance(value, Grid):
        return (type(value), value._shape), (value._view, value._fill)
    return None


def _assemble(kind: Any, parts: list[Any]) -> Any:
    if isinstance(kind, type):
        return tuple(parts) if kind is tuple else kind(*parts)
    return kind[0](kind[1], *parts) if issubclass(kind[0], View) else kind[0](parts[0], kind[1], parts[1])


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tile) and isinstance(b, Tile):
        return (a.dtype, a.shape, a._weak, composite.values_of(a)) == (
            b.dtype,
            b.shape,
            b._weak,
            composite.values_of(b),
        )
    return a is b or (not isinstance(a, tuple | Tile) and bool(fingerprint(a) == fingerprint(b)))


def _older_than(value: Any, mark: int) -> bool:
    if isinstance(value, Tile):
        return all(leaf.serial < mark for leaf in composite.values_of(value))
    split = _split(value)
    return split is None or isinstance(value, Out) or all(_older_than(part, mark) for part in split[1])


def form_of(values: Sequence[Any], mark: int) -> Form:
    """How to merge `values`. Run-time values made after `mark` are out of reach beyond the meeting point."""
    first = values[0]
    for value in values:
        if isinstance(value, Unusable):
            return value
    if all(_same(first, value) for value in values) and _older_than(first, mark):
        return Fixed(first)
    differ = Unusable(
        f"is {operands.name_of(first)} on one path to here and "
        f"{operands.name_of(next((v for v in values if not _same(first, v)), first))} on another",
        "A value that depends on a run-time branch or loop must keep its kind and shape, and a view its tensor.",
    )
    if all(map(operands.is_number, values)):
        try:
            dtype, shape = operands.common_type(*values), operands.common_shape(*map(operands.shape_of, values))
        except (TypeError, CompileError):
            return differ
        weak = dtype.is_float and all(map(operands.is_weak, values))
        return Slot(float64 if weak else dtype, shape, weak)
    if all(map(arrays.is_whole_local, values)) and len({(value.dtype, value.shape) for value in values}) == 1:
        sources = frozenset(value._root.array for value in values)
        if len(sources) > 1 and math.prod(first.shape) <= _MAX_COPIED:
            return Copied(first.dtype, first.shape, any(array.validity for array in sources), sources)
    splits = [split for split in map(_split, values) if split is not None]
    if len(splits) < len(values) or len({(kind, len(parts)) for kind, parts in splits}) > 1:
        return differ
    forms = tuple(form_of(parts, mark) for parts in zip(*(parts for _, parts in splits), strict=True))
    if splits[0][0] is Axis:
        if not isinstance(forms[0], Fixed) or not isinstance(forms[1], Fixed):
            return differ
        forms = (*forms[:-1], Fixed(all(axis.single for axis in values)))
    return differ if any(isinstance(form, Unusable) for form in forms) else Compound(splits[0][0], forms)


def carried_form(value: Any) -> Form:
    """The first guess for a variable that a loop assigns: its numbers vary."""
    if operands.is_number(value):
        return Slot(operands.common_type(value), operands.shape_of(value))
    if isinstance(value, tuple):
        return Compound(type(value), tuple(map(carried_form, value)))
    return value if isinstance(value, Unusable) else Fixed(value)


def slot_types(forms: Sequence[Form]) -> list[Type]:
    types: list[Type] = []
    for form in forms:
        if isinstance(form, Slot):
            types += [(leaf, form.shape) for leaf, _ in composite.leaf_layout(form.dtype)]
        elif isinstance(form, Compound | Copied):
            types += slot_types(form.parts if isinstance(form, Compound) else form.slots)
    return types


def _flatten(form: Form, value: Any) -> Iterator[Value]:
    if isinstance(form, Slot):
        yield from composite.values_of(arithmetic.promoted(value, form.dtype).broadcast_to(form.shape))
    elif isinstance(form, Copied):
        elements, flags = arrays.contents(value)
        for slot, part in zip(
            form.slots, [*elements, *(flags or [operands.to_tile(True)] * len(elements))], strict=False
        ):
            yield from _flatten(slot, part)
    elif isinstance(form, Compound):
        split = _split(value)
        assert split is not None
        for inner, part in zip(form.parts, split[1], strict=True):
            yield from _flatten(inner, part)


def _rebuild(form: Form, values: Iterator[Value]) -> Any:
    if isinstance(form, Slot):
        if form.weak:
            return operands.weak_scalar(next(values))
        return composite.from_values(form.dtype, form.shape, values)
    if isinstance(form, Compound):
        return _assemble(form.kind, [_rebuild(part, values) for part in form.parts])
    if isinstance(form, Copied):
        parts, count = [_rebuild(slot, values) for slot in form.slots], math.prod(form.shape)
        view = arrays.holding(form.shape, parts[:count], parts[count:] or None)
        view._root.array.copied_from = form.sources.union(*(source.copied_from for source in form.sources))
        view._root.array.label = max(source.label for source in form.sources)
        return view
    return form.value if isinstance(form, Fixed) else form


def _disabled_by_zeros(form: Form) -> Form:
    """The same form, except that zeros in its slots give views that touch nothing."""
    if not isinstance(form, Compound):
        return form
    parts = tuple(map(_disabled_by_zeros, form.parts))
    is_view = isinstance(form.kind, tuple) and issubclass(form.kind[0], View)
    return Compound(form.kind, (*parts[:-1], Slot(bool_, ())) if is_view else parts)


def flatten(forms: dict[str, Form], variables: Variables) -> list[Value]:
    return [value for name, form in forms.items() for value in _flatten(form, variables.get(name))]


def rebuild(forms: dict[str, Form], values: Sequence[Value]) -> Variables:
    remaining = iter(values)
    return {name: _rebuild(form, remaining) for name, form in forms.items()}


@dataclass
class Junction:
    """A point that control may reach along several edges, each of which ends a region.

    `strays` are the ends of regions that give up after a fault. They have no values to offer, and pass zeros.
    """

    label: Label = field(default_factory=Label)
    mark: int = field(default_factory=next_serial)
    edges: list[tuple[Region, Variables]] = field(default_factory=list)
    strays: list[Region] = field(default_factory=list)

    def arrive(self, builder: Builder, variables: Variables) -> None:
        self.edges.append((builder.region, dict(variables)))

    def values_of(self, name: str) -> list[Any]:
        return [variables.get(name, UNASSIGNED) for _, variables in self.edges]

    def form_of(self, values: Sequence[Any]) -> Form:
        form = form_of(values, self.mark)
        return _disabled_by_zeros(form) if self.strays else form

    def forms(self) -> dict[str, Form]:
        names = dict.fromkeys(name for _, variables in self.edges for name in variables)
        return {name: self.form_of(self.values_of(name)) for name in names}

    def emit_exits(self, builder: Builder, forms: dict[str, Form]) -> None:
        for region, variables in self.edges:
            with builder.inside(region):
                builder.exit(self.label, flatten(forms, variables))
        for region in self.strays:
            with builder.inside(region):
                builder.exit(self.label, [builder.const(0, dtype) for dtype, _ in slot_types(list(forms.values()))])
