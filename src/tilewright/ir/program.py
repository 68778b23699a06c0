"""A whole kernel: its tensor parameters, its views of them, and the places where it can fail or print."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import BoundsError, Location, describe
from tilewright.ir.core import Op, Region, Value
from tilewright.ir.roots import Root


class Window(NamedTuple):
    """The operands of a `view` operation.

    Index `i` along view axis `a` moves `i * steps[a]` along root axis `axes[a]`, from the element at `starts`.
    An axis of None is one that `x[None]` added. Nothing is touched unless `enabled`, which a failed check clears.
    """

    root: Root
    axes: tuple[int | None, ...]
    steps: tuple[int, ...]
    enabled: Value
    starts: list[Value]
    extents: list[Value]

    @staticmethod
    def of(view: Value) -> Window:
        root, axes, steps = (view.op.attrs[name] for name in ("root", "axes", "steps"))
        enabled, *rest = view.op.args
        return Window(root, axes, steps, enabled, rest[: root.ndim], rest[root.ndim :])


ACCESSES = ("load", "gather", "store", "read", "write", "atomic")


def root_of(access: Op) -> Root:
    return access.attrs.get("root") or access.args[0].op.attrs["root"]


def may_wait(op: Op) -> bool:
    """Whether this is a loop that may spin until another thread or block does something."""
    reads = ("atomic", "update", "load", "read", "load_global")
    return op.kind == "loop" and any(inner.kind in reads and root_of(inner).scope for inner in op.walk())


@dataclass(frozen=True, slots=True)
class Site:
    """A check. `message` is a format string that may use the first two numbers which a failure reports.

    An assert has its `text` instead, whose run-time values are the numbers after those.
    """

    kind: Literal["bounds", "shape", "assert"]
    message: str
    location: Location | None
    advice: str = ""
    text: Message | None = None

    def error(self, numbers: Sequence[Any], block: tuple[int, ...], thread: int | None = None) -> Exception:
        first, second, *shown = numbers
        message = self.text.render_bits(shown) if self.text else self.message.format(first, second, last=second - 1)
        if self.kind == "shape":
            return ValueError(describe(message, self.location, self.advice))
        message += f" (block {', '.join(map(str, block)) or 0}{'' if thread is None else f', thread {thread}'})"
        if self.kind == "assert":
            return AssertionError(describe(message, self.location, self.advice))
        return BoundsError(message, self.advice, self.location)


class Printed(NamedTuple):
    """A run-time value in a `print`."""

    dtype: DType
    shape: tuple[int, ...]
    spec: str


@dataclass(frozen=True, slots=True)
class Message:
    """What one `print` writes: text, and places for run-time values."""

    parts: tuple[str | Printed, ...]

    @property
    def fields(self) -> list[Printed]:
        return [part for part in self.parts if isinstance(part, Printed)]

    def render_bits(self, numbers: Sequence[int | None]) -> str:
        """From the bits of each field's elements, in order. A field with one that is None shows as a question mark."""
        remaining, arrays = iter(numbers), []
        for dtype, shape, _ in self.fields:
            own: list[Any] = [next(remaining, None) for _ in range(math.prod(shape))]
            bits = None if None in own else np.array([number % 2**dtype.bits for number in own], f"u{dtype.size}")
            arrays.append(None if bits is None else bits.view(dtype.numpy).reshape(shape))
        return self.render(arrays)

    def render(self, arrays: list[Any]) -> str:
        values = iter(arrays)
        return "".join(part if isinstance(part, str) else _show(next(values), part) for part in self.parts)


def _show(array: Any, part: Printed) -> str:
    if array is None:
        return "?"
    if part.shape:
        return str(array)
    return format(array.item(), part.spec) if part.spec else str(array[()])


@dataclass
class Program:
    """A kernel for one set of argument types and constants."""

    name: str
    roots: dict[str, Root]
    rank: int  # of the grid
    body: Region = field(default_factory=Region)
    sites: list[Site] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    location: Location | None = None
    threads: tuple[int, ...] = ()  # a thread kernel's block; its body then describes one thread, and has no tiles
    ordered: bool = False  # whether a block may wait for a lower-numbered one

    @property
    def checks(self) -> frozenset[int]:
        """The sites that the body still has."""
        return frozenset(op.attrs["site"] for op in self.body.walk() if "site" in op.attrs)

    @property
    def block_size(self) -> int:
        """How many times the body runs in each block. Faults and prints are numbered by these runs."""
        return math.prod(self.threads)
