"""What the methods and operators of `Tensor` do, written as kernels in the public language."""

# Importing these fills the table that `Tensor`'s methods use.
from tilewright.tensor_ops import copying, elementwise, products, reductions, splits

__all__ = ["copying", "elementwise", "products", "reductions", "splits"]
