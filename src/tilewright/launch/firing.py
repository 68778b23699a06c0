"""The last step of a launch. A `fire(stream, ticket, *pointers, *scalars)` function hands the work to its device."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.abi import TICKET_BITS, Failure
from tilewright.ir.program import Program
from tilewright.ir.roots import Argument
from tilewright.ir.threads import TensorMap
from tilewright.launch.call import Call
from tilewright.launch.codegen import define
from tilewright.launch.forms import Variant
from tilewright.launch.signature import Parameter
from tilewright.runtime import driver
from tilewright.runtime.cuda_graph import KernelNode
from tilewright.runtime.gpu import CudaDevice
from tilewright.simulator.machine.engines import run_launch
from tilewright.simulator.machine.hardware import Launch
from tilewright.simulator.reference.blocks import run_blocks

Fire = Callable[..., Failure | None]
# One buffer holds a CUlaunchConfig, whose stream is followed by its list of attributes, and then the arguments.
_STREAM_OFFSET, _ARGUMENTS_OFFSET = 32, 64
# A CUlaunchAttribute that allows programmatic stream serialization.
_START_EARLY = ctypes.create_string_buffer(struct.pack("<I4xi60x", 6, 1))
_SCALAR_FORMATS = {"int": "q", "float": "d", "bool": "?7x", "typed": "8s"}
_EMULATED_CAPACITY = 2  # few enough that resident blocks take several pieces each


def on_gpu(variant: Variant, call: Call, scalars: Sequence[Parameter], device: CudaDevice) -> Fire:
    function, _, buffer, maps = _prepare(variant, call, scalars, device)
    pointers = (ctypes.c_void_p * 1)(ctypes.addressof(buffer) + _ARGUMENTS_OFFSET)
    # Converted once, which spares ctypes doing it in every call.
    call_args = (ctypes.byref(buffer), ctypes.c_void_p.from_param(function), ctypes.byref(pointers), None)
    launch = driver.launch_function()

    def retry() -> None:
        """The usual cause of a failure is that this thread has another context current, or none."""
        with device:
            status = launch(*call_args)
        if status:
            raise driver.error_for(status)

    return variant.generated["fire"](buffer, call_args, launch, retry, device.turns.counter, *maps)


def as_node(
    variant: Variant, call: Call, scalars: Sequence[Parameter], device: CudaDevice, ticket: int, *sent: Any
) -> KernelNode:
    """The launch's arguments are packed as usual, and nothing is launched."""
    function, blocks, buffer, maps = _prepare(variant, call, scalars, device)
    variant.generated["fire"](buffer, (), lambda: 0, None, lambda _: device.turns.fresh(), *maps)(0, ticket, *sent)
    lowered, packed = variant.lowered, ctypes.c_char.from_buffer(buffer, _ARGUMENTS_OFFSET)
    sizes = (blocks, 1, 1, lowered.threads, 1, 1)
    return KernelNode(function, sizes, lowered.shared_bytes, [packed], lowered.starts_early)


def _prepare(
    variant: Variant, call: Call, scalars: Sequence[Parameter], device: CudaDevice
) -> tuple[int, int, Any, list[Any]]:
    """The function, the number of blocks, a buffer with all that no launch changes, and the makers of tensor maps."""
    lowered, arguments = variant.lowered, variant.source.arguments
    function, capacity = variant.load(device)
    if "fire" not in variant.generated:
        variant.generated["fire"] = _fire_maker(variant, list(call.geometries), scalars)
    fixed = [
        device.reports.address(which.name) if which.kind == "reporting" else call.argument(which)
        for which in arguments
        if which.kind in ("shape", "stride", "grid", "reporting")
    ]
    size = sum(128 if which.kind == "map" else 8 for which in arguments)
    buffer = ctypes.create_string_buffer(_ARGUMENTS_OFFSET + size + 64)
    blocks = variant.blocks(call.pieces, capacity)
    struct.pack_into("<7I", buffer, 0, blocks, 1, 1, lowered.threads, 1, 1, lowered.shared_bytes)
    struct.pack_into(f"<{len(fixed)}q", buffer, _ARGUMENTS_OFFSET + size - 8 * len(fixed), *fixed)
    maps = [functools.lru_cache(64)(functools.partial(_encode, device, call, recipe)) for recipe in lowered.maps]
    return function, blocks, buffer, maps


