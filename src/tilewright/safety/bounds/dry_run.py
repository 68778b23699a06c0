"""Looks for a fault that a launch is sure to meet, so that it can be raised before anything is written.

It follows the grid's corner blocks, and their first and last threads, through the first and last trip of each loop, as
far as that needs no memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.evaluate import EVALUATORS, first_failure
from tilewright.ir.program import Program
from tilewright.ir.rewrite import needed
from tilewright.ir.roots import Argument

_MAX_CORNERS, _MAX_STEPS = 16, 20_000


class _FoundError(Exception):
    pass


def without_message(op: Op) -> list[Value]:
    """An operation's operands, apart from those that an assert only shows."""
    return op.args[:3] if op.kind == "require" else op.args


class DryRun:
    def __init__(self, program: Program, sites: Collection[int]) -> None:
        self._program = program
        self._relevant, _ = needed(program.body, lambda op: op.attrs.get("site") in sites)

    def find(self, argument: Callable[[Argument], Any], grid: Sequence[int]) -> Exception | None:
        corners = itertools.product(*(sorted({0, count - 1}) for count in grid))
        threads = sorted({0, self._program.block_size - 1}) if self._program.threads else [None]
        with np.errstate(all="ignore"):
            for block, thread in itertools.product(itertools.islice(corners, _MAX_CORNERS), threads):
                try:
                    _Block(self._relevant, argument, block, thread).run(self._program.body)
                except _FoundError as found:
                    site, numbers = found.args
                    return self._program.sites[site].error(numbers, block, thread)
        return None


class _Block:
    def __init__(
        self, relevant: set[Op], argument: Callable[[Argument], Any], index: tuple[int, ...], thread: Any
    ) -> None:
        self.relevant, self.argument, self.index, self.thread = relevant, argument, index, thread
        self.known: dict[Value, Any] = {}
        self.steps = _MAX_STEPS

    def run(self, region: Region) -> tuple[set[Label], list[Any] | None]:
        """Run as far as control surely goes. Gives where it may jump then, and with what, if that is one sure place."""
        for op in region.ops:
            if op not in self.relevant:
                continue
            self.steps -= 1
            args = [self.known.get(arg) for arg in op.args]
            if op.kind == "exit":
                return {op.attrs["target"]}, args
            self._bind(op.results, ())
            if op.kind in ("if", "scope", "for", "loop"):
                targets, values = self._control(op, args)
                if targets and values is not None:
                    return targets, values
                if targets:
                    later = region.ops[region.ops.index(op) + 1 :]
                    return targets.union(*(other.escapes() for other in later)), None
            elif all(arg is not None for arg in args[: len(without_message(op))]):
                self._bind(op.results, [self._evaluate(op, args)])
        return set(), None

    def _bind(self, values: Sequence[Value], arrays: Sequence[Any] | None) -> None:
        self.known.update(zip(values, itertools.chain(arrays or (), itertools.repeat(None)), strict=False))

    def _evaluate(self, op: Op, args: list[Any]) -> Any:
        if op.kind in ("check", "require"):
            failure = first_failure(op, args[:3])
            if failure is not None:
                shown = [None if bits is None else bits.item() for bits in args[3:]]
                raise _FoundError(op.attrs["site"], (*failure[1], *shown))
            return np.ones((1, *op.result.shape), bool) if op.results else None
        if op.kind == "argument":
            number = self.argument(op.attrs["which"])
            return None if number is None else np.array([number], op.result.dtype.numpy)
        if op.kind == "block_index":
            return np.array([self.index[op.attrs["axis"]]], np.int64)
        if op.kind == "thread_rank":
            return np.array([self.thread], np.int32)
        if op.kind == "faulted":
            return np.array([False])
        return EVALUATORS[op.kind](op, *args) if op.kind in EVALUATORS else None

    def _control(self, op: Op, args: list[Any]) -> tuple[set[Label], list[Any] | None]:
        label = op.attrs["label"]
        if self.steps <= 0 or any(arg is None for arg in args[: len(op.deciding)]):
            return op.escapes(), None
        if op.kind in ("if", "scope"):
            targets, values = self.run(op.regions[op.kind == "if" and not args[0].item()])
            if targets == {label}:
                self._bind(op.results, values)
            return targets - {label}, values
        body = op.regions[0]
        if op.kind == "loop":
            self._bind(body.params, args)
            self.run(body)
            return op.escapes(), None
        trips = range(args[0].item(), args[1].item(), op.attrs["step"])
        if not trips:
            self._bind(op.results, args[2:])
            return set(), None
        self._bind(body.params, [np.array([trips[0]]), *args[2:]])
        self.run(body)
        if not op.escapes() and trips[-1] != trips[0]:
            self._bind(body.params, [np.array([trips[-1]])])
            self.run(body)
        return op.escapes(), None
