"""The base class by which the language recognises a tensor. Neither package imports the other."""

from collections.abc import Callable
from typing import Any


class OnHost:
    """A value that lives outside kernels. Given one, a function such as `tw.exp` launches a kernel of its own."""

    __slots__ = ()

    def _map(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return a new tensor with `function` applied to each element of `operands`, of which this is one."""
        raise NotImplementedError

    def _call(self, name: str, *args: Any) -> Any:
        """Run the tensors' counterpart of the language's function `name`."""
        raise NotImplementedError
