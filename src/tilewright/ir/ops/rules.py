"""The parts that type rules are made of."""

from tilewright.dtypes import DType, bool_
from tilewright.ir.core import Shape, Value


def are_scalars(dtype: DType, *values: Value) -> bool:
    return all(value.dtype is dtype and not value.shape for value in values)


def are_flags(*values: Value) -> bool:
    return are_scalars(bool_, *values)


def are_integers(*values: Value) -> bool:
    """Whether they are scalars of any integer type."""
    return all(value.dtype.is_integer and not value.shape for value in values)


def fit(shape: Shape, *values: Value) -> bool:
    """Whether each has this shape, or is a scalar that stands for all its elements."""
    return all(value.shape in ((), shape) for value in values)


def is_mask(value: Value, shape: Shape) -> bool:
    return value.dtype is bool_ and fit(shape, value)


def multiply_as_they_are(left: Value, right: Value) -> bool:
    """Whether a product's operands have one type, or each a type of float8."""
    return left.dtype is right.dtype or all(x.dtype.is_float and x.dtype.size == 1 for x in (left, right))
