"""Finds the range of every integer in a kernel, and with it the checks that cannot fail.

It runs once on any arguments, for the checks that are proved, and again on a launch's own.
Facts come from loops and branches only. A check or an assert gives none, because a block runs on after one fails.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from tilewright.axes import MAX_LENGTH
from tilewright.dtypes import bool_
from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.ops.control import Exit, For, If, Loop, Scope
from tilewright.ir.ops.faults import Check, Require
from tilewright.ir.ops.groups import ThreadRank
from tilewright.ir.ops.tiles import Arange, BlockIndex, Reduce, Stepped
from tilewright.ir.ops.values import Apply, Const, LaunchArgument
from tilewright.ir.program import Program
from tilewright.ir.roots import Argument
from tilewright.safety.bounds import intervals
from tilewright.safety.bounds.intervals import EITHER, FALSE, TRUE, Interval
from tilewright.safety.bounds.linear import Form, Prover, combine

# The range of an argument, or None for any value of its type.
Arguments = Callable[[Argument], Interval | None]
_SAFE_DISTANCES = (-(2**63) + 1, 2**63 - 1)  # between a loop's bounds: neither they nor their negations wrap


def any_launch(which: Argument) -> Interval | None:
    """Give the range that an argument has in every launch."""
    if which.kind in ("scalar", "words"):
        return None
    return (1 if which.kind == "grid" else 0), MAX_LENGTH


def exactly(argument: Callable[[Argument], Any]) -> Arguments:
    """Give the ranges of one launch. `argument` gives its numbers, and None for a scalar that may be any."""

    def range_of(which: Argument) -> Interval | None:
        number = argument(which)
        return None if number is None else (number, number)

    return range_of


def exact_range(op: Op, range_of: Callable[[Value], Interval]) -> Interval | None:
    """The range of an integer result that has a rule, if it surely does not wrap."""
    result = op.result
    if result.dtype is bool_ and op.kind in ("cast", "minimum", "maximum", "xor"):
        return None
    if any(operand.dtype.is_float for operand in op.operands):
        return None
    ranges = list(map(range_of, op.operands))
    if op.kind in ("shl", "shr") and ranges[1][1] >= result.dtype.bits:
        return None
    found = intervals.RULES[op.kind](*ranges)
    return found if found is not None and intervals.within(found, result.dtype.limits) else None


class Ranges:
    """The range analysis of one program, which tries to prove the checks in `sites` and trusts the others."""

    longest = MAX_LENGTH  # that an output's axis can be

    def __init__(self, program: Program, arguments: Arguments, sites: Collection[int]) -> None:
        self.found: dict[Value, Interval] = {}
        self.reached: set[Value] = set()  # the values that a block may compute
        self.exact: set[Value] = set()  # the results that cannot have wrapped
        self.doubtful: set[int] = set()  # the sites that may fail
        self._program, self._arguments, self._sites = program, arguments, sites
        self._narrowed: dict[Value, Interval] = {}  # by the conditions that hold here
        self._facts: list[Callable[[], Form]] = []  # built only when a proof needs them
        self._argument_values: dict[Argument, Value] = {}
        self._block_indices: dict[int, Value] = {}
        self._exit_ranges: dict[Label, list[Interval | None]] = {}  # of what the exits to each label pass
        self._prover = Prover(self.of, self.exact)
        self._walk(program.body)

    def of(self, value: Value) -> Interval:
        return self._narrowed.get(value) or self.found.get(value) or value.dtype.limits

    @contextmanager
    def _supposing(self) -> Iterator[None]:
        """Forget, on leaving, all that was assumed inside."""
        narrowed = self._narrowed
        fact_count = len(self._facts)
        self._narrowed = dict(narrowed)
        yield
        self._narrowed = narrowed
        del self._facts[fact_count:]

    def _walk(self, region: Region) -> None:
        """An `_on_` method returns False if control never gets past its operation."""
        self.reached.update(region.params)
        for op in region.ops:
            self.reached.update(op.results)
            handler = getattr(self, "_on_" + op.kind, None)
            if handler is not None:
                if handler(op) is False:
                    return
            elif op.kind in intervals.RULES and not op.result.dtype.is_float:
                self._compute(op)

    def _compute(self, op: Op) -> None:
        if found := exact_range(op, self.of):
            self.found[op.result] = found
            self.exact.add(op.result)

    def _on_const(self, op: Const) -> None:
        if not op.result.dtype.is_float:
            number = int(op.constant)
            self.found[op.result] = number, number

    def _on_argument(self, op: LaunchArgument) -> None:
        self._argument_values[op.which] = op.result
        if not op.result.dtype.is_float:
            given = self._arguments(op.which)
            limits = op.result.dtype.limits
            self.found[op.result] = given if given and intervals.within(given, limits) else limits

    def _on_block_index(self, op: BlockIndex) -> None:
        self._block_indices[op.axis] = op.result
        _, most_blocks = self._arguments(Argument("grid", axis=op.axis)) or op.result.dtype.limits
        last = max(most_blocks - 1, 0)
        for _, size in self._piece_sizes(op.axis):
            last = min(last, self.longest // size)
        self.found[op.result] = 0, last

    def _piece_sizes(self, axis: int) -> list[tuple[Argument, int]]:
        """List the lengths that this axis of the grid cuts evenly, each with its piece's size."""
        return [
            (root.length(i), size)
            for root in self._program.roots.values()
            for i, size in enumerate(root.piece or ())
            if size and root.grid_axis(i) == axis and (i > 0 or not root.splits)
        ]

    def _on_thread_rank(self, op: ThreadRank) -> None:
        self.found[op.result] = 0, self._program.block_size - 1

    def _on_stepped(self, op: Stepped) -> None:
        """The loop counts its trips from `stop - start`, so the index lies between them only if that cannot wrap."""
        index = op.result
        first, end, step = self.of(op.start), self.of(op.stop), self.of(op.step)
        self.found[index] = self.of(op.value)
        if not intervals.within((end[0] - first[1], end[1] - first[0]), _SAFE_DISTANCES):
            return
        if step[0] >= 0 and first[0] < end[1]:
            self.found[index] = first[0], end[1] - 1
            self._assume_between(op.start, index, op.stop, ascending=True)
        elif step[1] <= 0 and end[0] < first[1]:
            self.found[index] = end[0] + 1, first[1]
            self._assume_between(op.start, index, op.stop, ascending=False)

    def _assume_between(self, start: Value, index: Value, stop: Value, *, ascending: bool) -> None:
        gap = self._prover.gap
        if ascending:
            self._facts += [lambda: gap(start, index), lambda: gap(index, stop, 1)]
        else:
            self._facts += [lambda: gap(index, start), lambda: gap(stop, index, 1)]

    def _on_arange(self, op: Arange) -> None:
        self.found[op.result] = 0, op.result.size - 1

    def _on_not(self, op: Apply) -> None:
        if op.result.dtype is bool_:
            (condition,) = op.inputs
            self.found[op.result] = intervals.opposite(self.of(condition))

    def _on_where(self, op: Apply) -> None:
        if op.result.dtype.is_float:
            return
        condition, if_true, if_false = op.inputs
        sides = []
        for outcome, value in ((True, if_true), (False, if_false)):
            with self._supposing():
                if self._assume(condition, outcome):
                    sides.append(self.of(value))
        self.found[op.result] = intervals.hull(sides[0], sides[-1]) if sides else op.result.dtype.limits
        self.exact.add(op.result)

    def _on_reduce(self, op: Reduce) -> None:
        """A combiner that only ever chooses one of its operands, as `max` and `argmax` do, keeps their range."""
        params = op.combine.params
        count = len(op.tiles)
        for slot, combined in enumerate(op.combine.ops[-1].operands):
            if not combined.dtype.is_float and _choices(combined.op) == {params[slot], params[slot + count]}:
                self.found[op.results[slot]] = self.of(op.tiles[slot])

    def _on_check(self, op: Check) -> None:
        passes = op.site not in self._sites or self._is_in_range(op)
        if not passes:
            self.doubtful.add(op.site)
        self.found[op.result] = TRUE if passes and self.of(op.active) == TRUE else EITHER

    def _is_in_range(self, op: Check) -> bool:
        with self._supposing():
            if not self._assume(op.active, True):
                return True
            return self._at_least_zero(op.index) and self._below(op.index, op.limit)

    def _on_require(self, op: Require) -> None:
        if op.site in self._sites and not self._surely(op.condition):
            self.doubtful.add(op.site)

    def _on_exit(self, op: Exit) -> None:
        ranges = [None if value.dtype.is_float else self.of(value) for value in op.values]
        earlier = self._exit_ranges.get(op.target, ranges)
        self._exit_ranges[op.target] = [
            intervals.hull(a, b) if a and b else None for a, b in zip(ranges, earlier, strict=True)
        ]

    def _on_if(self, op: If) -> bool:
        rejoining = []  # the outcomes after which control may go on past the `if`
        for outcome, region in ((True, op.then), (False, op.otherwise)):
            with self._supposing():
                if self._assume(op.condition, outcome):
                    self._walk(region)
                    if any(isinstance(inner, Exit) and inner.target is op.label for inner in region.walk()):
                        rejoining.append(outcome)
        if len(rejoining) == 1:
            self._assume(op.condition, rejoining[0])
        return self._merge_exits(op)

    def _on_scope(self, op: Scope) -> bool:
        with self._supposing():
            self._walk(op.body)
        return self._merge_exits(op)

    def _merge_exits(self, op: If | Scope) -> bool:
        """Give the results the ranges that the exits passed, and say whether any exit was reached."""
        ranges = self._exit_ranges.get(op.label)
        if ranges is None:
            return False
        self.found.update({value: found for value, found in zip(op.results, ranges, strict=False) if found})
        return True

    def _on_loop(self, op: Loop) -> bool:
        with self._supposing():
            self._walk(op.body)
        return False

    def _on_for(self, op: For) -> None:
        first, end = self.of(op.start), self.of(op.stop)
        ascending = op.step > 0
        low, high = (first[0], end[1] - 1) if ascending else (end[0] + 1, first[1])
        if low > high:
            return
        if first[0] == first[1]:  # then the last trip is a whole number of steps from the first
            slack = (high - low) % abs(op.step)
            if ascending:
                high -= slack
            else:
                low += slack
        self.found[op.index] = low, high
        with self._supposing():
            self._assume_between(op.start, op.index, op.stop, ascending=ascending)
            self._walk(op.body)

    def _assume(self, condition: Value, outcome: bool) -> bool:
        """Narrow ranges to where `condition` has this outcome, and say whether it can."""
        if self.of(condition) == (FALSE if outcome else TRUE):
            return False
        if condition in self._narrowed:
            return True
        self._narrowed[condition] = TRUE if outcome else FALSE
        op = condition.op
        if not isinstance(op, Apply):
            return True
        if op.kind == "not":
            return self._assume(op.inputs[0], not outcome)
        if op.kind == ("and" if outcome else "or"):
            return all(self._assume(part, outcome) for part in op.inputs)
        if op.kind in ("lt", "le", "eq", "ne") and op.inputs[0].dtype.is_integer:
            return self._assume_comparison(op, outcome)
        return True

    def _assume_comparison(self, op: Apply, outcome: bool) -> bool:
        a, b = op.inputs
        if op.kind == "lt":
            return self._order(a, b, 1) if outcome else self._order(b, a, 0)
        if op.kind == "le":
            return self._order(a, b, 0) if outcome else self._order(b, a, 1)
        are_equal = outcome if op.kind == "eq" else not outcome
        if are_equal:
            return self._order(a, b, 0) and self._order(b, a, 0)
        # That they differ helps only where their order is known already.
        if self.of(a)[0] >= self.of(b)[1]:
            return self._order(b, a, 1)
        if self.of(a)[1] <= self.of(b)[0]:
            return self._order(a, b, 1)
        return True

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
        if self.of(condition) == TRUE:
            return True
        op = condition.op
        if not isinstance(op, Apply):
            return False
        if op.kind == "and":
            return all(map(self._surely, op.inputs))
        if op.kind not in ("lt", "le", "eq") or not op.inputs[0].dtype.is_integer:
            return False
        a, b = op.inputs
        if op.kind == "eq":
            return self._proves(self._prover.gap(a, b)) and self._proves(self._prover.gap(b, a))
        return self._proves(self._prover.gap(a, b, 1 if op.kind == "lt" else 0))

    def _at_least_zero(self, index: Value) -> bool:
        return self.of(index)[0] >= 0 or self._proves(self._prover.form(index))

    def _below(self, index: Value, limit: Value) -> bool:
        return self.of(index)[1] < self.of(limit)[0] or self._proves(self._prover.gap(index, limit, 1))

    def _proves(self, goal: Form) -> bool:
        return self._prover.proves(goal, [*(fact() for fact in self._facts), *self._grid_facts()])

    def _grid_facts(self) -> Iterator[Form]:
        """A block lies inside the grid, and each of its pieces starts inside its tensor."""
        for axis in range(self._program.rank):
            if axis not in self._block_indices:
                continue
            for which, size in [(Argument("grid", axis=axis), 1), *self._piece_sizes(axis)]:
                if which in self._argument_values:
                    limit, index = self._argument_values[which], self._block_indices[axis]
                    yield combine((1, {limit: 1}), (-size, {index: 1}), constant=-1)


def _choices(op: Op) -> set[Value]:
    """If `op` always gives one of two operands unchanged, return those two."""
    if isinstance(op, Apply) and op.kind in ("minimum", "maximum", "where"):
        return set(op.inputs[-2:])
    return set()
