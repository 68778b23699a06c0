"""A kernel that is ready to launch on one device, and the plans that add the sizes of one launch to it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.abi import Split
from tilewright.compiler.artifact import SideEffects
from tilewright.compiler.driver import Variant
from tilewright.errors import DeviceError, OwnershipError
from tilewright.ir.core import users
from tilewright.ir.ops.faults import Fallible
from tilewright.ir.ops.memory import MemoryAccess
from tilewright.ir.rewrite import needed
from tilewright.launch import simulated
from tilewright.launch.call import Call
from tilewright.launch.forms import Form
from tilewright.launch.runner import Passed, Passing, run_maker
from tilewright.launch.targets import Destination
from tilewright.launch.work import KernelWork
from tilewright.lazy import cached_property
from tilewright.runtime.device import Queue
from tilewright.runtime.faults import Access, Coverage
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.host import HostDevice
from tilewright.runtime.overlap import Strided
from tilewright.safety.bounds.verdict import Verdict
from tilewright.simulator.reference.coverage import addresses_only, find_coverage

_MAX_DISTANCES = 1024
_ANY_ADDRESS = 1 << 62  # only the distance between two arguments decides whether they overlap


def _nothing(*sent: Any) -> None:
    pass


class Specialisation:
    """What the launches of one compiled variant share. With no verdict, their grids are empty."""

    def __init__(self, form: Form, verdict: Verdict | None, variant: Variant | None, call: Call) -> None:
        self.form, self.verdict, self.variant, self.device = form, verdict, variant, call.device
        self.itemsizes = {name: geometry.dtype.size for name, geometry in call.geometries.items()}
        self.scalar_kinds = call.scalar_kinds
        self.launcher = None
        self._runners: dict[Passing, Callable[..., Any]] = {}
        if verdict is None:
            roots = form.analysis.program.roots.values()
            self.effects = SideEffects(tuple(Access(False, root.writable, False) for root in roots))
        elif variant and isinstance(self.device, CudaDevice):
            self.launcher = form.launcher(variant, call)
            self.effects = variant.artifact.effects
        else:
            self.effects = form.analysis.effects(verdict)

    @staticmethod
    def choose(
        form: Form, verdict: Verdict | None, call: Call, destination: Destination
    ) -> tuple[Specialisation, Split | None]:
        device = call.device
        emulated = device.emulates if isinstance(device, HostDevice) else None
        variant = split = None
        if verdict is not None and (emulated or isinstance(device, CudaDevice)):
            variant, split, _ = form.choose(verdict, call, Destination.named(emulated) if emulated else destination)
        key = verdict, variant, device
        if key not in form.specialisations:
            form.specialisations[key] = Specialisation(form, verdict, variant, call)
        return form.specialisations[key], split

    def bind(self, call: Call, split: Split | None) -> tuple[Any, ...] | None:
        """Return what a GPU's `fire` needs to know of this launch's sizes."""
        return self.launcher.bind(call.geometries, call.grid, split) if self.launcher else None

    def runner(self, passing: Passing) -> Callable[..., Any]:
        """Return the function that takes a plan and a call's values, and launches."""
        if passing not in self._runners:
            form, device = self.form, self.device
            if (passing, device) not in form.run_makers:
                name, types = form.analysis.program.name, list(form.analysis.request.parameters.values())
                guards = () if Passed.UNCUT in passing else form.guards  # a sequence tests them before it starts
                form.run_makers[passing, device] = run_maker(name, types, passing, guards, device)
            fire, is_watched = self.launcher and self.launcher.fire, self.effects.can_fail or self.effects.prints
            self._runners[passing] = form.run_makers[passing, device](form.is_current, fire or _nothing, is_watched)
        return self._runners[passing]

    @cached_property
    def may_fail_by_shape(self) -> bool:
        """Whether it has a check that the host could not settle, although no tensor's contents decide it."""
        if self.verdict is None or not self.effects.can_fail:
            return False
        body = self.form.analysis.specialised(self.verdict).body
        for check in body.find(Fallible):
            causes, _ = needed(body, {check}.__contains__)
            if not any(isinstance(op, MemoryAccess) for op in causes):
                return True
        return False


