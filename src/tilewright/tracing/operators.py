"""`torch.ops.tilewright.launch`, the operator that stands for every launch in a graph."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from tilewright.tracing.replay import launcher_for

_SCHEMA = "(str call, Tensor{}[] written, Tensor[] read, SymInt[] integers, Scalar[]? floats) -> ()"
# With the default, which is exact strides, Inductor fails an assertion when it must copy an output of dynamic length.
_TAGS = [torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag]
_LIBRARY = torch.library.Library("tilewright", "FRAGMENT")


def _run(call: str, written: list[Any], read: list[Any], integers: list[int], floats: Any) -> None:
    launcher_for(call)(written, read, integers, floats)


def _skip(*operands: Any) -> None:
    """A launch has no result whose shape PyTorch would need."""


def _functionalise(mode: Any, operator: Any, types: Any, operands: Any, keywords: Any) -> Any:
    """Bump the outputs' versions while tracing, as a launch does, so that autograd sees a saved tensor change."""
    torch.autograd.graph.increment_version(operands[1])
    return mode.__torch_dispatch__(operator, types, operands, keywords)


def _refuse(why: str, *operands: Any) -> None:
    raise TypeError(f"this graph launches a kernel, which {why}")


def _define(name: str, annotation: str) -> Any:
    _LIBRARY.define(name + _SCHEMA.format(annotation), tags=_TAGS)
    _LIBRARY.impl(name, _run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, _skip, "Meta")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # every tensor is taken as data
    for key, why in [
        (
            "FuncTorchDynamicLayerFrontMode",
            "a torch.func transform cannot see into: it would miss a batch or a tangent",
        ),
        ("Tracer", "torch.jit.trace would miss while tracing; use torch.export"),
    ]:
        _LIBRARY.impl(name, functools.partial(_refuse, why), key)
    return getattr(torch.ops.tilewright, name).default


launch = _define("launch", "(a!)")
torch.library.register_torch_dispatch(launch, FunctionalTensorMode, _functionalise, lib=_LIBRARY)
# A kernel with no output only asserts or prints, so nothing else would keep it in a graph.
launch_for_effect = torch.fx.node.has_side_effect(_define("launch_for_effect", ""))
