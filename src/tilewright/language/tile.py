"""The value that kernels compute with."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tilewright.dtypes import DType, float32
from tilewright.errors import CompileError
from tilewright.ir.core import Value

Axes = int | tuple[int, ...] | None


def _operator(name: str, *, swapped: bool = False) -> Callable[[Tile, Any], Tile]:
    def apply(self: Tile, other: Any) -> Tile:
        return arithmetic.elementwise(name, *((other, self) if swapped else (self, other)))

    return apply


class Tile:
    """An immutable array whose sizes are compile-time powers of two. A run-time scalar is a tile of shape `()`."""

    __slots__ = ("_value", "_weak")
    __array_ufunc__ = None

    def __init__(self, value: Value, *, weak: bool = False) -> None:
        # A weak scalar is a run-time Python float: it holds 64 bits, and takes the type of what it meets.
        self._value, self._weak = value, weak

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return float32 if self._weak else self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._value.size

    @property
    def T(self) -> Tile:
        """The tile with its axes reversed."""
        return shapes.permute(self, tuple(reversed(range(self.ndim))))

    def astype(self, dtype: Any) -> Tile:
        """Convert. Floats round to nearest even; float to integer truncates, saturates and maps NaN to 0."""
        return arithmetic.astype(self, dtype)

    def reinterpret(self, dtype: Any) -> Tile:
        """The same bits, as another type of the same size."""
        return arithmetic.reinterpret(self, dtype)

    def reshape(self, *shape: Any) -> Tile:
        return shapes.reshape(self, shape[0] if len(shape) == 1 else shape)

    def permute(self, *order: Any) -> Tile:
        return shapes.permute(self, order[0] if len(order) == 1 else order)

    def transpose(self, *order: Any) -> Tile:
        return self.permute(*order) if order else self.T

    def broadcast_to(self, shape: Any) -> Tile:
        return shapes.broadcast_to(self, shape)

    def clip(self, low: Any = None, high: Any = None) -> Tile:
        return functions.clip(self, low, high)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return reductions.sum(self, axis, keepdims=keepdims)

    def prod(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return reductions.prod(self, axis, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return reductions.mean(self, axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return reductions.min(self, axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return reductions.max(self, axis, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return reductions.any(self, axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        return reductions.all(self, axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tile:
        return reductions.argmin(self, axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tile:
        return reductions.argmax(self, axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None) -> Tile:
        return reductions.cumsum(self, axis)

    def cumprod(self, axis: int | None = None) -> Tile:
        return reductions.cumprod(self, axis)

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swapped=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swapped=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swapped=True)
    __and__, __rand__ = _operator("and"), _operator("and", swapped=True)
    __or__, __ror__ = _operator("or"), _operator("or", swapped=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swapped=True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", swapped=True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __neg__(self) -> Tile:
        return arithmetic.elementwise("neg", self)

    def __pos__(self) -> Tile:
        return self

    def __abs__(self) -> Tile:
        return arithmetic.elementwise("abs", self)

    def __invert__(self) -> Tile:
        return arithmetic.elementwise("not", self)

    def __matmul__(self, other: Tile) -> Tile:
        return products.matmul(self, other)

    def __getitem__(self, key: Any) -> Tile:
        return shapes.index(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise CompileError("a tile cannot be changed", "Make a new one, for example with tw.where(mask, new, old).")

    def __len__(self) -> int:
        if not self.shape:
            raise CompileError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tile]:
        return (self[i] for i in range(len(self)))

    def __index__(self) -> int:
        return operands.constant_int(self, "this integer")

    def __bool__(self) -> bool:
        if self._value.constant is None:
            raise CompileError("this needs a constant, but the value is known only at run time")
        return bool(self._value.constant)

    def __repr__(self) -> str:
        return f"a {self.dtype} tile of shape {self.shape}" if self.shape else f"a run-time {self.dtype}"


# These modules make tiles, so they can be loaded only once the class exists.
from tilewright.language import arithmetic, functions, operands, products, reductions, shapes  # noqa: E402
