"""Records a launch as a call of our operator, for any tracer."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from tilewright.launch.kernel import Kernel
from tilewright.launch.tuning import TunedKernel
from tilewright.launch.tuning_partitions import KEYWORDS
from tilewright.tensors import foreign, pytorch
from tilewright.tensors.listings import Distinct, Segments
from tilewright.tensors.partitions import Partition
from tilewright.tracing import aliasing, operators
from tilewright.tracing.description import Description
from tilewright.tracing.differentiation import DIFFERENTIABLE_LAUNCHES
from tilewright.tracing.stand_ins import TracedIndices, TracedPartition
from tilewright.tracing.tracer import Tracer

_MADE_OUTSIDE = (Partition, foreign.ForeignPartition, foreign.ForeignListedPartition, Distinct, Segments)


def record(tracer: Tracer, kernel: Kernel | TunedKernel, options: dict[str, Any], arguments: dict[str, Any]) -> None:
    """Add `kernel.using(**options)(**arguments)` to the graph. The launch checks the values when the graph runs."""
    for name, value in arguments.items():
        _require_traceable(kernel, name, value)
    description = Description(tracer, kernel, options, arguments)
    for views in aliasing.views_to_keep_apart(tracer, description.named_tensors):
        description.keep_apart(views)
    for output in description.written:
        tracer.note_output(output)
    if (count := len(description.written)) > operators.MAX_OUTPUTS:
        limit = f"a launch in a graph may have {operators.MAX_OUTPUTS}"
        raise ValueError(f"`{kernel._definition.name}` has {count} outputs, and {limit}")
    if count and (kernel.kernel if isinstance(kernel, TunedKernel) else kernel)._options.differentiable:
        tracer.apply(DIFFERENTIABLE_LAUNCHES[count], *description.operands())
        tracer.note_histories()
    else:
        tracer.apply(operators.LAUNCHES[count], *description.operands())


def by_name(kernel: Kernel | TunedKernel, args: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Match a call's arguments to the kernel's parameters. Defaults, and what is tuned, stay out."""
    definition = kernel._definition
    signature = inspect.signature(definition.function, follow_wrapped=False)
    is_tuned, keywords = isinstance(kernel, TunedKernel), dict(keywords)
    listing = {name: keywords.pop(name, None) for name in KEYWORDS if is_tuned and name not in signature.parameters}
    try:
        given = (signature.bind_partial if is_tuned else signature.bind)(*args, **keywords).arguments
    except TypeError as error:
        raise definition.refuse_call(f"cannot take these arguments: {error}") from None
    return dict(given) | {name: value for name, value in listing.items() if value is not None}


def traced_partition(array: Any, shape: Any, splits: Any = None, rows: Any = None) -> TracedPartition:
    return TracedPartition(array, tuple(shape) if isinstance(shape, tuple | list) else (shape,), splits, rows)


def _require_traceable(kernel: Kernel | TunedKernel, name: str, value: Any) -> None:
    if isinstance(value, TracedPartition):
        for part in (value.array, value.splits, value.rows):
            _require_traceable(kernel, name, part)
    elif isinstance(value, TracedIndices):
        pytorch.refuse_transformed(value.array)
    elif isinstance(value, dict) and is_listing(kernel, name):
        for part in value.values():
            _require_traceable(kernel, name, part)
    elif isinstance(value, torch.Tensor):
        pytorch.refuse_transformed(value)
    elif isinstance(value, _MADE_OUTSIDE) or _is_memory(kernel, name, value):
        raise TypeError(not_traceable(kernel, name, type(value)))


def is_listing(kernel: Kernel | TunedKernel, name: str) -> bool:
    """Whether this argument is the `splits` or the `rows` of a tuned kernel's call, and not a parameter's."""
    return isinstance(kernel, TunedKernel) and name in kernel._keywords


def _is_memory(kernel: Kernel | TunedKernel, name: str, value: Any) -> bool:
    """A vector is a NumPy array too, but is passed by value."""
    by_value = [parameter.name for parameter in kernel._definition.parameters if not parameter.is_tensor]
    return name not in by_value and foreign.is_array(value)


def made_outside(kind: type) -> str:
    function = f"tw.{kind.__name__.lower()}"
    return f"PyTorch is tracing, and its graph cannot hold what {function} made outside it; call {function} inside"


def not_traceable(kernel: Kernel | TunedKernel, name: str, kind: type) -> str:
    if kind in (Distinct, Segments):
        return made_outside(kind)
    given = f"`{name}` of `{kernel._definition.name}` is a {kind.__module__.partition('.')[0]} {kind.__name__}"
    return f"PyTorch is tracing, and its graph cannot hold this launch, because {given}; pass PyTorch's tensors"
