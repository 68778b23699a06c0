"""`@`, `einsum` and `tensordot`, and the kernels that they choose among."""
