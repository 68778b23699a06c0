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
from tilewright.frontend.merging import Form, Junction, Unusable, Variables
from tilewright.ir.core import Region, Value
from tilewright.ir.operations import POINTWISE
from tilewright.language import trace
from tilewright.language.tile import Tile

Piece = Callable[[], bool]
_RESULT = "<result>"
_MAX_WIDENINGS = 16


class Control:
    def __init__(self, compilation: Compilation, frame: Frame) -> None:
        self.compilation, self.frame, self.builder = compilation, frame, compilation.builder

    def jump(self, junction: Junction, variables: Variables | None = None) -> bool:
        junction.arrive(self.builder, self.frame.variables if variables is None else variables)
        return False

    def branch(self, condition: bool | Tile, then: Piece, otherwise: Piece = lambda: True) -> bool:
        if not isinstance(condition, Tile):
            return (then if condition else otherwise)()
        junction, regions = self._sides(then, otherwise)
        return self._join_sides(condition, junction, regions)

    def choose(self, condition: bool | Tile, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """The value of a conditional expression."""
        if not isinstance(condition, Tile):
            return (then if condition else otherwise)()

        def side(compute: Callable[[], Any]) -> Piece:
            def piece() -> bool:
                result = compute()
                self.frame.variables[_RESULT] = result
                return True

            return piece

        junction, regions = self._sides(side(then), side(otherwise))
        forms = junction.forms()
        simple = all(op.kind in POINTWISE or op.kind == "const" for region in regions for op in region.ops)
        if simple and not any(shape for _, shape in merging.slot_types(list(forms.values()))):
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
        if [edge for edge, _ in junction.edges] == [region] and not junction.strays:
            self.builder.region.ops += region.ops
            self.frame.variables = junction.edges[0][1]
            return True
        return self._merge(junction, "scope", [], [region])

    def loop(
        self,
        assigned: Sequence[str],
        body: Callable[[Junction, Tile | None], bool],
        bounds: Sequence[Value] = (),
        *,
        step: int = 1,
        surely_runs: bool = False,
    ) -> bool:
        """A `for` over `bounds`, or without them an endless loop. `body` gets the next trip and the index."""
        before, location = self.frame.variables, self.builder.location
        forms = {name: merging.carried_form(before[name]) for name in assigned if name in before}
        checkpoint = self.compilation.checkpoint()
        for _ in range(_MAX_WIDENINGS):
            self.compilation.roll_back(checkpoint)
            with self.compilation.junction() as again, self._conditional() as region:
                index = [Value(int64)] if bounds else []
                region.params = [*index, *(Value(*kind) for kind in merging.slot_types(list(forms.values())))]
                entering = merging.rebuild(forms, region.params[len(index) :])
                self.frame.variables = before | entering
                with trace.current().in_loop():
                    if body(again, Tile(index[0]) if index else None):
                        self.jump(again)
            # Carried values widen until one more trip changes no type.
            widened = {name: _widen(forms[name], entering[name], again, name) for name in forms}
            if widened == forms:
                break
            forms = widened
        else:
            raise CompileError("the types of this loop's variables keep changing", location=location)

        self.builder.location = location
        initial = merging.flatten(forms, before)
        fresh = {name: form for name, form in again.forms().items() if name not in before and surely_runs}
        for dtype, shape in merging.slot_types(list(fresh.values())):
            initial.append(self.builder.broadcast(self.builder.const(0, dtype), shape))
            region.params.append(Value(dtype, shape))
        forms |= fresh
        again.emit_exits(self.builder, forms)
        if not bounds:
            self.builder.emit("loop", initial, (), [region], label=again.label)
            return False
        types = merging.slot_types(list(forms.values()))
        op = self.builder.emit("for", [*bounds, *initial], types, [region], label=again.label, step=step)
        self.frame.variables = dict.fromkeys(assigned, merging.UNASSIGNED) | before | merging.rebuild(forms, op.results)
        return bool(again.edges) or not surely_runs or self._unreachable()

    def _unreachable(self) -> bool:
        """End a region that control never gets to the end of."""
        return self.jump(self.compilation.junctions[0], {})

    @contextmanager
    def _conditional(self) -> Iterator[Region]:
        self.compilation.conditional += 1
        try:
            with self.builder.inside(Region()) as region:
                yield region
        finally:
            self.compilation.conditional -= 1

    def _sides(self, *pieces: Piece) -> tuple[Junction, list[Region]]:
        junction, regions, before, location = Junction(), [], self.frame.variables, self.builder.location
        for piece in pieces:
            self.frame.variables = dict(before)
            with self._conditional() as region:
                if piece():
                    self.jump(junction)
            regions.append(region)
        self.builder.location = location
        return junction, regions

    def _join_sides(self, condition: Tile, junction: Junction, regions: list[Region]) -> bool:
        if len(junction.edges) != 1:
            return self._merge(junction, "if", [condition._value], regions)
        # One side always jumps away, so the other simply follows the `if`, and keeps its constants.
        survivor, self.frame.variables = junction.edges[0]
        following, survivor.ops = survivor.ops, []
        junction.emit_exits(self.builder, {})
        self.builder.emit("if", [condition._value], (), regions, label=junction.label)
        self.builder.region.ops += following
        return True

    def _merge(self, junction: Junction, kind: str, args: list[Value], regions: list[Region]) -> bool:
        forms = junction.forms()
        junction.emit_exits(self.builder, forms)
        op = self.builder.emit(kind, args, merging.slot_types(list(forms.values())), regions, label=junction.label)
        self.frame.variables = merging.rebuild(forms, op.results)
        return bool(junction.edges)


def _widen(form: Form, entering: Any, again: Junction, name: str) -> Form:
    return form if isinstance(form, Unusable) else again.form_of([entering, *again.values_of(name)])
