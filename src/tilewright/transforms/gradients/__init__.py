"""Reverse-mode differentiation, from a kernel's tile IR to the tile IR of its backward pass. Start at `derivative`."""
