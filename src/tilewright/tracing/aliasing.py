"""Keeps a launch's ownership rule in a graph.

A compiler may hand a launch a copy of what it writes, and then the launch cannot see that its arguments overlapped.
So the graph says where the original views lay, and that is tested before each launch. A view is
`[name, is written, tensor]`, or `[name, is written, item size, offset, shape, strides]` within one storage.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tilewright.errors import OwnershipError
from tilewright.runtime.overlap import Strided
from tilewright.tracing.tracer import Tracer

_ANY_ADDRESS = 1 << 20


def storage_of(tensor: Any) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def views_to_keep_apart(tracer: Tracer, tensors: dict[str, tuple[Any, bool]]) -> list[list[Any]]:
    """Group the arguments that may overlap when the graph runs. `tensors` also says whether each is written."""
    by_storage: dict[Any, list[Any]] = defaultdict(list)
    for name, (tensor, is_written) in tensors.items():
        # PyTorch does not trace again when a graph's inputs come to overlap, so they count as one storage.
        by_storage[None if tracer.is_input(tensor) else storage_of(tensor)].append((name, is_written, tensor))
    groups = []
    for storage, views in by_storage.items():
        if len(views) < 2 or not any(is_written for _, is_written, _ in views):
            continue
        if storage is not None and not tracer.may_be_saved:  # Inductor may compute each view in a buffer of its own
            views = [(name, is_written, *_place_of(tracer, tensor)) for name, is_written, tensor in views]
        groups.append(views)
    return groups


def _place_of(tracer: Tracer, tensor: Any) -> tuple[Any, ...]:
    def in_graph(number: Any, query: Any, *axis: int) -> Any:
        return number if isinstance(number, int) else tracer.apply(query, tensor, *axis)

    aten = torch.ops.aten
    offset = in_graph(tensor.storage_offset(), aten.sym_storage_offset.default)
    shape = [in_graph(size, aten.sym_size.int, axis) for axis, size in enumerate(tensor.shape)]
    strides = [in_graph(stride, aten.sym_stride.int, axis) for axis, stride in enumerate(tensor.stride())]
    return tensor.element_size(), offset, shape, strides


@functools.lru_cache(maxsize=1024)
def require_places_apart(views: tuple[Any, ...]) -> None:
    _require_apart(
        (name, is_written, Strided(_ANY_ADDRESS + offset * size, shape, strides, size))
        for name, is_written, size, offset, shape, strides in views
    )


def require_tensors_apart(views: tuple[Any, ...]) -> None:
    _require_apart(
        (name, is_written, Strided(x.data_ptr(), tuple(x.shape), x.stride(), x.element_size()))
        for name, is_written, x in views
    )


def _require_apart(regions: Iterable[tuple[str, bool, Strided]]) -> None:
    for (name, is_written, region), (other, _, other_region) in itertools.permutations(regions, 2):
        if is_written and region.overlaps(other_region):
            advice = "To update in place, read the output's own piece with .load(); otherwise pass a copy."
            raise OwnershipError(f"`{name}` is written, and overlaps `{other}`. {advice}")
