"""Sorts, top-k and `unique`."""
