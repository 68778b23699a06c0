"""The error with which a simulator stops at a fault of the compiler's."""


class MachineError(Exception):
    """The code did what hardware would not forgive: a race, a deadlock, or a stray or misaligned access."""