class Plan:
    """A launch, but for its pointers and scalars. A new shape makes one, so it holds only what its `run` needs at once.

    `numbers` starts with the result of `bind`. For each pair of tensors that must not overlap come two distances,
    strictly between which their address ranges meet, and then each tensor's reach in bytes. `sizes` has the grid, the
    split, and each tensor's shape and strides.
    """

    __slots__ = ("numbers", "run", "sizes", "specialisation", "work")
    specialisation: Specialisation
    run: Callable[..., Any]
    numbers: tuple[Any, ...]
    sizes: tuple[Any, ...]
    work: PlannedWork | None

    def as_work(self) -> PlannedWork:
        if self.work is None:
            self.work = PlannedWork(self)
        return self.work


class PlannedWork(KernelWork):
    """A plan as the runtime sees it, for a launch that needs bookkeeping."""

    def __init__(self, plan: Plan) -> None:
        self.specialisation = shared = plan.specialisation
        grid, self.split, *tensors = plan.sizes
        described = zip(tensors, shared.itemsizes.values(), strict=True)
        regions = [Strided(0, shape, strides, itemsize) for (shape, strides), itemsize in described]
        self._apart: set[tuple[int, int, int]] = set()  # pairs of arguments, at distances where they do not overlap
        super().__init__(shared.device, regions, grid, shared.effects, _nothing, _nothing)
        self.stops_at_fault = shared.effects.can_fail and not shared.variant  # compiled code only skips the access
        if launcher := shared.launcher:
            bound = plan.numbers[0]
            self.fire = functools.partial(launcher.fire, bound)
            self.node = functools.partial(launcher.node, bound, [high for _, high in self.bounds])
            self.early_inputs = [list(shared.itemsizes).index(name) for name in launcher.artifact.early_inputs]
            self.workspace_bytes = launcher.workspace_bytes(bound)
        elif shared.variant:
            self.fire = simulated.on_emulator(shared.variant, self._simulated())
        elif shared.verdict is not None:
            self.fire = simulated.on_simulator(shared.form.analysis.specialised(shared.verdict), self._simulated())

    def _simulated(self) -> simulated.Sizes:
        shared = self.specialisation
        regions = dict(zip(shared.itemsizes, self.regions, strict=True))
        return simulated.Sizes(self.device, regions, tuple(shared.scalar_kinds), self.grid, self.split)

    def coverage(self, queue: Queue, arguments: Sequence[int], sent: Sequence[Any]) -> Mapping[int, Coverage]:
        """Simulate the launch's addressing on the host, with a copy of each tensor that the addresses depend on."""
        shared = self.specialisation
        if shared.verdict is None:
            return {}
        names = list(shared.itemsizes)
        outputs = [names[i] for i in arguments]
        program = addresses_only(shared.form.analysis.specialised(shared.verdict), outputs)
        used = users(program.body)
        loaded = {op.root.name for op in program.body.find(MemoryAccess) if used.keys() & op.results}
        tensors = {}
        for name, region, (low, high), pointer in zip(names, self.regions, self.bounds, sent, strict=False):
            memory = np.zeros(high - low, np.uint8)
            if name in loaded and memory.size:
                self.device.copy(queue.handle, memory.ctypes.data, pointer + low, memory.size)
                queue.position().wait()
            tensors[name] = region._replace(pointer=memory.ctypes.data - low).as_array(memory)
        try:
            found = find_coverage(program, tensors, self._simulated().arguments(sent), self.grid, outputs)
        except DeviceError:  # inline PTX that only a GPU can run
            return {}
        return {names.index(name): Coverage(*pair) for name, pair in found.items()}

    def refuse_overlap(self, a: int, b: int, distance: int) -> None:
        """Raise if two arguments share an element. Their address ranges meet, as disjoint views' may well do."""
        if (a, b, distance) in self._apart:
            return
        if self.region(a, _ANY_ADDRESS + distance).overlaps(self.region(b, _ANY_ADDRESS)):
            names = list(self.specialisation.itemsizes)
            written, other = (a, b) if self.accesses[a].writes else (b, a)
            advice = "To update in place, read the output's own piece with .load(); otherwise pass a copy."
            raise OwnershipError(f"`{names[written]}` is written, and overlaps `{names[other]}`. {advice}")
        if len(self._apart) > _MAX_DISTANCES:
            self._apart.clear()
        self._apart.add((a, b, distance))
