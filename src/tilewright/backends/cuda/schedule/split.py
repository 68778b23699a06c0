"""Decides whether a launch splits its kernel's loop among blocks, and into how many parts at most."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.abi import MAX_PARTS, Argument, Split
from tilewright.backends.cuda.remarks import Refusal
from tilewright.backends.cuda.schedule.spreading import choose_spread
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import REGISTER_FILE_BYTES, Target
from tilewright.dtypes import DType, tfloat32
from tilewright.ir.core import Op, Region
from tilewright.ir.ops.control import AnyLoop, For
from tilewright.ir.ops.memory import Gather, Load
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.ops.values import Const, LaunchArgument, Pointwise
from tilewright.ir.program import Program
from tilewright.ir.rewrite import needed
from tilewright.safety.bounds.ranges import Ranges, exactly
from tilewright.transforms.accumulation import Accumulation, Unsplittable, find_accumulation
from tilewright.transforms.counters import count_while_loops
from tilewright.transforms.guards import exits_to_guards
from tilewright.transforms.inductions import expand_inductions
from tilewright.transforms.padding import pad_tiles
from tilewright.transforms.splitting import Costs, split_loop
from tilewright.transforms.vector_products import expand_vector_products

# What one multiprocessor does in a cycle, and some times in cycles.
_BYTES, _ELEMENTS, _WGMMA_PRODUCTS = 48, 128, 2048
_SHORTEST_TRIP, _SHORTEST_READ, _LATENCY, _SIGNAL = 200, 100, 1000, 2000

_INNER_TRIPS = 8  # assumed of an inner loop whose length is not a constant
_UNKNOWN_TRIPS = 256  # and of the loop itself, where only the device can count them
_LEAST_GAIN = 8  # per cent of the launch's time


class Candidate(NamedTuple):
    """A loop that can be split, in the `program` that the passes before splitting leave."""

    program: Program
    found: Accumulation
    counting: list[Op] | None  # what computes its bounds, if the tensors' shapes alone decide them


def find_candidate(program: Program) -> Candidate | Refusal:
    program = expand_inductions(exits_to_guards(count_while_loops(expand_vector_products(program))))
    try:
        found = find_accumulation(program)
    except Unsplittable as reason:
        return Refusal(str(reason))
    if any(value.nbytes > REGISTER_FILE_BYTES for op in program.body.walk() for value in op.results):
        return Refusal("a tile needs a whole cluster")
    bounds = {found.loop.start.op, found.loop.stop.op}
    behind, _ = needed(program.body, bounds.__contains__)
    ops = [op for op in found.before if op in behind and op.results]
    return Candidate(program, found, ops if all(map(_follows_from_shapes, ops)) else None)


def _follows_from_shapes(op: Op) -> bool:
    """A scalar parameter does not, since one plan serves all its values."""
    if isinstance(op, LaunchArgument):
        return op.which.kind in ("shape", "stride", "grid")
    return isinstance(op, Const | Pointwise)


def spreads_instead(candidate: Candidate, target: Target, cluster: int | None) -> bool:
    """Whether the unsplit kernel would share its tiles among a cluster's blocks, each of which then holds less."""
    spread = choose_spread(pad_tiles(candidate.program), target, cluster)
    return not isinstance(spread, Refusal) and spread > 1


def why_not_for_grid(pieces: int, multiprocessors: int, *, has_products: bool) -> Refusal | None:
    """The quick test, which needs no look at the kernel. With no product, memory limits even a thin wave's speed."""
    waves, remaining = divmod(pieces, multiprocessors)
    if has_products and remaining:
        parts = multiprocessors // remaining
        is_thin = 100 * (parts - 1) >= _LEAST_GAIN * parts * (waves + 1)
    else:
        is_thin = not waves
    return None if is_thin else Refusal("the pieces keep enough of the GPU busy")


