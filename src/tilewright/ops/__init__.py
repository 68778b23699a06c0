"""Operations on whole tensors, written as kernels in the public language."""

# Importing these fills the table that `Tensor`'s methods use.
from tilewright.ops import copying, elementwise, products, reductions

__all__ = ["copying", "elementwise", "products", "reductions"]
