"""Passes copy a program through a builder, which folds and shares as it goes, and then drop what is unused."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tilewright.ir.builder import Builder
from tilewright.ir.core import REGION_PARAMETER, Effect, Label, Op, Region, Type, Value, types_of
from tilewright.ir.ops.control import AnyLoop, Control, Exit, For, If, Scope, Structured
from tilewright.ir.ops.tiles import Broadcast, Reshape
from tilewright.ir.ops.values import Apply, Cast, Const
from tilewright.ir.program import Program


class Rewriter:
    """Copies operations. A pass overrides `rewrite` for those that it changes."""

    def __init__(self, builder: Builder | None = None) -> None:
        self.builder = builder or Builder(Region())
        self.mapped: dict[Value, Value] = {}

    def run(self, program: Program, is_root: Callable[[Op], bool] | None = None) -> Program:
        """Copy the program, keeping only what the roots need. By default those are the operations with effects."""
        self.inline(program.body.ops)
        prune(self.builder.region, is_root or has_effect)
        return replace(program, body=self.builder.region)

    def inline(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if self.builder.region.ops and isinstance(self.builder.region.ops[-1], Exit):
                return
            self.builder.location = op.location
            results = self.rewrite(op, [self.mapped[operand] for operand in op.operands])
            self.mapped.update(zip(op.results, results, strict=False))

    def type_of(self, value: Value) -> Type:
        """That of the value's copy."""
        return value.type

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        """Emit what replaces `op`, whose operands are now `operands`, and return its results."""
        builder = self.builder
        if isinstance(op, Apply):
            return [builder.apply(op.kind, *operands)]
        if isinstance(op, Const):
            return [builder.table(op.value, op.result.dtype)]
        if isinstance(op, Cast):
            return [builder.cast(operands[0], op.result.dtype)]
        if isinstance(op, Reshape):
            return [builder.reshape(operands[0], self.type_of(op.result)[1])]
        if isinstance(op, Broadcast):
            return [builder.broadcast(operands[0], self.type_of(op.result)[1])]
        if isinstance(op, If) and (condition := operands[0].constant) is not None:
            return self._dissolve(op, op.then if condition else op.otherwise)
        if isinstance(op, Scope):
            return self._dissolve(op, op.body)
        if not op.regions and op.effects is Effect.NONE:
            return [builder.shared(op.with_operands(operands), *self.type_of(op.result))]
        regions = [self.copy(region) for region in op.regions]
        builder.location = op.location
        return builder.insert(op.with_operands(operands, regions), list(map(self.type_of, op.results))).results

    def copy(self, region: Region) -> Region:
        with self.builder.inside(Region([Value(*self.type_of(param)) for param in region.params])) as copy:
            self.mapped.update(zip(region.params, copy.params, strict=True))
            self.inline(region.ops)
        return copy

    def rebuild(self, loop: For, operands: list[Value], fill_body: Callable[[], object]) -> Sequence[Value]:
        """Emit `loop` with these operands, and a body that `fill_body` builds once its parameters are mapped."""
        start, _, *initial = operands
        with self.builder.inside(Region([Value(*value.type) for value in (start, *initial)])) as body:
            self.mapped.update(zip(loop.body.params, body.params, strict=True))
            fill_body()
        self.builder.location = loop.location
        return self.builder.insert(loop.with_operands(operands, [body]), types_of(initial)).results

    def _dissolve(self, op: Control, region: Region) -> Sequence[Value]:
        """Run `region` in place of `op`, inside a scope only if control can leave it early."""
        last = region.ops[-1]
        if [jump for jump in region.find(Exit) if jump.target is op.label] == [last]:
            self.inline(region.ops[:-1])
            return [self.mapped[value] for value in last.operands if value in self.mapped]
        return self.builder.insert(Scope(self.copy(region), op.label), list(map(self.type_of, op.results))).results


def simplify(program: Program) -> Program:
    return Rewriter().run(program)


def has_effect(op: Op) -> bool:
    return op.effects not in _DROPPABLE


_DROPPABLE = (Effect.NONE, Effect.READS, Effect.CONTROL)


