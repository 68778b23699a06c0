"""Passes from tile IR to tile IR, which know nothing of the target."""
