"""Everything about a launch that follows from its arguments' geometry, worked out once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.compiler.artifact import SideEffects
from tilewright.errors import DeviceError, OwnershipError
from tilewright.ir.core import users
from tilewright.ir.ops.faults import Fallible
from tilewright.ir.ops.memory import MemoryAccess
from tilewright.ir.rewrite import needed
from tilewright.launch import codegen, simulated
from tilewright.launch.call import Call
from tilewright.launch.forms import Form
from tilewright.launch.signature import Parameter
from tilewright.launch.targets import Destination, destination_of
from tilewright.launch.work import Fire, KernelWork
from tilewright.runtime.device import Queue
from tilewright.runtime.faults import Access, Coverage
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.host import HostDevice
from tilewright.safety.bounds.verdict import Verdict
from tilewright.simulator.reference.coverage import addresses_only, find_coverage

_MAX_DISTANCES = 1024
_ANY_ADDRESS = 1 << 62  # only the distance between two arguments decides whether they overlap


def _nothing(*sent: Any) -> None:
    pass


class Plan(KernelWork):
    def __init__(self, form: Form, call: Call, parameters: Sequence[Parameter]) -> None:
        self.form = form
        self.call = call
        self.parameters = parameters
        self._apart: set[tuple[int, int, int]] = set()  # pairs of arguments, at distances where they do not overlap
        call.refuse_unwritable()
        self._verdict = self._judge() if call.pieces else None
        super().__init__(call.device, call.geometries.values(), call.grid, *self._compile(self._verdict))

    def _judge(self) -> Verdict:
        """Find which checks are left to the device, and raise a fault that this launch is sure to meet."""
        analysis, call = self.form.analysis, self.call
        verdict = analysis.judge(call.argument)
        error = analysis.certain_fault(verdict, call.argument, call.grid)
        if error is None:
            return verdict
        # An assert's message may show scalars that decide nothing, so look again with all of them.
        detailed = analysis.certain_fault(verdict, call.any_argument, call.grid)
        raise error if detailed is None else detailed

    def _compile(self, verdict: Verdict | None) -> tuple[SideEffects, Fire, Callable[..., Any]]:
        """Return the kernel's side effects, the function that launches it, and the one that makes a graph's node."""
        form, call, device = self.form, self.call, self.call.device
        destination = destination_of(device)  # a bad TILEWRIGHT_TARGET is an error on the simulator too
        if verdict is None:  # an empty grid runs nothing
            roots = form.analysis.program.roots.values()
            accesses = tuple(Access(reads=False, writes=root.writable, replaces=False) for root in roots)
            return SideEffects(accesses), _nothing, _nothing
        if isinstance(device, CudaDevice):
            launcher = form.launcher(form.variant(verdict, call, destination), call)
            fire = launcher.fire(device, call.geometries, call.grid, call.split)
            node = functools.partial(launcher.node, device, call.geometries, call.grid, split=call.split)
            if call.split:
                self.workspace_bytes = launcher.load(device, call.grid, call.split)[1].workspace_bytes
            return launcher.artifact.effects, fire, node
        if isinstance(device, HostDevice) and device.emulates is not None:
            fire = simulated.on_emulator(form.variant(verdict, call, Destination.named(device.emulates)), call)
        else:
            fire = simulated.on_simulator(form.analysis.specialised(verdict), call)
        return form.analysis.effects(verdict), fire, _nothing

    @property
    def may_fail_by_shape(self) -> bool:
        """Whether it has a check that the host could not settle, although no tensor's contents decide it."""
        if self._verdict is None or not self.can_fail:
            return False
        body = self.form.analysis.specialised(self._verdict).body
        for check in body.find(Fallible):
            causes, _ = needed(body, {check}.__contains__)
            if not any(isinstance(op, MemoryAccess) for op in causes):
                return True
        return False

    def coverage(self, queue: Queue, arguments: Sequence[int], sent: Sequence[Any]) -> Mapping[int, Coverage]:
        """Simulate the launch's addressing on the host, with a copy of each tensor that the addresses depend on."""
        if self._verdict is None:
            return {}
        names = list(self.call.geometries)
        outputs = [names[i] for i in arguments]
        program = addresses_only(self.form.analysis.specialised(self._verdict), outputs)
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
            found = find_coverage(program, tensors, simulated.arguments_of(self.call, sent), self.grid, outputs)
        except DeviceError:  # inline PTX that only a GPU can run
            return {}
        return {names.index(name): Coverage(*pair) for name, pair in found.items()}

    def runner(self, *, for_pytorch: bool = False) -> Callable[..., Any]:
        """Return the function that takes a call's values and launches."""
        form = self.form
        if for_pytorch not in form.run_makers:
            kinds = [self._kind_of(parameter) for parameter in self.parameters]
            name = form.analysis.program.name
            form.run_makers[for_pytorch] = codegen.run_maker(name, kinds, form.guards, form.is_current, for_pytorch)
        pairs = codegen.conflicting_pairs([access.writes for access in self.accesses])
        limits = [self._meeting_distances(a, b) for a, b in pairs]
        run = form.run_makers[for_pytorch](self, self.device, self.can_fail or self.needs_ticket, limits)
        run.plan = self
        return run

    def _kind_of(self, parameter: Parameter) -> str:
        if parameter.scalar:
            return "scalar"
        if parameter.is_tensor and parameter.name not in self.call.geometries:
            return "absent"
        return parameter.kind

    def _meeting_distances(self, a: int, b: int) -> tuple[int, int]:
        """Two arguments' address ranges meet if `a`'s pointer minus `b`'s lies strictly between these."""
        (a_low, a_high), (b_low, b_high) = self.bounds[a], self.bounds[b]
        return b_low - a_high, b_high - a_low

    def refuse_overlap(self, a: int, b: int, distance: int) -> None:
        """Raise if two arguments share an element. Their address ranges meet, as disjoint views' may well do."""
        if (a, b, distance) in self._apart:
            return
        if self.region(a, _ANY_ADDRESS + distance).overlaps(self.region(b, _ANY_ADDRESS)):
            names = list(self.call.geometries)
            written, other = (a, b) if self.accesses[a].writes else (b, a)
            advice = "To update in place, read the output's own piece with .load(); otherwise pass a copy."
            raise OwnershipError(f"`{names[written]}` is written, and overlaps `{names[other]}`. {advice}")
        if len(self._apart) > _MAX_DISTANCES:
            self._apart.clear()
        self._apart.add((a, b, distance))
