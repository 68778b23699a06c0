"""Takes over from host code under the tracers that run it: `make_fx`, and `torch.export` when it is not strict."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.launch.definition import Definition
from tilewright.launch.kernel import Kernel, version
from tilewright.launch.options import Options
from tilewright.launch.signature import adapted
from tilewright.launch.tuning import TunedKernel
from tilewright.tensors import foreign, pytorch
from tilewright.tracing.recording import by_name, record, traced_partition
from tilewright.tracing.stand_ins import TracedGrids, TracedIndices, TracedPartition
from tilewright.tracing.tracer import Tracer


class DispatchInterceptor:
    """See `pytorch.Interceptor`."""

    def partition(self, array: Any, shape: Any, splits: Any, rows: Any) -> TracedPartition | None:
        if not isinstance(array, torch.Tensor):
            return None
        return traced_partition(
            array, shape, *(x.clone() if isinstance(x, torch.Tensor) else x for x in (splits, rows))
        )

    def indices(self, function: str, array: Any, option: Any) -> TracedIndices | None:
        return TracedIndices(function, array.clone(), option) if isinstance(array, torch.Tensor) else None

    def launch(self, definition: Definition, options: Options, grid: Any, values: list[Any]) -> bool:
        given = {p.name: x for p, x in zip(definition.parameters, values, strict=True) if x is not p.default}
        return _record_if_seen(version(definition, options._replace(cautious=False)), grid, given)

    def launch_tuned(self, kernel: TunedKernel, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        grid = kernel._grid
        if callable(grid):
            grid = TracedGrids(tuple(map(grid, kernel._configurations)))
        return _record_if_seen(kernel, grid, by_name(kernel, args, keywords))


def _record_if_seen(kernel: Kernel | TunedKernel, grid: Any, given: dict[str, Any]) -> bool:
    """A launch on nothing of PyTorch's is no concern of the graph's, and runs."""
    constants = [parameter.name for parameter in kernel._definition.parameters if parameter.kind == "const"]
    arguments = {name: x if name in constants else _stand_in(adapted(x)) for name, x in given.items()}
    values = [grid, *arguments.values()]
    if not pytorch.is_symbolic(values) and not any(isinstance(x, torch.Tensor | TracedPartition) for x in values):
        return False
    grid = tuple(grid) if isinstance(grid, tuple) else grid
    record(Tracer(), kernel, {} if grid is None else {"grid": grid}, arguments)
    return True


def _stand_in(value: Any) -> Any:
    if isinstance(value, foreign.ForeignPartition) and isinstance(value._array, torch.Tensor):
        return traced_partition(value._array, value.shape)
    return value
