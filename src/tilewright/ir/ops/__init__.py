"""The operations, each a class with named operands, typed attributes, memory effects and a type rule."""
