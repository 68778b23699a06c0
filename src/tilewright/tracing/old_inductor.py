"""Before PyTorch 2.13, Inductor keeps the order of an operator's strides only for tensors that are not in a list.

A kernel could then get an input transposed although `contiguous()` made it, and be slow. This gives our operator the
later behaviour.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from tilewright.tracing.operators import LAUNCHES


def constrain_lists(lowering: Any) -> None:
    constrain = lowering.constrain_to_fx_strides

    def constrain_our_inputs_too(node: Any, *args: Any, **kwargs: Any) -> Any:
        if node.target in LAUNCHES:
            read, _ = constrain(SimpleNamespace(args=node.args[1]), *args[1])
            args = (args[0], list(read), *args[2:])
        return constrain(node, *args, **kwargs)

    lowering.constrain_to_fx_strides = constrain_our_inputs_too
