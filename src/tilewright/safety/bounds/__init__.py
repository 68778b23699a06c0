"""Proves that indices are in bounds, for all arguments or for those of one launch."""
