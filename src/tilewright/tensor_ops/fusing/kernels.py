"""The two kernels of tensor arithmetic. Each takes any number of outputs, inputs and scalars, as tuples."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.dtypes import int64
from tilewright.language import reductions as on_tiles
from tilewright.language.arithmetic import where
from tilewright.language.functions import cdiv
from tilewright.language.shapes import full, positions
from tilewright.language.views import In, Out
from tilewright.launch.decorators import kernel
from tilewright.launch.generated import listed
from tilewright.launch.kernel import Kernel
from tilewright.launch.signature import Const
from tilewright.tensor_ops.fusing.inlining import Wiring, evaluate
from tilewright.tensor_ops.fusing.reducers import Reducer
from tilewright.tensors.geometry import Shape

_NOWHERE = 2**63 - 1


class Fold(NamedTuple):
    """One pass of some reductions. It stores the wiring's results, if there are any, and then has no loop."""

    reducers: tuple[Reducer, ...]
    tile: Shape
    axes: Shape
    looped: int  # the one of `axes` that a block walks along
    repeats: tuple[tuple[bool, ...], ...]  # for each input, the axes that it is broadcast along
    is_first: bool  # or else its inputs are the partial results of the pass before
    is_last: bool
    ending: Wiring | None  # for the work on the finished reductions


def map_tiles(outs: Any, inputs: Any, scalars: Any, function: Any, constants: Any, wiring: Wiring) -> None:
    tiles = [x.load_like(outs[0]) for x in inputs] + [y.load() for y in outs]
    for y, result in zip(outs, evaluate(function, constants, wiring, outs[0].valid, tiles, scalars), strict=True):
        y.store(result.astype(y.dtype))


def fold_tiles(outs: Any, inputs: Any, scalars: Any, function: Any, constants: Any, wiring: Wiring, fold: Fold) -> None:
    """Reduce each block's part. With no `function`, the inputs are what the reductions take.

    `scalars` ends with the trips, the mean's divisor, each reduced axis's size, and its weight in a position.
    """
    stored, rank = len(wiring.results), len(fold.axes)
    trips, divisor = scalars[-2 * rank - 2 : -2 * rank]
    sizes, weights = scalars[-2 * rank : -rank], scalars[-rank:]
    part = outs[-1].offset

    def load(i: int, trip: Any, fill: Any) -> Any:
        offset = [0 if repeats else start for repeats, start in zip(fold.repeats[i], origin(trip), strict=True)]
        shape = [1 if repeats else size for repeats, size in zip(fold.repeats[i], fold.tile, strict=True)]
        return inputs[i].load(offset, shape, fill=fill).broadcast_to(fold.tile)

    def origin(trip: Any) -> Any:
        tiles = [trip if axis == fold.looped else start for axis, start in enumerate(part)]
        return [start * fold.tile[axis] if axis in fold.axes else start for axis, start in enumerate(tiles)]

    def states_at(trip: Any) -> Any:
        if not fold.is_first:
            firsts = _firsts(fold.reducers)
            return [
                (load(i, trip, r.identity),) if r.fold else (load(i, trip, r.identity), load(i + 1, trip, _NOWHERE))
                for r, i in zip(fold.reducers, firsts, strict=True)
            ]
        starts = [origin(trip)[axis] for axis in fold.axes]
        steps = [positions(fold.tile, axis) for axis in fold.axes]
        inside = True
        for start, step, size in zip(starts, steps, sizes, strict=True):
            inside &= step < size - start
        if function is None:
            (only,) = fold.reducers
            values = [load(0, trip, only.identity).astype(only.working)]
            if any(fold.repeats[0][axis] for axis in fold.axes):  # its one element fills the whole tile
                values = [where(inside, values[0], full(fold.tile, only.identity, only.working))]
        else:
            tiles = [load(i, trip, 0) for i, _ in enumerate(inputs)] + [y.load() for y in outs[:stored]]
            valid = (inside & outs[-1].valid).broadcast_to(fold.tile)
            results = evaluate(function, constants, wiring, valid, tiles, scalars)
            for y, result in zip(outs[:stored], results, strict=False):
                y.store(result.astype(y.dtype))
            values = [
                where(inside, x.astype(r.working), full(fold.tile, r.identity, r.working))
                for r, x in zip(fold.reducers, results[stored:], strict=True)
            ]
        place = starts[0] + steps[0]
        if rank > 1:
            place = sum((start + step) * weight for start, step, weight in zip(starts, steps, weights, strict=True))
        pairs = zip(fold.reducers, values, strict=True)
        return [(x,) if r.fold else (x.broadcast_to(fold.tile), place.broadcast_to(fold.tile)) for r, x in pairs]

    if stored:
        states = states_at(part[fold.looped])
    else:
        states = [_identity(reducer, fold.tile) for reducer in fold.reducers]
        tiles = cdiv(sizes[fold.axes.index(fold.looped)], fold.tile[fold.looped])
        for trip in range(part[fold.looped] * trips, min((part[fold.looped] + 1) * trips, tiles)):
            states = [_combined(*each) for each in zip(fold.reducers, states, states_at(trip), strict=True)]
    totals = [x for r, state in zip(fold.reducers, states, strict=True) for x in _folded(r, state, fold, divisor)]
    if fold.ending is not None:
        finished = [x.astype(r.final) for r, x in zip(fold.reducers, totals, strict=True)]
        totals = list(evaluate(function, constants, fold.ending, outs[-1].valid, finished, scalars))
    for y, total in zip(outs[stored:], totals, strict=True):
        y.store(total.astype(y.dtype))


