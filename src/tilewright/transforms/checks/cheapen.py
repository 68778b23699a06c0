"""Takes the reports, and as many checks as can go, out of a thread kernel's loops.

A restartable stretch is compiled twice. In the *hopeful* copy, a check that fails only jumps to the start of the
original, which meets the same fault and reports it. So a check is one comparison, and later code knows it passed.

Elsewhere, a loop whose range can be checked before it gets a copy without those checks, with the original as fallback.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.dtypes import bool_, int32
from tilewright.ir.core import Effect, Label, Op, Region, Value, types_of
from tilewright.ir.ops.control import Exit, For, Scope, escapes
from tilewright.ir.ops.faults import Check, Fallible, Faulted, Require
from tilewright.ir.ops.memory import Allocate
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter, prune, relabel
from tilewright.transforms.checks.convergence import keep_converged
from tilewright.transforms.checks.loop_ranges import LoopRange, is_within, loop_range, passes_throughout
from tilewright.transforms.checks.narrowing import are_short, leave_unless, narrow
from tilewright.transforms.checks.restartable import stretches

_MAX_COPIED_OPS = 400  # of a loop that gets a fallback of its own


class Cheapened(NamedTuple):
    program: Program
    before_loop: Collection[int] = ()  # the sites that are checked once for all trips
    hoped_for: Collection[int] = ()  # those that only compare


def cheapen_checks(program: Program) -> Cheapened:
    if not any(isinstance(op, Fallible) for op in program.body.looped()):
        return Cheapened(program)
    cheapener = _Cheapener(program)
    cheapener.inline(program.body.ops)
    cheap = replace(program, body=cheapener.builder.region)
    relabel(cheap.body)
    prune(cheap.body)
    if cheapener.hopeful:
        cheap = keep_converged(narrow(cheap, cheapener.hopeful), {scope.label for scope in cheapener.hopeful})
    return Cheapened(cheap, cheapener.before_loop, cheapener.hoped_for)


class _Cheapener(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.hopeful: list[Scope] = []
        self.before_loop: set[int] = set()
        self.hoped_for: set[int] = set()
        self._stretches = {stretch[0]: stretch for stretch in stretches(program.body)}
        self._is_plain = False  # while an original is copied
        self._restart: Label | None = None  # while a hopeful copy is made
        self._polls = True
        self._settled: set[Check] = set()  # before their loop
        self._links: set[Op] = set()  # of their indices, which fit in 32 bits
        self._deferred: set[Check] = set()  # until their loop ends
        self._deferring: Label | None = None  # that loop
        self._all_passed: Value | None = None  # those checks, so far

    def inline(self, ops: Sequence[Op]) -> None:
        at = 0
        while at < len(ops):
            stretch = None if self._restart or self._is_plain else self._stretches.get(ops[at])
            if stretch:
                self._twice(stretch, goes_on=stretch[-1] is not ops[-1] or ops is self.program.body.ops)
            else:
                super().inline([ops[at]])
            at += len(stretch) if stretch else 1

    def _twice(self, stretch: Sequence[Op], *, goes_on: bool) -> None:
        builder, done = self.builder, Label()
        pure = [op for op in stretch if op.effects is Effect.NONE]
        results = [result for op in stretch if op.effects is not Effect.NONE for result in op.results if goes_on]

        def run() -> None:
            self.inline(stretch)
            if goes_on:
                builder.exit(done, [self.mapped[result] for result in results])

        with builder.inside(Region()) as both:
            self._restart, self._polls = Label(), self._may_meet_garbage(stretch[0])
            with builder.inside(Region()) as hopeful:
                leave_unless(builder, are_short(builder, self.program), self._restart)
                run()
            self.hopeful.append(builder.insert(Scope(hopeful, self._restart)))
            self._restart, self._polls, self._is_plain = None, True, True
            run()
            self._is_plain = False
        self.mapped.update(zip(results, builder.insert(Scope(both, done), types_of(results)).results, strict=True))
        if goes_on:
            super().inline(pure)  # afresh, so that later passes still know their constants and alignments

    def _may_meet_garbage(self, first: Op) -> bool:
        """Whether a fault elsewhere could make a loop here endless, through a value that reaches it."""
        ops = list(self.program.body.walk())
        earlier = (op.effects for op in ops[: ops.index(first)])
        is_repeated = any(op.is_loop and first in op.regions[0].walk() for op in ops)
        return is_repeated or any(effects in (Effect.REPORTS, Effect.READS | Effect.WRITES) for effects in earlier)

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        builder = self.builder
        if self._is_plain:
            return super().rewrite(op, operands)
        if op in self._settled:
            return [builder.true()]
        if op in self._links:
            (link,) = self._link(op, operands)
            return [builder.cast(link, op.result.dtype)]
        if isinstance(op, For):
            return self._loop(op)
        if isinstance(op, Exit) and op.target is self._deferring and self._all_passed:
            return builder.exit(op.target, [*operands, self._all_passed]).results
        if isinstance(op, Faulted) and not self._polls:
            return [builder.const(False, bool_)]
        if isinstance(op, Check | Require) and self._restart:
            return self._hope(op, operands, self._restart)
        return super().rewrite(op, operands)

    def _link(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        narrowed = [self.builder.cast(operand, int32) for operand in operands]
        return narrowed if op.kind == "cast" else super().rewrite(op, narrowed)

    def _hope(self, op: Check | Require, operands: list[Value], restart: Label) -> list[Value]:
        builder = self.builder
        self.hoped_for.add(op.site)
        if isinstance(op, Require):
            leave_unless(builder, operands[0], restart)
            return []
        index, limit, active = operands
        inside = is_within(builder, index, limit)
        passes = builder.or_(builder.apply("not", active), inside)
        if op in self._deferred and self._all_passed:
            self._all_passed = builder.and_(self._all_passed, passes)
            return [inside]
        leave_unless(builder, passes, restart)
        return [builder.true() if active.constant else inside]

    def _loop(self, loop: For) -> Sequence[Value]:
        builder, certain, may_copy = self.builder, _made_in_every_trip(loop), _may_copy(loop)
        found = loop_range(loop, loop.body.find(Check) if may_copy else certain if self._restart else [])
        if found is None:
            return self._copy(loop, None)
        passes = self._passes(found)
        if self._restart and set(found.chains) <= set(certain):
            leave_unless(builder, passes, self._restart)
            return self._copy(loop, found)
        return builder.branch(passes, lambda: self._copy(loop, found), lambda: self._copy(loop, None))

    def _passes(self, found: LoopRange) -> Value:
        super().inline(found.invariants)
        self.builder.location = found.loop.location
        self.before_loop.update(check.site for check in found.chains)
        return passes_throughout(self.builder, found, self.mapped)

    def _copy(self, loop: For, found: LoopRange | None) -> Sequence[Value]:
        """Copy the loop, without the checks that were `found` to pass."""
        builder, chains = self.builder, found.chains if found else {}
        saved = self._settled, self._links, self._deferred, self._deferring, self._all_passed
        self._settled, self._links = self._settled | set(chains), self._links.union(*chains.values())
        start, stop = (builder.cast(self.mapped[x], int32 if found else x.dtype) for x in (loop.start, loop.stop))
        initial = [self.mapped[value] for value in loop.initial]

        # With no branch between them, the loads of several trips can be in flight at once.
        may_defer = self._restart and not escapes(loop) and not any(op.is_loop for op in loop.body.walk())
        deferred = {op for op in loop.body.ops if may_defer and isinstance(op, Check) and op not in chains}
        if deferred:
            initial.append(builder.true())
        with builder.inside(Region([Value(*value.type) for value in (start, *initial)])) as body:
            self.mapped.update(zip(loop.body.params, body.params, strict=False))
            self.mapped[loop.index] = builder.cast(body.params[0], loop.index.dtype)
            if deferred:
                self._deferred, self._deferring, self._all_passed = deferred, loop.label, body.params[-1]
            self.inline(loop.body.ops)
        self._settled, self._links, self._deferred, self._deferring, self._all_passed = saved

        builder.location = loop.location
        results = builder.insert(For(start, stop, initial, body, loop.label, loop.step), types_of(initial)).results
        if deferred and self._restart:
            leave_unless(builder, results[-1], self._restart)
        return results[: len(loop.results)]


def _made_in_every_trip(loop: For) -> list[Check]:
    """If one of these would fail at either end of the loop, the kernel has a fault."""
    if escapes(loop):
        return []
    checks = []
    for op in loop.body.ops:
        if escapes(op):
            break
        if isinstance(op, Check) and op.active.constant:
            checks.append(op)
    return checks


def _may_copy(loop: For) -> bool:
    """Whether threads may take different copies of it. Only innermost loops do, so that copies cannot multiply."""
    inner = list(loop.body.walk())
    waits = any(
        Effect.SYNCHRONIZES in op.effects or (isinstance(op, Allocate) and op.root.space == "shared") for op in inner
    )
    return not waits and len(inner) <= _MAX_COPIED_OPS and not any(op.is_loop for op in inner)
