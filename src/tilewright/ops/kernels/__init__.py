"""The library's kernels, and the host functions that launch them."""
