"""Values, operations and regions. `ir.ops` declares the operations, with the `operation` decorator."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from tilewright.dtypes import DType
from tilewright.errors import Location

Shape = tuple[int, ...]
Type = tuple[DType, Shape]
_serials = itertools.count()


def next_serial() -> int:
    """A number below that of every value made later."""
    return next(_serials)


class Level(enum.Flag):
    """The forms that a kernel passes through, in order."""

    TILE = enum.auto()  # as the user wrote it; a thread kernel has scalars only
    SCHEDULED = enum.auto()  # tiles still, with buffers, roles, asynchronous operations and waits
    THREAD = enum.auto()  # one hardware thread's registers and instructions
    TILED = TILE | SCHEDULED
    ALL = TILE | SCHEDULED | THREAD


class Effect(enum.Flag):
    """What an operation does besides computing its results. One with no effect may be shared and moved."""

    NONE = 0
    READS = enum.auto()  # memory, or other state that may change
    WRITES = enum.auto()
    SYNCHRONIZES = enum.auto()  # with other threads, or with an asynchronous engine
    REPORTS = enum.auto()  # a fault, or printed text
    CONTROL = enum.auto()  # it chooses what runs next, and has the effects of what it contains


class Value:
    """A scalar, a tile, or, in thread IR, one thread's registers of a tile."""

    __slots__ = ("dtype", "op", "serial", "shape")

    def __init__(self, dtype: DType, shape: Shape = (), op: Op | None = None) -> None:
        self.dtype, self.shape = dtype, shape
        self.serial = next_serial()
        self.op = op or REGION_PARAMETER

    @property
    def type(self) -> Type:
        return self.dtype, self.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    @property
    def constant(self) -> Any:
        """The Python number that this scalar always holds, or None."""
        return None if self.shape else self.op.constant

    def __repr__(self) -> str:
        return f"%{self.serial}: {self.dtype}{list(self.shape) or ''}"


class Label:
    """Names an operation that has regions, for the `exit` operations inside it."""

    __slots__ = ()


class Region:
    """A list of operations. Inside another operation it never falls off its end: an `exit` says where to go."""

    __slots__ = ("ops", "params")

    def __init__(self, params: Sequence[Value] = ()) -> None:
        self.params = list(params)
        self.ops: list[Op] = []

    def walk(self) -> Iterator[Op]:
        """Every operation at any depth, in program order."""
        pending: list[Iterator[Op]] = [iter(self.ops)]  # recursion would pass each through a generator for each level
        while pending:
            for op in pending[-1]:
                yield op
                if regions := op.regions:
                    pending.append(itertools.chain.from_iterable(region.ops for region in regions))
                    break
            else:
                pending.pop()

    def find(self, kind: type[AnyOp]) -> list[AnyOp]:
        """The operations of one class at any depth, in program order."""
        return [op for op in self.walk() if isinstance(op, kind)]

    def looped(self) -> set[Op]:
        """The loops at any depth, and all that they contain."""
        return {inner for op in self.walk() if op.is_loop for inner in op.walk()}


class Op:
    """One operation. A subclass's `Value` fields are its operands, its `Region` fields its regions, and the rest its
    attributes.
    """

    kind: str  # its name in printed IR, and in the `on_` methods of printers and simulators
    level: ClassVar[Level]
    effects: Effect = Effect.NONE
    is_loop: ClassVar[bool] = False
    operands: list[Value]  # all of them, in the fields' order
    regions: Sequence[Region] = ()
    results: Sequence[Value] = ()
    location: Location | None = None
    operand_fields: ClassVar[dict[str, bool]] = {}  # each with whether it is a list
    region_fields: ClassVar[tuple[str, ...]] = ()
    attribute_fields: ClassVar[tuple[str, ...]] = ()

    def is_well_typed(self) -> bool:
        """The operation's type rule, which the verifier applies."""
        raise NotImplementedError

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def attributes(self) -> dict[str, Any]:
        """For code that treats all operations alike, such as the printer."""
        return {name: getattr(self, name) for name in self.attribute_fields}

    @property
    def constant(self) -> Any:
        return None

    def add_result(self, dtype: DType, shape: Shape = ()) -> Value:
        self.results = [*self.results, Value(dtype, shape, self)]
        return self.results[-1]

    def set_operands(self, operands: Sequence[Value]) -> None:
        """Replace them all. Each list keeps its length."""
        start = 0
        for name, is_list in self.operand_fields.items():
            stop = start + (len(getattr(self, name)) if is_list else 1)
            setattr(self, name, list(operands[start:stop]) if is_list else operands[start])
            start = stop

    def with_operands(self, operands: Sequence[Value], regions: Sequence[Region] = ()) -> Self:
        """A copy that has no results yet, and lies in no region."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, results=())
        copy.__dict__.update(zip(self.region_fields, regions, strict=True))
        copy.set_operands(operands)
        return copy

    def walk(self) -> Iterator[Op]:
        """This operation and all that it contains."""
        yield self
        for region in self.regions:
            yield from region.walk()


AnyOp = TypeVar("AnyOp", bound=Op)
OPERATIONS: dict[str, type[Op]] = {}


@dataclass_transform(eq_default=False)
def operation(kind: str, level: Level, effects: Effect = Effect.NONE) -> Callable[[type[AnyOp]], type[AnyOp]]:
    """Declare an operation from a class's annotated fields, which also give its constructor."""

    def declare(cls: Any) -> Any:
        cls = dataclasses.dataclass(cls, eq=False, repr=False)
        types = {field.name: field.type for field in dataclasses.fields(cls)}
        cls.kind, cls.level, cls.effects = kind, level, effects
        cls.operand_fields = {name: t != "Value" for name, t in types.items() if t in ("Value", "list[Value]")}
        cls.region_fields = tuple(name for name, t in types.items() if t == "Region")
        cls.attribute_fields = tuple(name for name in types if name not in (*cls.operand_fields, *cls.region_fields))
        cls.operands = _listing(cls.operand_fields)
        if cls.region_fields:
            cls.regions = _listing(dict.fromkeys(cls.region_fields, False))
        OPERATIONS[kind] = cls
        return cls

    return declare


def _listing(fields: dict[str, bool]) -> property:
    """A property that lists these fields. Every pass reads it, so it is compiled, as a dataclass's methods are."""
    items = (f"*op.{name}" if is_list else f"op.{name}" for name, is_list in fields.items())
    return property(eval(f"lambda op: [{', '.join(items)}]"))


REGION_PARAMETER = Op()  # stands for the operation that made a region's parameter
REGION_PARAMETER.kind = "region_parameter"
REGION_PARAMETER.operands = []


def types_of(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def users(body: Region) -> dict[Value, list[Op]]:
    """For each value, the operations that read it, once for each operand."""
    found: dict[Value, list[Op]] = {}
    for op in body.walk():
        for operand in op.operands:
            found.setdefault(operand, []).append(op)
    return found
