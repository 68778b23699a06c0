"""Derives from one launch a rule that plans others, of any sizes that the analysis would treat alike.

The planner runs on symbols in place of the launch's shapes, strides, grid and integers. The conditions that it leaves,
and the arithmetic that gives its plan, become one Python function of a key. See `entry` for the keys.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.launch.call import Call, plain_number
from tilewright.launch.definition import Definition
from tilewright.launch.generated import define, listed
from tilewright.launch.options import Options
from tilewright.launch.plan import plan_for
from tilewright.launch.runner import Passed, Passing
from tilewright.launch.specialisation import Plan
from tilewright.launch.symbols import Trace
from tilewright.launch.trace_printer import TracePrinter
from tilewright.tensors import pytorch
from tilewright.tensors.geometry import Cut, Geometry, Shape, row_major_strides
from tilewright.tensors.partitions import Partition
from tilewright.tensors.tensor import Tensor

Rule = Callable[[Any], Plan | None]


def derive_rule(
    definition: Definition, options: Options, key: Sequence[Any], values: Sequence[Any], passing: Passing
) -> Rule:
    """`values` are our own tensors for those in `key`. It raises TooSpecificError if no rule can be had."""
    reader = _KeyReader()
    if options.grid is not None:
        options = options._replace(grid=reader.sizes("key[0]", options.grid))
    symbolic = []
    for i, (part, value, passed) in enumerate(zip(key[1:], values, passing, strict=True), 1):
        if passed is Passed.SCALAR and part is not None:
            value = reader.scalar(f"key[{i}]", value)
        elif passed in (Passed.OURS, Passed.PYTORCHS):
            value = reader.tensor(f"key[{i}]", part, value)
        symbolic.append(value)
    plan = plan_for(
        definition, Call(definition.name, definition.parameters, symbolic, options, is_symbolic=True), passing
    )

    namespace: dict[str, Any] = {"Plan": Plan}
    printer = TracePrinter(reader.trace, namespace)
    doubts = []
    if Passed.PYTORCHS in passing:
        doubts.append(f"if {printer.of(pytorch.is_jit_tracing())}(): return None")  # its sizes are then tensors
    lines = [
        *doubts,
        *reader.lines,
        f"if {' and '.join(printer.conditions()) or True}:",
        "    plan = Plan()",
        *(f"    plan.{name} = {printer.of(getattr(plan, name))}" for name in Plan.__slots__),
        "    return plan",
    ]
    return define(definition.name, ["def make(key):", *(f"    {line}" for line in lines)], namespace)


class _KeyReader:
    """Makes symbols of a key's numbers, and collects the statements that read them from another key."""

    def __init__(self) -> None:
        self.trace = Trace()
        self.lines: list[str] = []
        self._count = 0
        self._known: dict[Any, tuple[str, Shape]] = {}

    def _name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def scalar(self, source: str, value: Any) -> Any:
        name, number = self._name(), plain_number(value)
        self.lines.append(f"{name} = {source}" if number is value else f"{name} = {source}.item()")
        return self.trace.variable(name, number, is_size=isinstance(number, bool))

    def sizes(self, source: str, sizes: Shape, role: str = "") -> Shape:
        """Tensors often share a shape, or strides. Taking that as a condition spares those of each tensor."""
        if (role, sizes) in self._known:
            whole, symbols = self._known[role, sizes]
            self.lines.append(f"if {source} != {whole}: return None")
            return symbols
        whole, names = self._name(), [self._name() for _ in sizes]
        self.lines += [f"if len({whole} := {source}) != {len(sizes)}: return None", f"({listed(names)}) = {whole}"]
        symbols = tuple(self.trace.variable(*pair, is_size=True) for pair in zip(names, sizes, strict=True))
        self._known[role, sizes] = whole, symbols
        return symbols

    def tensor(self, source: str, part: Any, value: Tensor | Partition) -> Tensor | Partition:
        """Return a stand-in for `value` that has only a geometry, of symbols."""
        own = value._cut.geometry if isinstance(value, Partition) else value._geometry
        if isinstance(part, tuple):
            shape = self.sizes(f"{source}[0]", own.shape, "shape")
            is_contiguous = part[1] is True
            self.lines.append(f"if {source}[1] {'is not' if is_contiguous else 'is'} True: return None")
            strides = row_major_strides(shape) if is_contiguous else self.sizes(f"{source}[1]", own.strides, "strides")
        else:
            source += ".geometry" if isinstance(part, Cut) else ""
            shape = self.sizes(f"{source}.shape", own.shape, "shape")
            strides = self.sizes(f"{source}.strides", own.strides, "strides")
        geometry = Geometry(own.device, own.dtype, shape, strides, own.skew, own.readonly)
        stand_in = object.__new__(type(value))
        if isinstance(stand_in, Partition):
            stand_in._cut = Cut(geometry, value.shape)
        else:
            stand_in._geometry = geometry
        return stand_in
