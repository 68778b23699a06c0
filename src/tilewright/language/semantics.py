"""The interface through which a tile's operators and methods reach the functions that implement them.

Those functions make tiles, so `Tile` cannot import them. `language.methods` fills in this table, and each trace carries
it, as Triton's code generator hands `_semantic` to its tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from tilewright.axes import Axes

T = TypeVar("T")  # the class of tiles


class Elementwise(Protocol[T]):
    def __call__(self, name: str, x: T, /, *others: Any) -> T: ...


class Reduction(Protocol[T]):
    def __call__(self, x: T, axis: Axes, *, keepdims: bool) -> T: ...


class IndexReduction(Protocol[T]):
    def __call__(self, x: T, axis: int | None, *, keepdims: bool) -> T: ...


@dataclass(frozen=True, kw_only=True)
class Semantics(Generic[T]):
    """An argument of type `Any` is the user's, which the function checks."""

    elementwise: Elementwise[T]
    clip: Callable[[T, Any, Any], T]
    detach: Callable[[T], T]
    matmul: Callable[[T, Any], T]
    make_complex: Callable[[T, T], T]

    astype: Callable[[T, Any], T]
    reinterpret: Callable[[T, Any], T]
    constant_int: Callable[[T, str], int]

    zeros: Callable[[Any, Any], T]
    reshape: Callable[[T, Any], T]
    permute: Callable[[T, Any], T]
    broadcast_to: Callable[[T, Any], T]
    index: Callable[[T, Any], T]
    member: Callable[[T, str], T | None]
    component: Callable[[T, Any], T]

    sum: Reduction[T]
    prod: Reduction[T]
    mean: Reduction[T]
    min: Reduction[T]
    max: Reduction[T]
    any: Reduction[T]
    all: Reduction[T]
    argmin: IndexReduction[T]
    argmax: IndexReduction[T]
    cumsum: Callable[[T, int | None], T]
    cumprod: Callable[[T, int | None], T]
