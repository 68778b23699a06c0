"""Before PyTorch 2.13, Inductor keeps the order of an operator's strides only for tensors that are not in a list.

A kernel could then get an input transposed although `contiguous()` made it, and be slow. This gives our operators the
later behaviour.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from tilewright.tracing.differentiation import VJP
from tilewright.tracing.operators import LAUNCHES

_LISTS_OF_VJP = (1, 4, 6)  # among its arguments


def constrain_lists(lowering: Any) -> None:
    constrain = lowering.constrain_to_fx_strides

    def constrain_our_inputs_too(node: Any, *args: Any, **kwargs: Any) -> Any:
        lists = _LISTS_OF_VJP if node.target is VJP else (1,) if node.target in LAUNCHES else ()
        for i in lists:
            tensors, _ = constrain(SimpleNamespace(args=node.args[i]), *args[i])
            args = (*args[:i], list(tensors), *args[i + 1 :])
        return constrain(node, *args, **kwargs)

    lowering.constrain_to_fx_strides = constrain_our_inputs_too
