"""Makes cheap the checks that a thread kernel must make in its loops. `cheapen` is the pass."""
