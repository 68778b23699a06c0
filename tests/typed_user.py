"""A user's program, which tests/test_typing.py gives to mypy, pyright and an editor's completion engine."""

import math
from typing import Annotated, Any

import tilewright as tw
from tilewright import ops


@tw.types.struct
class Body:
    position: Annotated[Any, tw.types.vector(tw.float32, 2)]
    mass: tw.float32


@tw.kernel
def scaled_softmax(y: tw.Out, x: tw.In, bias: tw.In | None, scale: tw.float32, SHIFT: tw.Const = 1) -> None:
    row = x.load_like(y, fill=-math.inf).astype(tw.float32) * scale
    if bias is not None:
        row += bias.load_like(y)
    e = tw.exp(row - row.max(axis=1, keepdims=True))
    total, count = 0.0, tw.uint32(0)
    for i in range(x[0].tiles(8).count[0]):
        total += x[0].tiles(8)[i].sum() * SHIFT * tw.float32.size
        count += 1
    places = (tw.arange(8) * 2).cumsum()
    y.store(tw.where(places == 0, total, e / e.sum(axis=1, keepdims=True)), mask=y.valid)


LEVELS = tw.constant([0.0, 0.5, 1.0, 2.0])


@tw.kernel
def ranked(y: tw.Out, x: tw.In, row: int) -> None:
    tile = x.load_like(y)
    order = tw.argsort(tile, descending=True)
    y.store(tw.take_along_axis(tile, order) * LEVELS[order % LEVELS.shape[0]] + tw.sort(tile, 0)[row])


@tw.thread_kernel(threads=32)
def weigh(totals: tw.Atomic, bodies: tw.In, origin: Body) -> None:
    block = tw.this_block()
    staged, counts = tw.shared(32, tw.float32), tw.shared(2, tw.types.atomic(tw.int32, "block"))
    staged[block.rank] = bodies[block.rank].mass + origin.position.x
    counts.store(0, 1)
    block.sync()
    totals.add(counts.load(0) - 1, tw.coop.reduce(tw.this_warp().group_by(8), staged[31 - block.rank]))


def main() -> tuple[float, float]:
    x, y, totals = tw.randn((4, 8), seed=0), tw.zeros((4, 8), tw.float32), tw.zeros(1)
    with tw.Stream():
        scaled_softmax(y.partition((1, 8)), x, None, 2.0)
    ranked(y.partition((4, 8)), x, 1)
    weigh.using(grid=1)(totals, tw.zeros(32, Body), Body([1, 0], tw.float32(0)))
    y = ops.softmax(y) + tw.ops.softmax(x)
    assert (y >= 0).all() and not (y == 3).any()
    return float(y.sum()), totals.item()
