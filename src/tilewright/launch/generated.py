"""Compiles the Python source that is generated for a launch's fast path."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent.as_posix()  # torch.compile leaves alone the code that seems to come from here


def define(kernel: str, lines: Sequence[str], namespace: dict[str, Any]) -> Any:
    """Run `lines` with `namespace` as their globals, and return the function `make` that they define."""
    exec(compile("\n".join(lines), f"{_HERE}/<generated for {kernel}>", "exec"), namespace)
    return namespace["make"]


def listed(items: Iterable[str]) -> str:
    """Each item followed by a comma, which suits both a list of parameters and a tuple of any length."""
    return "".join(f"{item}, " for item in items)