def _encode(device: CudaDevice, call: Call, recipe: TensorMap, pointer: int) -> bytes:
    geometry = call.geometries[recipe.root]
    shape, strides = ([numbers[axis] for axis in recipe.axes] for numbers in (geometry.shape, geometry.strides))
    return device.tensor_map(pointer, geometry.dtype.size, shape, strides, recipe.box, recipe.swizzle)


def _fire_maker(variant: Variant, tensors: list[str], scalars: Sequence[Parameter]) -> Any:
    names = [*tensors, *(parameter.name for parameter in scalars)]
    kinds = {parameter.name: parameter.kind for parameter in scalars}
    fields = [(f"Q{_ARGUMENTS_OFFSET - _STREAM_OFFSET - 8}x", "stream")]
    if variant.lowered.starts_early:
        fields = [(f"3Q{_ARGUMENTS_OFFSET - _STREAM_OFFSET - 24}x", f"stream, {ctypes.addressof(_START_EARLY)}, 1")]
    for kind, name, axis in variant.source.arguments:
        if kind == "map":
            fields.append(("128s", f"map{axis}(a{names.index(variant.lowered.maps[axis].root)})"))
        elif kind == "scalar":
            fields.append(
                (_SCALAR_FORMATS[kinds[name]], f"a{names.index(name)}{'.tobytes()' * (kinds[name] == 'typed')}")
            )
        elif kind == "words":
            fields.append(("Q", f"a{names.index(name)}[{axis}]"))
        elif kind == "turns":
            fields.append(("Q", "counter(stream)"))
        elif kind == "ticket":
            fields.append(("Q", f"ticket >> {TICKET_BITS}" if name == "base" else f"ticket % {1 << TICKET_BITS}"))
        elif kind == "pointer":
            fields.append(("Q", f"a{names.index(name)}"))
    maps = "".join(f"map{i}, " for i in range(len(variant.lowered.maps)))
    formats, values = zip(*fields, strict=True)
    return define(variant.lowered.program.name, [
        f"def make(buffer, call_args, launch, retry, counter, {maps}):",
        f"    def fire(stream, ticket, {''.join(f'a{i}, ' for i in range(len(names)))}):",
        f"        pack(buffer, {_STREAM_OFFSET}, {', '.join(values)})",
        "        if launch(*call_args): retry()",
        "    return fire",
    ], {"pack": struct.Struct("<" + "".join(formats)).pack_into})  # fmt: skip


def arguments_of(call: Call, scalars: Sequence[Parameter], sent: Sequence[Any]) -> Callable[[Argument], Any]:
    """How a simulator gets a launch's numbers."""
    numbers = {parameter.name: x for parameter, x in zip(scalars, sent[len(call.geometries) :], strict=True)}

    def argument(which: Argument) -> Any:
        if which.kind == "words":
            return numbers[which.name][which.axis]
        return numbers[which.name] if which.kind == "scalar" else call.argument(which)

    return argument


def _on_host(call: Call, scalars: Sequence[Parameter], run: Callable[[dict[str, Any], Any], Failure | None]) -> Fire:
    device: Any = call.device

    def fire(stream: int, ticket: int, *sent: Any) -> Failure | None:
        tensors = {
            name: g.at(pointer).as_array() for (name, g), pointer in zip(call.geometries.items(), sent, strict=False)
        }
        argument = arguments_of(call, scalars, sent)
        return device.submit(stream, lambda: device.report(ticket, run(tensors, argument)))

    return fire


def on_simulator(program: Program, call: Call, scalars: Sequence[Parameter]) -> Fire:
    return _on_host(call, scalars, lambda tensors, argument: run_blocks(program, tensors, argument, call.grid))


def on_emulator(variant: Variant, call: Call, scalars: Sequence[Parameter], show: Callable[[Any], None]) -> Fire:
    def run(tensors: dict[str, Any], argument: Any) -> Failure | None:
        launch = Launch(
            variant.lowered,
            tensors,
            argument,
            variant.blocks(call.pieces, _EMULATED_CAPACITY * variant.lowered.cluster),
        )
        run_launch(launch)
        show(launch.records)
        return launch.failure

    return _on_host(call, scalars, run)
