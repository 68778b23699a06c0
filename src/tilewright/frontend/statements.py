"""Compiles a kernel's statements, and inlines the functions that it calls."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tilewright.dtypes import bool_, int64
from tilewright.errors import CompileError
from tilewright.frontend import library
from tilewright.frontend.counters import UnrollingPreferredError
from tilewright.frontend.expressions import OPERATORS, Expressions
from tilewright.frontend.frames import (
    MAX_INLINE_DEPTH,
    MAX_UNROLLED_TRIPS,
    Closure,
    Compilation,
    Frame,
    TooLongError,
    assigned_names,
    stored_into,
)
from tilewright.frontend.junction import Junction
from tilewright.frontend.merging import Unusable, Variables
from tilewright.ir.ops.faults import Faulted
from tilewright.ir.ops.tiles import Stepped
from tilewright.language import checks, conversions, functions, members, operands, printing
from tilewright.language.scratch import Storage
from tilewright.language.tile import Composite, Tile
from tilewright.language.views import In, Out, Tiles
from tilewright.language.windows import View

_RETURNED = "<returned>"
_MAX_FAILED_UNROLLINGS = 512


class Statements(Expressions):
    """Each statement's method returns whether control can go on to the next."""

    def __init__(self, compilation: Compilation, frame: Frame) -> None:
        super().__init__(compilation, frame)
        self.on_return = self.on_break = self.on_continue = Junction()

    def inline(self, closure: Closure, variables: Variables) -> Any:
        if self.compilation.depth >= MAX_INLINE_DEPTH:
            advice = "Calls are inlined, so recursion must end on a constant. Write it as a loop."
            raise CompileError(f"calls are nested more than {MAX_INLINE_DEPTH} deep", advice)
        self.compilation.depth += 1
        try:
            return run_function(self.compilation, closure, variables)
        finally:
            self.compilation.depth -= 1

    def skip_if_empty(self) -> None:
        """A partition with splits has spare blocks, which run nothing."""
        extents = [x.extent[0] for x in self.frame.variables.values() if isinstance(x, Out) and x._root.splits]
        if extents:
            self.branch(sum(extents) == 0, lambda: self.jump(self.on_return, {}))

    def block(self, statements: Sequence[ast.stmt]) -> bool:
        return all(self.visit(statement) for statement in statements)

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.frame.variables[target.id] = value
            _name_after_variable(value, target.id)
        elif isinstance(target, ast.Subscript | ast.Attribute):
            _, write = self._place(target)
            write(value)
        elif isinstance(target, ast.Tuple | ast.List):
            for inner, item in zip(target.elts, _unpack(target.elts, value), strict=True):
                self.assign(inner.value if isinstance(inner, ast.Starred) else inner, item)

    def _place(self, node: ast.expr) -> tuple[Callable[[], Any], Callable[[Any], None]]:
        """Return functions that read and write what `node` names. Its subscripts are evaluated once."""
        if not isinstance(node, ast.Subscript | ast.Attribute):
            return lambda: self.visit(node), lambda value: self._rebind(node, value)
        read_holder, write_holder = self._place(node.value)
        holder = read_holder()
        key = node.attr if isinstance(node, ast.Attribute) else self.visit(node.slice)

        def write(value: Any) -> None:
            if isinstance(holder, Composite) and (not holder.shape or isinstance(key, str)):
                write_holder(members.with_part(holder, key, value))
            elif isinstance(node, ast.Attribute):
                raise CompileError("a kernel cannot assign to an attribute", "Results leave a kernel through a tw.Out.")
            elif not isinstance(holder, View | Tiles | Tile):
                raise CompileError(f"a kernel cannot change {operands.name_of(holder)}", "Build a new value instead.")
            else:
                self._refuse_if_maybe_copied(holder)
                holder[key] = value  # type: ignore[index]

        def read() -> Any:
            return self._getattr(holder, key) if isinstance(node, ast.Attribute) else self.subscript(holder, key)

        return read, write

    def _rebind(self, node: ast.expr, value: Any) -> None:
        """A struct or a vector is a value, so changing a part gives its variable a new one."""
        if not isinstance(node, ast.Name) or node.id not in self.frame.variables:
            raise CompileError(f"`{ast.unparse(node)}` cannot be changed here", "Put it in a variable first.")
        self.assign(node, value)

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

    def Expr(self, node: ast.Expr) -> bool:
        self.visit(node.value)
        return True

    def Pass(self, node: ast.Pass) -> bool:
        return True

    def Assign(self, node: ast.Assign) -> bool:
        value = self.visit(node.value)
        for target in node.targets:
            self.assign(target, value)
        return True

    def AnnAssign(self, node: ast.AnnAssign) -> bool:
        if node.value is not None:
            self.assign(node.target, self.visit(node.value))
        return True

    def AugAssign(self, node: ast.AugAssign) -> bool:
        function = OPERATORS[type(node.op)]
        read, write = self._place(node.target)
        old = read()
        if isinstance(old, In) and isinstance(node.target, ast.Subscript):
            old = old.load()
        write(self.operate(function, old, self.visit(node.value)))
        return True

    def FunctionDef(self, node: ast.FunctionDef) -> bool:
        if node.decorator_list:
            raise CompileError("a function inside a kernel cannot have decorators", "Define it outside the kernel.")
        self.frame.variables[node.name] = self.closure(node)
        return True

    def Return(self, node: ast.Return) -> bool:
        value = None if node.value is None else self.visit(node.value)
        if self.on_return is self.compilation.junctions[0]:
            if value is not None:
                raise CompileError("a kernel cannot return a value", "Store it in a tw.Out parameter.")
            return self.jump(self.on_return, {})
        return self.jump(self.on_return, self.frame.variables | {_RETURNED: value})

    def Break(self, node: ast.Break) -> bool:
        return self.jump(self.on_break)

    def Continue(self, node: ast.Continue) -> bool:
        return self.jump(self.on_continue)

    def If(self, node: ast.If) -> bool:
        return self.branch(self._test(node.test), lambda: self.block(node.body), lambda: self.block(node.orelse))

    def Assert(self, node: ast.Assert) -> bool:
        value = self.visit(node.test)
        holds = library.truth(value.all() if operands.shape_of(value) else value)

        def text() -> printing.Text:
            variables = dict(self.frame.variables)
            self.compilation.conditional += 1
            try:
                return library.as_text(self.visit(node.msg) if node.msg else f"assert {ast.unparse(node.test)} failed")
            finally:
                self.compilation.conditional -= 1
                self.frame.variables = variables

        if holds is not True:
            exits_before = any(junction.edges for junction in self.compilation.junctions)
            checks.assert_(holds, text, reached=not self.compilation.conditional and not exits_before)
        return True

    def For(self, node: ast.For) -> bool:
        iterable = self.visit(node.iter)

        def trips() -> Iterator[None]:
            for item in library.items_of(iterable):
                self.assign(node.target, item)
                yield

        if not isinstance(iterable, range | library.Span) or not iterable:
            return self._breakable(node, lambda: self._unrolled(node, trips()))
        is_short = isinstance(iterable, range) and not iterable[MAX_UNROLLED_TRIPS:]  # `len` may overflow
        # Run-time bounds may become constants when a loop around this one unrolls.
        bounds = iterable.start, iterable.stop, iterable.step
        may_get_short = isinstance(iterable, library.Span) and self.compilation.counters.decide(bounds)

        def rolled(may_unroll: bool) -> bool:
            return self._counted(node, iterable, may_unroll=may_unroll or may_get_short)

        return self._rolled_or_unrolled(node, rolled, trips if is_short else None)

    def While(self, node: ast.While) -> bool:
        def trips() -> Iterator[None]:
            for _ in range(MAX_UNROLLED_TRIPS):
                going = self._test(node.test)
                if isinstance(going, Tile):
                    break
                if not going:
                    return
                yield
            raise _CannotUnrollError("this loop's condition is not constant")

        def trip(finished: Junction, again: Junction) -> bool:
            test = self._test(node.test)
            if not self.branch(test, lambda: True, lambda: self.jump(finished)):
                return False
            # A failed load gives zero, so without this the loop could wait for ever.
            faulted = Tile(self.builder.result(Faulted(voters=0), bool_))
            self.branch(faulted, lambda: give_up(finished, can_end=test is not True))
            return self._body(node, again)

        def give_up(finished: Junction, *, can_end: bool) -> bool:
            """A block drops its piece. A thread only leaves the loop, because others may wait for it later."""
            if not self.compilation.program.threads:
                return self.jump(self.compilation.junctions[0], {})
            if can_end:
                return self.jump(finished)
            finished.abandoned.append(self.builder.region)
            return False

        def rolled(may_unroll: bool) -> bool:
            assigned = self._changed(node.test, *node.body)
            return self.scope(lambda end: self.loop(assigned, lambda again, _: trip(end, again), may_unroll=may_unroll))

        return self._rolled_or_unrolled(node, rolled, trips)

    def _changed(self, *nodes: ast.AST) -> tuple[str, ...]:
        """Name the variables that a loop gives new values, whole or in part."""
        in_part = [name for name in stored_into(*nodes) if isinstance(self.frame.variables.get(name), Composite)]
        return tuple(dict.fromkeys([*assigned_names(*nodes), *in_part]))

    def _test(self, node: ast.expr) -> bool | Tile:
        return library.truth(self.visit(node))

    def _rolled_or_unrolled(
        self, node: ast.For | ast.While, rolled: Callable[[bool], bool], trips: Callable[[], Iterable[None]] | None
    ) -> bool:
        """A loop with constant control unrolls if its body needs constants, say to index a tuple or size a tile."""
        checkpoint = self.compilation.checkpoint()
        variables = dict(self.frame.variables)

        def afresh(loop: Callable[[], bool]) -> bool:
            self.compilation.roll_back(checkpoint)
            self.frame.variables = dict(variables)
            goes_on = self._breakable(node, loop)
            self.compilation.failed_unrollings = 0
            return goes_on

        try:
            return self._breakable(node, lambda: rolled(trips is not None))
        except CompileError as error:
            # A mistake deep in a nest would otherwise be tried with every subset of its loops unrolled.
            self.compilation.failed_unrollings += 1
            is_hopeless = self.compilation.failed_unrollings > _MAX_FAILED_UNROLLINGS
            if trips is None or is_hopeless or isinstance(error, TooLongError):
                raise
            try:
                return afresh(lambda: self._unrolled(node, trips()))
            except _CannotUnrollError:
                if not isinstance(error, UnrollingPreferredError):
                    raise error from None
            except CompileError as second:
                raise second from None
        return afresh(lambda: rolled(False))

    def _breakable(self, node: ast.For | ast.While, loop: Callable[[], bool]) -> bool:
        def whole(end: Junction) -> bool:
            outer = self.on_break, self.on_continue
            self.on_break = end
            try:
                finished = loop()
            finally:
                self.on_break, self.on_continue = outer
            return finished and self.block(node.orelse)

        return self.scope(whole)

    def _body(self, node: ast.For | ast.While, on_continue: Junction) -> bool:
        self.on_continue = on_continue
        return self.block(node.body)

    def _unrolled(self, node: ast.For | ast.While, trips: Iterable[None]) -> bool:
        return all(self.scope(lambda end: self._body(node, end)) for _ in trips)

    def _counted(self, node: ast.For, span: range | library.Span, *, may_unroll: bool) -> bool:
        start, stop, step = span.start, span.stop, span.step
        has_run_time_step = isinstance(step, Tile)
        if has_run_time_step or step == 0:
            # The loop counts its trips instead, and computes the index from that count.
            checks.require(step != 0, "shape", "the step of a range must not be zero")
            stop = functions.cdiv(stop - start, conversions.to_tile(step))
            start = 0
            step = 1

        def trip(again: Junction, index: Any) -> bool:
            if has_run_time_step:
                numbers = (span.start + index * span.step, span.start, span.stop, span.step)
                index = Tile(self.builder.shared(Stepped(*(operands.to_value(x, int64) for x in numbers)), int64))
            self.assign(node.target, index)
            return self._body(node, again)

        bounds = [operands.to_value(bound, int64) for bound in (start, stop)]
        assigned = self._changed(node.target, *node.body)
        return self.loop(assigned, trip, bounds, step=step, surely_runs=isinstance(span, range), may_unroll=may_unroll)


