"""Turns a Python function into IR, by running its syntax tree on constants and symbolic values."""
