"""One typed SSA form with structured control flow, for tile kernels and for the thread programs they become."""
