"""The compiled forms of a kernel: one for each set of argument types, and of that, one variant for each setting."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any, Literal, NamedTuple

from tilewright.abi import Split
from tilewright.backends.cuda.remarks import Refusal
from tilewright.backends.cuda.schedule.split import (
    count_trips,
    split_chooser,
    spreads_instead,
    why_not_for_grid,
    why_not_for_loop,
)
from tilewright.backends.cuda.schedule.streaming import blocks_per_sm_if_few, streamed_inputs
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import Target
from tilewright.compiler.driver import Analysis, Variant
from tilewright.compiler.fingerprint import is_same_program
from tilewright.frontend.build import Request
from tilewright.frontend.constants import constant_key
from tilewright.ir.ops.control import AnyLoop
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.printer import format_program
from tilewright.launch.call import MAX_HARDWARE_BLOCKS, Call
from tilewright.launch.generated import define
from tilewright.launch.launcher import Launcher
from tilewright.launch.runner import testing
from tilewright.launch.symbols import opaque, pinned
from tilewright.launch.targets import Destination, multiprocessors_of
from tilewright.lazy import cached_property
from tilewright.runtime.device import Device
from tilewright.runtime.gpu import CudaDevice
from tilewright.safety.bounds.verdict import Verdict
from tilewright.transforms.vector_products import has_only_vector_products

Where = Literal["proved", "launch", "device"]


class Check(NamedTuple):
    """One bounds check: "proved" for all arguments, settled at "launch" for these, or made on the "device"."""

    line: int
    where: Where
    file: str
    text: str


@dataclass(frozen=True)
class Compiled:
    """What `kernel.compile` gives: the CUDA C++, the cubin, the bytes spilled, ptxas's log, and the bounds checks."""

    cuda: str = field(repr=False)
    cubin: bytes = field(repr=False)
    spills: int
    log: str = field(repr=False)
    checks: tuple[Check, ...]


class Choice(NamedTuple):
    """What one launch runs."""

    variant: Variant
    split: Split | None
    why_not_split: str | None


