"""Values, operations and regions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.dtypes import DType
from tilewright.errors import Location

Shape = tuple[int, ...]
_serials = itertools.count()


def next_serial() -> int:
    """A number below that of every value made later."""
    return next(_serials)


class Value:
    """A scalar, a tile, or, once lowered, one thread's registers of a tile."""

    __slots__ = ("dtype", "op", "serial", "shape")

    def __init__(self, dtype: DType, shape: Shape = (), op: Op | None = None) -> None:
        self.dtype, self.shape, self.serial = dtype, shape, next_serial()
        self.op = op or REGION_PARAMETER

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def constant(self) -> Any:
        """The Python number that this scalar always holds, or None."""
        return self.op.attrs["value"].item() if self.op.kind == "const" and not self.shape else None

    def __repr__(self) -> str:
        return f"%{self.serial}: {self.dtype}{list(self.shape) or ''}"


class Label:
    """Names a control operation, for the `exit` operations inside it."""

    __slots__ = ()


class Region:
    """A list of operations. Inside a control operation it never falls off its end: an `exit` says where to go."""

    __slots__ = ("ops", "params")

    def __init__(self, params: Sequence[Value] = ()) -> None:
        self.params = list(params)
        self.ops: list[Op] = []

    def walk(self) -> Iterator[Op]:
        """Every operation at any depth, in program order."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def looped(self) -> set[Op]:
        """The loops at any depth, and all that they contain."""
        return {inner for op in self.walk() if op.is_loop for inner in op.walk()}


class Op:
    """One operation. `ir.operations` lists the kinds, with their operands and attributes."""

    __slots__ = ("args", "attrs", "kind", "location", "regions", "results")

    def __init__(
        self,
        kind: str,
        args: Sequence[Value] = (),
        attrs: dict[str, Any] | None = None,
        regions: Sequence[Region] = (),
        location: Location | None = None,
    ) -> None:
        self.kind, self.args, self.attrs = kind, list(args), attrs or {}
        self.regions, self.location = list(regions), location
        self.results: list[Value] = []

    @property
    def result(self) -> Value:
        return self.results[0]

    def add_result(self, dtype: DType, shape: Shape = ()) -> Value:
        self.results.append(Value(dtype, shape, self))
        return self.results[-1]

    def walk(self) -> Iterator[Op]:
        """This operation and all that it contains."""
        yield self
        for region in self.regions:
            yield from region.walk()

    def escapes(self) -> set[Label]:
        """The enclosing operations that control may jump to from inside this one."""
        inner = list(self.walk())
        targets = {op.attrs["target"] for op in inner if op.kind == "exit"}
        return targets - {op.attrs["label"] for op in inner if op.regions}

    @property
    def is_loop(self) -> bool:
        return self.kind in ("for", "loop")

    @property
    def deciding(self) -> list[Value]:
        """The operands that steer a control operation: a condition, or a loop's bounds."""
        return self.args[: {"if": 1, "for": 2}.get(self.kind, 0)]

    @property
    def slots(self) -> list[Value]:
        """What the exits to a control operation assign."""
        return self.carried if self.is_loop else self.results

    @property
    def initial(self) -> list[Value]:
        """What a loop's carried values start as."""
        return self.args[2:] if self.kind == "for" else self.args

    @property
    def carried(self) -> list[Value]:
        """A loop's carried values, as its body sees them."""
        return self.regions[0].params[self.kind == "for" :]


REGION_PARAMETER = Op("region_parameter")


def users(body: Region) -> dict[Value, list[Op]]:
    """For each value, the operations that read it, once for each operand."""
    found: dict[Value, list[Op]] = {}
    for op in body.walk():
        for arg in op.args:
            found.setdefault(arg, []).append(op)
    return found
