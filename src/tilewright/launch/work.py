"""A kernel launch as the runtime sees it. It needs the kernel's side effects, and no IR."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.abi import Failure
from tilewright.compiler.artifact import SideEffects
from tilewright.runtime.damage import Fault
from tilewright.runtime.device import Device
from tilewright.runtime.overlap import Strided
from tilewright.runtime.work import Work

Fire = Callable[..., Failure | None]  # fire(stream, ticket, *pointers, *scalars) hands a launch to its device


class KernelWork(Work):
    def __init__(
        self,
        device: Device,
        regions: Sequence[Strided],
        grid: tuple[int, ...],
        effects: SideEffects,
        fire: Fire,
        node: Callable[..., Any],
    ) -> None:
        super().__init__(device, regions, effects.accesses, fire, node)
        self.grid = grid
        self.effects = effects
        self.prints = effects.prints
        self.needs_ticket = not device.is_synchronous and (effects.can_fail or self.prints)

    def fault(self, failure: Failure) -> Fault:
        block, thread = failure.block, None
        if self.effects.block_threads is not None:
            block, thread = divmod(block, self.effects.block_threads)
        index = tuple(int(i) for i in np.unravel_index(block, self.grid))
        return functools.partial(self.effects.sites[failure.site].error, failure.numbers, index, thread)

    def show(self, records: list[tuple[int, ...]]) -> None:
        print_records(self.effects, records)


def print_records(effects: SideEffects, records: list[tuple[int, ...]]) -> None:
    """Print, block by block, the lines whose every element was recorded. `abi` describes a record."""
    for (_block, _sequence, number), line in itertools.groupby(sorted(records), key=lambda record: record[:3]):
        message = effects.messages[number]
        elements = [bits for *_, bits in line]
        if len(elements) >= sum(math.prod(field.shape) for field in message.fields):
            print(message.render_bits(elements), end="")
