"""Finds the range of every integer in a kernel, and with it the checks that cannot fail.

It runs once on any arguments, for the checks that are proved, and again on a launch's own.
Facts come from loops and branches only. A check or an assert gives none, because a block runs on after one fails.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from tilewright.axes import MAX_LENGTH
from tilewright.dtypes import bool_
from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.program import Program
from tilewright.ir.roots import Argument
from tilewright.safety.bounds import intervals
from tilewright.safety.bounds.intervals import EITHER, FALSE, TRUE, Interval
from tilewright.safety.bounds.linear import Form, Prover, combine

# The range of an argument, or None for any value of its type.
Arguments = Callable[[Argument], Interval | None]


def any_launch(which: Argument) -> Interval | None:
    return None if which.kind in ("scalar", "words") else (int(which.kind == "grid"), MAX_LENGTH)


class Ranges:
    """`reached` has the values that a block may compute, `found` their ranges, `doubtful` the sites that may fail."""

    def __init__(self, program: Program, arguments: Arguments, sites: Collection[int]) -> None:
        self.found: dict[Value, Interval] = {}
        self.reached: set[Value] = set()
        self.doubtful: set[int] = set()
        self._program, self._arguments, self._sites = program, arguments, sites
        self._narrowed: dict[Value, Interval] = {}  # by the conditions that hold here
        self._facts: list[Callable[[], Form]] = []  # put into words only when a proof needs them
        self.exact: set[Value] = set()  # results that cannot have wrapped
        self._inputs: dict[Argument | int, Value] = {}
        self._arrivals: dict[Label, list[Interval | None]] = {}
        self._prover = Prover(self.of, self.exact)
        self._walk(program.body)

    def of(self, value: Value) -> Interval:
        return self._narrowed.get(value) or self.found.get(value) or value.dtype.limits

    @contextmanager
    def _supposing(self) -> Iterator[None]:
        narrowed, count = self._narrowed, len(self._facts)
        self._narrowed = dict(narrowed)
        yield
        self._narrowed = narrowed
        del self._facts[count:]

    def _walk(self, region: Region) -> None:
        self.reached.update(region.params)
        for op in region.ops:
            self.reached.update(op.results)
            special = getattr(self, "_on_" + op.kind, None)
            if special is not None:
                if special(op) is False:
                    return
            elif op.kind in intervals.RULES and not op.args[0].dtype.is_float and not op.result.dtype.is_float:
                self._compute(op)

    def _compute(self, op: Op) -> None:
        result, args = op.result, [self.of(arg) for arg in op.args]
        if result.dtype is bool_ and op.kind in ("cast", "minimum", "maximum", "xor"):
            return
        found = intervals.RULES[op.kind](*args)
        if op.kind in ("shl", "shr") and args[1][1] >= result.dtype.bits:
            return
        if found is not None and intervals.within(found, result.dtype.limits):
            self.found[result] = found
            self.exact.add(result)

    def _on_const(self, op: Op) -> None:
        if not op.result.dtype.is_float:
            self.found[op.result] = (int(op.result.constant),) * 2

    def _on_argument(self, op: Op) -> None:
        self._inputs[op.attrs["which"]] = op.result
        if not op.result.dtype.is_float:
            given, limits = self._arguments(op.attrs["which"]), op.result.dtype.limits
            self.found[op.result] = given if given and intervals.within(given, limits) else limits

    def _on_block_index(self, op: Op) -> None:
        self._inputs[op.attrs["axis"]] = op.result
        count = self._arguments(Argument("grid", axis=op.attrs["axis"])) or op.result.dtype.limits
        last = [MAX_LENGTH // size for _, size in self._piece_sizes(op.attrs["axis"])]
        self.found[op.result] = (0, min([max(count[1] - 1, 0), *last]))

    def _piece_sizes(self, axis: int) -> list[tuple[str, int]]:
        roots = [root for root in self._program.roots.values() if axis or not root.splits]
        return [(root.name, size) for root in roots if root.piece and axis < root.ndim and (size := root.piece[axis])]

    def _on_thread_rank(self, op: Op) -> None:
        self.found[op.result] = (0, self._program.block_size - 1)

    def _on_stepped(self, op: Op) -> None:
        """The loop counts its trips from `stop - start`, so this holds only if that cannot wrap."""
        (value, start, stop, step), gap, index = op.args, self._prover.gap, op.result
        first, end, steps = self.of(start), self.of(stop), self.of(step)
        self.found[index] = self.of(value)
        if not intervals.within(intervals.RULES["sub"](end, first) or end, (-(2**63) + 1, 2**63 - 1)):
            return
        if steps[0] >= 0 and first[0] < end[1]:
            self.found[index] = first[0], end[1] - 1
            self._facts += [lambda: gap(start, index), lambda: gap(index, stop, 1)]
        elif steps[1] <= 0 and end[0] < first[1]:
            self.found[index] = end[0] + 1, first[1]
            self._facts += [lambda: gap(index, start), lambda: gap(stop, index, 1)]

    def _on_arange(self, op: Op) -> None:
        self.found[op.result] = (0, op.result.size - 1)

    def _on_not(self, op: Op) -> None:
        if op.result.dtype is bool_:
            self.found[op.result] = intervals.opposite(self.of(op.args[0]))

    def _on_where(self, op: Op) -> None:
        if op.result.dtype.is_float:
            return
        sides = []
        for outcome, value in zip((True, False), op.args[1:], strict=True):
            with self._supposing():
                sides += [self.of(value)] if self._assume(op.args[0], outcome) else []
        self.found[op.result] = intervals.hull(sides[0], sides[-1]) if sides else op.result.dtype.limits
        self.exact.add(op.result)

    def _on_reduce(self, op: Op) -> None:
        """A combiner that only ever chooses one of its operands, as `max` and `argmax` do, keeps their range."""
        params, count = op.regions[0].params, len(op.args)
        for slot, value in enumerate(op.regions[0].ops[-1].args):
            chooses = value.op.kind in ("minimum", "maximum", "where") and not value.dtype.is_float
            if chooses and set(value.op.args[-2:]) == {params[slot], params[slot + count]}:
                self.found[op.results[slot]] = self.of(op.args[slot])

    def _on_check(self, op: Op) -> None:
        index, limit, active = op.args
        passes = op.attrs["site"] not in self._sites
        if not passes:
            with self._supposing():
                passes = not self._assume(active, True) or (self._at_least_zero(index) and self._below(index, limit))
        if not passes:
            self.doubtful.add(op.attrs["site"])
        self.found[op.result] = TRUE if passes and self.of(active) == TRUE else EITHER

    def _on_require(self, op: Op) -> None:
        if op.attrs["site"] in self._sites and not self._surely(op.args[0]):
            self.doubtful.add(op.attrs["site"])

    def _on_exit(self, op: Op) -> None:
        ranges = [None if arg.dtype.is_float else self.of(arg) for arg in op.args]
        earlier = self._arrivals.get(op.attrs["target"], ranges)
        self._arrivals[op.attrs["target"]] = [
            a and b and intervals.hull(a, b) for a, b in zip(ranges, earlier, strict=True)
        ]

    def _on_if(self, op: Op) -> bool:
        continuing = []
        for outcome, region in zip((True, False), op.regions, strict=True):
            with self._supposing():
                if self._assume(op.args[0], outcome):
                    self._walk(region)
                    label = op.attrs["label"]
                    continuing += [outcome] if any(o.attrs.get("target") is label for o in region.walk()) else []
        if len(continuing) == 1:
            self._assume(op.args[0], continuing[0])
        return self._arrive(op)

    def _on_scope(self, op: Op) -> bool:
        with self._supposing():
            self._walk(op.regions[0])
        return self._arrive(op)

    def _arrive(self, op: Op) -> bool:
        ranges = self._arrivals.get(op.attrs["label"])
        self.found.update({value: found for value, found in zip(op.results, ranges or (), strict=False) if found})
        return ranges is not None

    def _on_loop(self, op: Op) -> bool:
        with self._supposing():
            self._walk(op.regions[0])
        return False

    def _on_for(self, op: Op) -> None:
        (start, stop), index, step = op.args[:2], op.regions[0].params[0], op.attrs["step"]
        first, end = self.of(start), self.of(stop)
        low, high = (first[0], end[1] - 1) if step > 0 else (end[0] + 1, first[1])
        if low > high:
            return
        if first[0] == first[1]:  # then the last trip is a whole number of steps from the first
            low, high = (low, high - (high - low) % step) if step > 0 else (low + (high - low) % -step, high)
        self.found[index] = low, high
        gap = self._prover.gap
        with self._supposing():
            if step > 0:
                self._facts += [lambda: gap(start, index), lambda: gap(index, stop, 1)]
            else:
                self._facts += [lambda: gap(index, start), lambda: gap(stop, index, 1)]
            self._walk(op.regions[0])

    def _assume(self, condition: Value, outcome: bool) -> bool:
        """Narrow ranges to where `condition` has this outcome, and say whether it can."""
        if self.of(condition) == (FALSE if outcome else TRUE):
            return False
        if condition in self._narrowed:
            return True
        self._narrowed[condition] = TRUE if outcome else FALSE
        kind, args = condition.op.kind, condition.op.args
        if kind == "not":
            return self._assume(args[0], not outcome)
        if kind == ("and" if outcome else "or"):
            return all(self._assume(arg, outcome) for arg in args)
        if kind not in ("lt", "le", "eq", "ne") or not args[0].dtype.is_integer:
            return True
        a, b = args
        if kind in ("lt", "le"):
            return self._order(a, b, int(kind == "lt")) if outcome else self._order(b, a, int(kind == "le"))
        if outcome == (kind == "eq"):
            return self._order(a, b, 0) and self._order(b, a, 0)
        if self.of(a)[0] >= self.of(b)[1]:
            return self._order(b, a, 1)
        return self._order(a, b, 1) if self.of(a)[1] <= self.of(b)[0] else True

    def _order(self, low: Value, high: Value, least: int) -> bool:
        """Assume that `high - low >= least`."""
        a, b = self.of(low), self.of(high)
        if a[0] + least > b[1]:
            return False
        self._narrowed[low] = a[0], min(a[1], b[1] - least)
        self._narrowed[high] = max(b[0], a[0] + least), b[1]
        self._facts.append(lambda: self._prover.gap(low, high, least))
        return True

    def _surely(self, condition: Value) -> bool:
        kind, args = condition.op.kind, condition.op.args
        if self.of(condition) == TRUE or (kind == "and" and all(map(self._surely, args))):
            return True
        if kind not in ("lt", "le", "eq") or not args[0].dtype.is_integer:
            return False
        orders = [args, args[::-1]] if kind == "eq" else [args]
        return all(self._proves(self._prover.gap(low, high, int(kind == "lt"))) for low, high in orders)

    def _at_least_zero(self, index: Value) -> bool:
        return self.of(index)[0] >= 0 or self._proves(self._prover.form(index))

    def _below(self, index: Value, limit: Value) -> bool:
        return self.of(index)[1] < self.of(limit)[0] or self._proves(self._prover.gap(index, limit, 1))

    def _proves(self, goal: Form) -> bool:
        return self._prover.proves(goal, [*(fact() for fact in self._facts), *self._grid_facts()])

    def _grid_facts(self) -> Iterator[Form]:
        """A block lies inside the grid, and each of its pieces starts inside its tensor."""
        for axis in range(self._program.rank):
            limits = [(Argument("grid", axis=axis), 1)]
            limits += [(Argument("shape", name, axis), size) for name, size in self._piece_sizes(axis)]
            for limit, scale in limits:
                if axis in self._inputs and limit in self._inputs:
                    yield combine((1, {self._inputs[limit]: 1}), (-scale, {self._inputs[axis]: 1}), constant=-1)
