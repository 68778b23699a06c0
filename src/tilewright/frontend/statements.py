"""Compiles a kernel's statements, and inlines the functions that it calls."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tilewright.diagnostics import SiteKind
from tilewright.dtypes import bool_, int64
from tilewright.errors import BoundsError, CompileError
from tilewright.frontend import copies, library, pitfalls, structs
from tilewright.frontend.counters import UnrollingPreferredError
from tilewright.frontend.expressions import OPERATORS, WriteBack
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
from tilewright.frontend.places import Places
from tilewright.ir.ops.control import If
from tilewright.ir.ops.faults import Faulted
from tilewright.ir.ops.tiles import Stepped
from tilewright.language import checks, conversions, functions, operands, printing
from tilewright.language.scratch import Storage
from tilewright.language.tile import Composite, Tile
from tilewright.language.views import In, Out, is_idle
from tilewright.language.windows import View

_RETURNED = "<returned>"
_MAX_FAILED_UNROLLINGS = 512


class Statements(Places):
    """Each statement's method returns whether control can go on to the next."""

    def __init__(self, compilation: Compilation, frame: Frame) -> None:
        super().__init__(compilation, frame)
        self.on_return = self.on_break = self.on_continue = Junction()

    def inline(self, closure: Closure, variables: Variables, write_back: WriteBack | None) -> Any:
        if self.compilation.depth >= MAX_INLINE_DEPTH:
            advice = "Calls are inlined, so recursion must end on a constant. Write it as a loop."
            raise CompileError(f"calls are nested more than {MAX_INLINE_DEPTH} deep", advice)
        self.compilation.depth += 1
        try:
            return run_function(self.compilation, closure, variables, write_back)
        finally:
            self.compilation.depth -= 1

    def skip_if_idle(self) -> None:
        """A block runs nothing if splits leave it nothing to write, or if splits or rows are wrong."""
        idle = is_idle([x for x in self.frame.variables.values() if isinstance(x, Out)])
        if idle is not False:
            self.branch(idle, lambda: self.jump(self.on_return, {}))
            self.builder.region.find(If)[0].skips_block = True

    def block(self, statements: Sequence[ast.stmt]) -> bool:
        return all(self.visit(statement) for statement in statements)

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.frame.variables[target.id] = value
            copies.note_assignment(self.frame, target.id)
            _name_after_variable(value, target.id)
        elif isinstance(target, ast.Subscript | ast.Attribute):
            self.place(target).write(value, False)
        elif isinstance(target, ast.Tuple | ast.List):
            for inner, item in zip(target.elts, _unpack(target.elts, value), strict=True):
                self.assign(inner.value if isinstance(inner, ast.Starred) else inner, item)

    def Expr(self, node: ast.Expr) -> bool:
        self.visit(node.value)
        return True

    def Pass(self, node: ast.Pass) -> bool:
        return True

    def Assign(self, node: ast.Assign) -> bool:
        value = self.visit(node.value)
        for target in node.targets:
            self.assign(target, value)
            copies.note_sources(self.frame, target, node.value)
        return True

    def AnnAssign(self, node: ast.AnnAssign) -> bool:
        if node.value is not None:
            self.assign(node.target, self.visit(node.value))
            copies.note_sources(self.frame, node.target, node.value)
        return True

    def AugAssign(self, node: ast.AugAssign) -> bool:
        function = OPERATORS[type(node.op)]
        place = self.place(node.target)
        old = place.read()
        if isinstance(old, In) and isinstance(node.target, ast.Subscript):
            old = old.load()
        operand, new = self.visit(node.value), NotImplemented
        changed: list[Any] = []
        if method := structs.method(old, f"__i{function.__name__.rstrip('_')}__"):
            # It returns its `self`, and that result is what is assigned.
            new = self.invoke(method, (place.read(), operand), {}, write_back=changed.append)
        if new is NotImplemented:
            new = self.operate(function, old, operand)
        if isinstance(node.target, ast.Name) and not changed:
            copies.check_change(self.frame, node.target, self.builder.location, by_method=False)
            self.assign(node.target, new)
        else:
            place.write(new, bool(changed))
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
        copies.check_result(self.frame, value)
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
        if holds is not True:
            message = node.msg or f"assert {ast.unparse(node.test)} failed"
            self._report_unless(holds, "assert", message, pitfalls.advice_on_assert(node.test, self.frame))
        return True

    def Raise(self, node: ast.Raise) -> bool:
        """Control goes on, as after a failed assert, since other threads may wait for this one."""
        match node:
            case ast.Raise(ast.Call(error, [message], []), None) if self.visit(error) is BoundsError:
                self._report_unless(False, "raise", message)
                return True
        raise CompileError("a kernel can raise only `tw.BoundsError(message)`", "For any other error, use `assert`.")

    def _report_unless(self, holds: bool | Tile, kind: SiteKind, message: ast.expr | str, advice: str = "") -> None:
        def text() -> printing.Text:
            variables = dict(self.frame.variables)
            self.compilation.conditional += 1
            try:
                return library.as_text(message if isinstance(message, str) else self.visit(message))
            finally:
                self.compilation.conditional -= 1
                self.frame.variables = variables

        exits_before = any(junction.edges for junction in self.compilation.junctions)
        reached = not self.compilation.conditional and not exits_before
        checks.assert_(holds, text, kind, reached=reached, advice=advice)

    def For(self, node: ast.For) -> bool:
        iterable = self.visit(node.iter)
        if isinstance(iterable, library.Span) and isinstance(node.iter, ast.Call) and len(node.iter.args) > 1:
            self.check_bound(iterable.start, node.iter.args[1])

        def trips() -> Iterator[None]:
            for item in library.items_of(iterable):
                self.assign(node.target, item)
                copies.note_items(self.frame, node.target)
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
        match node.test:  # inside the loop, nothing shows where a counter started
            case ast.Compare(ast.Name(counter), [ast.Lt() | ast.LtE()], [bound]):
                self.check_bound(self.frame.variables.get(counter), bound)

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


