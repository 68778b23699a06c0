"""The built-in element types, under their public names. Type checkers read named_types.pyi instead."""

from tilewright.dtypes.element import NAMED

globals().update(NAMED)
