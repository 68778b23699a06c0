"""Where things lie in global and shared memory, and the instructions that move them."""
