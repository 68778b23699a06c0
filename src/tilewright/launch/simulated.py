"""Launches a kernel on the host: its tile IR on the reference simulator, or its thread IR on the emulated machine."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.abi import Argument, Failure, Split
from tilewright.compiler.driver import Arguments, Variant, block_shape
from tilewright.ir.program import Program
from tilewright.launch.launcher import size_argument
from tilewright.launch.work import Fire, print_records
from tilewright.runtime.device import Device
from tilewright.runtime.host import HostDevice
from tilewright.runtime.overlap import Strided
from tilewright.simulator.machine.hardware import Launch
from tilewright.simulator.machine.run import run_launch
from tilewright.simulator.reference.blocks import run_blocks
from tilewright.simulator.reference.core import Outline

_EMULATED_CAPACITY = 2  # few enough that resident blocks take several pieces each
_CAPACITY_FOR_PARTS = 4


class Sizes(NamedTuple):
    """A launch on the host, but for what it is `sent`: a pointer for each of `regions`, then the `scalars`."""

    device: Device
    regions: dict[str, Strided]
    scalars: tuple[str, ...]
    grid: tuple[int, ...]
    split: Split | None

    def arguments(self, sent: Sequence[Any]) -> Arguments:
        """Return the function through which a simulator reads the launch's numbers."""
        scalars = dict(zip(self.scalars, sent[len(self.regions) :], strict=True))
        pointers = dict(zip(self.regions, sent, strict=False))

        def argument(which: Argument) -> Any:
            if which.kind == "pointer":
                return pointers[which.name]
            if which.kind == "words":
                return scalars[which.name][which.axis]
            if which.kind == "scalar":
                return scalars[which.name]
            return size_argument(which, self.regions, self.grid)

        return argument


def on_simulator(program: Program, sizes: Sizes) -> Fire:
    outline = Outline(program)
    return _on_host(sizes, lambda tensors, arguments: run_blocks(outline, tensors, arguments, sizes.grid))


def on_emulator(variant: Variant, sizes: Sizes) -> Fire:
    lowered = variant.lowered
    effects = variant.analysis.effects(variant.verdict)
    capacity = (_CAPACITY_FOR_PARTS if sizes.split else _EMULATED_CAPACITY) * lowered.cluster
    dealing = block_shape(lowered).deal(math.prod(sizes.grid), capacity, sizes.split)

    def run(tensors: dict[str, Any], arguments: Arguments) -> Failure | None:
        launch = Launch(lowered, tensors, arguments, dealing)
        run_launch(launch)
        print_records(effects, launch.records)
        return launch.failure

    return _on_host(sizes, run)


def _on_host(sizes: Sizes, run: Callable[[dict[str, Any], Arguments], Failure | None]) -> Fire:
    device = sizes.device
    assert isinstance(device, HostDevice)

    def fire(stream: int, ticket: int, *sent: Any) -> Failure | None:
        placed = zip(sizes.regions.items(), sent, strict=False)
        tensors = {name: region._replace(pointer=pointer).as_array() for (name, region), pointer in placed}
        arguments = sizes.arguments(sent)
        return device.submit(stream, lambda: device.report(ticket, run(tensors, arguments)))

    return fire
