"""Operations on whole tensors, written as kernels in the public language."""
