"""Steps in where PyTorch rewrites a launch as a function from its outputs' old values to their new ones.

PyTorch does that to each output's base, the tensor that it is a view of, and Inductor then undoes the copy. That is
right and free for nearly every output. The others are written by way of a temporary.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from tilewright.tracing.aliasing import storage_of

_FIRST_OUTPUT = 4  # among the operator's arguments
_COPIES = {
    torch.ops.prims.convert_element_type,
    *(
        getattr(torch.ops.aten, name)
        for name in ("_to_copy", "alias", "cat", "clone", "constant_pad_nd", "copy", "repeat", "slice_scatter")
    ),
}
_EMPTIES = {
    getattr(torch.ops.aten, name)
    for name in ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided")
}


def functionalise(mode: Any, operator: Any, types: Any, operands: tuple[Any, ...], keywords: Any) -> None:
    others, outputs = operands[:_FIRST_OUTPUT], operands[_FIRST_OUTPUT:]
    torch.autograd.graph.increment_version(outputs)  # as a launch does, so that autograd sees a saved tensor change
    with mode:
        written = [lasting_copy(output) if _needs_a_temporary(output, outputs) else output for output in outputs]
    mode.__torch_dispatch__(operator, types, (*others, *written), keywords)
    with mode, torch.no_grad():
        for output, temporary in zip(outputs, written, strict=True):
            if temporary is not output:
                output.copy_(temporary)


def lasting_copy(tensor: Any) -> Any:
    """Flipping no axis makes a copy that Inductor keeps. It may drop a clone, even of an input that is then written."""
    return tensor.flip(())


def is_uninitialised(tensor: Any) -> bool:
    """Whether this is known to be a view of a `torch.empty` that nothing has written."""
    if not isinstance(tensor, FunctionalTensor) or tensor.requires_grad:
        return False
    node = _node_of(tensor.detach())  # an operator brings a view up to date with what was written to its base
    while node and getattr(node.target, "is_view", False):
        node = node.args[0]
    return bool(node) and getattr(node.target, "overloadpacket", None) in _EMPTIES


def _needs_a_temporary(output: Any, outputs: tuple[Any, ...]) -> bool:
    base = _base_of(output)
    # PyTorch takes a base to begin its storage, and would otherwise write or copy the wrong elements.
    if _has_an_offset(base) or _copies_a_tensor_with_an_offset(base):
        return True
    if output.dtype != base.dtype or _is_reinterpreted(base):
        return True  # PyTorch loses track of a view that has another element type
    # With two bases in one storage, as after `detach()`, it would copy both and keep only the last.
    return any(storage_of(other) == storage_of(output) and _base_of(other) is not base for other in outputs)


def _has_an_offset(tensor: Any) -> bool:
    return not statically_known_true(tensor.storage_offset() == 0)


def _copies_a_tensor_with_an_offset(base: Any) -> bool:
    """Inductor drops a copy that changes nothing, and so may put that tensor in the base's place."""
    pending = [node] if (node := _node_of(base)) else []
    while pending:
        node = pending.pop()
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor) or not statically_known_true(sym_eq(value.shape, base.shape)):
            continue
        if _has_an_offset(value) and statically_known_true(sym_eq(value.stride(), base.stride())):
            return True
        if getattr(node.target, "overloadpacket", None) in _COPIES:
            pending += node.all_input_nodes
    return False


def _is_reinterpreted(base: Any) -> bool:
    node = _node_of(base)
    while node and getattr(node.target, "is_view", False):
        if node.target is torch.ops.aten.view.dtype:
            return True
        node = node.args[0]
    return False


def _node_of(tensor: Any) -> Any:
    """Return the node that computes a tensor, or None in a pass that makes no graph."""
    graphing = get_proxy_mode()
    slot = graphing and get_proxy_slot(tensor.from_functional(), graphing.tracer, None)
    return slot.proxy.node if slot else None


def _base_of(tensor: Any) -> Any:
    base = tensor._inference_mode_base if torch.is_inference_mode_enabled() else tensor._base
    return tensor if base is None else base
