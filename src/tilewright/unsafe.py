"""The only way round tilewright's safety checks. Each function says what its caller must guarantee."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import dtypes
from tilewright.language.unsafe import asm, unchecked
from tilewright.launch.external import ExternalKernel
from tilewright.launch.signature import ADAPTERS
from tilewright.runtime.devices import get_device
from tilewright.runtime.overlap import Strided
from tilewright.tensors import foreign
from tilewright.tensors.dlpack import Described
from tilewright.tensors.geometry import as_shape, integers, row_major_strides
from tilewright.tensors.partitions import Partition
from tilewright.tensors.tensor import Tensor

__all__ = ["asm", "from_pointer", "load_cuda", "register_argument", "unchecked"]


def from_pointer(
    ptr: int,
    shape: Any,
    dtype: Any,
    strides: Sequence[int] | None = None,
    device: Any = None,
    *,
    readonly: bool = False,
    owner: Any = None,
) -> Tensor:
    """Wrap memory that something else allocated as a tensor. `strides` are in elements, and row-major by default.

    You must guarantee that:

    - every element that the shape and strides reach is memory on `device`, and holds a valid `dtype`;
    - the memory stays allocated for as long as `owner` lives. `owner` is held until the last work on the tensor has
      ended and the last graph that uses it is gone. With no owner, keeping it that long is up to you;
    - earlier work on it has ended or is on the current stream, and nothing else writes it while our work uses it.
    """
    dtype = dtypes.storable(dtype)
    sizes = as_shape(shape)
    steps = row_major_strides(sizes) if strides is None else integers(strides, "a stride")
    if len(steps) != len(sizes):
        raise ValueError(f"shape {sizes} needs {len(sizes)} strides, not {steps}")
    if not 0 <= operator.index(ptr) < 2**63:
        raise ValueError(f"{ptr} is not an address")
    described = Described(Strided(operator.index(ptr), sizes, steps, dtype.size), dtype, readonly)
    return foreign.imported(get_device(device), described, (owner,))


def register_argument(type: type, adapter: Callable[[Any], Any]) -> None:
    """Let kernels take objects of `type` and its subclasses, as whatever `adapter(object)` gives.

    That is a tensor, a DLPack array, a partition or a number, and it is checked like any argument. You must guarantee
    that the adapter describes the object's true type, layout and extent, and that what it gives owns the memory.
    """
    if not inspect.isclass(type) or not callable(adapter):
        raise TypeError("register_argument takes a class and a function")
    if any(issubclass(known, type) for known in (Tensor, Partition, int, float, bool)):
        raise TypeError(f"kernels already take {type.__name__}")
    ADAPTERS[type] = adapter


def load_cuda(source_or_cubin: str | bytes, name: str) -> ExternalKernel:
    """Load an `extern "C" __global__` function, to launch as `kernel.using(grid=..., threads=...)(*args)`.

    A tensor is passed as the pointer to its first element, and counts as written unless it is read-only, as `share()`
    makes it. A Python `int` or `float` takes the parameter's size, and a NumPy scalar or record goes as its bytes.
    Launches are ordered, and recorded into graphs, like any other.

    You must guarantee that the arguments have the types that the function declares, that it touches only their
    elements, writes only valid values and no read-only tensor, and neither races, traps nor hangs.
    """
    return ExternalKernel(source_or_cubin, name)
