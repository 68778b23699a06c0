"""Proves that the threads of a block neither race nor diverge at a barrier."""
