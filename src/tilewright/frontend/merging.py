"""Where paths of control meet, each variable stays a constant or becomes run-time values of one type."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.dtypes import DType, bool_, float64
from tilewright.errors import CompileError
from tilewright.frontend.constants import fingerprint
from tilewright.ir.core import Shape, Type, Value
from tilewright.ir.roots import Array
from tilewright.language import arrays, composite, conversions, operands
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


UNASSIGNED = Unusable(
    "may not be assigned here",
    "Give it a value before the branch or loop that assigns it, even if the other paths raise.",
)


@dataclass(frozen=True, eq=False)
class Fixed:
    """The same value on every path."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and _same(self.value, other.value)


@dataclass(frozen=True)
class Slot:
    """A number or a tile that is passed at run time."""

    dtype: DType
    shape: Shape
    weak: bool = False


@dataclass(frozen=True)
class Compound:
    """A tuple, a view or a grid of tiles, whose parts merge one by one."""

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
        count = math.prod(self.shape)
        slots = [Slot(self.dtype, ())] * count
        if self.has_flags:
            slots += [Slot(bool_, ())] * count
        return slots


Form = Fixed | Slot | Compound | Copied | Unusable


def _split(value: Any) -> tuple[Any, Sequence[Any]] | None:
    """Split a compound value into its constant kind and its parts."""
    if isinstance(value, tuple):
        return type(value), value
    if isinstance(value, View):
        return (value._plain_class(), value._root), (value._starts, value._axes, value._enabled)
    if isinstance(value, Grid):
        return (type(value), value._shape), (value._view, value._fill)
    return None


def _assemble(kind: Any, parts: list[Any]) -> Any:
    """Undo `_split`."""
    if isinstance(kind, type):
        return tuple(parts) if kind is tuple else kind(*parts)
    cls, root_or_shape = kind
    if issubclass(cls, View):
        return cls(root_or_shape, *parts)
    view, fill = parts
    return cls(view, root_or_shape, fill)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tile) and isinstance(b, Tile):
        same_type = (a.dtype, a.shape, a._weak) == (b.dtype, b.shape, b._weak)
        return same_type and composite.values_of(a) == composite.values_of(b)
    return a is b or (not isinstance(a, tuple | Tile) and bool(fingerprint(a) == fingerprint(b)))


def _older_than(value: Any, mark: int) -> bool:
    if isinstance(value, Tile):
        return all(leaf.serial < mark for leaf in composite.values_of(value))
    split = _split(value)
    if split is None or isinstance(value, Out):
        return True
    _, parts = split
    return all(_older_than(part, mark) for part in parts)


def form_of(values: Sequence[Any], mark: int) -> Form:
    """Decide how to merge `values`. Run-time values made after `mark` are out of reach beyond the meeting point."""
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
    kind, _ = splits[0]
    if kind is Axis:
        root_axis, step, extent, size, *_ = forms
        if not isinstance(root_axis, Fixed) or not isinstance(step, Fixed):
            return differ
        single, is_sliced = all(axis.single for axis in values), any(axis.is_sliced for axis in values)
        forms = (root_axis, step, extent, size, Fixed(single), Fixed(is_sliced))
    return differ if any(isinstance(form, Unusable) for form in forms) else Compound(kind, forms)


def carried_form(value: Any) -> Form:
    """Make the first guess for a variable that a loop assigns, which is that its numbers vary."""
    if operands.is_number(value):
        return Slot(operands.common_type(value), operands.shape_of(value))
    if isinstance(value, tuple):
        return Compound(type(value), tuple(map(carried_form, value)))
    return value if isinstance(value, Unusable) else Fixed(value)


def slot_types(forms: Iterable[Form]) -> list[Type]:
    types: list[Type] = []
    for form in forms:
        if isinstance(form, Slot):
            types += [(leaf, form.shape) for leaf, _ in composite.leaf_layout(form.dtype)]
        elif isinstance(form, Compound | Copied):
            types += slot_types(form.parts if isinstance(form, Compound) else form.slots)
    return types


def _flatten(form: Form, value: Any) -> Iterator[Value]:
    if isinstance(form, Slot):
        yield from composite.values_of(conversions.promoted(value, form.dtype).broadcast_to(form.shape))
    elif isinstance(form, Copied):
        elements, flags = arrays.contents(value)
        if flags is None:
            flags = [conversions.to_tile(True)] * len(elements)
        for slot, part in zip(form.slots, [*elements, *flags], strict=False):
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
        parts = [_rebuild(slot, values) for slot in form.slots]
        count = math.prod(form.shape)
        view = arrays.holding(form.shape, parts[:count], parts[count:] if form.has_flags else None)
        view._root.array.copied_from = form.sources.union(*(source.copied_from for source in form.sources))
        view._root.array.label = max(source.label for source in form.sources)
        return view
    return form.value if isinstance(form, Fixed) else form


def disabled_by_zeros(form: Form) -> Form:
    """Make each view's `enabled` a slot, so that zeros in all the slots give views that touch nothing."""
    if not isinstance(form, Compound):
        return form
    parts = tuple(map(disabled_by_zeros, form.parts))
    is_view = isinstance(form.kind, tuple) and issubclass(form.kind[0], View)
    return Compound(form.kind, (*parts[:-1], Slot(bool_, ())) if is_view else parts)


def flatten(forms: dict[str, Form], variables: Variables) -> list[Value]:
    return [value for name, form in forms.items() for value in _flatten(form, variables.get(name))]


def rebuild(forms: dict[str, Form], values: Sequence[Value]) -> Variables:
    remaining = iter(values)
    return {name: _rebuild(form, remaining) for name, form in forms.items()}
