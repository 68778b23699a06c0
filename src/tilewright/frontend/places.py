"""Compiles what changes a part of a value: an assignment to a field or an element, and a call of a struct's method.

A struct or a vector is a value, so a change gives a new one to the variable, field or element that holds it.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import CompileError
from tilewright.frontend import calls, constants, copies, structs
from tilewright.frontend.expressions import Expressions
from tilewright.frontend.frames import Compilation, Frame
from tilewright.frontend.merging import Variables
from tilewright.language import members, operands
from tilewright.language.tile import Composite, Tile
from tilewright.language.views import Tiles
from tilewright.language.windows import View


@dataclass
class Place:
    """What an expression names. `holder` is the place that it is an attribute or an item of."""

    read: Callable[[], Any]
    write: Callable[[Any, bool], None]  # takes the new value, and whether a method made it
    holder: Place | None = None


class Places(Expressions):
    def __init__(self, compilation: Compilation, frame: Frame) -> None:
        super().__init__(compilation, frame)
        self._made_afresh: dict[ast.expr, bool] = {}  # for each call, whether its result is a new struct

    def place(self, node: ast.expr) -> Place:
        """Evaluate an expression's subscripts, once, and give the place that it names."""
        if not isinstance(node, ast.Subscript | ast.Attribute):
            read = self._reader(lambda: self.visit(node), is_repeatable=isinstance(node, ast.Name))
            return Place(read, lambda value, by_method: self._rebind(node, value, by_method))
        holder = self.place(node.value)
        holder.read()
        key = node.attr if isinstance(node, ast.Attribute) else self.visit(node.slice)
        get = self._getattr if isinstance(node, ast.Attribute) else self.subscript

        def write(value: Any, by_method: bool) -> None:
            self._write_part(holder, key, value, by_method, is_attribute=isinstance(node, ast.Attribute))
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

    def _write_part(self, place: Place, key: Any, value: Any, by_method: bool, *, is_attribute: bool) -> None:
        holder = structs.as_value(place.read())
        if is_attribute and (setter := structs.setter(holder, key)):
            self.invoke(setter, (holder, value), {}, self._writing_back(place))
        elif not is_attribute and (method := self.item_method(holder, key, "__setitem__")):
            self.invoke(method, (holder, key, value), {}, self._writing_back(place))
        elif isinstance(holder, Composite) and (is_attribute or not holder.shape):
            place.write(members.with_part(holder, key, value), by_method)
        elif is_attribute:
            raise CompileError("a kernel cannot assign to an attribute", "Results leave a kernel through a tw.Out.")
        elif not isinstance(holder, View | Tiles | Tile):
            raise CompileError(f"a kernel cannot change {operands.name_of(holder)}", "Build a new value instead.")
        else:
            self._refuse_if_maybe_copied(holder)
            holder[key] = value  # type: ignore[index]

    def _rebind(self, node: ast.expr, value: Any, by_method: bool) -> None:
        if by_method and self._is_temporary(node):
            return
        frame = self.frame
        if not isinstance(node, ast.Name):
            raise CompileError(f"`{ast.unparse(node)}` cannot be changed here", "Put it in a variable first.")
        if node.id not in frame.variables:
            raise CompileError(f"`{node.id}` cannot be changed here", self._advice_on_outer(node.id))
        copies.check_change(frame, node, self.builder.location, by_method=by_method or bool(frame.receiver))
        frame.variables[node.id] = value
        frame.changed.append(node.id)
        self.compilation.writes += 1

    def _is_temporary(self, node: ast.expr) -> bool:
        """Whether this is a new value, whose change nothing else could see."""
        return isinstance(node, ast.BinOp | ast.UnaryOp) or self._made_afresh.get(node, False)

    def _advice_on_outer(self, name: str) -> str:
        owner = self.frame.parent
        while owner is not None and name not in owner.variables:
            owner = owner.parent
        if owner is None:
            return f"A value from outside the kernel is a constant. Change a copy: `copy = {name}`."
        if owner.source.node is self.frame.source.node:
            return "A comprehension cannot change the variables around it. Use a `for` statement."
        return f"A nested function cannot change the variables around it. Pass `{name}` in, return it, and assign it."

    @staticmethod
    def _writing_back(place: Place) -> Callable[[Any], None]:
        """Make the function that takes a method's changed `self`."""
        return lambda value: place.write(value, True)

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
        self._made_afresh[node] = self._makes_afresh(node.func, callee, (args, tuple(options.values())))
        if method:
            return self.invoke(method, (receiver.read(), *args), options, self._writing_back(receiver))
        return self.invoke(function, args, options)

    def _makes_afresh(self, node: ast.expr, callee: Place, args: tuple[Any, ...]) -> bool:
        """A type makes a new value. So does its method, or a temporary's, unless it is given one to hand back."""
        if isinstance(callee.read(), DType):
            return True
        if callee.holder is None or not isinstance(node, ast.Attribute):
            return False
        is_ownerless = isinstance(callee.holder.read(), DType) or self._is_temporary(node.value)
        return is_ownerless and not any(isinstance(x, View) or structs.is_struct(x) for x in constants.contents(args))
