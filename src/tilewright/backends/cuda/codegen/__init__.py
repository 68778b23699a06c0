"""From a thread program to CUDA C++, and from that to a cubin."""
