"""The kernel that is being compiled, which the language's functions add to."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from tilewright.diagnostics import Message, Site, SiteKind
from tilewright.dtypes import DType, float32
from tilewright.errors import CompileError
from tilewright.ir.core import Value
from tilewright.ir.program import Program
from tilewright.ir.tables import Table
from tilewright.ir.untyped import UntypedBuilder
from tilewright.language.semantics import Semantics

Function = TypeVar("Function", bound=Callable[..., Any])


class KernelObject:
    """The base of the language's objects other than tiles. A kernel sees their public attributes."""

    __slots__ = ()


class Helper:
    """The base of the host's callables that stand for their plain function when a kernel calls them."""

    __wrapped__: Callable[..., Any]


class Fusing(Protocol):
    """Watches what a fused function does, since there a tile stands for a whole tensor."""

    def call(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Return a call's result, or NotImplemented to leave it to the frontend."""

    def attribute(self, holder: Any, name: str) -> None:
        """Raise unless `holder.name` means the same for a tile and for a tensor."""

    def subscript(self, container: Any, key: Any) -> None:
        """Likewise for `container[key]`."""

    def real_among(self, index: Any) -> Any:
        """Mask the indices that come from real elements, and so may be reported."""


@dataclass
class Trace:
    program: Program
    builder: UntypedBuilder
    semantics: Semantics[Any]  # of `Tile`, which is defined on top of this module
    call: Callable[..., Any]  # inlines a user's function
    surroundings: Any = None  # the frontend's guards
    floats: DType = float32  # the type that an untyped float shows
    wide_collectives: frozenset[int] = frozenset()  # the `collective_floats` that must travel as float64
    messages_read: bool = True  # whether an assert's message may read memory that the kernel may write
    collective_floats: Iterator[int] = field(default_factory=itertools.count)  # numbers those in group operations
    fusing: Fusing | None = None  # while a fused function is being inlined
    narrowed: set[tuple[Any, DType]] = field(default_factory=set)  # each `PythonInt`, with a type that must hold it
    loops: int = 0  # run-time loops around the current statement
    scratch: dict[int, Any] = field(default_factory=dict)  # for each size of group, the storage that no call named
    tables: dict[Table, Any] = field(default_factory=dict)  # the view of each that the kernel has named
    # For a sorted tile, its axis, and what gives so many of its first elements, or None if all would cost less.
    prefixes: dict[Value, tuple[int, Callable[[int], Any]]] = field(default_factory=dict)

    @contextmanager
    def in_loop(self) -> Iterator[None]:
        self.loops += 1
        try:
            yield
        finally:
            self.loops -= 1

    def site(self, kind: SiteKind, message: str, text: Message | None = None, advice: str = "") -> int:
        """Register a check at the current line, and return its number."""
        self.program.sites.append(Site(kind, message, self.builder.location, advice, text))
        return len(self.program.sites) - 1


ACTIVE: ContextVar[Trace | None] = ContextVar("trace", default=None)
# For names that serve both host and kernel: the host's function, and what it means in a kernel.
KERNEL_MEANINGS: dict[Callable[..., Any], Callable[..., Any]] = {}


def current() -> Trace:
    trace = ACTIVE.get()
    if trace is None:
        advice = "decorate the function with @tw.kernel. On the host, make an array a tensor with tw.from_dlpack"
        raise TypeError(f"this works only inside a kernel; {advice}")
    return trace


def floats() -> DType:
    """Return the type that an untyped float shows."""
    trace = ACTIVE.get()
    return float32 if trace is None else trace.floats


def of_threads(what: str) -> Trace:
    """Return the current trace, which `what` requires to be a thread kernel's."""
    trace = current()
    if not trace.program.threads:
        raise CompileError(f"{what} works only in a thread kernel", "Decorate it with @tw.thread_kernel(threads=...).")
    return trace


def in_kernels(meaning: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare that a kernel which calls the decorated host function gets `meaning` instead."""

    def register(function: Function) -> Function:
        KERNEL_MEANINGS[function] = meaning
        return function

    return register
