"""Composite element types."""

from tilewright.dtypes.composites import array, atomic, struct, tuple, vector

__all__ = ["array", "atomic", "struct", "tuple", "vector"]
