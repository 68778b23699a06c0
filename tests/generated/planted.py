"""Faults to plant in the proofs and the back end, each with a seed whose program exposes it.

After a change to the generator, find the seeds again: PYTHONPATH=src:tests python -m generated.planted
"""

import inspect
import sys
import tempfile
import textwrap
from typing import Any, NamedTuple
from unittest import mock

from generated import irregular
from generated.comparison import compare
from generated.elements import move
from generated.formulas import evaluate
from generated.products import multiply
from generated.races import attempt
from support import building_every_artifact

from tilewright.backends.cuda.codegen.memory import SharedMemoryAsCpp
from tilewright.backends.cuda.emit.threads import ThreadEmitter
from tilewright.backends.cuda.layout import exchange
from tilewright.backends.cuda.layout.indices import _Copier
from tilewright.backends.cuda.layout.reductions import Combiner
from tilewright.backends.cuda.memory import allocate
from tilewright.backends.cuda.memory.access import Accesses
from tilewright.backends.cuda.memory.alignment import Alignment
from tilewright.backends.cuda.memory.tiles import GlobalTiles
from tilewright.backends.cuda.schedule.barriers import _Barriers
from tilewright.backends.cuda.schedule.multistage import _Multistage
from tilewright.backends.cuda.schedule.pipeline import _Pipeliner
from tilewright.backends.cuda.schedule.waits import _Waits
from tilewright.errors import CompileError
from tilewright.ir import untyped
from tilewright.safety.bounds import ranges, verdict
from tilewright.safety.races import (
    affine,
    case_ranges,
    conflicts,
    constraints,
    control,
    elimination,
    launches,
    relations,
    transfer,
    walk,
)
from tilewright.simulator.errors import MachineError
from tilewright.transforms.checks import hopeful, induction, loop_ranges, restartable

TARGETS = ["sm_90a", "sm_80", "all-checks"]
MASK_KEEPS_RUNS = "self._alignment.of(op.mask).constant_along"
ROUNDED = "value.op.value.astype(np.float64)"


class Fault(NamedTuple):
    function: Any
    right: str
    wrong: str
    seed: int
    trial: Any = compare

    def planted(self):
        source = textwrap.dedent(inspect.getsource(self.function))
        assert source.count(self.right) == 1, f"{self.function.__name__} has changed"
        made = {}
        exec("from __future__ import annotations\n" + source.replace(self.right, self.wrong), made)
        owner = sys.modules[self.function.__module__]
        *classes, name = self.function.__qualname__.split(".")
        faulty = type(self.function)(made[name].__code__, self.function.__globals__, name, made[name].__defaults__)
        return mock.patch.object(getattr(owner, classes[0]) if classes else owner, name, faulty)


def roam(seed, folder, *_):
    """These kernels are lowered alike for every target."""
    irregular.compare(seed, folder, "sm_90a")


