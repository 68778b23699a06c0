"""Keeps track of asynchronous products, so that each is waited for only where its result is first needed."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from tilewright.dtypes import int32
from tilewright.ir.core import Op, Region, Value, types_of
from tilewright.ir.threads import WARPGROUP
from tilewright.lowering.emitter import Emitter
from tilewright.lowering.rings import Cursor, Position


@dataclass
class _Product:
    dot: Op
    region: Region  # of the lowered code
    stages: list[Position] = field(default_factory=list)  # to release once it has finished
    overlaps: bool = False  # whether work on an earlier product's result runs beside it


class Flight:
    """Products finish in the order that they start. A wait replaces their registers in `values`."""

    def __init__(self, emit: Emitter, values: dict[Value, Value]) -> None:
        self.emit, self.values = emit, values
        self._products: list[_Product] = []

    def start(self, dot: Op) -> None:
        self._products.append(_Product(dot, self.emit.region))

    def release_after(self, dots: Collection[Op], cursor: Cursor) -> None:
        """Release the cursor's stage, at once if none of these products is still reading it."""
        readers = [product for product in self._products if product.dot in dots]
        if readers:
            readers[-1].stages.append(cursor.position())
        else:
            cursor.release(cursor.stage())

    def land(self, needed: Callable[[Op], bool] = lambda dot: True) -> None:
        """Wait for the products that are needed, and so for all before them."""
        self._land(max((i + 1 for i, product in enumerate(self._products) if needed(product.dot)), default=0))

    def land_own(self) -> None:
        """At the end of a region, wait for those that it started."""
        self._land(len(self._products) * any(product.region is self.emit.region for product in self._products))

    def make_room(self, cursor: Cursor) -> None:
        """The next stage of a ring cannot be filled while products hold all of them."""
        while sum(held.cursor is cursor for product in self._products for held in product.stages) >= cursor.stages:
            self._land(1)

    def _land(self, count: int) -> None:
        if not count:
            return
        landed, self._products = self._products[:count], self._products[count:]
        for held in [held for product in landed if product.overlaps for held in product.stages][:1]:
            # ptxas would hoist the wait above that work. It cannot cross this loop, which ends at once.
            held.cursor.await_full(held)
        for product in self._products:
            product.overlaps = True
        results = [product.dot.result for product in landed]
        flying = [self.values[result] for result in results]
        wait = self.emit.emit("wgmma_wait", flying, types_of(flying), pending=len(self._products))
        self.values.update(zip(results, wait.results, strict=True))
        for cursor, stage, _ in (held for product in landed for held in product.stages):
            cursor.release(stage)


class Baton:
    """Two warpgroups take turns to start their products, so that one's run beside the other's element-wise work."""

    def __init__(self, emit: Emitter) -> None:
        self.emit, self.is_held = emit, False
        self.own = emit.cast(emit.le(WARPGROUP // 32, emit.warp), int32)
        emit.branch(emit.eq(self.own, 1), self._hand_over)

    def take(self) -> None:
        self.emit.emit("ping_pong_wait", [self.own])
        self.is_held = True

    def give(self) -> None:
        if self.is_held:
            self._hand_over()
        self.is_held = False

    def _hand_over(self) -> None:
        self.emit.emit("ping_pong_signal", [self.emit.xor(self.own, 1)])
