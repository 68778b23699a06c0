"""Runs an operation outside the graph of `torch.compile`. Importing this imports PyTorch."""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.disable
def outside_the_graph(operation: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """An operation that is not a PyTorch operator so costs one graph break, and Dynamo never looks inside it."""
    return operation(*args, **options)
