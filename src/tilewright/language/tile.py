"""The value that kernels compute with."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright import dtypes, wording
from tilewright.axes import Axes
from tilewright.dtypes import DType
from tilewright.errors import CompileError
from tilewright.ir.core import Value
from tilewright.language import trace
from tilewright.language.semantics import Semantics

# In a kernel a number's variable may go on to hold a tile, and a struct's fields are attributes.
if TYPE_CHECKING:
    _Lenient: Any
else:
    _Lenient = object


def _semantics() -> Semantics[Tile]:
    return trace.current().semantics


def _operator(name: str) -> Callable[[Tile, Any], Tile]:
    def apply(self: Tile, other: Any) -> Tile:
        return _semantics().elementwise(name, self, other)

    return apply


def _reflected(name: str) -> Callable[[Tile, Any], Tile]:
    def apply(self: Tile, other: Any) -> Tile:
        return _semantics().elementwise(name, other, self)

    return apply


class Tile(_Lenient):
    """An immutable array whose sizes are compile-time constants. A run-time scalar is a tile of shape `()`."""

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
        return self._leaves[1] if is_complex else _semantics().zeros(self.shape, self.dtype)

    def conj(self) -> Tile:
        """The complex conjugate."""
        return _semantics().make_complex(self.real, -self.imag) if self.dtype.kind == "complex" else self.real

    conjugate = conj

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
        return _semantics().permute(self, tuple(reversed(range(self.ndim))))

    def astype(self, dtype: Any) -> Tile:
        """Convert. Floats round to nearest even; float to integer truncates, saturates and maps NaN to 0."""
        return _semantics().astype(self, dtype)

    def reinterpret(self, dtype: Any) -> Tile:
        """The same bits, as another type of the same size."""
        return _semantics().reinterpret(self, dtype)

    def detach(self) -> Tile:
        """The same values, through which a derived backward pass sends no gradient."""
        return _semantics().detach(self)

    def reshape(self, *shape: Any) -> Tile:
        """`tw.reshape` of this tile."""
        return _semantics().reshape(self, shape[0] if len(shape) == 1 else shape)

    def permute(self, *order: Any) -> Tile:
        """`tw.permute` of this tile."""
        return _semantics().permute(self, order[0] if len(order) == 1 else order)

    def transpose(self, *order: Any) -> Tile:
        """`permute`, or with no order `T`."""
        return self.permute(*order) if order else self.T

    def broadcast_to(self, shape: Any) -> Tile:
        """`tw.broadcast_to` of this tile."""
        return _semantics().broadcast_to(self, shape)

    def clip(self, low: Any = None, high: Any = None) -> Tile:
        """`tw.clip` of this tile."""
        return _semantics().clip(self, low, high)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        """`tw.sum` of this tile."""
        return _semantics().sum(self, axis, keepdims=keepdims)

    def prod(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        """`tw.prod` of this tile."""
        return _semantics().prod(self, axis, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        """`tw.mean` of this tile."""
        return _semantics().mean(self, axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        """`tw.min` of this tile."""
        return _semantics().min(self, axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        """`tw.max` of this tile."""
        return _semantics().max(self, axis, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        """`tw.any` of this tile."""
        return _semantics().any(self, axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tile:
        """`tw.all` of this tile."""
        return _semantics().all(self, axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tile:
        """`tw.argmin` of this tile."""
        return _semantics().argmin(self, axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tile:
        """`tw.argmax` of this tile."""
        return _semantics().argmax(self, axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None) -> Tile:
        """`tw.cumsum` of this tile."""
        return _semantics().cumsum(self, axis)

    def cumprod(self, axis: int | None = None) -> Tile:
        """`tw.cumprod` of this tile."""
        return _semantics().cumprod(self, axis)

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _operator("mod"), _reflected("mod")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")
    __and__, __rand__ = _operator("and"), _reflected("and")
    __or__, __ror__ = _operator("or"), _reflected("or")
    __xor__, __rxor__ = _operator("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _operator("shl"), _reflected("shl")
    __rshift__, __rrshift__ = _operator("shr"), _reflected("shr")
    __lt__, __gt__ = _operator("lt"), _reflected("lt")
    __le__, __ge__ = _operator("le"), _reflected("le")
    __eq__: Any = _operator("eq")
    __ne__: Any = _operator("ne")

    def __neg__(self) -> Tile:
        return _semantics().elementwise("neg", self)

    def __pos__(self) -> Tile:
        return self

    def __abs__(self) -> Tile:
        return _semantics().elementwise("abs", self)

    def __invert__(self) -> Tile:
        return _semantics().elementwise("not", self)

    def __matmul__(self, other: Tile) -> Tile:
        return _semantics().matmul(self, other)

    def __getitem__(self, key: Any) -> Tile:
        return _semantics().index(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise CompileError("a tile cannot be changed", "Make a new one, for example with tw.where(mask, new, old).")

    def __len__(self) -> int:
        if not self.shape:
            raise CompileError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tile]:
        return (self[i] for i in range(len(self)))

    def __index__(self) -> int:
        return _semantics().constant_int(self, "this integer")

    def __bool__(self) -> bool:
        if self._value.constant is None:
            raise CompileError("this needs a constant, but the value is known only at run time")
        return bool(self._value.constant)

    def __repr__(self) -> str:
        return f"{wording.a(self.dtype)} tile of shape {self.shape}" if self.shape else f"a run-time {self.dtype}"


class PythonInt(Tile):
    """A run-time int64 of a fused function, which takes the type of the other operand, as a literal does."""

    __slots__ = ("formula",)

    def __init__(self, value: Value, formula: Any) -> None:
        super().__init__(value)
        self.formula = formula  # how the host would compute it


class Composite(Tile):
    """A tile of complex numbers, structs, vectors, arrays or tuples, held as one real tile for each of their leaves."""

    __slots__ = ("_dtype", "_real_parts", "_shape")

    def __init__(self, dtype: DType, shape: tuple[int, ...], leaves: tuple[Tile, ...]) -> None:
        self._dtype, self._shape, self._real_parts = dtype, shape, leaves
        self._weak = False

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
        if (found := _semantics().member(self, name)) is None:
            raise AttributeError(f"{self!r} has no attribute `{name}`")
        return found

    @property
    def _is_sequence(self) -> bool:
        return self.dtype.kind in ("vector", "array", "tuple")

    def __getitem__(self, key: Any) -> Tile:
        if self._is_sequence and is_number(key):
            return _semantics().component(self, key)
        return super().__getitem__(key)

    def __len__(self) -> int:
        return len(list(self.dtype.parts)) if self._is_sequence else super().__len__()


def is_number(x: Any) -> bool:
    """Whether `x` is a tile, a Python number or a NumPy scalar."""
    return isinstance(x, (Tile, int, float, complex, np.generic)) and not isinstance(x, str)
