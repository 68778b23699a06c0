"""What `explain` says about a differentiable kernel's backward pass."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.backends.cuda.remarks import counted
from tilewright.errors import CompileError
from tilewright.ir.ops.control import For
from tilewright.ir.ops.memory import MemoryAccess
from tilewright.ir.program import Program
from tilewright.ir.threads import WARP
from tilewright.launch.bottlenecks import bottlenecks
from tilewright.launch.call import Call
from tilewright.launch.gradients import block_counts, definition_of, float_inputs, sizes_of
from tilewright.launch.options import Options
from tilewright.launch.signature import Parameter
from tilewright.launch.targets import Destination, multiprocessors_of
from tilewright.tensors import foreign
from tilewright.tensors.geometry import Geometry, row_major_strides
from tilewright.transforms.gradients.copies import COPY
from tilewright.transforms.gradients.derivative import Derivative, Launch, Plan
from tilewright.transforms.gradients.names import describe, readable
from tilewright.transforms.gradients.writing import wide

_MOST_FINDINGS = 2
_ELEMENTS_PER_ADDITION, _FEW_ADDITIONS = 2, 65536
_WAYS = {
    "owned": "each block computes its own piece of the gradient",
    "interchanged": "a launch of its own sums the products of the gradient, in a fixed order",
    "summed": "blocks add to the gradient atomically, in {dtype}, so its last bits may differ between runs",
    "zero": "no output depends on it, so its gradient is zero",
}
_KEPT = {"log": "what this load reads from the output is saved", "sums": "these indices' gradients are summed"}


def explain_gradients(
    forward: Program, call: Call, parameters: Sequence[Parameter], values: Sequence[Any], destination: Destination
) -> list[str]:
    """For the tensors that require grad, or else all inputs of floats, from the gradients of all outputs."""
    named = {parameter.name: foreign.whole(value) for parameter, value in zip(parameters, values, strict=True)}
    given = {name: root.dtype for name, root in forward.roots.items() if root.writable and root.element.is_float}
    floats = [name for name, root in forward.roots.items() if root.element.is_float]
    wrt = [name for name in floats if getattr(named[name], "requires_grad", False)] or float_inputs(forward)
    try:
        derivative = Derivative(forward, wrt, given)
        plan = derivative.plan(sizes_of(call)._replace(has_wgmma=destination.target.wgmma))
        described = named | _geometries(plan, call) | block_counts(call.grid)
        launches = [launch for launch in plan.launches if math.prod(launch.grid)]
        reports = [line for launch in launches for line in _report(launch, parameters, described, destination)]
    except CompileError as error:
        return [f"line {error.line}: {error.message}"]
    temporary = sum(buffer.nbytes for name, buffer in plan.buffers.items() if name not in plan.results.values())
    count = "1 launch" if len(launches) == 1 else f"{len(launches)} launches"
    return [
        f"the backward pass takes {count}, and {_bytes(temporary)} of temporary memory",
        *(f"`{name}`: {_WAYS[way].format(dtype=wide(forward.roots[name].dtype))}" for name, way in plan.ways.items()),
        *_loops(derivative.forward, plan),
        *(
            f"line {each.location.line}: {_KEPT[each.kind]} in {_bytes(plan.buffers[each.root.name].nbytes)}"
            for each in plan.scratch
            if each.kind != "tape" and each.location
        ),
        *reports,
    ]


def _geometries(plan: Plan, call: Call) -> dict[str, Geometry]:
    """Of every tensor that a launch may take. The outputs' gradients are taken to lie as the outputs do."""
    buffers = {
        name: Geometry(call.device, dtype, shape, row_major_strides(shape), 0, readonly=False)
        for name, (dtype, shape, _) in plan.buffers.items()
    }
    return call.geometries | {given: call.geometries[name] for name, given in plan.given.items()} | buffers


def _report(launch: Launch, own: Sequence[Parameter], described: dict[str, Any], destination: Destination) -> list[str]:
    """Compile one launch, and say what it writes and what limits its speed."""
    program, grid = launch
    outputs = [root for root in program.roots.values() if root.writable]
    if program.name == COPY:
        return [f"a launch writes {describe(outputs[0].name)[0]} in {outputs[0].dtype}"]
    definition, roots = definition_of(program, own), program.roots
    values = [
        described[p.name].cut(roots[p.name].piece) if p.kind == "out" else described[p.name]
        for p in definition.parameters
    ]
    call = Call(program.name, definition.parameters, values, Options(grid))
    form = definition.form_for(call)
    variant, split, _ = form.choose(form.analysis.judge(call.argument, call.any_argument), call, destination)
    artifact, multiprocessors = variant.artifact, multiprocessors_of(call.device)
    assert program.location is not None
    findings = bottlenecks(artifact, program.location, call.pieces * (split.parts if split else 1), multiprocessors)
    findings = [*_atomic_findings(launch, described), *map(readable, findings)]
    size = f"the grid {grid}" + (f" with its loop split {split.parts} ways" if split else "")
    heading = f"a launch has {size}, {artifact.block.threads} threads and {artifact.report.registers} registers"
    purpose = f"writes {'; '.join(describe(*(root.name for root in outputs)))}" if outputs else "only runs checks"
    return [f"{heading}, and {purpose}", *(f"  {finding}" for finding in findings[:_MOST_FINDINGS])]


def _atomic_findings(launch: Launch, described: dict[str, Any]) -> list[str]:
    """The atomic additions that are in a loop, or that are many beside the launch's largest tensor."""
    program, grid = launch
    largest = max((math.prod(described[name].shape) for name in program.roots), default=0)
    many = max(largest / _ELEMENTS_PER_ADDITION, _FEW_ADDITIONS)
    looped, findings = program.body.looped(), {}
    for op in program.body.find(MemoryAccess):
        if op.root.scope and op.location:
            size = max(value.size for value in op.operands)
            if (op in looped and size >= WARP) or size * math.prod(grid) >= many:
                findings[op.root] = op.location.remark(f"much is added atomically to {describe(op.root.name)[0]}")
    return list(findings.values())


def _loops(forward: Program, plan: Plan) -> Iterator[str]:
    lines = {}  # a loop with a `break` comes after a copy of itself, which never has a tape
    for loop in forward.body.find(For):
        tapes = [each for each in plan.scratch if each.kind == "tape" and each.loops == (loop,)]
        lines[loop.location] = "the loop needs no tape"
        if tapes:
            nbytes, (slots,) = sum(plan.buffers[tape.root.name].nbytes for tape in tapes), plan.scratch[tapes[0]]
            text = f"a tape of {_bytes(nbytes)} saves what the loop carries, at {counted(slots, 'iteration')}"
            lines[loop.location] = text + (
                ", and those between them are recomputed" if tapes[0] in plan.replayed else ""
            )
    return (f"line {location.line}: {text}" for location, text in lines.items() if location)


def _bytes(count: int) -> str:
    for unit, size in ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10):
        if count >= size:
            return f"{count / size:.4g} {unit}"
    return counted(count, "byte")
