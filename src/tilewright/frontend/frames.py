"""The state of one inlined call, and of the whole compilation."""

from __future__ import annotations

import ast
import builtins
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from tilewright.errors import CompileError, Location
from tilewright.frontend.constants import MISSING, admit
from tilewright.frontend.counters import Counters
from tilewright.frontend.guards import Surroundings
from tilewright.frontend.junction import Junction
from tilewright.frontend.merging import Unusable, Variables
from tilewright.frontend.source import Source
from tilewright.ir.builder import Builder
from tilewright.ir.program import Program

MAX_INLINE_DEPTH = 32
MAX_UNROLLED_TRIPS = 1024
MAX_STEPS = 250_000


class TooLongError(CompileError):
    """The kernel has more than `MAX_STEPS` steps."""


@dataclass
class Compilation:
    program: Program
    builder: Builder
    surroundings: Surroundings = field(default_factory=Surroundings)
    junctions: list[Junction] = field(default_factory=list)  # the open ones; the first is the kernel's end
    counters: Counters = field(default_factory=Counters)
    depth: int = 0  # of inlined calls
    conditional: int = 0  # run-time branches and loops around the current statement
    steps: int = 0
    writes: int = 0  # to parts of values, and to memory through subscripts
    failed_unrollings: int = 0  # since the last one that helped

    def __post_init__(self) -> None:
        self.builder.on_emit = self.step

    def step(self) -> None:
        """Loops and calls that are each within their limit can still multiply without end."""
        self.steps += 1
        if self.steps > MAX_STEPS:
            message = f"with its calls inlined and its loops unrolled, this kernel has more than {MAX_STEPS:,} steps"
            advice = "Loop over a range, and do not use its counter as a constant: such a loop does not unroll."
            raise TooLongError(message, advice, self.program.location)

    @contextmanager
    def junction(self) -> Iterator[Junction]:
        junction = Junction()
        self.junctions.append(junction)
        try:
            yield junction
        finally:
            self.junctions.pop()
        if not junction.edges and self.junctions:
            self.junctions[-1].abandoned += junction.abandoned
            junction.abandoned = []

    def checkpoint(self) -> list[tuple[list[Any], int]]:
        """Note the length of every list that compiling appends to, for `roll_back`."""
        logs: list[list[Any]] = [self.program.sites, self.program.messages, self.builder.region.ops]
        for junction in self.junctions:
            logs += [junction.edges, junction.abandoned]
        return [(log, len(log)) for log in logs]

    @staticmethod
    def roll_back(checkpoint: list[tuple[list[Any], int]]) -> None:
        for log, length in checkpoint:
            del log[length:]


@dataclass(eq=False)
class Frame:
    """A nested function or a comprehension has a `parent`, in which it looks names up."""

    source: Source
    function: FunctionType
    variables: Variables
    local_names: frozenset[str]
    parent: Frame | None = None
    caller: Location | None = None
    receiver: str = ""  # in a struct's method, the name of `self`
    parameters: frozenset[str] = frozenset()
    changed: list[str] = field(default_factory=list)  # a log of the variables whose parts have been assigned
    not_to_lose: set[str] = field(default_factory=set)  # those of them that were changed by a method, or in one

    def look_up(self, name: str, surroundings: Surroundings) -> Any:
        if name in self.variables:
            value = self.variables[name]
            if isinstance(value, Unusable):
                raise value.error(f"`{name}`")
            return value
        if name in self.local_names:
            raise CompileError(f"`{name}` is used before it is assigned")
        if self.parent is not None:
            return self.parent.look_up(name, surroundings)
        cells = dict(zip(self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True))
        if name in cells:
            value = surroundings.attribute(cells[name], "cell_contents")
        elif (value := surroundings.item(self.function.__globals__, name)) is MISSING:
            value = surroundings.item(vars(builtins), name)
        if value is MISSING:
            raise CompileError(f"the name `{name}` is not defined")
        return admit(value, name)


@dataclass(eq=False)
class Closure:
    """A function that a kernel can inline."""

    source: Source
    function: FunctionType
    defaults: tuple[Any, ...]
    keyword_defaults: dict[str, Any]
    parent: Frame | None = None

    def __repr__(self) -> str:
        return f"the function `{getattr(self.source.node, 'name', '<lambda>')}`"


@functools.lru_cache(maxsize=1024)
def assigned_names(*nodes: ast.AST) -> tuple[str, ...]:
    """List the names that these statements bind in their own scope."""
    names: dict[str, None] = {}
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            names[node.name] = None
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names[node.id] = None
        elif not isinstance(node, ast.Lambda | ast.comprehension):
            pending += ast.iter_child_nodes(node)
    return tuple(names)


@functools.lru_cache(maxsize=1024)
def stored_into(*nodes: ast.AST) -> tuple[str, ...]:
    """List the names whose parts these statements assign, as `p` in `p.x = 0`."""
    names = []
    for inner in (inner for node in nodes for inner in ast.walk(node)):
        if isinstance(inner, ast.Attribute | ast.Subscript) and isinstance(inner.ctx, ast.Store):
            while isinstance(inner, ast.Attribute | ast.Subscript):
                inner = inner.value
            if isinstance(inner, ast.Name):
                names.append(inner.id)
    return tuple(names)
