"""Linear attention and state-space models."""
