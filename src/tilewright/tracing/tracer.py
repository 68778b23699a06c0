"""What recording a launch needs of whoever makes the graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Tracer:
    """A tracer that runs the Python code and records each operator, as `make_fx` and a non-strict export do."""

    may_be_saved = True

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function of PyTorch's in the graph."""
        return function(*args)

    def is_input(self, tensor: Any) -> bool:
        """Whether this is known to be a view of an input, in a graph that may be run on copies of those it writes."""
        return False

    def note_output(self, tensor: Any) -> None:
        """Learn of a tensor that the launch writes."""

    def note_histories(self) -> None:
        """Learn that outputs, with their bases and views, may have come to require grad."""
