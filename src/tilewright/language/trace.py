"""The kernel that is being compiled, which the language's functions add to."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from tilewright.ir.builder import Builder
from tilewright.ir.program import Program, Site

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass
class Trace:
    program: Program
    builder: Builder
    call: Callable[..., Any]  # inlines a user's function

    def site(self, kind: Any, message: str, advice: str = "") -> int:
        self.program.sites.append(Site(kind, message, self.builder.location, advice))
        return len(self.program.sites) - 1


ACTIVE: ContextVar[Trace | None] = ContextVar("trace", default=None)
# For names that serve both host and kernel: the host's function, and what it means in a kernel.
KERNEL_MEANINGS: dict[Callable[..., Any], Callable[..., Any]] = {}


def current() -> Trace:
    trace = ACTIVE.get()
    if trace is None:
        raise TypeError("this works only inside a kernel; decorate the function with @tw.kernel")
    return trace


def in_kernels(meaning: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare that a kernel which calls the decorated host function gets `meaning` instead."""

    def register(function: Function) -> Function:
        KERNEL_MEANINGS[function] = meaning
        return function

    return register
