"""Finds the loop that a kernel could split among blocks: one that only accumulates, with no effect before its end."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir.core import Label, Op, Region, Value, users
from tilewright.ir.ops.control import AnyLoop, Control, Exit, For, If, Scope, escapes
from tilewright.ir.ops.faults import Fallible, Faulted
from tilewright.ir.ops.memory import Gather, Load, MemoryAccess
from tilewright.ir.ops.tiles import Dot, Reshape
from tilewright.ir.ops.values import Apply
from tilewright.ir.program import Program
from tilewright.ir.rewrite import has_effect

ASSOCIATIVE = ("add", "minimum", "maximum", "and", "or", "xor")
_SUMMAND = {"sub": 0, "fma": 2}  # the operand that these add to


class Unsplittable(Exception):
    """Its message says why."""


class Accumulation(NamedTuple):
    loop: For
    kinds: tuple[str, ...]  # how each carried value takes in a trip's term
    region: Region  # that holds the loop, and all that follows it
    before: list[Op]  # what every part repeats, at any depth

    @property
    def reads_output(self) -> bool:
        """Whether every part reads what the owner may later overwrite."""
        return any(isinstance(op, MemoryAccess) and op.root.writable for op in (*self.before, *self.loop.walk()))


def find_accumulation(program: Program) -> Accumulation:
    """The kernel's last loop, if it can be split. Otherwise this raises `Unsplittable`."""
    if program.ordered:
        raise Unsplittable("the kernel is ordered")
    if program.body.find(Faulted):
        raise Unsplittable("a `while` loop must learn of every fault in its piece")
    region, loop = _last_loop(program.body)
    ops = list(program.body.walk())
    before = ops[: ops.index(loop)]
    if escapes(loop):
        raise Unsplittable("it may end early")
    for op in (*before, *loop.walk()):
        if has_effect(op) and not isinstance(op, Fallible):
            raise Unsplittable("the kernel writes or prints before the loop has ended")
        if isinstance(op, MemoryAccess) and op.root.scope:
            raise Unsplittable("the kernel reads a tw.Atomic before the loop has ended")
    after = (op for outer in region.ops[region.ops.index(loop) + 1 :] for op in outer.walk())
    if any(isinstance(op, Dot) for op in after):
        raise Unsplittable("a product follows it, whose operands could then not be fetched ahead")
    if not loop.carried:
        raise Unsplittable("it carries no value")
    sums = _Sums(loop)
    return Accumulation(loop, tuple(map(sums.kind_of, loop.carried)), region, before)


def carries_a_total(loop: For) -> bool:
    """Whether any of the values that it carries is only accumulated into."""
    sums = _Sums(loop)
    for carried in loop.carried:
        with contextlib.suppress(Unsplittable):
            return bool(sums.kind_of(carried))
    return False


def only_adds_to(loop: For, carried: Sequence[Value]) -> bool:
    """Whether each of these ends as its initial value plus terms that do not depend on it."""
    sums = _Sums(loop)
    try:
        return all(sums.kind_of(value) == "add" for value in carried)
    except Unsplittable:
        return False


def _last_loop(region: Region) -> tuple[Region, For]:
    """Of the loops that load. It may lie in a last branch or scope, since the parts all take the same way there."""
    ops = [op for op in region.ops if not isinstance(op, Exit)]
    last = next((op for op in reversed(ops) if _loads_in_loop(op)), None)
    if last is None:
        raise Unsplittable("no loop loads anything")
    if isinstance(last, For):
        return region, last
    if isinstance(last, If | Scope) and last is ops[-1]:
        acting = [side for side in last.regions if any(map(has_effect, side.walk()))]
        if len(acting) == 1:
            return _last_loop(acting[0])
    raise Unsplittable("the last loop is a `while`, may end early, or lies in a branch that other code follows")


def _loads_in_loop(op: Op) -> bool:
    return any(isinstance(loop, AnyLoop) and (loop.body.find(Load) or loop.body.find(Gather)) for loop in op.walk())


class _Sums:
    """Follows a carried value through a trip. All that is made of it must be that value, combined with other terms."""

    def __init__(self, loop: For) -> None:
        self.loop, self.users = loop, users(loop.body)
        self.controls: dict[Label, Control] = {op.label: op for op in loop.walk() if isinstance(op, Control)}

    def kind_of(self, carried: Value) -> str:
        if carried.dtype.is_float and carried.dtype.size < 4:
            raise Unsplittable(f"it carries a {carried.dtype} value, where float32 is needed")
        chain = self._chain(carried)
        steps = {value.op for value in chain if isinstance(value.op, Apply | Dot | Reshape)}
        steps &= {user for value in chain for user in self.users.get(value, [])}
        kinds = {kind for op in steps if (kind := _step_kind(op, chain))}
        if not steps:  # no trip reads or changes it
            kinds = {"add" if carried.dtype.is_float else "or"}
        if len(kinds) != 1 or not self._is_closed(chain, carried):
            raise Unsplittable("a value that it carries is not just a sum, a maximum or a minimum")
        return kinds.pop()

    def _chain(self, carried: Value) -> set[Value]:
        chain, pending = set(), [carried]
        while pending:
            value = pending.pop()
            if value not in chain:
                chain.add(value)
                pending += [made for user in self.users.get(value, []) for made in self._made_of(value, user)]
        return chain

    def _made_of(self, value: Value, user: Op) -> Sequence[Value]:
        if isinstance(user, Apply | Dot | Reshape):
            return user.results
        if isinstance(user, Exit) and user.target in self.controls:
            control, given = self.controls[user.target], user.values
        elif isinstance(user, AnyLoop) and value not in user.deciding:
            control, given = user, user.initial
        else:
            raise Unsplittable("a trip uses a value that it carries, besides adding to it")
        slots = [slot for slot, each in enumerate(given) if each is value]
        return [each for slot in slots for each in (control.slots[slot], *control.results[slot : slot + 1])]

    def _is_closed(self, chain: set[Value], carried: Value) -> bool:
        """Whether no path replaces the value, and none passes it to another."""
        if chain.intersection(self.loop.carried) != {carried}:
            return False
        for op in self.loop.body.walk():
            if isinstance(op, Exit) and op.target in self.controls:
                pairs = zip(self.controls[op.target].slots, op.values, strict=True)
            elif isinstance(op, AnyLoop):
                pairs = zip(op.carried, op.initial, strict=True)
            else:
                continue
            if any(slot in chain and value not in chain for slot, value in pairs):
                return False
        return True


def _step_kind(op: Op, chain: set[Value]) -> str | None:
    """How an operation combines a value of the chain with a term, or None if it only passes the value on."""
    places = [place for place, operand in enumerate(op.operands) if operand in chain]
    if all(op.operands[place].size == op.result.size for place in places):
        if isinstance(op, Reshape) or (op.kind == "where" and places == [1, 2]):
            return None
        if op.kind in ASSOCIATIVE and len(places) == 1:
            return op.kind
        if places == [2 if isinstance(op, Dot) else _SUMMAND.get(op.kind)]:
            return "add"
    raise Unsplittable("a trip uses a value that it carries, besides adding to it")
