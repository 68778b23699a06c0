"""Hashes a program, or any description of how to compile it, to the same digest in every process.

Printed IR would not do: it omits locations and rounds constants. Here every field of every record counts, so a field
that is added later counts too, and a value of an unknown class is an error.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import itertools
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from tilewright.dtypes import DType
from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.ops.values import Asm
from tilewright.ir.program import Program
from tilewright.ir.roots import Array, Root
from tilewright.ir.tables import Table

_LITERALS = frozenset({str, int, bool, type(None)})  # the classes whose repr says everything


def fingerprint(item: object) -> str:
    writer = _Writer()
    text = writer.describe(item)
    return hashlib.sha256("\n".join([text, *writer.records]).encode()).hexdigest()


def is_same_program(a: Program, b: Program) -> bool:
    """Whether two programs of this process do the same, in the simulators too."""
    simulators = [[op.simulate for op in program.body.find(Asm)] for program in (a, b)]
    return simulators[0] == simulators[1] and fingerprint(a) == fingerprint(b)


class _Writer:
    """Describes objects as text. Those that are told apart by identity are numbered in order of first appearance."""

    def __init__(self) -> None:
        self.records: dict[str, str] = {}  # a short name for each distinct record, such as a location
        self._names: dict[int, str] = {}  # by id; the item being described keeps all of these objects alive
        self._array_names: dict[str, int] = {}
        self._numbers = itertools.count()

    def describe(self, item: Any) -> str:
        if item.__class__ in _LITERALS:
            return repr(item)
        if id(item) in self._names:
            return self._names[id(item)]
        match item:
            case Value():
                return f"{self._number(item)}:{self.describe(item.dtype)}{item.shape}"
            case list() | tuple():
                return f"[{self._join(item)}]"
            case Op():
                return self._operation(item)
            case Label():
                return self._number(item)
            case Region():
                return f"({self._join(item.params)}){{{self._join(item.ops)}}}"
            case np.ndarray() | np.generic():
                return f"{item.dtype.str}{item.shape}{item.tobytes().hex()}"
            case DType():
                return self._record(item, [item.name, item.kind, item.size, item.align, item.count, item.fields])
            case Table():
                return self._record(item, [item.dtype, item.shape, item._digest])
            case Root(array=Array()):
                return self._array_root(item)
            case Array():
                return self._array(item)
            case dict():
                return f"{{{self._join(item.items())}}}"
            case frozenset() | set():
                return f"{{{self._join(sorted(item))}}}"
            case float():
                return f"float {struct.pack('<d', item).hex()}"
            case enum.Enum():
                return repr(item)
        if dataclasses.is_dataclass(item):
            return self._record(item, [getattr(item, field.name) for field in dataclasses.fields(item)])
        raise TypeError(f"a {type(item).__name__} has no fingerprint")

    def _join(self, items: Iterable[Any]) -> str:
        return ",".join(map(self.describe, items))

    def _number(self, item: object) -> str:
        if id(item) not in self._names:
            self._names[id(item)] = f"%{next(self._numbers)}"
        return self._names[id(item)]

    def _record(self, item: object, fields: list[Any]) -> str:
        text = f"{type(item).__name__}({self._join(fields)})"
        name = self._names[id(item)] = self.records.setdefault(text, f"#{len(self.records)}")
        return name

    def _operation(self, op: Op) -> str:
        attributes = op.attributes
        if isinstance(op, Asm):
            del attributes["simulate"]  # a Python function, which only the simulators call
        operands = [getattr(op, name) for name in op.operand_fields]
        return f"{op.kind}({self._join([*operands, *attributes.values(), *op.regions, *op.results, op.location])})"

    def _array_root(self, root: Root) -> str:
        """Its name has a serial number, which depends on what this process compiled before."""
        number = self._array_names.setdefault(root.name, len(self._array_names))
        fields = {field.name: getattr(root, field.name) for field in dataclasses.fields(root)}
        return self._record(root, [fields | {"name": number}])

    def _array(self, array: Array) -> str:
        number = self._number(array)
        fields = dict(vars(array))
        del fields["copied_from"]  # an unordered set, which only the frontend reads
        if array.area is not None:
            fields["area"] = self._number(array.area)
        return f"{number}={self.describe(fields)}"
