"""Attention and its gradients. A batch is (batch, heads, length, size), or packed as (tokens, heads, size)."""
