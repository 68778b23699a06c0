"""The ranges in a hopeful copy, found by induction over its loops' trips.

Each carried integer is supposed to be small and, if it is like an index, never to rise and never to fall. Whatever some
trip might refute is dropped, until the rest holds. That settles a binary search's checks, and shows that it ends.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from tilewright.dtypes import int64
from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.ops.control import AnyLoop, Control, Exit, For, If, Loop, Scope
from tilewright.ir.ops.faults import Check
from tilewright.ir.ops.memory import Read, Write
from tilewright.ir.ops.values import Apply
from tilewright.ir.program import Program
from tilewright.ir.roots import Argument
from tilewright.safety.bounds.intervals import Interval, are_disjoint, within
from tilewright.safety.bounds.linear import Form
from tilewright.safety.bounds.ranges import Ranges, any_launch

SMALL = -(2**30), 2**30 - 1  # so that the sum of two fits in 32 bits
_KEEPS_MAGNITUDE = ("add", "sub", "cast", "minimum", "maximum", "where", "shr", "floordiv", "mul")
_MAX_CHOICES = 3  # nested branches that are followed back from a trip's end


class Claim(NamedTuple):
    carried: Value
    never: Literal["grows large", "rises", "falls"]


def induce(program: Program, hopeful: Collection[Scope]) -> Induction:
    loops = [loop for copy in hopeful for loop in copy.body.find(AnyLoop)]
    indices = _indices(program.body)
    carried = [value for loop in loops for value in loop.carried if value.dtype is int64]
    claims = {Claim(value, "grows large") for value in carried}
    claims.update(Claim(value, never) for value in carried if value in indices for never in ("rises", "falls"))
    while (ranges := Induction(program, claims, indices)).refuted:
        claims -= ranges.refuted
    return ranges


def range_test(op: Op) -> tuple[Value, Value] | None:
    """The index and the limit, if this is `0 <= index and index < limit`."""
    match op.kind, *(x.op for x in op.operands):
        case "and", Apply(kind="le", inputs=[zero, index]), Apply(kind="lt", inputs=[same, limit]):
            return (index, limit) if zero.constant == 0 and same is index else None
    return None


class Induction(Ranges):
    """The ranges, if tensors are short and the claims hold at the start of each trip. Valid only if none is refuted."""

    longest = SMALL[1]

    def __init__(self, program: Program, claims: set[Claim], indices: set[Value]) -> None:
        self._claims, self._indices = claims, indices
        self.refuted: set[Claim] = set()
        self.tested: set[Value] = set()  # the carried values that may not start small
        self.passing: set[Op] = set()  # the range tests that cannot fail
        self.ending: set[AnyLoop] = set()  # the loops in whose every trip a small value goes on in its one direction
        self._loops: dict[Label, AnyLoop] = {}
        self._exits: dict[Label, list[tuple[Exit, list[Callable[[], Form]]]]] = {}  # each with its facts
        super().__init__(program, _if_short, {check.site for check in program.body.find(Check)})

    def _on_loop(self, op: Loop) -> bool:
        with self._supposing():
            self._suppose(op)
            return super()._on_loop(op)

    def _on_for(self, op: For) -> None:
        with self._supposing():
            self._suppose(op)
            super()._on_for(op)
        small = (result for result, x in zip(op.results, op.carried, strict=True) if self._is_small(x))
        self.found.update(dict.fromkeys(small, SMALL))

    def _on_and(self, op: Apply) -> None:
        self._compute(op)
        if (pair := range_test(op)) and self._at_least_zero(pair[0]) and self._below(*pair):
            self.passing.add(op)

    def _on_exit(self, op: Exit) -> None:
        super()._on_exit(op)
        self._exits.setdefault(op.target, []).append((op, list(self._facts)))
        if loop := self._loops.get(op.target):
            self._confirm(loop, op.values)

    def _is_small(self, carried: Value) -> bool:
        return Claim(carried, "grows large") in self._claims

    def _suppose(self, loop: AnyLoop) -> None:
        self._loops[loop.label] = loop
        self.ending.add(loop)
        for carried, initial in zip(loop.carried, loop.initial, strict=True):
            if self._is_small(carried):
                self.found[carried] = SMALL
                if not within(self.of(initial), SMALL):
                    if carried in self._indices and not are_disjoint(self.of(initial), SMALL):
                        self.tested.add(carried)
                    else:
                        self.refuted.add(Claim(carried, "grows large"))
            if Claim(carried, "falls") in self._claims:
                self._order(initial, carried, 0)
            if Claim(carried, "rises") in self._claims:
                self._order(carried, initial, 0)

    def _confirm(self, loop: AnyLoop, passed: Sequence[Value]) -> None:
        for carried, value in zip(loop.carried, passed, strict=True):
            if self._is_small(carried) and not within(self.of(value), SMALL):
                self.refuted.add(Claim(carried, "grows large"))
        for values in self._cases(passed, _MAX_CHOICES):
            moves = [self._confirm_direction(*pair) for pair in zip(loop.carried, values, strict=True)]
            if not any(moves):
                self.ending.discard(loop)

    def _confirm_direction(self, carried: Value, passed: Value) -> bool:
        """Say also whether it surely takes a step, of which a small value has only so many."""
        has_moved = False
        for claim, pair in (Claim(carried, "falls"), (carried, passed)), (Claim(carried, "rises"), (passed, carried)):
            if claim in self._claims and claim not in self.refuted:
                if self._proves(self._prover.gap(*pair, 1)):
                    has_moved = True
                elif not self._proves(self._prover.gap(*pair)):
                    self.refuted.add(claim)
        return has_moved and self._is_small(carried)

    def _cases(self, values: Sequence[Value], depth: int) -> Iterator[Sequence[Value]]:
        """What the values are on each path through the branches that give them, while that path's facts are assumed."""
        branch = next((x.op for x in values if isinstance(x.op, If | Scope) and x.dtype is int64), None)
        if branch is None or depth == 0:
            yield values
            return
        for jump, facts in self._exits.get(branch.label, ()):
            given = dict(zip(branch.results, jump.values, strict=True))
            with self._supposing():
                self._facts += facts
                yield from self._cases([given.get(x, x) for x in values], depth - 1)


def _if_short(which: Argument) -> Interval | None:
    return (0, SMALL[1]) if which.kind == "shape" else any_launch(which)


def _indices(body: Region) -> set[Value]:
    """The values that are about as large as some index, and so are worth testing for being small."""
    sources: dict[Value, list[Value]] = {}
    targets = {op.label: op for op in body.find(Control)}
    for jump in body.find(Exit):
        target = targets[jump.target]
        for at, value in enumerate(jump.values):
            sources.setdefault(target.slots[at], []).append(value)
    for loop in body.find(AnyLoop):
        for carried, initial in zip(loop.carried, loop.initial, strict=True):
            sources.setdefault(carried, []).append(initial)
        sources.update({result: [carried] for result, carried in zip(loop.results, loop.carried, strict=False)})
    pending = [x for op in body.walk() if isinstance(op, Read | Write) for x in op.coordinates]
    found = set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.op.operands if value.op.kind in _KEEPS_MAGNITUDE else sources.get(value, [])
    return found
