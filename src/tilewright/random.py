"""Random numbers in kernels."""

from tilewright.language.random import bits, normal, uniform

__all__ = ["bits", "normal", "uniform"]
