"""The compiled forms of a kernel: one for each set of argument types, and of that, one variant for each setting."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, Literal, NamedTuple

from tilewright.backends.cuda.codegen import nvrtc
from tilewright.backends.cuda.codegen.printer import CudaSource, print_cuda
from tilewright.backends.cuda.lower import lower
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import Target
from tilewright.errors import RaceError, compiling
from tilewright.frontend.build import Request, build_program
from tilewright.frontend.constants import constant_key
from tilewright.ir.core import Op
from tilewright.ir.printer import format_program, structure
from tilewright.ir.program import ACCESSES, Program, Window, root_of
from tilewright.ir.roots import Root
from tilewright.launch.call import Call
from tilewright.lazy import cached_property
from tilewright.runtime.faults import Access
from tilewright.runtime.gpu import CudaDevice
from tilewright.safety.bounds.verdict import Bounds, Verdict
from tilewright.safety.races.prove import prove_threads


class Check(NamedTuple):
    """One bounds check: "proved" for all arguments, settled at "launch" for these, or made on the "device"."""

    line: int
    where: Literal["proved", "launch", "device"]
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


class Form:
    def __init__(self, function: FunctionType, call: Call) -> None:
        options = call.options
        self._request = Request(function, call.types, len(call.grid), options.threads, options.ordered, options.floats)
        try:
            self._build()
        except RaceError:
            if not any(site.kind == "assert" for site in self._traced.sites):
                raise
            self._request = self._request._replace(messages_read=False)  # the race may be a message's alone
            self._build()
        self.prints = any(op.kind == "print" for op in self.program.body.walk())
        self._has_products = any(op.kind == "dot" for op in self.program.body.walk())
        self.generated: dict[str, Any] = {}  # Python code for launching this form
        self._specialised: dict[Verdict, tuple[Program, list[Access]]] = {}
        self._variants: dict[tuple[Verdict, Setting], Variant] = {}

    def _build(self) -> None:
        program, self.guards, self.precisions = build_program(self._request)
        self._traced, self._constants = program, self._constants_now()
        with compiling(program.location):
            self.program, passing = prove_threads(program) if self._request.threads else (program, frozenset())
            self.bounds = Bounds(self.program, passing)
            self.deciding = self.bounds.deciding_scalars()

    def judge(self, call: Call) -> Verdict:
        with compiling(self.program.location):
            return self.bounds.judge(call.argument)

    def certain_fault(self, verdict: Verdict, call: Call) -> Exception | None:
        with compiling(self.program.location):
            found = self.bounds.certain_fault(verdict, call.argument, call.grid)
            return found and (self.bounds.certain_fault(verdict, call.any_argument, call.grid) or found)

    def is_current(self) -> bool:
        """Whether the Python that the kernel read still gives this program."""
        if all(guard.holds() for guard in self.guards):
            return True
        try:
            program, guards, _ = build_program(self._request)
        except Exception:  # the next form will raise it
            return False
        if self._constants_now() != self._constants or structure(program) != structure(self._traced):
            return False
        self.guards = guards
        return True

    @cached_property
    def description(self) -> str:
        """Text that tells this kernel from another with the same source, and is the same in the next process."""
        read = [guard.seen for guard in self.guards if isinstance(guard.seen, int | float | str)]
        return f"{format_program(self._traced)}\n{read}"

    def _constants_now(self) -> Any:
        return [constant_key(x) for x in self._request.parameters.values()]

    def specialised(self, verdict: Verdict) -> tuple[Program, list[Access]]:
        """The program under a verdict, and how it uses each tensor."""
        if verdict not in self._specialised:
            with compiling(self.program.location):
                program = self.bounds.specialise(verdict)
            self._specialised[verdict] = program, [_access(program, root) for root in program.roots.values()]
        return self._specialised[verdict]

    def variant(self, verdict: Verdict, call: Call, target: Target) -> Variant:
        setting = call.setting(target, has_products=self._has_products)
        if (verdict, setting) not in self._variants:
            self._variants[verdict, setting] = Variant(self.specialised(verdict)[0], setting)
        return self._variants[verdict, setting]

    def checks(self, verdict: Verdict) -> tuple[Check, ...]:
        found = []
        for number in sorted(self.bounds.sites):
            site = self.program.sites[number]
            where: Any = (
                "device"
                if number in verdict.device_checks
                else "launch"
                if number in self.bounds.unproved
                else "proved"
            )
            if site.kind != "assert" and site.location is not None:
                place = site.location
                found.append(Check(place.line, where, place.file, place.text[place.start : place.end]))
        return tuple(found)


class Variant:
    def __init__(self, program: Program, setting: Setting) -> None:
        self.target = setting.target
        with compiling(program.location):
            self.lowered = lower(program, setting)
        self.generated: dict[str, Any] = {}

    @cached_property
    def source(self) -> CudaSource:
        with compiling(self.lowered.program.location):
            return print_cuda(self.lowered)

    @cached_property
    def binary(self) -> nvrtc.Binary:
        return nvrtc.compile_source(self.source.with_every_line(), self.lowered.program.name, self.target.name)

    def load(self, device: CudaDevice) -> tuple[int, int]:
        lowered = self.lowered
        return device.load(self.binary.cubin, self.source.entry, lowered.threads, lowered.shared_bytes, lowered.cluster)

    def blocks(self, pieces: int, capacity: int) -> int:
        """How many hardware blocks to launch, on a GPU that holds `capacity` at once."""
        needed = -(-pieces // self.lowered.pieces_per_block)
        return min(needed, capacity) if self.lowered.resident else needed


def _access(program: Program, root: Root) -> Access:
    kinds = {op.kind for op in program.body.walk() if op.kind in ACCESSES and root_of(op).name == root.name}
    replaces = any(op.kind == "store" and _fills_piece(op, root) for op in program.body.ops)
    return Access(reads=bool(kinds - {"store", "write"} or root.scope), writes=root.writable, replaces=replaces)


def _fills_piece(store: Op, root: Root) -> bool:
    window, (_, value, mask, *offsets) = Window.of(store.args[0]), store.args
    unconditional = mask.constant is True and window.enabled.constant is True
    whole = window.root == root and not root.splits and store.args[0].op.attrs["is_piece"]
    # An element of several words is stored a word at a time, each under the same conditions.
    covers = root.piece is not None and value.shape == root.piece[: root.visible_ndim]
    return unconditional and whole and covers and all(x.constant == 0 for x in offsets)
