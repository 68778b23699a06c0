"""`torch.ops.tilewright.launch`, the operator that stands for every launch in a graph.

It has an overload for each number of outputs, since `torch.cond` and its like fail on a list that is written.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from tilewright.tracing.replay import launcher_for

MAX_OUTPUTS = 16
OPERANDS = "str call, Tensor[] read, SymInt[] integers, Scalar[]? floats"
LIBRARY = torch.library.Library("tilewright", "FRAGMENT")
# With the default, which is exact strides, Inductor fails an assertion when it must copy an output of dynamic length.
TAGS = [torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag]
_REFUSALS = {
    "FuncTorchDynamicLayerFrontMode": "a torch.func transform cannot see into: it would miss a batch or a tangent",
    "Tracer": "torch.jit.trace would miss while tracing; use torch.export",
}


def _run(call: str, read: list[Any], integers: list[int], floats: Any, *written: Any) -> None:
    launcher_for(call)(written, read, integers, floats)


def _skip(*operands: Any) -> None:
    """A launch has no result whose shape PyTorch would need."""


def _functionalise(*args: Any) -> None:
    from tilewright.tracing.functionalisation import functionalise  # only now, since it imports SymPy

    functionalise(*args)


def _refuse(why: str, *operands: Any) -> None:
    raise TypeError(f"this graph launches a kernel, which {why}")


def declare(operator: str, count: int) -> Any:
    """Declare an operator's overload for this many outputs."""
    name, outputs = f"writes{count}", "".join(f", Tensor(a{i}!) written{i}" for i in range(count))
    LIBRARY.define(f"{operator}.{name}({OPERANDS}{outputs}) -> ()", tags=TAGS)
    overload = getattr(getattr(torch.ops.tilewright, operator), name)
    for key, why in _REFUSALS.items():
        LIBRARY.impl(overload, functools.partial(_refuse, why), key)
    return overload


def _define(count: int) -> Any:
    overload = declare("launch", count)
    LIBRARY.impl(overload, _run, "CompositeExplicitAutograd")
    LIBRARY.impl(overload, _skip, "Meta")
    LIBRARY.impl(overload, torch.library.fallthrough_kernel, "Autograd")  # every tensor is taken as data
    torch.library.register_torch_dispatch(overload, FunctionalTensorMode, _functionalise, lib=LIBRARY)
    return overload


LAUNCHES = [_define(count) for count in range(MAX_OUTPUTS + 2)]  # a stamp is one output more
torch.fx.node.has_side_effect(LAUNCHES[0])  # it only asserts or prints, so nothing else would keep it in a graph
