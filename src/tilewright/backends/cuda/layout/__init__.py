"""Gives each tile a layout, and moves elements between threads. `ir.layout` has the algebra."""
