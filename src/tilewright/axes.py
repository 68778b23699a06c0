"""NumPy's rules for naming axes, which tensors and tiles share."""

from collections.abc import Sequence
from typing import Any

Axes = int | tuple[int, ...] | None
MAX_LENGTH = 1 << 56  # of an axis; tensors enforce it, so that index arithmetic has room before it wraps


def axis_number(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range for {ndim} axes")
    return axis % ndim


def axis_order(order: Sequence[int], ndim: int) -> tuple[int, ...]:
    axes = tuple(axis_number(axis, ndim) for axis in order)
    if sorted(axes) != list(range(ndim)):
        raise ValueError(f"{tuple(order)} does not name each of the {ndim} axes once")
    return axes


def expand_key(key: Any, ndim: int) -> list[Any]:
    """A subscript with one entry for each axis, besides its `None`s."""
    entries = list(key) if isinstance(key, tuple) else [key]
    dots = [i for i, entry in enumerate(entries) if entry is ...]
    given = sum(entry is not None and entry is not ... for entry in entries)
    if given > ndim or len(dots) > 1:
        raise IndexError(f"too many indices: {given} for {ndim} axes" if given > ndim else "only one `...` is allowed")
    at = dots[0] if dots else len(entries)
    return entries[:at] + [slice(None)] * (ndim - given) + entries[at + 1 :]
