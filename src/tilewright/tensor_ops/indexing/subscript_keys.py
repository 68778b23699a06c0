"""Reads a subscript that has arrays in it, by NumPy's rules."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.runtime.device import Device
from tilewright.tensor_ops.indexing import compaction
from tilewright.tensors import foreign, transfer, views
from tilewright.tensors.geometry import Shape
from tilewright.tensors.tensor import Tensor

_INDICES = "a tensor is indexed by integers, slices, None, ... and arrays of integers or bools"


class Index(NamedTuple):
    """An array of integers or a mask, which is a tensor or a NumPy array."""

    array: Any
    axis: int  # the first that it indexes, as the user counts them
    view_axis: int  # the same in `Key.view`

    @property
    def is_mask(self) -> bool:
        return _is_mask(self.array)


class Key(NamedTuple):
    """What is left of a subscript once its integers, slices and Nones have made `view`."""

    view: Tensor
    indices: list[Index]
    place: int  # of the indices' axes in the result


def parse(x: Tensor, key: Any) -> Key:
    device = x._geometry.device
    entries = [_entry(entry, device) for entry in (key if isinstance(key, tuple) else (key,))]
    if len(entries) == 1 and isinstance(entries[0], Tensor) and x.ndim and not _is_mask(entries[0]):
        return Key(x, [Index(entries[0], 0, 0)], 0)  # the usual case, sooner
    spare = x.ndim - sum(map(_axes_taken, entries))
    if spare < 0:
        raise IndexError(f"too many indices: {x.ndim - spare} for {x.ndim} axes")
    if sum(entry is ... for entry in entries) > 1:
        raise IndexError("only one `...` is allowed")
    basic: list[Any] = []
    indices: list[Index] = []
    axis = view_axis = 0
    for entry in entries:
        taken = spare if entry is ... else _axes_taken(entry)
        kept: list[Any] = [entry]
        if entry is ...:
            kept = [slice(None)] * spare
        elif isinstance(entry, Tensor | np.ndarray):
            kept = [slice(None)] * taken
            if _is_mask(entry):
                _require_mask_fits(entry.shape, x.shape, axis)
                kept = [slice(size) for size in entry.shape]
                if not entry.ndim:  # it chooses from a new axis of length 1
                    entry, kept = entry[None], [None]
            indices.append(Index(entry, axis, view_axis))
        basic += kept
        axis += taken
        view_axis += 0 if isinstance(entry, int) else len(kept)
    view = x._view(*views.index(x._geometry, tuple(basic)))
    view._handle = None
    # Beside an array, an integer counts as one too.
    arrays = [i for i, entry in enumerate(entries) if isinstance(entry, Tensor | np.ndarray | int)]
    are_adjacent = arrays[-1] - arrays[0] == len(arrays) - 1
    return Key(view, indices, indices[0].view_axis if indices and are_adjacent else 0)


def integer_indices(indices: list[Index], device: Device) -> list[Index]:
    """Replace each mask with the positions of its true elements along each of its axes."""
    found = []
    for index in indices:
        if index.is_mask:
            arrays = compaction.nonzero(on_device(index.array, device))
            found += [Index(array, index.axis + i, index.view_axis + i) for i, array in enumerate(arrays)]
        else:
            found.append(index)
    return found


def on_device(array: Any, device: Device) -> Tensor:
    return array if isinstance(array, Tensor) else transfer.tensor_of(array, None, device)


def index_array(given: Any, device: Device) -> Any:
    """Convert an index to a tensor on `device`, or to a NumPy array, of integers or bools."""
    if foreign.is_array(given) and not isinstance(given, np.ndarray):
        array = given if isinstance(given, Tensor) else foreign.from_dlpack(given)
        if array._geometry.device is not device:
            raise ValueError(f"an index is on {array.device}, and the tensor on {device}; move one with .to(device)")
        if array.dtype.kind not in ("int", "uint", "bool"):
            raise TypeError(f"{_INDICES}, not by an array of {array.dtype}")
        return array
    host = np.asarray(given)
    if not isinstance(given, np.ndarray) and not host.size:
        return host.astype(np.int64)
    if host.dtype.kind not in "iub":
        items = [] if isinstance(given, np.ndarray) else np.array(given, object).ravel().tolist()
        if items and all(type(item) is int for item in items):  # too large for any type, and so for any axis
            return np.array(given, object)
        what = f"an array of {host.dtype}" if host.ndim or isinstance(given, np.ndarray) else type(given).__name__
        raise TypeError(f"{_INDICES}, not by {what}")
    return host


def _entry(entry: Any, device: Device) -> Any:
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    if hasattr(entry, "__index__") and not isinstance(entry, bool | np.bool_) and not foreign.is_array(entry):
        return operator.index(entry)
    return index_array(entry, device)


def _is_mask(array: Any) -> bool:
    return array.dtype is dtypes.bool_ if isinstance(array, Tensor) else array.dtype.kind == "b"


def _axes_taken(entry: Any) -> int:
    if entry is None or entry is ...:
        return 0
    return entry.ndim if isinstance(entry, Tensor | np.ndarray) and _is_mask(entry) else 1


def _require_mask_fits(mask: Shape, shape: Shape, first: int) -> None:
    for axis, size in enumerate(mask, first):
        if size not in (shape[axis], 0):  # NumPy and the array API let an empty axis match any
            raise IndexError(f"a mask of shape {mask} does not match axis {axis}, which has size {shape[axis]}")