def why_not_for_loop(candidate: Candidate) -> Refusal | None:
    if any(op.is_loop for op in candidate.found.before):
        return Refusal("each part would repeat an earlier loop")
    if candidate.counting is None and candidate.found.reads_output:
        return Refusal("only the device can count its trips, and every part would read an output")
    return None


def count_trips(candidate: Candidate, argument: Callable[[Argument], Any]) -> int:
    if candidate.counting is None:
        return _UNKNOWN_TRIPS
    loop = candidate.found.loop
    counting = Region()
    counting.ops = candidate.counting
    ranges = Ranges(replace(candidate.program, body=counting), exactly(argument), ())
    (start, latest_start), (stop, latest_stop) = ranges.of(loop.start), ranges.of(loop.stop)
    if start != latest_start or stop != latest_stop:  # they come from floats, say
        return _UNKNOWN_TRIPS
    return max(-((start - stop) // loop.step), 0)


def split_chooser(
    candidate: Candidate, target: Target, multiprocessors: int, *, has_products: bool
) -> Callable[[int, int], Split | None]:
    """Return the function of the trips and the pieces that decides, for a loop that passed `why_not_for_loop`."""
    costs = _costs(candidate.found, target)
    wave = multiprocessors if candidate.found.loop.body.find(Dot) else None

    def choose(trips: int, pieces: int) -> Split | None:
        if why_not_for_grid(pieces, multiprocessors, has_products=has_products):
            return None
        waves, remaining = divmod(pieces, multiprocessors)
        parts = min(int(math.sqrt(trips / costs.reading)), wave // remaining if wave else MAX_PARTS, MAX_PARTS)
        if parts > 1 and trips >= costs.fewest_trips:
            gain = trips - (trips + costs.handover) / parts - (parts - 1) * costs.reading
            if gain >= _LEAST_GAIN / 100 * (waves + 1) * trips:
                return Split(parts, wave, is_forced=False)
        return None

    return choose


def apply_split(program: Program, setting: Setting) -> Program:
    if not setting.split:
        return program
    candidate = find_candidate(program)
    assert isinstance(candidate, Candidate)
    adapts = setting.split == "chosen" and candidate.counting is None
    return split_loop(candidate.program, candidate.found, _costs(candidate.found, setting.target), adapts=adapts)


def _costs(found: Accumulation, target: Target) -> Costs:
    trip = max(_cycles(found.loop.body, target), _SHORTEST_TRIP)
    moving = sum(value.size * max(value.dtype.size, 4) for value in found.loop.carried) / _BYTES
    reading = max(moving, _SHORTEST_READ) / trip
    stagger = (moving + _LATENCY) / trip if moving > _LATENCY / 2 else 0
    return Costs(handover=(moving + _SIGNAL) / trip, reading=reading, stagger=stagger)


def _cycles(region: Region, target: Target) -> float:
    """Of one run, in which loads, products and element-wise work overlap."""
    loading = multiplying = computing = inner = 0.0
    for op in region.ops:
        if isinstance(op, Load | Gather):
            loading += op.result.nbytes / _BYTES
        elif isinstance(op, Dot):
            multiplying += op.result.size * op.left.shape[-1] / _products_in_a_cycle(op.left.dtype, target)
        elif isinstance(op, Pointwise):
            computing += op.result.size / _ELEMENTS
        elif op.regions:
            inner += _runs(op) * max(_cycles(each, target) for each in op.regions)
    return max(loading, multiplying, computing) + inner


def _runs(op: Op) -> int:
    if isinstance(op, For) and op.trips is not None:
        return op.trips
    return _INNER_TRIPS if isinstance(op, AnyLoop) else 1


def _products_in_a_cycle(dtype: DType, target: Target) -> float:
    if dtype.size > 2 and dtype is not tfloat32:
        return _ELEMENTS
    return (_WGMMA_PRODUCTS if target.wgmma else _WGMMA_PRODUCTS / 2) * 2 / dtype.size
