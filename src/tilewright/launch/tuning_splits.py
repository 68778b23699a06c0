"""A tuned kernel's partitions, with splits or without, which trials must make again of other tensors."""

from __future__ import annotations

from typing import Any

from tilewright.launch.kernel import Kernel, version
from tilewright.tensors import foreign
from tilewright.tensors.partitions import Partition, SplitPartition
from tilewright.tensors.tensor import Tensor


def has_splits(value: Any) -> bool:
    return isinstance(value, SplitPartition | foreign.ForeignSplits)


def cut_of(partition: Any) -> Any:
    """Give a key for how a partition cuts its array."""
    return (partition.shape, partition._parts[1].shape) if has_splits(partition) else partition.shape


def borrowed(value: Any) -> Any:
    """Wrap another library's array that is split as a tensor that is. Any other value stays as it is."""
    parts = foreign.split_parts(value) if isinstance(value, foreign.ForeignSplits) else None
    return SplitPartition._with_table(foreign.borrow(value._array).partition(value.shape), parts[1]) if parts else value


def cut_like(model: Partition, tensor: Tensor) -> Partition:
    pieces = tensor.partition(model.shape)
    return SplitPartition._with_table(pieces, model._parts[1]) if isinstance(model, SplitPartition) else pieces


def served(kernel: Kernel, values: dict[str, Any]) -> tuple[Kernel, dict[str, Any]]:
    """Return the kernel that a launch runs, and its converted arguments. The tables of splits are among them."""
    definition, passed = kernel._definition.unsplit(kernel._definition.converted(list(values.values())))
    serving = kernel if definition is kernel._definition else version(definition, kernel._options)
    return serving, {parameter.name: value for parameter, value in zip(definition.parameters, passed, strict=True)}
