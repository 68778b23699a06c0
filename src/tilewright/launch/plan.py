"""Everything about a launch that follows from its arguments' geometry, worked out once."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.cuda.abi import Failure
from tilewright.errors import OwnershipError
from tilewright.launch import codegen, firing
from tilewright.launch.call import Call
from tilewright.launch.forms import Form
from tilewright.launch.signature import Parameter
from tilewright.lowering.target import Target
from tilewright.runtime.faults import Access, Fault
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.work import Work
from tilewright.safety.bounds import Verdict

_MAX_DISTANCES = 1024


class Plan(Work):
    def __init__(self, form: Form, call: Call, parameters: Sequence[Parameter]) -> None:
        self.form, self.call, self.parameters = form, call, parameters
        self._apart: set[tuple[int, int, int]] = set()
        call.refuse_unwritable()
        accesses = [Access(False, root.writable, False) for root in form.program.roots.values()]
        fire: firing.Fire = lambda *sent: None  # noqa: E731
        if call.pieces:
            verdict = form.judge(call)
            if (error := form.certain_fault(verdict, call)) is not None:
                raise error
            accesses, fire = form.specialised(verdict)[1], self._compile(verdict)
            self.can_fail, self.prints = bool(verdict.device_checks), form.prints
            self.needs_ticket = isinstance(call.device, CudaDevice) and (self.can_fail or self.prints)
        super().__init__(call.device, [geometry.at(0) for geometry in call.geometries.values()], accesses, fire)

    def _compile(self, verdict: Verdict) -> firing.Fire:
        form, call, device = self.form, self.call, self.call.device
        scalars = [parameter for parameter in self.parameters if parameter.scalar]
        target = device.target if isinstance(device, CudaDevice) else getattr(device, "emulates", None)
        if target is None:
            return firing.on_simulator(form.specialised(verdict)[0], call, scalars)
        variant = form.variant(verdict, call, Target.named(target))
        if isinstance(device, CudaDevice):
            return firing.on_gpu(variant, call, scalars, device)
        return firing.on_emulator(variant, call, scalars, self.show)

    def runner(self, *, for_pytorch: bool = False) -> Callable[..., Any]:
        """The function that takes a call's values and launches."""
        form, name = self.form, "run for PyTorch" if for_pytorch else "run"
        if name not in form.generated:
            kinds = ["scalar" if p.scalar else p.kind * (p.name in self.call.geometries) for p in self.parameters]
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
