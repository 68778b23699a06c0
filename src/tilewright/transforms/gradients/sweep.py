"""The reverse sweep: runs a region forward, and then takes each of its operations back, from the last.

A branch or a loop's body is run forward again when the sweep reaches it, so only what loops carry has to be saved.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilewright.dtypes import DType, int64
from tilewright.ir.core import Op, Region, Shape, Value
from tilewright.ir.ops.control import Control, For, If
from tilewright.ir.ops.faults import Require
from tilewright.ir.ops.memory import Gather, Load, Store, ViewAccess
from tilewright.ir.ops.tiles import Combining, Stepped, Take
from tilewright.ir.ops.values import Pointwise
from tilewright.ir.rewrite import Rewriter, defined_in
from tilewright.language import functions, operands, trace
from tilewright.language.tile import Tile
from tilewright.transforms.accumulation import only_adds_to
from tilewright.transforms.gradients import combining, pointwise, tiles
from tilewright.transforms.gradients.activity import Activity
from tilewright.transforms.gradients.combining import Gradients
from tilewright.transforms.gradients.memory import Memory
from tilewright.transforms.gradients.scratch import Scratch
from tilewright.transforms.gradients.writing import trip_count, trip_number, zero_gradient


class Sweep(Rewriter):
    """`mapped` has each value's latest copy. If it `replays`, a tape may have fewer slots than its loop has trips."""

    def __init__(self, activity: Activity, memory: Memory, replays: bool) -> None:
        super().__init__(trace.current().builder)
        self.activity, self.memory, self.replays = activity, memory, replays
        self.scratch: list[Scratch] = []
        self._tapes: dict[For, list[Scratch]] = {}
        self._gradients: Gradients = {}
        self._is_first_run = True

    def pull_back(self, ops: Sequence[Op], gradients: Gradients, given: Iterable[tuple[Value, Tile]] = ()) -> Gradients:
        """Add to `gradients` what these operations pass back, from their stores and from the `given` values."""
        outer, self._gradients = self._gradients, gradients
        for op in ops:
            if isinstance(op, For) and not self._goes_in_order(op):
                self._run_taping(op)
            else:
                self.inline([op])
        self._is_first_run = False
        self._add(given)
        for op in reversed(ops):
            if any(result in gradients for result in op.results) or self._stores_gradient(op):
                self.builder.location = op.location
                self._add(self._reverse(op))
        self._gradients = outer
        return gradients

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        """Run an operation forward, and write nothing."""
        if isinstance(op, Store) or (isinstance(op, Require) and not self._is_first_run):
            return []
        if isinstance(op, Load | Gather) and op.root.piece is not None:
            return [self.memory.read_again(op, self.mapped)]
        return super().rewrite(op, operands)

    def _stores_gradient(self, op: Op) -> bool:
        return any(isinstance(inner, Store) and self.memory.has_gradient(inner) for inner in op.walk())

    def _add(self, terms: Iterable[tuple[Value, Tile | None]]) -> None:
        for value, term in terms:
            if term is not None and self.activity.has_gradient(value):
                term = term.broadcast_to(value.shape) if value.shape else term.sum()
                self._gradients[value] = self._gradients[value] + term if value in self._gradients else term

    def _reverse(self, op: Op) -> Iterable[tuple[Value, Tile | None]]:
        primal, gradients = self.mapped, self._gradients
        match op:
            case If():
                return self._reverse_branch(op)
            case For():
                return self._reverse_in_order(op) if self._goes_in_order(op) else self._reverse_taped(op)
            case Combining():
                return combining.pull_back(op, primal, gradients, self.activity)
            case Store():
                return [(op.tile, self.memory.pull_store(op, primal))]
            case Load() | Gather():
                return [(op.fill, self.memory.pull_read(op, primal, gradients[op.result]))]
        gradient, inputs = gradients[op.result], [Tile(primal[value]) for value in op.operands]
        if isinstance(op, Take):
            sums = self._sums(gradient.dtype, op.source.shape)
            return [(op.source, sums.scatter([primal[index] for index in op.indices], gradient))]
        if isinstance(op, Pointwise):
            return zip(op.operands, pointwise.pull_back(op, inputs, Tile(primal[op.result]), gradient), strict=True)
        return zip(op.operands, tiles.pull_back(op, inputs, gradient), strict=True)

    def _sums(self, dtype: DType, shape: Shape) -> Scratch:
        """Each scatter clears it first, so all of one type share it."""
        for each in self.scratch:
            if (each.kind, each.dtype, each.shape) == ("sums", dtype, shape):
                return each
        self.scratch.append(Scratch.add("sums", [], dtype, shape))
        return self.scratch[-1]

    def _reverse_branch(self, branch: If) -> Iterable[tuple[Value, Tile]]:
        outside, given = self._read_inside(branch), self._of_results(branch)
        so_far = _take(self._gradients, outside)

        def side(region: Region) -> list[Value]:
            return self._pull_region(region, outside, so_far, given)

        totals = self.builder.branch(
            self.mapped[branch.condition], lambda: side(branch.then), lambda: side(branch.otherwise)
        )
        return zip(outside, map(Tile, totals), strict=True)

    def _goes_in_order(self, loop: For) -> bool:
        """Whether every trip gets the same gradient from the later ones, so that the trips need not be reversed."""
        changes_gradient = any(op.root.name in self.memory.changing for op in loop.body.find(ViewAccess))
        return not changes_gradient and only_adds_to(loop, list(filter(self.activity.has_gradient, loop.carried)))

    def _reverse_in_order(self, loop: For) -> Iterable[tuple[Value, Tile]]:
        outside, given, count = self._read_inside(loop), self._of_results(loop), len(loop.carried)

        def trip(index: Value, *carried: Value) -> list[Value]:
            self.mapped.update(zip(loop.body.params, [index, *carried[:count]], strict=True))
            totals = self._pull_region(loop.body, outside, carried[count:], given)
            return [*self._passed_on(loop), *totals]

        start, stop, *initial = (self.mapped[value] for value in loop.operands)
        results = self.builder.count(start, stop, [*initial, *_take(self._gradients, outside)], trip, loop.step)
        of_initial = ((loop.initial[slot], gradient) for slot, gradient in given.items())
        return [*zip(outside, map(Tile, results[count:]), strict=True), *of_initial]

    def _run_taping(self, loop: For) -> None:
        """Every carried value gets a tape. Those that the sweep turns out not to read are dropped afterwards."""
        self.builder.location = loop.location
        self._tapes[loop] = tapes = [Scratch.add("tape", [loop], *value.type) for value in loop.carried]
        self.scratch += tapes

        def trip() -> None:
            number, spacing = trip_number(loop, self.mapped), self._spacing(loop)
            for tape, value in zip(tapes, loop.carried, strict=True):
                tape.store([number // spacing], Tile(self.mapped[value]), mask=number % spacing == 0)
            self.inline(loop.body.ops)

        results = self.rebuild(loop, [self.mapped[value] for value in loop.operands], trip)
        self.mapped.update(zip(loop.results, results, strict=True))

    def _spacing(self, loop: For) -> Tile:
        """The trips from one slot of the loop's tapes to the next."""
        if not self.replays or not loop.carried:
            return Tile(self.builder.const(1, int64))
        return functions.maximum(functions.cdiv(trip_count(loop, self.mapped), self._tapes[loop][0].slots()), 1)

    def _reverse_taped(self, loop: For) -> Iterable[tuple[Value, Tile]]:
        builder, outside, trips = self.builder, self._read_inside(loop), trip_count(loop, self.mapped)
        slots = [slot for slot, value in enumerate(loop.carried) if self.activity.has_gradient(value)]

        def trip(turn: Value, *carried: Value) -> list[Value]:
            self._restore(loop, trips - 1 - Tile(turn))
            given = dict(zip(slots, map(Tile, carried), strict=False))
            wanted = [*(loop.carried[slot] for slot in slots), *outside]
            return self._pull_region(loop.body, wanted, [*[None] * len(slots), *carried[len(slots) :]], given)

        initial = _take(self._gradients, [*(loop.results[slot] for slot in slots), *outside])
        results = builder.count(builder.const(0, int64), trips._value, initial, trip)
        return zip([*(loop.initial[slot] for slot in slots), *outside], map(Tile, results), strict=True)

    def _restore(self, loop: For, number: Tile) -> None:
        """Map the loop's index and carried values to what they were in this trip."""
        spacing = self._spacing(loop)
        carried = [tape.load([number // spacing])._value for tape in self._tapes[loop]]

        def replay(earlier: Value, *values: Value) -> list[Value]:
            self._enter(loop, Tile(earlier), values)
            self.inline(loop.body.ops[:-1])
            return self._passed_on(loop)

        if self.replays and carried:
            carried = self.builder.count((number - number % spacing)._value, number._value, carried, replay)
        self._enter(loop, number, carried)

    def _enter(self, loop: For, number: Tile, carried: Sequence[Value]) -> None:
        start, stop, dtype = self.mapped[loop.start], self.mapped[loop.stop], loop.index.dtype
        index = operands.to_value(Tile(start).astype(int64) + number * loop.step, dtype)
        index = self.builder.shared(Stepped(index, start, stop, self.builder.const(loop.step, int64)), dtype)
        self.mapped.update(zip(loop.body.params, [index, *carried], strict=True))

    def _passed_on(self, loop: For) -> list[Value]:
        return [self.mapped[value] for value in loop.body.ops[-1].operands]

    def _pull_region(
        self, region: Region, wanted: list[Value], so_far: Sequence[Value | None], given: dict[int, Tile]
    ) -> list[Value]:
        """Give the gradients of `wanted`, which start from `so_far`. `given` has those of the region's results."""
        *ops, end = region.ops
        location = self.builder.location
        gradients = {value: Tile(total) for value, total in zip(wanted, so_far, strict=True) if total}
        self.pull_back(ops, gradients, [(end.operands[slot], gradient) for slot, gradient in given.items()])
        self.builder.location = location
        return _take(gradients, wanted)

    def _of_results(self, op: Control) -> dict[int, Tile]:
        return {slot: self._gradients[result] for slot, result in enumerate(op.results) if result in self._gradients}

    def _read_inside(self, op: Control) -> list[Value]:
        """The values from outside that its regions read, and that have gradients."""
        own, inner = defined_in(op), (each for region in op.regions for each in region.walk())
        read = dict.fromkeys(value for each in inner for value in each.operands if value not in own)
        return list(filter(self.activity.has_gradient, read))


def _take(gradients: Gradients, values: Sequence[Value]) -> list[Value]:
    """Remove these values' gradients, to pass them into a region or out of it. One that is missing is zero."""
    return [(gradients.pop(value) if value in gradients else zero_gradient(value))._value for value in values]
