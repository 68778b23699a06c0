"""Annotations for what one name gives on the host and in kernels. Type checkers read hints.pyi instead."""

from typing import Any

TileOrTensor = TileOrView = KernelArray = ConstantTable = Any
