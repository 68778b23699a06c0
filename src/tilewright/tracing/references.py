"""Text that stands for a kernel or a constant in a graph, which can hold no Python object.

An object that its module holds under its own name is "module:name", as in a pickle, and another process finds it
there. If the name has stood for something else before, as in a notebook, "#2" and so on follow. Any other object has
"@" and a token, and only this process finds it.
"""

from __future__ import annotations

import itertools
import sys
import uuid
from typing import Any

from tilewright.frontend.constants import MISSING, constant_key
from tilewright.launch.kernel import Kernel
from tilewright.launch.tuning import TunedKernel
from tilewright.runtime.locks import new_lock

_OBJECTS: dict[str, Any] = {}  # never forgotten, since a graph may run at any time
_lock = new_lock()


def reference_to(value: Any, *, may_be_saved: bool) -> str:
    """A reference never changes its meaning in a process.

    A token is random if the graph `may_be_saved`, so that another process cannot mistake it. Otherwise it is a count,
    which lets PyTorch's caches hit: they are asked only after tracing, when the text means this process's object.
    """
    if name := _name_of(value):
        candidates = (name if count == 1 else f"{name}#{count}" for count in itertools.count(1))
    else:
        label = getattr(value, "__qualname__", type(value).__name__)
        candidates = (f"{label}@{uuid.uuid4().hex if may_be_saved else count}" for count in itertools.count(1))
    with _lock:
        return next(
            text for text in candidates if constant_key(_OBJECTS.setdefault(text, value)) == constant_key(value)
        )


def _name_of(value: Any) -> str | None:
    """The name under which another process would find this very object, if it has one."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    candidates = [f"tilewright:{getattr(value, '__name__', None)}", f"{module}:{name}"]
    if isinstance(_look_up(candidates[-1]), TunedKernel):
        candidates.append(f"{module}:{name}.kernel")
    if isinstance(value, Kernel | TunedKernel) and module in sys.modules:  # as after `tuned = tw.autotune(...)(kernel)`
        candidates += [f"{module}:{alias}" for alias in list(vars(sys.modules[module]))]
    return next((text for text in candidates if _look_up(text) is value), None)


def resolve(reference: str) -> Any:
    with _lock:
        if reference not in _OBJECTS:
            _OBJECTS[reference] = _from_another_process(reference)
        return _OBJECTS[reference]


def _from_another_process(reference: str) -> Any:
    if "@" in reference:
        raise LookupError(
            f"this graph was traced in another process, where it used `{reference.partition('@')[0]}`, which cannot be "
            "found by name. Name it at the top level of the module that has its function, and export again"
        )
    text = reference.partition("#")[0]
    module, _, name = text.partition(":")
    if module not in sys.modules:
        raise LookupError(f"this graph uses `{name}` of the module `{module}`, so import that module first")
    if (found := _look_up(text)) is MISSING:
        raise LookupError(f"this graph uses `{name}`, which the module `{module}` does not have")
    return found


def _look_up(text: str) -> Any:
    module, _, path = text.partition(":")
    found = sys.modules.get(module, MISSING)
    for name in path.split("."):
        found = getattr(found, name, MISSING)
    return found
