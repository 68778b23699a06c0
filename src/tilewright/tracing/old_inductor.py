"""Before PyTorch 2.13, Inductor keeps the order of an operator's strides only for tensors that are not in a list.

It could then copy an output to get it into memory, and never copy it back. This gives our operator the later behaviour.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from tilewright.tracing.operators import launch, launch_for_effect


def constrain_lists(lowering: Any) -> None:
    constrain = lowering.constrain_to_fx_strides

    def constrain_ours_too(node: Any, *args: Any, **kwargs: Any) -> Any:
        if node.target not in (launch, launch_for_effect):
            return constrain(node, *args, **kwargs)
        call, written, read, *numbers = args
        written, _ = constrain(SimpleNamespace(args=node.args[1]), *written)
        read, _ = constrain(SimpleNamespace(args=node.args[2]), *read)
        return (call, list(written), list(read), *numbers), kwargs

    lowering.constrain_to_fx_strides = constrain_ours_too
