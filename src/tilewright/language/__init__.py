"""What a kernel can call. These functions run while a kernel is compiled, and append IR for it."""