def run_function(
    compilation: Compilation, closure: Closure, variables: Variables, write_back: WriteBack | None = None
) -> Any:
    """Compile a call in place, and give its result. `write_back` gets the `self` of a method that has changed it."""
    node = closure.source.node
    body = [node.body] if isinstance(node, ast.Lambda) else node.body
    caller = compilation.builder.location if compilation.junctions else None
    frame = Frame(closure.source, closure.function, variables, frozenset(assigned_names(*body)), closure.parent, caller)
    frame.receiver = _receiver(closure, variables)
    if caller is not None:
        copies.note_arguments(frame)
    function = Statements(compilation, frame)

    def whole(end: Junction) -> bool:
        function.on_return = end
        if caller is None:
            function.skip_if_idle()
        return function.block(body) and function.Return(ast.Return(None))  # type: ignore[arg-type]

    if isinstance(node, ast.Lambda):
        result = function.visit(node.body)
        copies.check_result(frame, result)
    elif function.scope(whole) or not compilation.junctions:
        result = frame.variables.get(_RETURNED)
    else:
        raise CompileError(f"{closure!r} never returns")
    if isinstance(result, Unusable):
        raise result.error(f"the result of {closure!r}")
    if frame.receiver in frame.changed:
        if write_back is None:
            advice = "Call it as `value.method(...)`. In an operator or a property, change a copy: `copy = self`."
            raise CompileError(f"{closure!r} changes `{frame.receiver}`, and here the change would be lost", advice)
        write_back(frame.variables[frame.receiver])
    return result


def _receiver(closure: Closure, variables: Variables) -> str:
    """Name the parameter that is `self`, if this is a struct's method."""
    node = closure.source.node
    name = next((arg.arg for arg in (*node.args.posonlyargs, *node.args.args)), "")
    if closure.parent or not structs.is_method_of(variables.get(name), closure.function):
        return ""
    if isinstance(node, ast.FunctionDef) and name in assigned_names(*node.body):
        advice = "Assign to its fields, or give the new value another name."
        raise CompileError(f"{closure!r} is a struct's method, so it cannot assign to `{name}` itself", advice)
    return name


def _name_after_variable(value: Any, name: str) -> None:
    """Errors call an array by the name of its first variable."""
    if isinstance(value, View) and value._root.array:
        value._root.array.label = value._root.array.label or name
    elif isinstance(value, Storage):
        value._label = value._label or name


def _unpack(targets: Sequence[ast.expr], value: Any) -> tuple[Any, ...]:
    items = library.unpacked(value)
    star = next((i for i, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
    if star is not None and len(items) >= len(targets) - 1:
        end = len(items) - (len(targets) - 1 - star)
        return (*items[:star], items[star:end], *items[end:])
    if len(items) != len(targets):
        raise CompileError(f"cannot unpack {len(items)} values into {len(targets)} names")
    return items