class Form:
    """A kernel for one set of argument types and constants, valid while the Python that it read is unchanged."""

    def __init__(self, function: FunctionType, call: Call) -> None:
        options = call.options
        request = Request(function, call.types, len(call.grid), options.threads, options.ordered, options.floats)
        self.analysis = Analysis(request)
        self.guards = self.analysis.traced.guards
        self._test: Any = None
        self.run_makers: dict[Any, Any] = {}  # generated code, by how the arguments are passed and by device
        self.specialisations: dict[Any, Any] = {}
        self.derivatives: dict[Any, Any] = {}
        self._constants = self._constants_now()
        program = self.analysis.program
        self._has_products = bool(program.body.find(Dot)) and not has_only_vector_products(program)
        self._has_loops = bool(program.body.find(AnyLoop))
        self._streamed = streamed_inputs(program)
        self._variants: dict[tuple[Verdict, Setting], Variant] = {}
        self._launchers: dict[tuple[Variant, Device], Launcher] = {}

    def is_current(self) -> bool:
        """Whether the Python that the kernel read still gives this program."""
        if self._guards_hold():
            return True
        try:
            traced = self.analysis.trace()
        except Exception:  # the next form will raise it
            return False
        if self._constants_now() != self._constants:
            return False
        if not is_same_program(traced.program, self.analysis.traced.program):
            return False
        self.guards, self._test = traced.guards, None
        return True

    def _guards_hold(self) -> bool:
        """The test is generated, since each launch that autograd records makes it."""
        if not self.guards:
            return True
        if (test := self._test) is None:
            namespace: dict[str, Any] = {}
            lines = [*testing(self.guards, namespace), "return same"]
            self._test = test = define("guards", ["def make():", *(f"    {line}" for line in lines)], namespace)
        return bool(test())

    @cached_property
    def description(self) -> str:
        """Text that tells this kernel from another with the same source, and is the same in the next process."""
        read = [guard.seen for guard in self.guards if isinstance(guard.seen, int | float | str)]
        return f"{format_program(self.analysis.traced.program)}\n{read}"

    @cached_property
    def identity(self) -> str:
        """The description, with the contents of the kernel's tables."""
        return self.description + "".join(map(repr, self.analysis.program.tables.values()))

    def choose(self, verdict: Verdict, call: Call, destination: Destination) -> Choice:
        found = self._split(verdict, call, destination.target)
        split, why_not = (None, found.reason) if isinstance(found, Refusal) else (found, None)
        may_multicast = self._has_products and destination.target.multicast and self.analysis.may_multicast(verdict)
        setting = call.setting(destination, may_multicast=may_multicast, is_split=split is not None)
        if self._streamed and not self._has_products:
            streamed = [call.geometries[name] for name in self._streamed]
            sizes = (math.prod(each.shape) * each.dtype.size for each in streamed)
            few = blocks_per_sm_if_few(call.pieces, multiprocessors_of(call.device), sizes)
            setting = replace(setting, blocks_per_sm=few)
        key = verdict, setting
        if key not in self._variants:
            self._variants[key] = Variant(self.analysis, *key)
        return Choice(self._variants[key], split, why_not)

    def _split(self, verdict: Verdict, call: Call, target: Target) -> Split | Refusal | None:
        hints = call.options.hints
        hint, multiprocessors = hints.split, multiprocessors_of(call.device)
        if not self._has_loops or call.options.threads or not 0 < call.pieces <= MAX_HARDWARE_BLOCKS // 2:
            return None
        if hint == 1:
            return Refusal("the hint is 1")
        has_products = self._has_products
        # With products the answer swings with each wave, so a rule leaves it to `split_chooser`, and has fewer cases.
        is_asked = not hint and not (has_products and call.is_symbolic)
        if is_asked and (refusal := why_not_for_grid(call.pieces, multiprocessors, has_products=has_products)):
            return refusal
        candidate = self.analysis.splittable_loop(verdict)
        if isinstance(candidate, Refusal):
            return candidate
        if hint:
            return Split(hint, multiprocessors if has_products else None, is_forced=True)
        if refusal := why_not_for_loop(candidate):
            return refusal
        trips = count_trips(candidate, call.argument)
        chooser = split_chooser(candidate, target, multiprocessors, has_products=has_products)
        split = opaque(chooser, trips, call.pieces)
        if pinned(opaque(operator.not_, split)):
            return Refusal("its trips are too few to pay for adding up the parts")
        if not has_products and spreads_instead(candidate, target, hints.cluster):
            return Refusal("its tiles spread over a cluster instead")
        return split

    def launcher(self, variant: Variant, call: Call) -> Launcher:
        device = call.device
        assert isinstance(device, CudaDevice)
        if (variant, device) not in self._launchers:
            itemsizes = {name: geometry.dtype.size for name, geometry in call.geometries.items()}
            self._launchers[variant, device] = Launcher(variant.artifact, device, itemsizes, call.scalar_kinds)
        return self._launchers[variant, device]

    def _constants_now(self) -> list[Any]:
        return [constant_key(value) for value in self.analysis.request.parameters.values()]


def compiled(variant: Variant) -> Compiled:
    artifact, report = variant.artifact, variant.artifact.report
    return Compiled(report.cuda, artifact.cubin, report.spills, report.log, bounds_checks(variant))


def bounds_checks(variant: Variant) -> tuple[Check, ...]:
    bounds = variant.analysis.bounds
    checks = []
    for number in sorted(bounds.sites):
        site = variant.analysis.program.sites[number]
        if site.is_statement or site.location is None:
            continue
        where: Where = "proved"
        if number in variant.verdict.device_checks:
            where = "device"
        elif number in bounds.unproved:
            where = "launch"
        place = site.location
        checks.append(Check(place.line, where, place.file, place.text[place.start : place.end]))
    return tuple(checks)
