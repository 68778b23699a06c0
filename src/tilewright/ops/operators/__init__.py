"""The public functions, and the declarations of their operators. See `declaration.Operator`."""
