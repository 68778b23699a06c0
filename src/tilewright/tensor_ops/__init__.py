"""What the methods and operators of `Tensor` do, written as kernels in the public language."""
