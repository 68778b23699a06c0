"""Takes the reports, and as many checks as can go, out of a thread kernel's loops.

A restartable stretch is compiled twice. In the *hopeful* copy, a check that fails only jumps to the start of the
original, which meets the same fault and reports it. So a check is one comparison, and later code knows it passed.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.ir.core import Effect, Label, Op, Region, Value, types_of
from tilewright.ir.ops.control import Loop, Scope
from tilewright.ir.ops.faults import Fallible
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter, prune, relabel
from tilewright.transforms.checks.convergence import keep_converged
from tilewright.transforms.checks.hopeful import HopefulCopier
from tilewright.transforms.checks.loop_copies import LoopCopier
from tilewright.transforms.checks.narrowing import narrow
from tilewright.transforms.checks.restartable import stretches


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
        cheap = narrow(cheap, cheapener.hopeful, cheapener.trip_tests)
        cheap = keep_converged(cheap, {scope.label for scope in cheapener.hopeful})
    return Cheapened(cheap, cheapener.before_loop, cheapener.hoped_for)


class _Cheapener(LoopCopier):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.hopeful: list[Scope] = []
        self.hoped_for: set[int] = set()
        self.trip_tests: dict[Value, Loop] = {}
        self._stretches = {stretch[0]: stretch for stretch in stretches(program.body)}
        self._terminators = {region.ops[-1] for op in program.body.walk() for region in op.regions}

    def inline(self, ops: Sequence[Op]) -> None:
        at = 0
        while at < len(ops):
            if stretch := self._stretches.get(ops[at]):
                self._twice(stretch)
            else:
                super().inline([ops[at]])
            at += len(stretch) if stretch else 1

    def _twice(self, stretch: Sequence[Op]) -> None:
        builder, done, goes_on = self.builder, Label(), stretch[-1] not in self._terminators
        results = [result for op in stretch if op.effects is not Effect.NONE for result in op.results if goes_on]
        hopeful, plain = HopefulCopier(builder, self.mapped), Rewriter(builder)
        plain.mapped = self.mapped

        def run(copier: Rewriter) -> None:
            copier.inline(stretch)
            if goes_on:
                builder.exit(done, [self.mapped[result] for result in results])

        with builder.inside(Region()) as both:
            with builder.inside(Region()) as first:
                run(hopeful)
            self.hopeful.append(builder.insert(Scope(first, hopeful.restart)))
            run(plain)
        self.mapped.update(zip(results, builder.insert(Scope(both, done), types_of(results)).results, strict=True))
        if goes_on:  # afresh, so that later passes still know their constants and alignments
            plain.inline([op for op in stretch if op.effects is Effect.NONE])
        self.before_loop |= hopeful.before_loop
        self.hoped_for |= hopeful.hoped_for
        self.trip_tests |= hopeful.trip_tests
