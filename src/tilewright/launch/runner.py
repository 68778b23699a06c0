"""Generates a plan's run function, which checks what a key cannot say, and fires. Each microsecond shows.

It takes the plan, the call's values, and the pointers of PyTorch's tensors. It returns True, with nothing done, if the
slow path must serve the call. In it, parameter i is `a<i>`, its pointer `p<i>` and its storage `s<i>`.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from tilewright.frontend.constants import MISSING
from tilewright.frontend.guards import Guard
from tilewright.ir.roots import Root
from tilewright.launch.generated import define, listed
from tilewright.runtime.device import Device
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.recording import CAPTURES, PyTorch
from tilewright.runtime.storage import borrowed_storage
from tilewright.tensors import pytorch, taping


class Passed(enum.Enum):
    """How a call gives one parameter."""

    OURS = enum.auto()
    UNCUT = enum.auto()  # an output of ours, whose partition the plan has
    PYTORCHS = enum.auto()
    ABSENT = enum.auto()  # a tensor that is None
    SCALAR = enum.auto()
    CONSTANT = enum.auto()


Passing = tuple[Passed, ...]


def conflicting_pairs(writes: Sequence[bool]) -> list[tuple[int, int]]:
    """The pairs of tensors that must not overlap, because at least one of the two is written."""
    return [(a, b) for a, b in itertools.combinations(range(len(writes)), 2) if writes[a] or writes[b]]


def testing(guards: Sequence[Guard], namespace: dict[str, Any]) -> list[str]:
    """Generate statements that set `same` to whether all the guards hold, and add what they need to `namespace`."""
    namespace["MISSING"] = MISSING
    unchanged = []
    for i, guard in enumerate(guards):
        namespace |= {f"holder{i}": guard.holder, f"seen{i}": guard.seen, f"holds{i}": guard.holds}
        unchanged.append(f"(holder{i}{guard.lookup} is seen{i} or holds{i}())" if guard.lookup else f"holds{i}()")
    return [f"try: same = {' and '.join(unchanged)}", "except Exception: same = False"]


def run_maker(name: str, types: Sequence[Any], passing: Passing, guards: Sequence[Guard], device: Device) -> Any:
    """Generate `make(is_current, fire, is_watched)`. `types` has a `Root` for each parameter that is a tensor."""
    writer = _Writer(types, passing, device)
    guarding = [*testing(guards, writer.namespace), "if not (same or is_new or is_current()): return True"]
    pointers = listed(f"p{i}=0" for i in writer.passed_as(Passed.OURS, Passed.PYTORCHS, Passed.ABSENT))
    lines = [
        "def make(is_current, fire, is_watched):",
        f"    def run(plan, {_variables('a', range(len(passing)))}{pointers}is_new=False):",
        *(f"        {line}" for line in (*(guarding if guards else ()), *writer.body())),
        "    return run",
    ]
    return define(name, lines, writer.namespace)


class _Writer:
    def __init__(self, types: Sequence[Any], passing: Passing, device: Device) -> None:
        self._passing = passing
        self._is_on_gpu = isinstance(device, CudaDevice)
        self._ours, self._pytorchs = self.passed_as(Passed.OURS, Passed.UNCUT), self.passed_as(Passed.PYTORCHS)
        self._tensors = sorted(self._ours + self._pytorchs)
        self._roots: dict[int, Root] = {i: types[i] for i in self._tensors}
        self._sent = _variables("p", self._tensors) + _variables("a", self.passed_as(Passed.SCALAR))
        self.namespace: dict[str, Any] = {
            "CAPTURES": CAPTURES,
            "PyTorch": PyTorch,
            "device": device,
            "lock": device.lock,
            "current_queue": device.queue.get,
            "ordinal": device.dlpack_id[1],
            "log": device.watch.log,
            "unseen": device.watch.unseen,
        }
        if self._pytorchs:
            self.namespace |= {
                "TAPING": taping.TAPING,
                "note_launch": taping.note_launch,
                "spoil": taping.spoil,
                "imported": device.imports.visible,
                "borrowed": borrowed_storage,
                "stream_of": pytorch.current_stream(),
                "keep_for": pytorch.keep_for,
                "written": pytorch.mark_written(),
                "modes": pytorch.dispatch_modes(),
                "forward": pytorch.forward_mode(),
                "is_tracing": pytorch.is_jit_tracing(),
            }

    def passed_as(self, *wanted: Passed) -> list[int]:
        return [i for i, passed in enumerate(self._passing) if passed in wanted]

    def body(self) -> list[str]:
        pairs = conflicting_pairs([root.writable for root in self._roots.values()])
        limits = listed(f"low{n}, high{n}" for n in range(len(pairs)))
        lines = [f"bound, {limits}{_variables('reach', self._tensors)} = plan.numbers"]
        for i, root in self._roots.items():
            if root.piece is not None and self._passing[i] is not Passed.UNCUT:
                lines.append(f"a{i} = a{i}.{'_tensor' if i in self._ours else '_array'}")
        lines += [f"p{i} = a{i}._pointer; s{i} = a{i}._storage" for i in self._ours]
        if self._pytorchs:
            lines.append(f"if {' or '.join(self._doubts())}: return True")
        for n, (a, b) in enumerate(pairs):
            distance = f"p{self._tensors[a]} - p{self._tensors[b]}"
            lines.append(f"if low{n} < {distance} < high{n}: plan.as_work().refuse_overlap({a}, {b}, {distance})")
        return lines + (self._issue_with_pytorch() if self._pytorchs else self._issue())

    def _doubts(self) -> list[str]:
        """When PyTorch's tensors may be more than their memory, or have lost it."""
        doubts = ["CAPTURES", "modes._is_in_torch_dispatch_mode", "forward._current_level >= 0"]
        if not any(self._roots[i].visible_ndim for i in self._pytorchs):  # otherwise the key's shapes are traced ones
            doubts.append("is_tracing()")
        for i in self._pytorchs:
            end = f"a{i}.storage_offset() * {self._roots[i].element.size} + reach{i}"
            doubts.append(f"reach{i} and not (p{i} and {end} <= a{i}.untyped_storage().nbytes())")
            if self._roots[i].element.kind == "complex":
                doubts.append(f"a{i}.is_conj()")
        return doubts

    def _issue(self) -> list[str]:
        """Fire at once if no storage needs bookkeeping and nothing is being watched or recorded."""
        is_recorded = "CAPTURES or PyTorch.current_stream(ordinal) and PyTorch.is_capturing()"
        storages = f"({_variables('s', self._tensors)})"
        return [
            "queue = current_queue()",
            "with lock:",
            f"    if {self._are_ready()} and not ({is_recorded}):",
            f"        if {self._any_is_lent()}: plan.as_work().admit({storages})",
            f"        return {self._fire('queue.handle')}",
            f"    plan.as_work().run(queue, {storages}, ({self._sent}))",
        ]

    def _issue_with_pytorch(self) -> list[str]:
        """On a GPU, fire on PyTorch's stream."""
        storages = (f"s{i}" if i in self._ours else f"borrowed(queue, p{i}, reach{i})" for i in self._tensors)
        with_bookkeeping = f"plan.as_work().run(queue, ({listed(storages)}), ({self._sent}))"
        outputs = [i for i in self._pytorchs if self._roots[i].writable]
        noting = [f"written(({_variables('a', outputs)}))"] if outputs else []
        pointers, scalars = _variables("p", self._tensors), _variables("a", self.passed_as(Passed.SCALAR))
        for_tape = "if TAPING: " + ("spoil()" if self._ours else f"note_launch(plan, ({pointers}), ({scalars}))")
        if not self._is_on_gpu:
            return ["queue = current_queue()", *noting, f"with lock: {with_bookkeeping}", for_tape]
        # PyTorch orders its own memory, unless one of our tensors is the same memory and may be on another stream.
        is_shared = "imported and (stream or device.has_streams)"
        if self._ours:
            choices = [
                f"if {self._are_ready()} and not ({self._any_is_lent()} or {is_shared}): {self._fire('stream')}",
                f"else: {with_bookkeeping}",
            ]
        else:
            choices = [
                f"if {is_shared}: {with_bookkeeping}",
                f"elif is_watched or unseen or log and device.alarmed(): plan.as_work().run(queue, (), ({self._sent}))",
                f"else: {self._fire('stream')}",
            ]
        return [
            "stream, queue = stream_of(ordinal), device.default_queue",
            f"if stream: queue = device.foreign_queue(stream); keep_for(stream, ({_variables('a', self._pytorchs)}))",
            "with lock:",
            *(f"    {line}" for line in choices),
            for_tape,
            *noting,
        ]

    def _are_ready(self) -> str:
        ready = [f"s{i}.{'writable_on' if self._roots[i].writable else 'readable_on'} is queue" for i in self._ours]
        return " and ".join([*ready, "not (is_watched or log or unseen)"])

    def _any_is_lent(self) -> str:
        return " or ".join(f"s{i}.lender" for i in self._ours) or "False"

    def _fire(self, stream: str) -> str:
        start = "fire(bound, " if self._is_on_gpu else "plan.as_work().fire("
        return f"{start}{stream}, 0, {self._sent})"


def _variables(prefix: str, numbers: Iterable[int]) -> str:
    return listed(f"{prefix}{i}" for i in numbers)