FAULTS = {
    "an index may equal its limit": Fault(ranges.Ranges._below, "[1] < self.of(limit)", "[1] <= self.of(limit)", 6),
    "an index may be -1": Fault(ranges.Ranges._at_least_zero, "[0] >= 0", "[0] >= -1", 439),
    "integers never wrap": Fault(ranges.exact_range, " and intervals.within(found, result.dtype.limits)", "", 16),
    "a branch teaches too much": Fault(ranges.Ranges._order, "b[1] - least)", "b[1] - least - 1)", 10),
    "a loop's last trip is forgotten": Fault(ranges.Ranges._on_for, "end[1] - 1)", "end[1] - 2)", 479),
    "every index fits in 32 bits": Fault(verdict.Bounds.judge, "within(each, int32.limits)", "True", 45),
    "a thread's index may equal its limit": Fault(walk.Walk._on_check, "numbers < limit", "numbers <= limit", 6),
    "a warp's barrier orders the block": Fault(walk.Walk._on_sync, "op.size", "BLOCK", 96),
    "a branch's barrier always runs": Fault(conflicts._Search.between, " and barrier.reach.guards <= guards", "", 312),
    "threads share every unknown": Fault(conflicts._free_stride, "unknown.level >= size", "True", 138),
    "what a thread loads is uniform": Fault(walk.Walk._on_read, "results, level", "results, BLOCK", 36),
    "a range may end at its limit": Fault(loop_ranges.is_within, ".lt(", ".le(", 141, roam),
    "a range fits in 32 bits": Fault(loop_ranges._fits, "isinstance(value.op, Cast) and", "True or", 159, roam),
    "a restart may read its own writes": Fault(restartable._Footprint.then, "later.read -", "self.read -", 57, roam),
    "a restart may repeat an atomic": Fault(restartable._shared_by, "isinstance(op, Fallible)", "True", 285, roam),
    "a carried integer starts small": Fault(induction.Induction._suppose, "not within", "False and within", 91, roam),
    "a carried integer stays small": Fault(induction.Induction._confirm, "and not", "and False and", 14, roam),
    "an index cannot turn": Fault(induction.Induction._confirm_direction, "elif not", "elif False and", 1192, roam),
    "a range test needs one end": Fault(induction.Induction._on_and, " and self._below(*pair)", "", 1036, roam),
    "a deferred check is lost": Fault(hopeful.HopefulCopier._hope, "and_(self._extra", "or_(self._extra", 46, roam),
    "no barrier between accesses to an output": Fault(_Barriers._conflict, "a.memory == b.memory", "False", 1),
    "no barrier before reuse": Fault(_Barriers._conflict, "a.memory.per_warp == b.memory.per_warp", "False", 1),
    "no barrier in an exchange": Fault(exchange.convert, "scratch.barrier()", "pass", 17),
    "a ragged edge is one too long": Fault(GlobalTiles._is_inside, ".lt(emit.cast(", ".le(emit.cast(", 9),
    "every copy of an element stores": Fault(GlobalTiles.store, "is_owner(layout.copies)", "true()", 1),
    "a scan forgets earlier threads": Fault(Combiner._scan, "emit.or_(preceded, upper)", "upper", 7),
    "a stage is released too soon": Fault(_Waits._place, "isinstance(op, Release)", "False", 197),
    "a result is used in flight": Fault(_Waits._depends, "pending.result in inner.operands", "False", 2, multiply),
    "live buffers share their bytes": Fault(allocate.pack, ".last >= first", ".last < 0", 6, multiply),
    "no barrier after clearing shared memory": Fault(ThreadEmitter._clear, "self.barrier()", "pass", 8),
    "no fence before a release": Fault(_Barriers.visit, "op in last_readers", "False", 1, multiply),
    "a mask may cut through a vector": Fault(Accesses._run_of, MASK_KEEPS_RUNS, "", 56, multiply),
    "an unaligned limit cuts no run": Fault(Alignment._below, "aligned_along", "constant_along", 56, multiply),
    "TMA fetches an edge": Fault(_Pipeliner._is_interior, "return inside", "return builder.true()", 2, multiply),
    "no fence after cp.async": Fault(_Barriers._after, "op.ring.threads_copy", "False", 7, multiply),
    "nobody reports a check that moved": Fault(_Copier._copy, "not in self.moved_sites", ">= 0", 34, multiply),
    "one batch too many may be in flight": Fault(_Multistage._trip, "ahead - 1, 0)", "ahead, 0)", 1, multiply),
    "a copy stays in registers": Fault(_Multistage._finish, "if stage:", "if False:", 3, multiply),
    "a narrow shared load stays narrow": Fault(SharedMemoryAsCpp.on_load_shared, "({c_type(word)})", "", 9, move),
    "an untyped constant is rounded": Fault(untyped._retype, "builder.exact[value]", ROUNDED, 0, evaluate),
    "an integer stays in float32": Fault(untyped._find_untyped, ", *builder.conversions", "", 0, evaluate),
}  # fmt: skip

