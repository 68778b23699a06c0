"""Attention over batches, packed sequences and pages, its gradient, and the writing of its cache."""
