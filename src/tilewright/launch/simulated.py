"""Launches a kernel on the host: its tile IR on the reference simulator, or its thread IR on the emulated machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.abi import Argument, Failure
from tilewright.compiler.driver import Arguments, Variant, block_shape
from tilewright.ir.program import Program
from tilewright.launch.call import Call
from tilewright.launch.work import Fire, print_records
from tilewright.runtime.host import HostDevice
from tilewright.simulator.machine.hardware import Launch
from tilewright.simulator.machine.run import run_launch
from tilewright.simulator.reference.blocks import run_blocks

_EMULATED_CAPACITY = 2  # few enough that resident blocks take several pieces each
_CAPACITY_FOR_PARTS = 4


def on_simulator(program: Program, call: Call) -> Fire:
    return _on_host(call, lambda tensors, arguments: run_blocks(program, tensors, arguments, call.grid))


def on_emulator(variant: Variant, call: Call) -> Fire:
    lowered = variant.lowered
    effects = variant.analysis.effects(variant.verdict)
    capacity = (_CAPACITY_FOR_PARTS if call.split else _EMULATED_CAPACITY) * lowered.cluster
    dealing = block_shape(lowered).deal(call.pieces, capacity, call.split)

    def run(tensors: dict[str, Any], arguments: Arguments) -> Failure | None:
        launch = Launch(lowered, tensors, arguments, dealing)
        run_launch(launch)
        print_records(effects, launch.records)
        return launch.failure

    return _on_host(call, run)


def arguments_of(call: Call, sent: Sequence[Any]) -> Arguments:
    """Return the function through which a simulator reads a launch's numbers. `sent` has pointers, then scalars."""
    scalars = dict(zip(call.scalar_kinds, sent[len(call.geometries) :], strict=True))
    pointers = dict(zip(call.geometries, sent, strict=False))

    def argument(which: Argument) -> Any:
        if which.kind == "pointer":
            return pointers[which.name]
        if which.kind == "words":
            return scalars[which.name][which.axis]
        if which.kind == "scalar":
            return scalars[which.name]
        return call.argument(which)

    return argument


def _on_host(call: Call, run: Callable[[dict[str, Any], Arguments], Failure | None]) -> Fire:
    device = call.device
    assert isinstance(device, HostDevice)

    def fire(stream: int, ticket: int, *sent: Any) -> Failure | None:
        placed = zip(call.geometries.items(), sent, strict=False)
        tensors = {name: geometry.at(pointer).as_array() for (name, geometry), pointer in placed}
        arguments = arguments_of(call, sent)
        return device.submit(stream, lambda: device.report(ticket, run(tensors, arguments)))

    return fire
