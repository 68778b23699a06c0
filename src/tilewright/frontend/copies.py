"""Notices a change to a copy of a struct or a vector, where Python would have changed the original.

Beside each variable that holds such a value, the frame's variables have a note of what it is a copy of.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tilewright.errors import CompileError, Location
from tilewright.frontend import constants, liveness, pitfalls
from tilewright.frontend.frames import Frame, assigned_names
from tilewright.frontend.merging import Unusable
from tilewright.language.tile import Composite
from tilewright.language.views import Out
from tilewright.language.windows import View

Kind = Literal["argument", "item", "element", "value"]


@dataclass(frozen=True)
class _Copy(Unusable):
    """As an `Unusable`, the note survives a merge with paths on which the variable is no copy."""

    kind: Kind = "value"  # an "item" is a loop's, and an "element" is from memory that can be written


def _key(name: str) -> str:
    return f"<origin of {name}>"


def _may_change(frame: Frame, name: str) -> bool:
    value = frame.variables[name]
    return isinstance(value, np.void) or (isinstance(value, Composite) and value.dtype.kind != "complex")


def note_assignment(frame: Frame, name: str) -> None:
    if _may_change(frame, name) or _key(name) in frame.variables:
        frame.variables[_key(name)] = None


def note_arguments(frame: Frame) -> None:
    for name in [name for name in frame.variables if name != frame.receiver and _may_change(frame, name)]:
        advice = f"Return `{name}`, and assign it in the caller."
        frame.variables[_key(name)] = _Copy("is a copy of the caller's value", advice, "argument")


def note_items(frame: Frame, target: ast.expr) -> None:
    for name in assigned_names(target):
        if _may_change(frame, name):
            advice = "Loop over the indices of a tw.local or a tensor and change the element, or store the copy back."
            frame.variables[_key(name)] = _Copy("is a copy of the loop's item", advice, "item")


def note_sources(frame: Frame, target: ast.expr, value: ast.expr) -> None:
    """Note the variables that this assignment has copied from a variable, a field or an element."""
    for name, source in pitfalls.bindings(target, value):
        root = source
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        if isinstance(root, ast.Name) and _may_change(frame, name):
            frame.variables[_key(name)] = _copy_of(source, frame.variables.get(root.id), name)


def _copy_of(source: ast.expr, holder: Any, name: str) -> _Copy:
    text = ast.unparse(source)
    is_writable = isinstance(holder, Out) or (isinstance(holder, View) and holder._root.array is not None)
    if not is_writable and not isinstance(holder, Composite):
        advice = f"`{text}` cannot change, so store `{name}` somewhere else."
    elif isinstance(source, ast.Name):
        advice = f"Change `{text}` itself."
    else:
        advice = f"Store it back with `{text} = {name}`, or change `{text}` itself."
    return _Copy(f"is a copy of `{text}`", advice, "element" if is_writable else "value")


def check_change(frame: Frame, variable: ast.Name, location: Location | None, *, by_method: bool) -> None:
    """Refuse to lose what a method does to an argument or a loop's item. Warn of other changes that nothing reads."""
    name, function = variable.id, frame.source.node
    copy = frame.variables.get(_key(name))
    if not isinstance(copy, _Copy):
        return
    if by_method and copy.kind == "argument":
        frame.not_to_lose[name] = _lost(name, copy)
    elif by_method and copy.kind == "item":
        if not liveness.is_kept_after(function, variable):
            raise _lost(name, copy)
    elif not liveness.is_read_after(function, variable):
        # `copy = p` and then `copy.next()` is the way to get a method's result and leave `p` as it is.
        is_meant = copy.kind == "value" and liveness.gives_a_result(function, variable)
        if not is_meant:
            pitfalls.warn(f"`{name}` {copy.reason}, and nothing reads this change to it", copy.advice, location)


def _lost(name: str, copy: _Copy) -> CompileError:
    advice = f"{copy.advice} To change only a copy, write `copy = {name}`."
    return CompileError(f"`{name}` {copy.reason}, so its change would be lost", advice)


def check_result(frame: Frame, result: Any) -> None:
    """A function must return each argument that a method has changed."""
    for name, error in frame.not_to_lose.items():
        if not any(item is frame.variables[name] for item in constants.contents(result)):
            raise CompileError(error.message, error.advice)
