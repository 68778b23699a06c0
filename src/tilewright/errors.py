"""The exceptions that tilewright raises, and the source locations that they show."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Location:
    """A span of one line of a kernel, with the chain of inlined calls that led there."""

    file: str
    line: int
    function: str
    text: str = ""
    start: int = 0
    end: int = 0
    caller: Location | None = None

    def remark(self, text: str) -> str:
        """A line of `explain`, which ends with the source that it is about."""
        return f"line {self.line}: {text}: `{self.text.strip()}`"

    def render(self) -> str:
        lines = []
        place: Location | None = self
        while place is not None:
            prefix = "" if place is self else "called from "
            lines.append(f"  {prefix}{place.file}:{place.line}, in {place.function}")
            code = place.text.strip()
            if code:
                indent = len(place.text) - len(place.text.lstrip())
                lines.append(f"    {code}")
                lines.append("    " + " " * max(place.start - indent, 0) + "^" * max(place.end - place.start, 1))
            place = place.caller
        return "\n".join(lines)


def describe(message: str, location: Location | None, advice: str = "") -> str:
    """An error's full text: what went wrong, where, and what to do."""
    return "\n".join(part for part in (message, location.render() if location else "", advice) if part)


class Error(Exception):
    """The base of tilewright's own exceptions."""


class _LocatedError(Error):
    def __init__(self, message: str, advice: str = "", location: Location | None = None) -> None:
        super().__init__(message)
        self.message, self.advice, self.location = message, advice, location

    @property
    def line(self) -> int | None:
        """The line of the kernel's source that is at fault."""
        return self.location.line if self.location else None

    def __str__(self) -> str:
        return describe(self.message, self.location, self.advice)


class CompileError(_LocatedError):
    """A kernel cannot be compiled."""


class RaceError(CompileError):
    """Two threads of a block may touch one element with no barrier between them."""

    def __str__(self) -> str:
        caller = self.location and self.location.caller  # the message shows the lines themselves
        calls = [f"  called from {caller.render().lstrip()}"] if caller else []
        return "\n".join([self.message, *calls, self.advice])


class DivergenceError(CompileError):
    """Only some members of a group may reach a group operation."""


class InternalError(CompileError):
    """The compiler went wrong."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message, "This is a fault in tilewright. Please report it, with this kernel.", location)


@contextlib.contextmanager
def compiling(location: Location | None) -> Iterator[None]:
    """Whatever goes wrong inside is a `CompileError`."""
    try:
        yield
    except CompileError:
        raise
    except RecursionError:
        advice = "Split its longest expression or chain of `elif`s."
        raise CompileError("this kernel is nested too deeply", advice, location) from None
    except Exception as error:
        raise InternalError(f"the compiler failed: {error!r}", location) from error


class BoundsError(_LocatedError, IndexError):
    """A kernel used an index that is out of range."""


class OwnershipError(Error):
    """A write would touch memory that is read-only, shared, or in use as another argument."""


class OutOfMemoryError(Error, MemoryError):
    """The device cannot hold an allocation."""


class DeviceError(Error):
    """The GPU or its driver cannot be used."""