class _CannotUnrollError(CompileError):
    """The condition of a `while` is not constant, so the error of the rolled loop stands."""


def run_function(compilation: Compilation, closure: Closure, variables: Variables) -> Any:
    """Compile a call in place, and give its result."""
    node = closure.source.node
    body = [node.body] if isinstance(node, ast.Lambda) else node.body
    caller = compilation.builder.location if compilation.junctions else None
    frame = Frame(closure.source, closure.function, variables, frozenset(assigned_names(*body)), closure.parent, caller)
    function = Statements(compilation, frame)
    if isinstance(node, ast.Lambda):
        return function.visit(node.body)

    def whole(end: Junction) -> bool:
        function.on_return = end
        if caller is None:
            function.skip_if_empty()
        return function.block(node.body) and function.Return(ast.Return(None))

    if not function.scope(whole) and compilation.junctions:
        raise CompileError(f"{closure!r} never returns")
    result = frame.variables.get(_RETURNED)
    if isinstance(result, Unusable):
        raise result.error(f"the result of {closure!r}")
    return result


def _name_after_variable(value: Any, name: str) -> None:
    """Errors call an array by the name of its first variable."""
    if isinstance(value, View) and value._root.array:
        value._root.array.label = value._root.array.label or name
    elif isinstance(value, Storage):
        value._label = value._label or name


def _unpack(targets: Sequence[ast.expr], value: Any) -> tuple[Any, ...]:
    items = library.items_of(value)
    star = next((i for i, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
    if star is not None and len(items) >= len(targets) - 1:
        end = len(items) - (len(targets) - 1 - star)
        return (*items[:star], items[star:end], *items[end:])
    if len(items) != len(targets):
        raise CompileError(f"cannot unpack {len(items)} values into {len(targets)} names")
    return items