Facts, Control, CaseRanges = constraints.Constraints, control.ControlWalk, case_ranges._CaseRanges
IN_RELATIONS = {
    "a failed < is a strict >": (Facts._all_cases, "1 - least", "1", 146),
    "<= is strict": (Facts._all_cases, 'int(kind == "lt")', "1", 55),
    "!= is <": (Facts._all_cases, ", ordered(b, a, 1)]", "]", 235),
    "both sides of an or hold": (Facts._all_cases, 'kind == ("and" if outcome else "or")', 'kind != "not"', 23),
    "a condition that stops early never does": (Facts._all_cases, " or chosen == outcome", "", 1260),
    "a choice is the wrong way round": (Facts._choice, "result, value)", "result, b if value is a else a)", 868),
    "a related value never wraps": (Facts.value, "if value.modulus:", "if False:", 256),
    "related threads share every unknown": (Facts._variable, "level >= self._size", "True", 359),
    "no divisor is 0": (Facts._division, ", System(zero=(b, quotient, remainder))]", "]", 205),
    "no divisor is negative": (Facts._division, "[positive, negative, ", "[positive, ", 13),
    "a remainder is never its greatest": (Facts._division, "ordered(remainder, b, 1)", "ordered(remainder, b, 2)", 216),
    "a maximum is a minimum": (Facts._extreme, 'if kind == "minimum" else', "if True else", 89),
    "a product exceeds its factor": (constraints._by_signs, "(factor, scaled)", "(factor, scaled, 1)", 83),
    "no factor is negative": (constraints._by_signs, "ordered(factor, {}, 1)", "ordered({}, {}, 1)", 13),
    "a product never wraps": (transfer.evaluate, "level = ", 'exact |= op.kind == "mul"; level = ', 132),
    "a constant is rounded the wrong way": (elimination._tightened, "constant // factor", "constant // factor - 1", 70),
    "one case refutes all": (relations.Relations._refutes, "return all(", "return any(", 345),
    "a loop's index skips its start": (control._within, "Order(start, index, 0)", "Order(start, index, 1)", 357),
    "a later trip is never the next": (Control._two_trips, "periods, 1))", "periods, 2))", 83),
    "a first step is every step": (Control._two_trips, "== step else None", "== step else summary.steps[slot]", 649),
    "a counter never wraps": (control._counted, ", modulus=gap.modulus", "", 1153),
    "a counter never falls": (CaseRanges._check_carried, "next_low < low", "False", 29),
    "a counter takes one step": (CaseRanges._counter_range, "high + trips * max", "high + max", 1153),
    "a last index fails its check": (walk.Walk._on_check, "Order(index, limit, 1)", "Order(index, limit, 2)", 89),
    "a negative integer is a small one": (launches._of_its_magnitude, " or number < 0", "", 345),
    "the last block is like the others": (launches.LaunchProofs._kinds_of_block, ", (high - 1, high - 1)]", "]", 946),
    "a merged sum never wraps": (affine.shifted, "base.terms and modulus", "False and modulus", 2126),
    "rows never overlap": (constraints._by_pitches, ", ordered({}, rows, 1), ordered(rows, {}, 1)", "", 2039),
    "the first block is like the last": (launches.LaunchProofs._kinds_of_block, "(0, high - 2), ", "", 684),
}  # fmt: skip
FAULTS |= {title: Fault(*fault, attempt) for title, fault in IN_RELATIONS.items()}


def is_exposed(fault, seed, folder):
    with fault.planted(), building_every_artifact():
        try:
            fault.trial(seed, folder, *TARGETS)
        except (AssertionError, IndexError, MachineError):  # anything else means that the planting went wrong
            return True
        except CompileError as error:
            assert "NVRTC could not compile" in str(error)
            return True
    return False


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for title, each in FAULTS.items():
            if not all(word in title for word in sys.argv[1:]):
                continue
            others = range(3000) if each.trial is attempt else range(each.seed % 2, 3000, 2)  # even for thread kernels
            seeds = [each.seed, *others]
            print(f"{title}: {next((s for s in seeds if is_exposed(each, s, scratch)), 'MISSED')}", flush=True)
