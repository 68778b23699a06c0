"""What NumPy, the array API standard and pickle ask of a tensor."""

from typing import Any

from tilewright.tensors.reading import Reading


class Protocols(Reading):
    __slots__ = ()

    def __reduce__(self) -> Any:
        raise TypeError("a tensor cannot be pickled; save its .numpy() instead")
