"""What `explain` says about a differentiable kernel's backward pass."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.backends.cuda.remarks import counted
from tilewright.errors import CompileError
from tilewright.ir.ops.control import For
from tilewright.ir.program import Program
from tilewright.launch.call import Call
from tilewright.launch.gradients import float_inputs, sizes_of
from tilewright.transforms.gradients.derivative import Derivative, Plan
from tilewright.transforms.gradients.writing import wide

_WAYS = {
    "owned": "each block computes its own piece of the gradient",
    "interchanged": "a launch of its own sums the products of the gradient, in a fixed order",
    "summed": "blocks add to the gradient atomically, in {dtype}, so its last bits may differ between runs",
    "zero": "no output depends on it, so its gradient is zero",
}
_KEPT = {"log": "what this load reads from the output is saved", "sums": "these indices' gradients are summed"}


def explain_gradients(forward: Program, call: Call) -> list[str]:
    """For the gradients of all inputs of floats, from those of all outputs."""
    given = {name: root.dtype for name, root in forward.roots.items() if root.writable and root.element.is_float}
    try:
        derivative = Derivative(forward, float_inputs(forward), given)
        plan = derivative.plan(sizes_of(call))
    except CompileError as error:
        return [f"line {error.line}: {error.message}"]
    temporary = sum(buffer.nbytes for name, buffer in plan.buffers.items() if name not in plan.results.values())
    launches = "1 launch" if len(plan.launches) == 1 else f"{len(plan.launches)} launches"
    return [
        f"the backward pass takes {launches}, and {_bytes(temporary)} of temporary memory",
        *(f"`{name}`: {_WAYS[way].format(dtype=wide(forward.roots[name].dtype))}" for name, way in plan.ways.items()),
        *dict.fromkeys(_loops(derivative.forward, plan)),
        *(
            f"line {each.location.line}: {_KEPT[each.kind]} in {_bytes(plan.buffers[each.root.name].nbytes)}"
            for each in plan.scratch
            if each.kind != "tape" and each.location
        ),
    ]


def _loops(forward: Program, plan: Plan) -> Iterator[str]:
    for loop in forward.body.find(For):
        tapes = [each for each in plan.scratch if each.kind == "tape" and each.loops == (loop,)]
        text = "the loop needs no tape"
        if tapes:
            nbytes, (slots,) = sum(plan.buffers[tape.root.name].nbytes for tape in tapes), plan.scratch[tapes[0]]
            text = f"a tape of {_bytes(nbytes)} saves what the loop carries, at {counted(slots, 'iteration')}"
            text += ", and those between them are recomputed" if tapes[0] in plan.replayed else ""
        if loop.location:
            yield f"line {loop.location.line}: {text}"


def _bytes(count: int) -> str:
    for unit, size in ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10):
        if count >= size:
            return f"{count / size:.4g} {unit}"
    return counted(count, "byte")
