"""Norms, a loss, quantisation and an optimiser, whose speed memory sets."""
