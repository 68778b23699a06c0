"""A tuned kernel's partitions, with their splits and rows, which trials must make again of other tensors."""

from __future__ import annotations

from typing import Any

from tilewright.launch.kernel import Kernel, version
from tilewright.tensors import foreign
from tilewright.tensors.partitions import ListedPartition, Partition
from tilewright.tensors.tensor import Tensor

KEYWORDS = ("splits", "rows")  # of `partition`, which a tuned kernel's call takes too


def is_listed(value: Any) -> bool:
    return value.__class__ in foreign.LISTED


def for_output(given: Any, output: str) -> Any:
    """A call's `splits` or `rows` is for every output, unless it is a dict by their names."""
    return given.get(output) if isinstance(given, dict) else given


def table_lengths(partition: Any) -> tuple[int | None, ...]:
    if not is_listed(partition):
        return ()
    splits, rows, _ = partition._listing
    return tuple(None if table is None else len(table) for table in (splits, rows))


def borrowed(value: Any) -> Any:
    """Wrap another library's array that has splits or rows as a tensor that has. Any other value stays as it is."""
    if not isinstance(value, foreign.ForeignListedPartition):
        return value
    plain, listing = value._parts()
    return ListedPartition(foreign.borrow(value._array).partition(plain.shape), listing)


def cut_like(model: Partition, tensor: Tensor) -> Partition:
    pieces = tensor.partition(model.shape)
    return ListedPartition(pieces, model._listing) if isinstance(model, ListedPartition) else pieces


def served(kernel: Kernel, values: dict[str, Any]) -> tuple[Kernel, dict[str, Any]]:
    """Return the kernel that a launch runs, and its converted arguments. The partitions' tables are among them."""
    definition, passed = kernel._definition.with_tables(kernel._definition.converted(list(values.values())))
    serving = kernel if definition is kernel._definition else version(definition, kernel._options)
    return serving, {parameter.name: value for parameter, value in zip(definition.parameters, passed, strict=True)}
