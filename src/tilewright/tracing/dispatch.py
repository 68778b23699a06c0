"""Takes over from host code under the tracers that run it: `make_fx`, and `torch.export` when it is not strict."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.launch.kernel import Kernel
from tilewright.launch.signature import adapted
from tilewright.launch.tuning import TunedKernel
from tilewright.tensors import foreign, pytorch
from tilewright.tracing.recording import by_name, record, traced_partition
from tilewright.tracing.stand_ins import TracedGrids, TracedPartition
from tilewright.tracing.tracer import Tracer


class TracedKernel:
    """The result of `using`, where its options may depend on symbolic sizes."""

    def __init__(self, kernel: Kernel | TunedKernel, options: dict[str, Any]) -> None:
        self._kernel, self._options = kernel, options

    def using(self, **options: Any) -> TracedKernel:
        return TracedKernel(self._kernel, self._options | _given(self._kernel, options))

    def __call__(self, /, *args: Any, **keywords: Any) -> None:
        if not pytorch.TRACING.get():
            record(
                Tracer(), self._kernel, self._options, _stand_ins(self._kernel, by_name(self._kernel, args, keywords))
            )


class DispatchInterceptor:
    """See `pytorch.Interceptor`."""

    def partition(self, array: Any, shape: Any, splits: Any) -> TracedPartition | None:
        if not isinstance(array, torch.Tensor):
            return None
        return traced_partition(array, shape, splits.clone() if isinstance(splits, torch.Tensor) else splits)

    def using(self, kernel: Kernel | TunedKernel, **options: Any) -> TracedKernel | None:
        options = _given(kernel, options)
        return TracedKernel(kernel, options) if _is_symbolic(list(options.values())) else None

    def launch(self, kernel: Kernel | TunedKernel, args: Any, keywords: dict[str, Any]) -> bool:
        if pytorch.TRACING.get():
            return True
        defaults = {parameter.name: parameter.default for parameter in kernel._definition.parameters}
        given = by_name(kernel, args, keywords)
        if isinstance(kernel, Kernel):  # whose entry has filled them in
            given = {name: value for name, value in given.items() if value is not defaults[name]}
        arguments = _stand_ins(kernel, given)
        if not any(isinstance(x, torch.Tensor | TracedPartition) or _is_symbolic(x) for x in arguments.values()):
            return False
        record(Tracer(), kernel, {}, arguments)
        return True


def _given(kernel: Kernel | TunedKernel, options: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(kernel, TunedKernel) and callable(grid := given.get("grid")):
        given["grid"] = TracedGrids(tuple(map(grid, kernel._configurations)))
    return given


def _is_symbolic(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_is_symbolic, value))
    return pytorch.is_symbolic(value) or isinstance(value, TracedGrids)


def _stand_ins(kernel: Kernel | TunedKernel, arguments: dict[str, Any]) -> dict[str, Any]:
    constants = [parameter.name for parameter in kernel._definition.parameters if parameter.kind == "const"]

    def stand_in(value: Any) -> Any:
        if type(value) is foreign.ForeignPartition and isinstance(value._array, torch.Tensor):
            return traced_partition(value._array, value.shape)
        return value

    return {name: value if name in constants else stand_in(adapted(value)) for name, value in arguments.items()}
