"""Compiles what changes a part of a value: an assignment to a field or an element, and a call of a struct's method.

A struct or a vector is a value, so a change gives a new one to the variable, field or element that holds it.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import CompileError
from tilewright.frontend import calls, structs
from tilewright.frontend.expressions import Expressions
from tilewright.frontend.merging import Variables
from tilewright.language import members, operands
from tilewright.language.tile import Composite, Tile
from tilewright.language.views import Tiles
from tilewright.language.windows import View


@dataclass
class Place:
    """What an expression names. `holder` is the place that it is an attribute or an item of."""

    read: Callable[[], Any]
    write: Callable[[Any], None]
    holder: Place | None = None


class Places(Expressions):
    def place(self, node: ast.expr) -> Place:
        """Evaluate an expression's subscripts, once, and give the place that it names."""
        if not isinstance(node, ast.Subscript | ast.Attribute):
            read = self._reader(lambda: self.visit(node), is_repeatable=isinstance(node, ast.Name))
            return Place(read, lambda value: self._rebind(node, value))
        holder = self.place(node.value)
        holder.read()
        key = node.attr if isinstance(node, ast.Attribute) else self.visit(node.slice)
        get = self._getattr if isinstance(node, ast.Attribute) else self.subscript

        def write(value: Any) -> None:
            self._write_part(holder, key, value, is_attribute=isinstance(node, ast.Attribute))
            self.compilation.writes += 1

        return Place(self._reader(lambda: self.visit(node, lambda: get(holder.read(), key))), write, holder)

    def _reader(self, compute: Callable[[], Any], *, is_repeatable: bool = True) -> Callable[[], Any]:
        """Read once, and again only what may have changed since, as `p` has in `p.total += p.next()`."""
        value: Any = None
        read_at: int | None = None

        def read() -> Any:
            nonlocal value, read_at
            may_change = is_repeatable and isinstance(value, Composite | np.void)
            if read_at is None or (may_change and read_at != self.compilation.writes):
                value = compute()
                read_at = self.compilation.writes
            return value

        return read

    def _write_part(self, place: Place, key: Any, value: Any, *, is_attribute: bool) -> None:
        holder = structs.as_value(place.read())
        if is_attribute and (setter := structs.setter(holder, key)):
            self.invoke(setter, (holder, value), {}, self._writing_back(place))
        elif not is_attribute and (method := self.item_method(holder, key, "__setitem__")):
            self.invoke(method, (holder, key, value), {}, self._writing_back(place))
        elif isinstance(holder, Composite) and (is_attribute or not holder.shape):
            place.write(members.with_part(holder, key, value))
        elif is_attribute:
            raise CompileError("a kernel cannot assign to an attribute", "Results leave a kernel through a tw.Out.")
        elif not isinstance(holder, View | Tiles | Tile):
            raise CompileError(f"a kernel cannot change {operands.name_of(holder)}", "Build a new value instead.")
        else:
            self._refuse_if_maybe_copied(holder)
            holder[key] = value  # type: ignore[index]

    def _rebind(self, node: ast.expr, value: Any) -> None:
        if not isinstance(node, ast.Name):
            raise CompileError(f"`{ast.unparse(node)}` cannot be changed here", "Put it in a variable first.")
        if node.id not in self.frame.variables:
            advice = "Put it in a variable first. A comprehension or a nested function can change only its own."
            raise CompileError(f"`{node.id}` cannot be changed here", advice)
        self.assign(node, value)
        self.frame.changed.append(node.id)
        self.compilation.writes += 1
        if self.frame.receiver:
            self.frame.not_to_lose.add(node.id)

    def _writing_back(self, place: Place) -> Callable[[Any], None]:
        """Make the function that takes a method's changed `self`."""

        def write_back(value: Any) -> None:
            mark = len(self.frame.changed)
            place.write(value)
            self.frame.not_to_lose.update(self.frame.changed[mark:])

        return write_back

    def _refuse_if_maybe_copied(self, holder: Any) -> None:
        """In Python two names for one array see each other's writes, which a copy cannot offer."""
        array = holder._root.array if isinstance(holder, View) else None
        if array is None:
            return
        for name, other in self.frame.variables.items():
            twin = other._root.array if isinstance(other, View) else None
            if twin is not None and (twin in array.copied_from or array in twin.copied_from):
                advice = "Give each name an array of its own, and copy the elements."
                raise CompileError(f"on some paths `{name}` is this same array, so it cannot be written here", advice)

    def Call(self, node: ast.Call) -> Any:
        callee = self.place(node.func)
        function = callee.read()
        if error := calls.host_only(function):  # before its arguments, whose errors would be beside the point
            raise error
        args = self._items(node.args)
        options: Variables = {}
        for keyword in node.keywords:
            options |= self._mapping(keyword.value) if keyword.arg is None else {keyword.arg: self.visit(keyword.value)}
        receiver, method = callee, structs.method(function, "__call__")
        if not method and callee.holder and isinstance(node.func, ast.Attribute):
            receiver, method = callee.holder, structs.method(callee.holder.read(), node.func.attr)
        if method:
            return self.invoke(method, (receiver.read(), *args), options, self._writing_back(receiver))
        return self.invoke(function, args, options)
