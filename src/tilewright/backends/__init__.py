"""The back ends, which turn tile IR into code for one kind of processor."""