def needed(
    body: Region, is_root: Callable[[Op], bool], follow: Callable[[Op], Sequence[Value]] = lambda op: op.operands
) -> tuple[set[Op], set[Value]]:
    """Find the operations and values that the roots depend on, through control or through the operands in `follow`."""
    parent: dict[Op, Op] = {}
    exits: dict[Label, list[Exit]] = {}
    owner: dict[Value, tuple[Control, int]] = {}  # the control operation and slot of each carried value or result
    work: list[Op | Value] = []
    for op in body.walk():
        if is_root(op):
            work.append(op)
        for region in op.regions:
            parent.update(dict.fromkeys(region.ops, op))
        if isinstance(op, Exit):
            exits.setdefault(op.target, []).append(op)
        elif isinstance(op, Control):
            for values in (op.results, op.slots):
                owner.update({value: (op, slot) for slot, value in enumerate(values)})

    ops: set[Op] = set()
    values_needed: set[Value] = set()
    while work:
        item = work.pop()
        if isinstance(item, Op) and item not in ops:
            ops.add(item)
            jumps = exits.get(item.label, []) if isinstance(item, Structured) else []
            work += jumps
            if item in parent:
                work.append(parent[item])
            if isinstance(item, Control):
                work += item.deciding
            elif not isinstance(item, Exit):
                work += [operand for op in (item, *jumps) for operand in follow(op)]
        elif isinstance(item, Value) and item not in values_needed:
            values_needed.add(item)
            if item in owner:
                control, slot = owner[item]
                work += [control, *(jump.values[slot] for jump in exits.get(control.label, []))]
                if isinstance(control, AnyLoop):
                    work += [control.initial[slot], control.carried[slot]]
            elif item.op is not REGION_PARAMETER:
                work.append(item.op)
    return ops, values_needed


def _inputs(op: Op) -> set[Value]:
    return {operand for inner in op.walk() for operand in inner.operands}


def defined_in(op: Op) -> set[Value]:
    """The parameters and results inside an operation's regions, at any depth."""
    regions = [region for inner in op.walk() for region in inner.regions]
    return {x for region in regions for x in (*region.params, *(y for inner in region.ops for y in inner.results))}


def upstream(body: Region, values: Iterable[Value]) -> set[Op]:
    """The operations of a loop's body that these values are computed from."""
    wanted, found = set(values), set()
    for op in reversed(body.ops):
        if not wanted.isdisjoint(op.results):
            found.add(op)
            wanted |= _inputs(op)
    return found


def needed_by(ops: Iterable[Op], earlier: Sequence[Op]) -> list[Op]:
    """Those of the `earlier` operations, in order, that the operands of `ops` are computed from."""
    wanted, found = {operand for op in ops for operand in op.operands}, []
    for op in reversed(earlier):
        if not wanted.isdisjoint(op.results):
            found.append(op)
            wanted.update(op.operands)
    return found[::-1]


def downstream(body: Region, values: Iterable[Value]) -> set[Op]:
    """The operations of a loop's body that are computed from these values."""
    tainted, found = set(values), set()
    for op in body.ops[:-1]:
        if not tainted.isdisjoint(_inputs(op)):
            found.add(op)
            tainted.update(op.results)
    return found


def prune(body: Region, is_root: Callable[[Op], bool] = has_effect) -> None:
    """Drop, in place, the operations, results and carried values that no root needs."""
    ops, values = needed(body, is_root)
    slots: dict[Label, list[int]] = {}

    def sweep(region: Region) -> None:
        region.ops = [op for op in region.ops if op in ops]
        for op in region.ops:
            if isinstance(op, Exit) and op.target in slots:
                op.values = [op.values[slot] for slot in slots[op.target]]
            elif isinstance(op, Control):
                kept = slots[op.label] = [slot for slot, value in enumerate(op.slots) if value in values]
                op.results = [op.results[slot] for slot in kept] if op.results else []
                if isinstance(op, AnyLoop):
                    dropped = set(op.carried) - values
                    op.initial = [op.initial[slot] for slot in kept]
                    op.body.params = [param for param in op.body.params if param not in dropped]
            for inner in op.regions:
                sweep(inner)

    sweep(body)


def relabel(region: Region, labels: dict[Label, Label] | None = None) -> None:
    """Give each operation a label of its own, in place. A pass that copies one twice needs this."""
    labels = {} if labels is None else labels
    for op in region.ops:
        if isinstance(op, Structured):
            labels[op.label] = Label()
            op.label = labels[op.label]
        elif isinstance(op, Exit):
            op.target = labels[op.target]
        for inner in op.regions:
            relabel(inner, labels)
