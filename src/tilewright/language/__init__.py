"""What a kernel can call. These functions run while a kernel is compiled, and append IR for it."""

# `tile` and the modules that its methods use need each other, and can be loaded only from this end.
from tilewright.language import tile

__all__ = ["tile"]
