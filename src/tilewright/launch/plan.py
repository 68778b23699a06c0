"""Everything about a launch that follows from its arguments' geometry, worked out once."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.errors import OwnershipError
from tilewright.launch import codegen, firing
from tilewright.launch.call import Call
from tilewright.launch.forms import Form
from tilewright.launch.signature import Parameter
from tilewright.lowering.target import Hints, Target
from tilewright.runtime.device import Stream
from tilewright.runtime.faults import Fault, Use
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.overlap import Strided
from tilewright.runtime.storage import Storage

_MAX_DISTANCES = 1024


class Plan:
    def __init__(self, form: Form, call: Call, parameters: Sequence[Parameter], hints: Hints) -> None:
        self.form, self.call, self.device, self.parameters = form, call, call.device, parameters
        self.geometries = list(call.geometries.values())
        self._apart: set[tuple[int, int, int]] = set()
        self.uses: Sequence[Use] = [Use(False, root.writable, False) for root in form.program.roots.values()]
        self.fire: firing.Fire = lambda *sent: None
        self.can_fail = False
        call.refuse_unwritable()
        if call.pieces:
            self._compile(hints)
        self._written = [i for i, use in enumerate(self.uses) if use.writes]
        self.needs_ticket = isinstance(self.device, CudaDevice) and bool(call.pieces) and (self.can_fail or form.prints)
        # A fresh storage need not be zeroed first if this many bytes of it are surely written, and none are read.
        self._replaced_bytes = [
            geometry.size * geometry.dtype.size if use.replaces and not use.reads and not self.can_fail else -1
            for geometry, use in zip(self.geometries, self.uses, strict=True)
        ]

    def _compile(self, hints: Hints) -> None:
        form, call, device = self.form, self.call, self.device
        verdict = form.bounds.judge(call.argument)
        if (error := form.bounds.certain_fault(verdict, call.argument, call.grid)) is not None:
            raise error
        self.can_fail, self.uses = bool(verdict.device_checks), form.specialised(verdict)[1]
        scalars = [parameter for parameter in self.parameters if parameter.scalar]
        if isinstance(device, CudaDevice):
            variant = form.variant(verdict, call.setting(Target.named(device.target), hints))
            self.fire = firing.on_gpu(variant, call, scalars, device)
        elif target := getattr(device, "emulates", None):
            variant = form.variant(verdict, call.setting(Target.named(target), hints))
            self.fire = firing.on_emulator(variant, call, scalars, self.show)
        else:
            self.fire = firing.on_simulator(form.specialised(verdict)[0], call, scalars)

    def runner(self) -> Callable[..., Any]:
        """The function that takes a call's values and launches."""
        form, device = self.form, self.device
        if "run" not in form.generated:
            kinds = ["scalar" if p.scalar else p.kind * (p.name in self.call.geometries) for p in self.parameters]
            form.generated["run"] = codegen.run_maker(form.program.name, kinds, form.guards, form.is_current)
        pairs = [
            [self.geometries[i] for i in pair] for pair in codegen.conflicting_pairs([use.writes for use in self.uses])
        ]
        limits = [(b.low - a.high, b.high - a.low) for a, b in pairs]
        # A launch that can fail or print always takes the careful path, as it would behind another such launch.
        log = [None] if self.can_fail or self.needs_ticket else device.watch.log
        return form.generated["run"](self, self.fire, device.lock, device.stream.get, log, device.watch.unseen, limits)

    def refuse_overlap(self, a: int, b: int, distance: int) -> None:
        """Two arguments' address ranges meet, which disjoint views of one tensor may well do."""
        if (a, b, distance) in self._apart:
            return
        base = 1 << 62
        if self.region(a, base + distance).overlaps(self.region(b, base)):
            names = list(self.call.geometries)
            written, other = (names[i] for i in ((a, b) if self.uses[a].writes else (b, a)))
            advice = "To update in place, read the output's own piece with .load(); otherwise pass a copy."
            raise OwnershipError(f"`{written}` is written, and overlaps `{other}`. {advice}")
        if len(self._apart) > _MAX_DISTANCES:
            self._apart.clear()
        self._apart.add((a, b, distance))

    def run_carefully(self, stream: Stream, storages: list[Storage], sent: tuple[Any, ...]) -> None:
        """A launch with all its bookkeeping. The caller holds the device's lock."""
        device, watch = self.device, self.device.watch
        if watch.unseen or (watch.log and (device.alarmed() or watch.is_full)):
            device.settle()
        for i in self._written:
            if storages[i].share is not None:
                storages[i].refuse_if_shared()
        for storage, use, replaced in zip(storages, self.uses, self._replaced_bytes, strict=True):
            storage.prepare(stream, write=use.writes, replaces_all=replaced == storage.nbytes)
        ticket = watch.ticket() if self.needs_ticket else 0
        failure = self.fire(stream.handle, ticket, *sent)
        for storage in storages:
            storage.used(stream)
        if ticket or watch.log or watch.damaged or failure:
            touched = [(weakref.ref(s), s.damage, pointer) for s, pointer in zip(storages, sent, strict=False)]
            watch.record(self, ticket, touched, failure and self.fault(*failure))
        # Nobody waits on another library's CPU array before reading it, so its fault cannot wait either.
        if failure and any(storages[i].is_foreign for i in self._written):
            watch.raise_unseen()

    def region(self, argument: int, pointer: int) -> Strided:
        return self.geometries[argument].at(pointer)

    def fault(self, site: int, block: int, first: int, second: int) -> Fault:
        index = tuple(int(i) for i in np.unravel_index(block, self.call.grid))
        return functools.partial(self.form.program.sites[site].error, first, second, index)

    def show(self, records: list[tuple[int, ...]]) -> None:
        """Print, block by block, the lines whose every element was recorded."""
        for (_, _, number), group in itertools.groupby(sorted(records), key=lambda record: record[:3]):
            message, bits = self.form.program.messages[number], np.array([record[4] for record in group], np.uint64)
            ends = np.cumsum([0, *(np.prod(field.shape, dtype=int) for field in message.fields)])
            if len(bits) >= ends[-1]:
                arrays = [
                    bits[start:end].astype(f"u{field.dtype.size}").view(field.dtype.numpy).reshape(field.shape)
                    for field, start, end in zip(message.fields, ends, ends[1:], strict=False)
                ]
                print(message.render(arrays), end="")
