"""A tensor's arithmetic. Each method goes through one table, which `tilewright.tensor_ops` fills with kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilewright.language import functions
from tilewright.language.dispatch import OnHost
from tilewright.language.tile import Axes

if TYPE_CHECKING:
    from tilewright.tensors.tensor import Tensor

OPERATIONS: dict[str, Callable[..., Any]] = {}
Binary = Callable[[Any, Any], "Tensor"]


def _binary(function: Callable[[Any, Any], Any]) -> Binary:
    return lambda self, other: OPERATIONS["operator"](function, self, other)


def _operators(function: Callable[[Any, Any], Any]) -> tuple[Binary, Binary, Binary]:
    """The plain, the reflected and the in-place form."""
    return (
        _binary(function),
        lambda self, other: OPERATIONS["operator"](function, other, self),
        lambda self, other: OPERATIONS["update"](function, self, other),
    )


def _reduction(name: str, doc: str) -> Callable[..., Tensor]:
    def method(self: Tensor, axis: Axes = None, *, keepdims: bool = False, **of_numpy: Any) -> Tensor:
        # NumPy's own functions call a method of their name, with the options that were not given as None, and give
        # NumPy's values.
        if unknown := [key for key, value in of_numpy.items() if value is not None or key not in ("dtype", "out")]:
            advice = "convert with astype, assign the result, or call NumPy on .numpy()"
            raise TypeError(f"a tensor's {name} takes only `axis` and `keepdims`, not `{unknown[0]}`; {advice}")
        result = OPERATIONS["reduce"](name, self, axis, keepdims)
        return result.numpy()[()] if of_numpy else result

    method.__name__, method.__doc__ = name, doc
    return method


class Arithmetic(OnHost):
    __slots__ = ()
    __array_priority__ = 1000  # so that `array + tensor` comes here too
    __hash__ = object.__hash__

    @staticmethod
    def _map(function: Callable[..., Any], *operands: Any) -> Any:
        return OPERATIONS["map"](function, *operands)

    __add__, __radd__, __iadd__ = _operators(operator.add)
    __sub__, __rsub__, __isub__ = _operators(operator.sub)
    __mul__, __rmul__, __imul__ = _operators(operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__, __imod__ = _operators(operator.mod)
    __pow__, __rpow__, __ipow__ = _operators(operator.pow)
    __and__, __rand__, __iand__ = _operators(operator.and_)
    __or__, __ror__, __ior__ = _operators(operator.or_)
    __xor__, __rxor__, __ixor__ = _operators(operator.xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _operators(operator.rshift)
    __lt__, __le__, __gt__, __ge__ = map(_binary, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__: Any = _binary(operator.eq)
    __ne__: Any = _binary(operator.ne)

    def __neg__(self) -> Tensor:
        return self._map(operator.neg, self)

    def __pos__(self) -> Tensor:
        return self._map(operator.pos, self)

    def __abs__(self) -> Tensor:
        return self._map(operator.abs, self)

    def __invert__(self) -> Tensor:
        return self._map(operator.invert, self)

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __matmul__(self, other: Any) -> Tensor:
        return OPERATIONS["matmul"](self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return OPERATIONS["matmul"](other, self)

    def __imatmul__(self, other: Any) -> Tensor:
        return OPERATIONS["matmul_in_place"](self, other)

    def conj(self) -> Tensor:
        """The complex conjugate."""
        return OPERATIONS["conj"](self)

    def clip(self, low: Any = None, high: Any = None) -> Tensor:
        """Each element raised to `low`, and then lowered to `high`."""
        return functions.clip(self, low, high)

    sum = _reduction("sum", "The sum along `axis`. Floats keep their type, and narrow integers give int32.")
    prod = _reduction("prod", "The product along `axis`. Floats keep their type, and narrow integers give int32.")
    mean = _reduction("mean", "The mean along `axis`. Integers give float32.")
    min = _reduction("min", "The least element along `axis`, or NaN if there is one.")
    max = _reduction("max", "The greatest element along `axis`, or NaN if there is one.")
    any = _reduction("any", "Whether any element along `axis` is true.")
    all = _reduction("all", "Whether every element along `axis` is true.")
    argmin = _reduction("argmin", "The position of the first NaN, or else of the first least element.")
    argmax = _reduction("argmax", "The position of the first NaN, or else of the first greatest element.")
