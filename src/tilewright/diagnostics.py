"""Turns the numbers that a running kernel reports into errors and printed text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import BoundsError, Location, OwnershipError, describe

SiteKind = Literal["bounds", "shape", "assert", "raise", "entry", "repeat"]


@dataclass(frozen=True, slots=True)
class Site:
    """A check. `message` is a format string that may use the first two numbers which a failure reports.

    An assert or a raise has its `text` instead, whose run-time values are the numbers after those. So do "entry" and
    "repeat", the checks of a partition's indices and offsets, whose line and block are the library's and not shown.
    """

    kind: SiteKind
    message: str
    location: Location | None
    advice: str = ""
    text: Message | None = None

    @property
    def is_statement(self) -> bool:
        """Whether the kernel's author wrote it, with a message that may read memory."""
        return self.kind in ("assert", "raise")

    def error(self, numbers: Sequence[Any], block: tuple[int, ...], thread: int | None = None) -> Exception:
        first, second, *shown = numbers
        message = self.text.render_bits(shown) if self.text else self.message.format(first, second, last=second - 1)
        if self.kind == "shape":
            return ValueError(describe(message, self.location, self.advice))
        if self.kind == "entry":
            return BoundsError(message, self.advice)
        if self.kind == "repeat":
            return OwnershipError(describe(message, None, self.advice))
        place = "block " + (", ".join(map(str, block)) if block else "0")
        if thread is not None:
            place += f", thread {thread}"
        message += f" ({place})"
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
        """Format the bits of each field's elements, given in order. A field with an unknown element shows as "?"."""
        remaining = iter(numbers)
        arrays: list[np.ndarray | None] = []
        for dtype, shape, _ in self.fields:
            elements: list[Any] = [next(remaining, None) for _ in range(math.prod(shape))]
            if None in elements:
                arrays.append(None)
            else:
                bits = np.array([number % 2**dtype.bits for number in elements], f"u{dtype.size}")
                arrays.append(bits.view(dtype.numpy).reshape(shape))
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
