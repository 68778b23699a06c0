"""The value that kernels compute with."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

from tilewright import dtypes
from tilewright.axes import Axes
from tilewright.dtypes import DType
from tilewright.errors import CompileError
from tilewright.ir.core import Value
from tilewright.language import trace
from tilewright.language.trace import Function

# In a kernel a number's variable may go on to hold a tile, and a struct's fields are attributes.
if TYPE_CHECKING:
    _Lenient: Any
else:
    _Lenient = object


def _operator(name: str, *, swapped: bool = False) -> Callable[[Tile, Any], Tile]:
    def apply(self: Tile, other: Any) -> Tile:
        return arithmetic.elementwise(name, *((other, self) if swapped else (self, other)))

    return apply


class Tile(_Lenient):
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
        return trace.floats() if self._weak else self._value.dtype

    @property
    def real(self) -> Tile:
        return self._leaves[0] if dtypes.require_numeric(self.dtype).kind == "complex" else self

    @property
    def imag(self) -> Tile:
        is_complex = dtypes.require_numeric(self.dtype).kind == "complex"
        return self._leaves[1] if is_complex else shapes.zeros(self.shape, self.dtype)

    def conj(self) -> Tile:
        """The complex conjugate."""
        return complex_math.make(self.real, -self.imag) if self.dtype.kind == "complex" else self.real

    @property
    def _leaves(self) -> tuple[Tile, ...]:
        return (self,)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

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
        """`tw.reshape` of this tile."""
        return shapes.reshape(self, shape[0] if len(shape) == 1 else shape)

    def permute(self, *order: Any) -> Tile:
        """`tw.permute` of this tile."""
        return shapes.permute(self, order[0] if len(order) == 1 else order)

    def transpose(self, *order: Any) -> Tile:
        """`permute`, or with no order `T`."""
        return self.permute(*order) if order else self.T

    def broadcast_to(self, shape: Any) -> Tile:
        """`tw.broadcast_to` of this tile."""
        return shapes.broadcast_to(self, shape)

    def clip(self, low: Any = None, high: Any = None) -> Tile:
        """`tw.clip` of this tile."""
        return functions.clip(self, low, high)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        """`tw.sum` of this tile."""
        return reductions.sum(self, axis, keepdims=keepdims)

    def prod(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        """`tw.prod` of this tile."""
        return reductions.prod(self, axis, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        """`tw.mean` of this tile."""
        return reductions.mean(self, axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        """`tw.min` of this tile."""
        return reductions.min(self, axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        """`tw.max` of this tile."""
        return reductions.max(self, axis, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        """`tw.any` of this tile."""
        return reductions.any(self, axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        """`tw.all` of this tile."""
        return reductions.all(self, axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tile:
        """`tw.argmin` of this tile."""
        return reductions.argmin(self, axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tile:
        """`tw.argmax` of this tile."""
        return reductions.argmax(self, axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None) -> Tile:
        """`tw.cumsum` of this tile."""
        return reductions.cumsum(self, axis)

    def cumprod(self, axis: int | None = None) -> Tile:
        """`tw.cumprod` of this tile."""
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
    __eq__: Any = _operator("eq")
    __ne__: Any = _operator("ne")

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


class Composite(Tile):
    """A tile of complex numbers, structs, vectors, arrays or tuples. One integer indexes the last three's elements."""

    __slots__ = ("_dtype", "_real_parts", "_shape")

    def __init__(self, dtype: DType, shape: tuple[int, ...], leaves: tuple[Tile, ...]) -> None:
        self._dtype, self._shape, self._real_parts, self._weak = dtype, shape, leaves, False

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def _leaves(self) -> tuple[Tile, ...]:
        return self._real_parts

    def __getattr__(self, name: str) -> Tile:
        if name == "_value":
            raise TypeError(f"expected a real number, not {self!r}")
        if (found := composite.member(self, name)) is None:
            raise AttributeError(f"{self!r} has no attribute `{name}`")
        return found

    @property
    def _is_sequence(self) -> bool:
        return self.dtype.kind in ("vector", "array", "tuple")

    def __getitem__(self, key: Any) -> Tile:
        return (
            composite.component(self, key) if self._is_sequence and operands.is_number(key) else shapes.index(self, key)
        )

    def __len__(self) -> int:
        return len(list(self.dtype.parts)) if self._is_sequence else super().__len__()


def leafwise(function: Function) -> Function:
    """Extend a function that only rearranges its first argument's elements to tiles whose elements have parts."""

    @functools.wraps(function)
    def rearrange(x: Any, *args: Any, **options: Any) -> Tile:
        x = operands.to_tile(x)
        if not isinstance(x, Composite):
            return function(x, *args, **options)
        leaves = tuple(function(leaf, *args, **options) for leaf in x._leaves)
        sample = leaves[0] if leaves else function(shapes.zeros(x.shape), *args, **options)
        return Composite(x.dtype, sample.shape, leaves)

    return cast(Function, rearrange)


# These modules make tiles, so they can be loaded only once the classes exist.
from tilewright.language import (  # noqa: E402
    arithmetic,
    complex_math,
    composite,
    functions,
    operands,
    products,
    reductions,
    shapes,
)
