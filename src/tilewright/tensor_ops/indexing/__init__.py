"""Subscripts by arrays, compaction and searching."""
