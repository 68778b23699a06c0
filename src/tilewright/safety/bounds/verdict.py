"""Sorts a kernel's checks into those that are proved, those that a launch settles, and those left to the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.dtypes import bool_, int32, int64
from tilewright.ir.core import Op, Region, Value, types_of
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter, needed
from tilewright.ir.roots import Argument
from tilewright.safety.bounds.dry_run import DryRun, without_message
from tilewright.safety.bounds.intervals import Interval, within
from tilewright.safety.bounds.ranges import Ranges, any_launch

_WIDTH_MATTERS = ("popcount", "clz")


class Verdict(NamedTuple):
    """What one launch's arguments allow."""

    device_checks: frozenset[int]
    narrow: bool  # whether the indices fit in 32 bits


def _small_launch(which: Argument) -> Interval | None:
    return None if which.kind == "words" else (int(which.kind != "scalar"), 1024)


class Bounds:
    def __init__(self, program: Program, passing: frozenset[int] = frozenset()) -> None:
        """`passing` has the checks that another proof has settled."""
        self.program = program
        self.sites = program.checks
        self.unproved = frozenset(Ranges(program, any_launch, self.sites - passing).doubtful)
        # The values worth narrowing are those that fit on small tensors. Each launch then asks if they all still do.
        small = Ranges(program, _small_launch, ()).found
        self.narrowable = {v for v, found in small.items() if v.dtype is int64 and within(found, int32.limits)}
        self.narrowable &= self._index_values(self.narrowable)
        self._dry_runs: dict[frozenset[int], DryRun] = {}

    def _index_values(self, small: set[Value]) -> set[Value]:
        """The values that addresses, masks, branches and loop bounds are computed from."""
        pending: list[Value] = []
        for op in self.program.body.walk():
            compares = op.kind in ("lt", "le", "eq", "ne") and small.issuperset(op.args)
            if compares or op.kind in ("view", "check", "gather", "load"):
                pending += op.args
            elif op.kind in ("read", "write", "atomic"):
                pending += op.args[3 if op.kind == "atomic" else 1 :][: op.attrs["root"].ndim]
            elif op.kind in ("store", "for"):
                pending += op.args[2:] if op.kind == "store" else [*op.args[:2], op.regions[0].params[0]]
        found: set[Value] = set()
        while pending:
            value = pending.pop()
            if value not in found and value.dtype.is_integer:
                found.add(value)
                pending += value.op.args if not value.op.regions else []
        return found

    def deciding_scalars(self) -> set[str]:
        """The scalar parameters on which a verdict depends."""
        _, values = needed(self.program.body, lambda op: op.attrs.get("site") in self.unproved, without_message)
        arguments = [v for v in values | self.narrowable if v.op.kind == "argument" and not v.dtype.is_float]
        return {v.op.attrs["which"].name for v in arguments if v.op.attrs["which"].kind == "scalar"}

    def judge(self, argument: Callable[[Argument], Any]) -> Verdict:
        """`argument` gives a launch's numbers, and None for a scalar that does not decide anything."""

        def exactly(which: Argument) -> Interval | None:
            number = argument(which)
            return None if number is None else (int(number), int(number))

        ranges = Ranges(self.program, exactly, self.unproved)
        found = [ranges.found.get(value, int64.limits) for value in self.narrowable & ranges.reached]
        return Verdict(frozenset(ranges.doubtful), all(within(each, int32.limits) for each in found))

    def certain_fault(self, verdict: Verdict, argument: Callable[[Argument], Any], grid: Sequence[int]) -> Any:
        sites = verdict.device_checks
        if not sites:
            return None
        if sites not in self._dry_runs:
            self._dry_runs[sites] = DryRun(self.program, sites)
        return self._dry_runs[sites].find(argument, grid)

    def specialise(self, verdict: Verdict) -> Program:
        """The program with only the verdict's checks, and with 32-bit indices if it allows them."""
        return _Specialiser(verdict.device_checks, self.narrowable if verdict.narrow else set()).run(self.program)


class _Specialiser(Rewriter):
    def __init__(self, kept: frozenset[int], narrow: set[Value]) -> None:
        super().__init__()
        self.kept, self.narrow = kept, narrow

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        builder = self.builder
        if "site" in op.attrs and op.attrs["site"] not in self.kept:
            return [builder.broadcast(builder.true(), result.shape) for result in op.results]
        if op.kind == "stepped":
            return args[:1]
        if op.kind == "faulted" and not self.kept:
            return [builder.const(False, bool_)]
        if op.kind == "for" and self.narrow.issuperset([*op.args[:2], op.regions[0].params[0]]):
            return self._narrow_loop(op, args) if abs(op.attrs["step"]) < 2**31 else super().rewrite(op, args)
        wide = [value for value in (*op.args, *op.results) if value.dtype is int64]
        if not wide or not self.narrow.issuperset(wide):
            return super().rewrite(op, args)
        small = [builder.cast(arg, int32) if arg.dtype is int64 else arg for arg in args]
        if op.kind == "arange":
            result = builder.pure("arange", (), int32, op.result.shape)
        elif op.kind in ("reshape", "broadcast") or (op.kind in ELEMENTWISE and op.kind not in _WIDTH_MATTERS):
            (result,) = super().rewrite(op, small)
        else:
            return super().rewrite(op, args)
        return [builder.cast(result, op.result.dtype)]

    def _narrow_loop(self, op: Op, args: list[Value]) -> Sequence[Value]:
        builder, (index, *carried) = self.builder, op.regions[0].params
        bounds = [builder.cast(bound, int32) for bound in args[:2]]
        with builder.inside(Region([Value(int32), *(Value(*kind) for kind in types_of(carried))])) as body:
            self.mapped[index] = builder.cast(body.params[0], int64)
            self.mapped.update(zip(carried, body.params[1:], strict=True))
            self.inline(op.regions[0].ops)
        builder.location = op.location
        return builder.emit("for", [*bounds, *args[2:]], types_of(op.results), [body], **op.attrs).results
