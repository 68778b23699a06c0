"""Everything about a launch that follows from its arguments' geometry, worked out once."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.abi import Failure
from tilewright.backends.cuda.target import Target
from tilewright.errors import DeviceError, OwnershipError
from tilewright.ir.core import Region, users
from tilewright.ir.program import ACCESSES, Program, root_of
from tilewright.ir.rewrite import needed
from tilewright.launch import codegen, firing
from tilewright.launch.call import Call
from tilewright.launch.forms import Form
from tilewright.launch.signature import Parameter
from tilewright.runtime.damage import Fault
from tilewright.runtime.device import Queue
from tilewright.runtime.faults import Access, Coverage
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.work import Work
from tilewright.safety.bounds.verdict import Verdict
from tilewright.simulator.reference.coverage import addresses_only, find_coverage

_MAX_DISTANCES = 1024


def _nothing(*sent: Any) -> Any:
    pass


class Plan(Work):
    def __init__(self, form: Form, call: Call, parameters: Sequence[Parameter]) -> None:
        self.form, self.call, self.parameters = form, call, parameters
        self._apart: set[tuple[int, int, int]] = set()
        call.refuse_unwritable()
        accesses = [Access(False, root.writable, False) for root in form.program.roots.values()]
        fire: Callable[..., Any] = _nothing
        node = fire
        self._scalars = [parameter for parameter in parameters if parameter.scalar]
        self.program: Program | None = None
        if call.pieces:
            verdict = form.judge(call)
            if (error := form.certain_fault(verdict, call)) is not None:
                raise error
            (self.program, accesses), (fire, node) = form.specialised(verdict), self._compile(verdict)
            self.can_fail, self.prints = bool(verdict.device_checks), form.prints
            self.needs_ticket = not call.device.is_synchronous and (self.can_fail or self.prints)
        super().__init__(call.device, [geometry.at(0) for geometry in call.geometries.values()], accesses, fire, node)

    def _compile(self, verdict: Verdict) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """The functions that launch it, and that describe it for a GPU's graph."""
        form, call, device, scalars = self.form, self.call, self.call.device, self._scalars
        target = device.target if isinstance(device, CudaDevice) else getattr(device, "emulates", None)
        if target is None:
            return firing.on_simulator(form.specialised(verdict)[0], call, scalars), _nothing
        variant = form.variant(verdict, call, Target.named(target))
        if isinstance(device, CudaDevice):
            given = variant, call, scalars, device
            return firing.on_gpu(*given), functools.partial(firing.as_node, *given)
        return firing.on_emulator(variant, call, scalars, self.show), _nothing

    @property
    def may_fail_by_shape(self) -> bool:
        """Whether it has a check that the host could not settle, although no tensor's contents decide it."""
        body = self.program.body if self.program else Region()
        causes = (needed(body, {check}.__contains__)[0] for check in body.walk() if "site" in check.attrs)
        return any(all(op.kind not in ACCESSES for op in ops) for ops in causes)

    def coverage(self, queue: Queue, arguments: Sequence[int], sent: Sequence[Any]) -> Mapping[int, Coverage]:
        """Simulated on the host, with a copy of each tensor that the addresses depend on."""
        if self.program is None:
            return {}
        names = list(self.call.geometries)
        outputs = [names[i] for i in arguments]
        program = addresses_only(self.program, outputs)
        used, tensors = users(program.body), {}
        loaded = {root_of(op).name for op in program.body.walk() if op.kind in ACCESSES and used.keys() & op.results}
        for name, region, (low, high), pointer in zip(names, self.regions, self.bounds, sent, strict=False):
            memory = np.zeros(high - low, np.uint8)
            if name in loaded and memory.size:
                self.device.copy(queue.handle, memory.ctypes.data, pointer + low, memory.size)
                queue.position().wait()
            tensors[name] = region._replace(pointer=memory.ctypes.data - low).as_array(memory)
        try:
            argument = firing.arguments_of(self.call, self._scalars, sent)
            found = find_coverage(program, tensors, argument, self.call.grid, outputs)
        except DeviceError:  # inline PTX that only a GPU can run
            return {}
        return {names.index(name): Coverage(*pair) for name, pair in found.items()}

    def runner(self, *, for_pytorch: bool = False) -> Callable[..., Any]:
        """The function that takes a call's values and launches."""
        form, name = self.form, "run for PyTorch" if for_pytorch else "run"
        if name not in form.generated:
            absent = [p.name for p in self.parameters if p.is_tensor and p.name not in self.call.geometries]
            kinds = ["scalar" if p.scalar else "absent" if p.name in absent else p.kind for p in self.parameters]
            form.generated[name] = codegen.run_maker(
                form.program.name, kinds, form.guards, form.is_current, for_pytorch
            )
        pairs = codegen.conflicting_pairs([access.writes for access in self.accesses])
        limits = [(self.bounds[b][0] - self.bounds[a][1], self.bounds[b][1] - self.bounds[a][0]) for a, b in pairs]
        run = form.generated[name](self, self.device, self.can_fail or self.needs_ticket, limits)
        run.plan = self
        return run

    def refuse_overlap(self, a: int, b: int, distance: int) -> None:
        """Two arguments' address ranges meet, which disjoint views of one tensor may well do."""
        if (a, b, distance) in self._apart:
            return
        base = 1 << 62
        if self.region(a, base + distance).overlaps(self.region(b, base)):
            names = list(self.call.geometries)
            written, other = (names[i] for i in ((a, b) if self.accesses[a].writes else (b, a)))
            advice = "To update in place, read the output's own piece with .load(); otherwise pass a copy."
            raise OwnershipError(f"`{written}` is written, and overlaps `{other}`. {advice}")
        if len(self._apart) > _MAX_DISTANCES:
            self._apart.clear()
        self._apart.add((a, b, distance))

    def fault(self, failure: Failure) -> Fault:
        program = self.form.program
        block, thread = divmod(failure.block, program.block_size)
        index = tuple(int(i) for i in np.unravel_index(block, self.call.grid))
        site = program.sites[failure.site]
        return functools.partial(site.error, failure.numbers, index, thread if program.threads else None)

    def show(self, records: list[tuple[int, ...]]) -> None:
        """Print, block by block, the lines whose every element was recorded."""
        for (_, _, number), group in itertools.groupby(sorted(records), key=lambda record: record[:3]):
            message, bits = self.form.program.messages[number], [record[4] for record in group]
            if len(bits) >= sum(math.prod(field.shape) for field in message.fields):
                print(message.render_bits(bits), end="")
