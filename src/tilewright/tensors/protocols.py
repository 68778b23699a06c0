"""What NumPy, the array API standard and pickle ask of a tensor."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any, Self

from tilewright import pickling
from tilewright.runtime.streams import Stream
from tilewright.tensors import numpy_functions
from tilewright.tensors.reading import Reading

_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")


class Protocols(Reading):
    __slots__ = ()

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in _API_VERSIONS:
            raise ValueError(f"array API version {api_version!r} is not one of {', '.join(_API_VERSIONS)}")
        return importlib.import_module("tilewright.array_api")  # it builds on tensors, and is loaded on first use

    @property
    def mT(self) -> Self:
        """The view with its last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"a matrix transpose needs at least two axes, and this tensor has shape {self.shape}")
        return self.permute(*range(self.ndim - 2), -1, -2)  # type: ignore[attr-defined]

    def to_device(self, device: Any, /, *, stream: Stream | None = None) -> Self:
        """`to(device)`, under the array API standard's name, with `stream` current if it is given."""
        if stream is not None and not isinstance(stream, Stream):
            raise TypeError(f"`stream` must be a tw.Stream or None, not {type(stream).__name__}")
        with stream or contextlib.nullcontext():
            return self.to(device)

    # There is no `__array_ufunc__`, because it could not tell `array + tensor` from `np.add(array, tensor)`.
    def __array_function__(
        self, function: Callable[..., Any], types: Collection[type], args: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        return numpy_functions.call(function, types, args, options)

    def __reduce__(self) -> Any:
        """A stored format: the call `tw.tensor(array, dtype, device)`."""
        return pickling.public("tensor", self.numpy(), self.dtype, self.device).__reduce__()
