"""Builds run-time branches, scopes and loops from pieces of a kernel, and merges the variables after them.

A piece is a function that compiles some statements and returns whether control can reach their end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright.dtypes import int64
from tilewright.errors import CompileError
from tilewright.frontend import merging
from tilewright.frontend.frames import Compilation, Frame
from tilewright.frontend.junction import Junction
from tilewright.frontend.merging import Form, Unusable, Variables
from tilewright.ir.core import Region, Value
from tilewright.ir.ops.control import For, If, Loop, Scope
from tilewright.ir.ops.values import Const, Pointwise
from tilewright.language import trace
from tilewright.language.tile import Tile

Piece = Callable[[], bool]
_RESULT = "<result>"
_MAX_WIDENINGS = 16


class Control:
    def __init__(self, compilation: Compilation, frame: Frame) -> None:
        self.compilation, self.frame = compilation, frame
        self.builder = compilation.builder

    def jump(self, junction: Junction, variables: Variables | None = None) -> bool:
        junction.arrive(self.builder, self.frame.variables if variables is None else variables)
        return False

    def branch(self, condition: bool | Tile, then: Piece, otherwise: Piece = lambda: True) -> bool:
        if not isinstance(condition, Tile):
            return then() if condition else otherwise()
        junction, regions = self._sides(then, otherwise)
        return self._join_sides(condition, junction, regions)

    def choose(self, condition: bool | Tile, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Compile a conditional expression, and return its value."""
        if not isinstance(condition, Tile):
            return then() if condition else otherwise()

        def side(compute: Callable[[], Any]) -> Piece:
            def piece() -> bool:
                result = compute()
                self.frame.variables[_RESULT] = result
                return True

            return piece

        junction, regions = self._sides(side(then), side(otherwise))
        forms = junction.forms()
        is_pure = all(isinstance(op, (Pointwise, Const)) for region in regions for op in region.ops)
        if is_pure and not any(shape for _, shape in merging.slot_types(forms.values())):
            # As selects, `a and b` stays one condition, from which the bounds proofs can take both facts.
            self.builder.region.ops += regions[0].ops + regions[1].ops
            pairs = zip(*(merging.flatten(forms, variables) for _, variables in junction.edges), strict=True)
            self.frame.variables = merging.rebuild(forms, [self.builder.where(condition._value, *p) for p in pairs])
        else:
            self._join_sides(condition, junction, regions)
        result = self.frame.variables.pop(_RESULT)
        if isinstance(result, Unusable):
            raise result.error("this expression")
        return result

    def scope(self, body: Callable[[Junction], bool]) -> bool:
        """Run `body`, which may jump to its own end."""
        location = self.builder.location
        with self.compilation.junction() as junction, self.builder.inside(Region()) as region:
            if body(junction):
                self.jump(junction)
        self.builder.location = location
        if [edge for edge, _ in junction.edges] == [region] and not junction.abandoned:
            self.builder.region.ops += region.ops
            self.frame.variables = junction.edges[0][1]
            return True
        return self._merge(junction, Scope(region, junction.label))

    def loop(
        self,
        assigned: Sequence[str],
        body: Callable[[Junction, Tile | None], bool],
        bounds: Sequence[Value] = (),
        *,
        step: int = 1,
        surely_runs: bool = False,
        may_unroll: bool = False,
    ) -> bool:
        """Emit a `for` over `bounds`, or without them an endless loop. `body` gets its `continue` and the index."""
        before = self.frame.variables
        location = self.builder.location
        forms = {name: merging.carried_form(before[name]) for name in assigned if name in before}
        checkpoint, counters = self.compilation.checkpoint(), self.compilation.counters
        mark = len(self.frame.changed)
        for _ in range(_MAX_WIDENINGS):
            self.compilation.roll_back(checkpoint)
            with self.compilation.junction() as again, self._conditional() as region:
                index = [Value(int64)] if bounds else []
                region.params = [*index, *(Value(*kind) for kind in merging.slot_types(forms.values()))]
                entering = merging.rebuild(forms, region.params[len(index) :])
                self.frame.variables = before | entering
                if may_unroll:
                    counters.add(
                        [*map(Tile, index), *(entering[name] for name in forms if counters.decide(before[name]))]
                    )
                with trace.current().in_loop():
                    if body(again, Tile(index[0]) if index else None):
                        self.jump(again)
            # Carried values widen until one more trip changes no type.
            widened = {name: _widen(forms[name], entering[name], again, name) for name in forms}
            # Only compiling a method's call tells whether it changes its struct.
            missed = (name for name in self.frame.changed[mark:] if name in before and name not in forms)
            widened |= {name: merging.carried_form(before[name]) for name in missed}
            if widened == forms:
                break
            forms = widened
        else:
            raise CompileError("the types of this loop's variables keep changing", location=location)

        self.builder.location = location
        initial = merging.flatten(forms, before)
        # A variable that is first assigned in a loop which surely runs is defined after it. It enters as zeros.
        fresh = {name: form for name, form in again.forms().items() if name not in before and surely_runs}
        for dtype, shape in merging.slot_types(fresh.values()):
            initial.append(self.builder.broadcast(self.builder.const(0, dtype), shape))
            region.params.append(Value(dtype, shape))
        forms |= fresh
        again.emit_exits(self.builder, forms)
        if not bounds:
            self.builder.insert(Loop(initial, region, again.label))
            return False
        types = merging.slot_types(forms.values())
        start, stop = bounds
        op = self.builder.insert(For(start, stop, initial, region, again.label, step), types)
        self.frame.variables = dict.fromkeys(assigned, merging.UNASSIGNED) | before | merging.rebuild(forms, op.results)
        if surely_runs and not again.edges:
            # Control never gets here, but the region must still end in an exit.
            return self.jump(self.compilation.junctions[0], {})
        return True

    @contextmanager
    def _conditional(self) -> Iterator[Region]:
        self.compilation.conditional += 1
        try:
            with self.builder.inside(Region()) as region:
                yield region
        finally:
            self.compilation.conditional -= 1

    def _sides(self, *pieces: Piece) -> tuple[Junction, list[Region]]:
        junction = Junction()
        regions = []
        before = self.frame.variables
        location = self.builder.location
        for piece in pieces:
            self.frame.variables = dict(before)
            with self._conditional() as region:
                if piece():
                    self.jump(junction)
            regions.append(region)
        self.builder.location = location
        return junction, regions

    def _join_sides(self, condition: Tile, junction: Junction, regions: list[Region]) -> bool:
        then, otherwise = regions
        op = If(condition._value, then, otherwise, junction.label)
        if len(junction.edges) != 1:
            return self._merge(junction, op)
        # One side always jumps away, so the other simply follows the `if`, and keeps its constants.
        survivor, self.frame.variables = junction.edges[0]
        following = survivor.ops
        survivor.ops = []
        junction.emit_exits(self.builder, {})
        self.builder.insert(op)
        self.builder.region.ops += following
        return True

    def _merge(self, junction: Junction, op: If | Scope) -> bool:
        """Append `op`, with a result for each run-time value that differs between the edges into `junction`."""
        forms = junction.forms()
        junction.emit_exits(self.builder, forms)
        self.builder.insert(op, merging.slot_types(forms.values()))
        self.frame.variables = merging.rebuild(forms, op.results)
        return bool(junction.edges)


def _widen(form: Form, entering: Any, again: Junction, name: str) -> Form:
    return form if isinstance(form, Unusable) else again.form_of([entering, *again.values_of(name)])
