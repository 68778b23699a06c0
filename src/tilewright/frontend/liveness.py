"""Tells from a function's syntax alone whether a variable is used again after a change to it."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.frontend.frames import assigned_names
from tilewright.frontend.source import FunctionNode


@functools.lru_cache(maxsize=1024)
def is_read_after(function: FunctionNode, variable: ast.Name) -> bool:
    """Whether some path from this mention of a variable reads it, or a part of it, before it is assigned again."""
    parents = _parents(function)
    reads = {name for name in _other_mentions(function, variable) if not _is_assigned(name, parents)}
    return _Liveness(function, variable, reads).is_live


@functools.lru_cache(maxsize=1024)
def is_kept_after(function: FunctionNode, variable: ast.Name) -> bool:
    """Like `is_read_after`, but only storing or returning the whole value counts."""
    parents = _parents(function)
    uses = {name for name in _other_mentions(function, variable) if _is_kept(name, parents)}
    return _Liveness(function, variable, uses).is_live


def gives_a_result(function: FunctionNode, variable: ast.Name) -> bool:
    """Whether a method is called on this mention of a variable, or on a part of it, and its result is used."""
    parents = _parents(function)
    user = parents[_whole_place(variable, parents)]
    return isinstance(user, ast.Call) and not isinstance(parents[user], ast.Expr)


@functools.lru_cache(maxsize=256)
def _parents(function: FunctionNode) -> dict[ast.AST, ast.AST]:
    return {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}


def _other_mentions(function: FunctionNode, variable: ast.Name) -> Iterator[ast.Name]:
    for node in ast.walk(function):
        if isinstance(node, ast.Name) and node.id == variable.id and node is not variable:
            yield node


def _whole_place(node: ast.expr, parents: dict[ast.AST, ast.AST]) -> ast.expr:
    """Go from `p` to `p.position[0]`."""
    while isinstance(parent := parents[node], ast.Attribute | ast.Subscript) and parent.value is node:
        node = parent
    return node


def _is_assigned(name: ast.Name, parents: dict[ast.AST, ast.AST]) -> bool:
    return isinstance(getattr(_whole_place(name, parents), "ctx", None), ast.Store)


def _is_kept(name: ast.Name, parents: dict[ast.AST, ast.AST]) -> bool:
    user = parents[name]
    while isinstance(user, ast.Tuple | ast.List | ast.IfExp):
        user = parents[user]
    if isinstance(user, ast.Call):
        return isinstance(user.func, ast.Attribute) and user.func.attr == "store"
    keepers = ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Return | ast.ListComp | ast.GeneratorExp
    return isinstance(name.ctx, ast.Load) and isinstance(user, keepers)


class _Next(NamedTuple):
    """Whether the variable is live at each point that a statement can go on to."""

    after: bool
    on_break: bool = False
    on_continue: bool = False


class _Liveness:
    """Walks the statements backwards. Each method returns whether the variable is live before its node."""

    def __init__(self, function: FunctionNode, variable: ast.Name, uses: set[ast.Name]) -> None:
        self.variable, self.uses = variable, uses
        # A nested function may be called at any time.
        nested = (node for node in ast.walk(function) if isinstance(node, FunctionNode) and node is not function)
        self.is_live = any(not uses.isdisjoint(ast.walk(node)) for node in nested)
        if isinstance(function, ast.Lambda):
            self._step(function.body, False)
        else:
            self._block(function.body, _Next(False))

    def _block(self, statements: Sequence[ast.stmt], following: _Next) -> bool:
        for statement in reversed(statements):
            following = following._replace(after=self._statement(statement, following))
        return following.after

    def _statement(self, node: ast.stmt, following: _Next) -> bool:
        match node:
            case ast.Break():
                return following.on_break
            case ast.Continue():
                return following.on_continue
            case ast.If():
                return self._step(node.test, self._block(node.body, following) | self._block(node.orelse, following))
            case ast.For() | ast.While():
                # The first pass finds what the next trip needs, and the second carries that round.
                head = self._trip(node, following, self._trip(node, following, False))
                return self._step(node.iter, head) if isinstance(node, ast.For) else head
        return self._step(node, following.after and not isinstance(node, ast.Return))

    def _trip(self, node: ast.For | ast.While, following: _Next, again: bool) -> bool:
        body = self._block(node.body, _Next(again, following.after, again))
        finished = self._block(node.orelse, following)
        if isinstance(node, ast.While):
            return self._step(node.test, body or finished)
        return self._step(node.target, body) or finished

    def _step(self, node: ast.AST, is_live: bool) -> bool:
        """Pass a simple statement or an expression."""
        inside = set(ast.walk(node))
        is_used = not self.uses.isdisjoint(inside)
        if self.variable in inside:
            # An assignment reads before it writes. Beside a call, any use may come later.
            targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
            is_target = any(self.variable in ast.walk(target) for target in targets if target)
            self.is_live |= is_live or (is_used and not is_target)
        replaces = not isinstance(node, ast.AugAssign) and self.variable.id in assigned_names(node)
        return is_used or (is_live and not replaces)
