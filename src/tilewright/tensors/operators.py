"""A tensor's operators and reductions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Self

from tilewright.axes import Axes
from tilewright.tensors.base import TensorBase


class Arithmetic(TensorBase):
    """Each operator calls its kernel directly, because one more Python frame would show in the time of `x + y`."""

    __slots__ = ()
    __array_priority__ = 1000  # so that `array + tensor` comes here too
    __hash__ = object.__hash__

    def _map(self, function: Callable[..., Any], *operands: Any) -> Self:
        return self._kernels.apply(function, *operands)

    def _call(self, name: str, *args: Any) -> Any:
        return getattr(self._kernels, name)(*args)

    def __add__(self, other: Any) -> Self:
        return self._kernels.binary(operator.add, self, other)

    def __radd__(self, other: Any) -> Self:
        return self._kernels.binary(operator.add, other, self)

    def __iadd__(self, other: Any) -> Self:
        return self._kernels.update(operator.add, self, other)

    def __sub__(self, other: Any) -> Self:
        return self._kernels.binary(operator.sub, self, other)

    def __rsub__(self, other: Any) -> Self:
        return self._kernels.binary(operator.sub, other, self)

    def __isub__(self, other: Any) -> Self:
        return self._kernels.update(operator.sub, self, other)

    def __mul__(self, other: Any) -> Self:
        return self._kernels.binary(operator.mul, self, other)

    def __rmul__(self, other: Any) -> Self:
        return self._kernels.binary(operator.mul, other, self)

    def __imul__(self, other: Any) -> Self:
        return self._kernels.update(operator.mul, self, other)

    def __truediv__(self, other: Any) -> Self:
        return self._kernels.binary(operator.truediv, self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self._kernels.binary(operator.truediv, other, self)

    def __itruediv__(self, other: Any) -> Self:
        return self._kernels.update(operator.truediv, self, other)

    def __floordiv__(self, other: Any) -> Self:
        return self._kernels.binary(operator.floordiv, self, other)

    def __rfloordiv__(self, other: Any) -> Self:
        return self._kernels.binary(operator.floordiv, other, self)

    def __ifloordiv__(self, other: Any) -> Self:
        return self._kernels.update(operator.floordiv, self, other)

    def __mod__(self, other: Any) -> Self:
        return self._kernels.binary(operator.mod, self, other)

    def __rmod__(self, other: Any) -> Self:
        return self._kernels.binary(operator.mod, other, self)

    def __imod__(self, other: Any) -> Self:
        return self._kernels.update(operator.mod, self, other)

    def __pow__(self, other: Any) -> Self:
        return self._kernels.binary(operator.pow, self, other)

    def __rpow__(self, other: Any) -> Self:
        return self._kernels.binary(operator.pow, other, self)

    def __ipow__(self, other: Any) -> Self:
        return self._kernels.update(operator.pow, self, other)

    def __and__(self, other: Any) -> Self:
        return self._kernels.binary(operator.and_, self, other)

    def __rand__(self, other: Any) -> Self:
        return self._kernels.binary(operator.and_, other, self)

    def __iand__(self, other: Any) -> Self:
        return self._kernels.update(operator.and_, self, other)

    def __or__(self, other: Any) -> Self:
        return self._kernels.binary(operator.or_, self, other)

    def __ror__(self, other: Any) -> Self:
        return self._kernels.binary(operator.or_, other, self)

    def __ior__(self, other: Any) -> Self:
        return self._kernels.update(operator.or_, self, other)

    def __xor__(self, other: Any) -> Self:
        return self._kernels.binary(operator.xor, self, other)

    def __rxor__(self, other: Any) -> Self:
        return self._kernels.binary(operator.xor, other, self)

    def __ixor__(self, other: Any) -> Self:
        return self._kernels.update(operator.xor, self, other)

    def __lshift__(self, other: Any) -> Self:
        return self._kernels.binary(operator.lshift, self, other)

    def __rlshift__(self, other: Any) -> Self:
        return self._kernels.binary(operator.lshift, other, self)

    def __ilshift__(self, other: Any) -> Self:
        return self._kernels.update(operator.lshift, self, other)

    def __rshift__(self, other: Any) -> Self:
        return self._kernels.binary(operator.rshift, self, other)

    def __rrshift__(self, other: Any) -> Self:
        return self._kernels.binary(operator.rshift, other, self)

    def __irshift__(self, other: Any) -> Self:
        return self._kernels.update(operator.rshift, self, other)

    def __lt__(self, other: Any) -> Self:
        return self._kernels.binary(operator.lt, self, other)

    def __le__(self, other: Any) -> Self:
        return self._kernels.binary(operator.le, self, other)

    def __gt__(self, other: Any) -> Self:
        return self._kernels.binary(operator.gt, self, other)

    def __ge__(self, other: Any) -> Self:
        return self._kernels.binary(operator.ge, self, other)

    def __eq__(self, other: Any) -> Any:
        return self._kernels.binary(operator.eq, self, other)

    def __ne__(self, other: Any) -> Any:
        return self._kernels.binary(operator.ne, self, other)

    def __matmul__(self, other: Any) -> Self:
        return self._kernels.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Self:
        return self._kernels.matmul(other, self)

    def __imatmul__(self, other: Any) -> Self:
        return self._kernels.matmul_in_place(self, other)

    def __neg__(self) -> Self:
        return self._kernels.apply(operator.neg, self)

    def __pos__(self) -> Self:
        return self._kernels.apply(operator.pos, self)

    def __abs__(self) -> Self:
        return self._kernels.apply(operator.abs, self)

    def __invert__(self) -> Self:
        return self._kernels.apply(operator.invert, self)

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    def conj(self) -> Self:
        """The complex conjugate."""
        return self._kernels.conj(self)

    conjugate = conj

    def clip(self, low: Any = None, high: Any = None) -> Self:
        """Each element raised to `low`, and then lowered to `high`."""
        return self._kernels.clip(self, low, high)

    def sum(self, axis: Axes = None, *, keepdims: bool = False, **of_numpy: Any) -> Self:
        """The sum along `axis`. Floats keep their type, and narrow integers give int32."""
        return self._reduce("sum", axis, keepdims, of_numpy)

    def prod(self, axis: Axes = None, *, keepdims: bool = False, **of_numpy: Any) -> Self:
        """The product along `axis`. Floats keep their type, and narrow integers give int32."""
        return self._reduce("prod", axis, keepdims, of_numpy)

    def mean(self, axis: Axes = None, *, keepdims: bool = False, **of_numpy: Any) -> Self:
        """The mean along `axis`. Integers give float32."""
        return self._reduce("mean", axis, keepdims, of_numpy)

    def min(self, axis: Axes = None, *, keepdims: bool = False, **of_numpy: Any) -> Self:
        """The least element along `axis`, or NaN if there is one."""
        return self._reduce("min", axis, keepdims, of_numpy)

    def max(self, axis: Axes = None, *, keepdims: bool = False, **of_numpy: Any) -> Self:
        """The greatest element along `axis`, or NaN if there is one."""
        return self._reduce("max", axis, keepdims, of_numpy)

    def any(self, axis: Axes = None, *, keepdims: bool = False, **of_numpy: Any) -> Self:
        """Whether any element along `axis` is true."""
        return self._reduce("any", axis, keepdims, of_numpy)

    def all(self, axis: Axes = None, *, keepdims: bool = False, **of_numpy: Any) -> Self:
        """Whether every element along `axis` is true."""
        return self._reduce("all", axis, keepdims, of_numpy)

    def argmin(self, axis: Axes = None, *, keepdims: bool = False, **of_numpy: Any) -> Self:
        """The position of the first NaN, or else of the first least element."""
        return self._reduce("argmin", axis, keepdims, of_numpy)

    def argmax(self, axis: Axes = None, *, keepdims: bool = False, **of_numpy: Any) -> Self:
        """The position of the first NaN, or else of the first greatest element."""
        return self._reduce("argmax", axis, keepdims, of_numpy)

    def var(self, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Self:
        """`tw.var` of this tensor."""
        return self._kernels.var(self, axis, ddof=ddof, keepdims=keepdims)

    def std(self, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Self:
        """`tw.std` of this tensor."""
        return self._kernels.std(self, axis, ddof=ddof, keepdims=keepdims)

    def cumsum(self, axis: int | None = None) -> Self:
        """Running sums along `axis`, or of all elements in row-major order."""
        return self._call("cumsum", self, axis)

    def cumprod(self, axis: int | None = None) -> Self:
        """Running products along `axis`, or of all elements in row-major order."""
        return self._call("cumprod", self, axis)

    def _reduce(self, name: str, axis: Axes, keepdims: bool, of_numpy: dict[str, Any]) -> Any:
        """Code that is written for NumPy's arrays may pass `dtype=None` or `out=None`, and expects a NumPy value."""
        for key, value in of_numpy.items():
            if value is not None or key not in ("dtype", "out"):
                advice = "convert with astype, assign the result, or call NumPy on .numpy()"
                raise TypeError(f"a tensor's {name} takes only `axis` and `keepdims`, not `{key}`; {advice}")
        result = self._kernels.reduce(name, self, axis, keepdims)
        return result.numpy()[()] if of_numpy else result
