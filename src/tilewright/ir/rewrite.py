"""Passes copy a program through a builder, which folds and shares as it goes, and then drop what is unused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.ir.builder import Builder, types_of
from tilewright.ir.core import Op, Region, Value
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.operations import OPERATIONS
from tilewright.ir.program import Program


class Rewriter:
    """Copies operations. A pass overrides `rewrite` for those that it changes."""

    def __init__(self, builder: Builder | None = None) -> None:
        self.builder = builder or Builder(Region())
        self.mapped: dict[Value, Value] = {}

    def run(self, program: Program, is_root: Callable[[Op], bool] | None = None) -> Program:
        """The copy, with only what its effects need, or else what the roots do."""
        self.inline(program.body.ops)
        prune(self.builder.region, is_root or has_effect)
        return replace(program, body=self.builder.region)

    def inline(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if self.builder.region.ops and self.builder.region.ops[-1].kind == "exit":
                return
            self.builder.location = op.location
            self.mapped.update(zip(op.results, self.rewrite(op, [self.mapped[arg] for arg in op.args]), strict=False))

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        """Emit what replaces `op`, whose operands are now `args`, and return its results."""
        builder = self.builder
        if op.kind in ELEMENTWISE:
            return [builder.apply(op.kind, *args)]
        if op.kind == "const":
            return [builder.table(op.attrs["value"], op.result.dtype)]
        if op.kind == "cast":
            return [builder.cast(args[0], op.result.dtype)]
        if op.kind in ("reshape", "broadcast"):
            return [getattr(builder, op.kind)(args[0], op.result.shape)]
        if op.kind == "if" and args[0].constant is not None:
            return self._dissolve(op, op.regions[0 if args[0].constant else 1])
        if op.kind == "scope":
            return self._dissolve(op, op.regions[0])
        if not op.regions and OPERATIONS[op.kind].effect == "pure":
            return [builder.pure(op.kind, args, op.result.dtype, op.result.shape, **op.attrs)]
        regions = [self.copy(region) for region in op.regions]
        builder.location = op.location
        return builder.emit(op.kind, args, types_of(op.results), regions, **op.attrs).results

    def copy(self, region: Region) -> Region:
        with self.builder.inside(Region([Value(p.dtype, p.shape) for p in region.params])) as copy:
            self.mapped.update(zip(region.params, copy.params, strict=True))
            self.inline(region.ops)
        return copy

    def _dissolve(self, op: Op, region: Region) -> Sequence[Value]:
        """Run `region` in place of `op`, inside a scope only if control can leave it early."""
        label, last = op.attrs["label"], region.ops[-1]
        if [inner for inner in region.walk() if inner.kind == "exit" and inner.attrs["target"] is label] == [last]:
            self.inline(region.ops[:-1])
            return [self.mapped[arg] for arg in last.args if arg in self.mapped]
        return self.builder.emit("scope", (), types_of(op.results), [self.copy(region)], label=label).results


def simplify(program: Program) -> Program:
    return Rewriter().run(program)


def has_effect(op: Op) -> bool:
    return OPERATIONS[op.kind].effect == "effect"


def needed(
    body: Region, is_root: Callable[[Op], bool], follow: Callable[[Op], Sequence[Value]] = lambda op: op.args
) -> tuple[set[Op], set[Value]]:
    """The operations and values that the roots depend on, through control or through the operands in `follow`."""
    parent: dict[Op, Op] = {}
    exits: dict[object, list[Op]] = {}
    owner: dict[Value, tuple[Op, int]] = {}  # the control operation and slot of each carried value or result
    for op in body.walk():
        for region in op.regions:
            parent.update(dict.fromkeys(region.ops, op))
        if op.kind == "exit":
            exits.setdefault(op.attrs["target"], []).append(op)
        elif OPERATIONS[op.kind].effect == "control":
            for values in (op.results, op.carried if op.is_loop else ()):
                owner.update({value: (op, slot) for slot, value in enumerate(values)})

    ops: set[Op] = set()
    values_needed: set[Value] = set()
    work: list[Op | Value] = [op for op in body.walk() if is_root(op)]
    while work:
        item = work.pop()
        if isinstance(item, Op) and item not in ops:
            ops.add(item)
            jumps = exits.get(item.attrs.get("label"), [])
            work += [*jumps, *([parent[item]] if item in parent else [])]
            if OPERATIONS[item.kind].effect == "control":
                work += item.deciding
            else:
                work += [arg for op in (item, *jumps) for arg in follow(op)]
        elif isinstance(item, Value) and item not in values_needed:
            values_needed.add(item)
            if item in owner:
                op, slot = owner[item]
                work += [op, *(jump.args[slot] for jump in exits.get(op.attrs["label"], []))]
                work += [op.initial[slot], op.carried[slot]] if op.is_loop else []
            elif item.op.kind != "region_parameter":
                work.append(item.op)
    return ops, values_needed


def prune(body: Region, is_root: Callable[[Op], bool] = has_effect) -> None:
    """Drop, in place, the operations, results and carried values that no root needs."""
    ops, values = needed(body, is_root)
    slots: dict[object, list[int]] = {}

    def sweep(region: Region) -> None:
        region.ops = [op for op in region.ops if op in ops]
        for op in region.ops:
            if op.kind == "exit" and op.attrs["target"] in slots:
                op.args = [op.args[slot] for slot in slots[op.attrs["target"]]]
            elif op.regions and OPERATIONS[op.kind].effect == "control":
                kept = [slot for slot, value in enumerate(op.slots) if value in values]
                slots[op.attrs["label"]] = kept
                op.results = [op.results[slot] for slot in kept] if op.results else []
                if op.is_loop:
                    counted = op.kind == "for"
                    op.args = op.args[: 2 * counted] + [op.initial[slot] for slot in kept]
                    op.regions[0].params = op.regions[0].params[:counted] + [op.carried[slot] for slot in kept]
            for inner in op.regions:
                sweep(inner)

    sweep(body)
