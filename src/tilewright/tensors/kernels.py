"""The interface through which a tensor's methods launch kernels.

Tensors know nothing of the compiler. `tensor_ops.methods` implements this, and `tilewright/__init__.py` joins the two.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from tilewright.axes import Axes
from tilewright.dtypes import DType
from tilewright.runtime.device import Device

T = TypeVar("T")
Operator = Callable[[Any, Any], Any]


class TensorKernels(Protocol[T]):
    """`T` is the class of tensors. The operators return NotImplemented for an operand that they do not know."""

    def apply(self, function: Callable[..., Any], /, *operands: Any) -> T:
        """Apply `function` to each element of some tensors and numbers."""

    def binary(self, function: Operator, a: Any, b: Any, /) -> T:
        """`a op b`, where either is a tensor."""

    def update(self, function: Operator, target: T, other: Any, /) -> T:
        """`target op= other`."""

    def matmul(self, a: Any, b: Any, /) -> T: ...

    def matmul_in_place(self, target: T, other: Any, /) -> T: ...

    def conj(self, x: T, /) -> T: ...

    def clip(self, x: T, low: Any, high: Any, /) -> T: ...

    def reduce(self, name: str, x: T, axis: Axes, keepdims: bool, /) -> T:
        """Run the reduction whose method is called `name`."""

    def var(self, x: T, axis: Axes, /, *, ddof: float, keepdims: bool) -> T: ...

    def std(self, x: T, axis: Axes, /, *, ddof: float, keepdims: bool) -> T: ...

    def copy(self, x: T, /) -> T: ...

    def astype(self, x: T, dtype: DType, /) -> T: ...

    def assign(self, out: T, value: Any, /) -> None:
        """`out[...] = value`."""

    def read(self, x: T, key: Any, /) -> T:
        """`x[key]`, for a key with arrays of integers or bools."""

    def write(self, x: T, key: Any, value: Any, /) -> None:
        """`x[key] = value`, likewise."""

    def moved_to(self, x: T, device: Device, /) -> T:
        """Copy `x` to another device."""

    def checked_offsets(self, offsets: Any, /) -> T:
        """Copy the offsets of `tw.segments`."""

    def piece_table(
        self, splits: Any, length: int, size: int | None, is_padded: bool, device: str, beside: Any, name: str = "", /
    ) -> T:
        """Make the table that locates the pieces of a partition with `splits`, on the stream of the array `beside`."""

    def row_table(self, rows: Any, limit: int, device: str | None, beside: Any, /) -> T:
        """Make the table that locates the rows of a partition with `rows`, likewise."""
