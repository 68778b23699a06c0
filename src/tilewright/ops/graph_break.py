"""Runs an operation outside the graph of `torch.compile`. Importing this imports PyTorch."""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.disable
def outside_the_graph(operation: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Call `operation` at the cost of one graph break. Dynamo does not trace into it."""
    return operation(*args, **options)
