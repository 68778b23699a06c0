"""What an element type is. Its properties follow from its parts, and nobody can declare them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from tilewright.pickling import Recipe

Kind = Literal[
    "bool", "int", "uint", "float", "complex", "int128", "char", "vector", "array", "tuple", "struct", "atomic"
]
NAMED: dict[str, DType] = {}


class Field(NamedTuple):
    name: str
    dtype: DType
    offset: int


class DType:
    """An element type. Calling it makes a value: `tw.uint32(0)`.

    `size` and `align` are in bytes. `any_bits` says that every bit pattern is a value, and `no_padding` that every
    byte is part of the value. A type of numbers equals NumPy's of the same name, and NumPy takes it as a dtype.
    """

    # `__hash__` is a slot that holds a built-in method, since launches hash types and a Python frame would show.
    __slots__ = (
        "align", "any_bits", "bits", "count", "fields", "has_atomic", "is_float", "is_integer", "is_real", "kind",
        "name", "namespace", "no_padding", "numpy", "size", "_origin", "__dict__", "__hash__",
    )  # fmt: skip
    name: str
    kind: Kind
    numpy: np.dtype[Any]
    size: int
    align: int
    any_bits: bool
    no_padding: bool
    bits: int
    is_float: bool
    is_integer: bool
    is_real: bool  # one number in one register; the others are taken apart before they reach the IR
    has_atomic: bool
    fields: tuple[Field, ...]
    count: int  # how often the fields repeat, which is once except in a vector or an array
    namespace: Mapping[str, Any] | None  # of the class that a struct was made from
    _origin: tuple[str, str] | None  # the module and the qualified name of that class
    # These need the built-in types, which need this class. So the package's `__init__` supplies them.
    _recipe: ClassVar[Callable[[DType], Recipe]]
    _build: ClassVar[Callable[[DType, tuple[Any, ...], dict[str, Any]], Any]]

    def __init__(self, *args: Any, **options: Any) -> None:
        raise TypeError("make an element type with tw.types")

    def __init_subclass__(cls) -> None:
        raise TypeError("element types cannot be subclassed; make one with tw.types")

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("element types cannot be changed")

    def __delattr__(self, name: str) -> None:
        raise AttributeError("element types cannot be changed")

    @property
    def parts(self) -> Iterator[Field]:
        """Each field, or each element of a vector or an array."""
        if self.kind not in ("vector", "array"):
            return iter(self.fields)
        element = self.fields[0].dtype
        return (Field(str(i), element, i * element.size) for i in range(self.count))

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer or bool type."""
        if self.name.startswith("int"):
            half = 2 ** (self.bits - 1)
            return -half, half - 1
        if self.kind == "bool":
            return 0, 1
        return 0, 2**self.bits - 1

    def __call__(self, *values: Any, **named: Any) -> Any:
        return self._build(values, named)

    def __eq__(self, other: object) -> bool:
        if other.__class__ is DType:
            return self is other
        if isinstance(other, np.dtype) or (isinstance(other, type) and issubclass(other, np.generic)):
            return self.__dict__.get("dtype") is self.numpy and self.numpy == other
        return NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe().__reduce__()

    def __deepcopy__(self, memo: Any = None) -> DType:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return self.name


def _named(name: str) -> DType:
    """Older pickles name this function, so it cannot move."""
    return NAMED[name]


def define(name: str, kind: Kind, layout: Any, align: int = 0, fields: tuple[Field, ...] = (), count: int = 1) -> DType:
    """Make an element type. `layout` is anything that makes a NumPy dtype; a structured one remembers this type."""
    dtype = object.__new__(DType)
    options: dict[str, Any] = {"metadata": {"tilewright": dtype}} if isinstance(layout, dict) else {}
    numpy = np.dtype(layout, **options)
    parts = [field.dtype for field in fields]
    size = numpy.itemsize
    opaque = kind in ("tuple", "atomic")  # their layout is ours to change, or their bytes change by themselves
    filled = not parts or sum(part.size for part in parts) * count == size
    properties = {
        "name": name, "kind": kind, "numpy": numpy, "size": size, "align": align or size, "bits": 8 * size,
        "fields": fields, "count": count, "is_float": kind == "float", "is_integer": kind in ("int", "uint"),
        "is_real": kind in ("bool", "int", "uint", "float"),
        "any_bits": not opaque and kind not in ("bool", "char") and all(part.any_bits for part in parts),
        "no_padding": not opaque and filled and all(part.no_padding for part in parts),
        "has_atomic": kind == "atomic" or any(part.has_atomic for part in parts), "namespace": None,
        "__hash__": object.__hash__(dtype).__index__, "_origin": None,
    }  # fmt: skip
    if name == numpy.name and kind != "struct":
        # `np.dtype(x)` reads `x.dtype`. These are not slots, so a struct's methods may still have such names.
        properties.update(dtype=numpy, type=numpy.type, itemsize=size, __hash__=hash(numpy).__index__)
    for key, value in properties.items():
        object.__setattr__(dtype, key, value)
    return dtype


def in_c_layout(name: str, kind: Kind, members: dict[str, DType], align: int = 1) -> DType:
    """Define a type as C would: each member at its next aligned offset, and the whole padded to its alignment."""
    fields = []
    end = 0
    for key, member in members.items():
        offset = _round_up(end, member.align)
        fields.append(Field(key, member, offset))
        end = offset + member.size
        align = max(align, member.align)
    layout = {
        "names": list(members),
        "formats": [field.dtype.numpy for field in fields],
        "offsets": [field.offset for field in fields],
        "itemsize": _round_up(end, align),
    }
    return define(name, kind, layout, align, tuple(fields))


def give_methods(dtype: DType, cls: type) -> None:
    """Give a new struct type its class's methods. They also become its attributes, where it has none of that name."""
    object.__setattr__(dtype, "namespace", vars(cls))
    object.__setattr__(dtype, "_origin", (cls.__module__, cls.__qualname__))
    for name, member in vars(cls).items():
        if isinstance(member, FunctionType | staticmethod | classmethod) and not hasattr(DType, name):
            object.__setattr__(dtype, name, member.__get__(None, dtype))  # type: ignore[call-overload]


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