def _firsts(reducers: Sequence[Reducer]) -> Any:
    """The place of each reducer's first tensor of partial results."""
    return [sum(1 if earlier.fold else 2 for earlier in reducers[:i]) for i, _ in enumerate(reducers)]


def _identity(reducer: Reducer, shape: Shape) -> Any:
    value = full(shape, reducer.identity, reducer.working)
    return (value,) if reducer.fold else (value, full(shape, _NOWHERE, int64))


def _combined(reducer: Reducer, a: Any, b: Any) -> Any:
    return (reducer.combine(a[0], b[0]),) if reducer.fold else _first_extreme(reducer.combine, a, b)


def _first_extreme(better: Callable[[Any, Any], Any], a: Any, b: Any) -> tuple[Any, Any]:
    """Choose the better of two (value, position) pairs. A NaN is best, and the lower position breaks ties."""
    (x, i), (y, j) = a, b
    x_wins = better(x, y) | ((x != x) & (y == y))
    y_wins = better(y, x) | ((y != y) & (x == x))
    first = x_wins | (~y_wins & (i < j))
    return where(first, x, y), where(first, i, j)


def _folded(reducer: Reducer, state: Any, fold: Fold, divisor: Any) -> Any:
    if not reducer.fold:
        best, place = on_tiles.reduce(lambda a, b: _combined(reducer, a, b), state, fold.axes, keepdims=True)
        return (place,) if fold.is_last else (best, place)
    total = reducer.fold(state[0], fold.axes, keepdims=True)
    return (total / divisor if fold.is_last and reducer.name == "mean" else total,)


@functools.lru_cache(maxsize=1024)
def spread(body: Callable[..., None], name: str, outs: int, inputs: int, scalars: tuple[Any, ...]) -> Kernel:
    """Make the kernel that has a parameter for each item of the tuples that `body` takes. `scalars` has annotations."""
    groups: list[dict[str, Any]] = [
        {f"y{i}": Out for i in range(outs)},
        {f"x{i}": In for i in range(inputs)},
        {f"s{i}": annotation for i, annotation in enumerate(scalars)},
    ]
    constants = dict.fromkeys(body.__code__.co_varnames[len(groups) : body.__code__.co_argcount], Const)
    annotations = groups[0] | groups[1] | groups[2] | constants
    packed = [*(f"({listed(group)})" for group in groups), *constants]
    source = f"def fused({', '.join(annotations)}):\n    body({', '.join(packed)})\n"
    file = f"<{body.__name__} of {outs} outputs, {inputs} inputs and {len(scalars)} scalars>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # where the frontend looks
    namespace: dict[str, Any] = {"body": body, "__name__": __name__}
    exec(compile(source, file, "exec"), namespace)
    function = namespace["fused"]
    function.__name__, function.__annotations__ = name, annotations
    return kernel(function).using(split=1, stages=3)  # each pass has already shared the rows among many blocks
