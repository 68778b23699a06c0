"""Runs the compiler's stages in order.

`Analysis` takes a function and its argument types through the frontend and the proofs, in every process. `Variant`
takes that through the back end, for one verdict and setting, unless the disk cache has the artifact already.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilewright.abi import Argument
from tilewright.backends.cuda.codegen import nvrtc
from tilewright.backends.cuda.codegen.printer import CudaSource, print_cuda
from tilewright.backends.cuda.lower import lower
from tilewright.backends.cuda.occupancy import blocks_within_reach
from tilewright.backends.cuda.remarks import Refusal
from tilewright.backends.cuda.schedule.split import Candidate, find_candidate
from tilewright.backends.cuda.schedule.tile_scheduler import products_keep_in_step
from tilewright.backends.cuda.setting import Setting
from tilewright.compiler import cache
from tilewright.compiler.artifact import Artifact, BlockShape, Report, SideEffects
from tilewright.compiler.effects import side_effects
from tilewright.compiler.fingerprint import fingerprint, is_same_program
from tilewright.compiler.race_errors import race_error
from tilewright.errors import compiling
from tilewright.frontend.build import Built, Request, build_program
from tilewright.ir.ops.memory import MemoryAccess
from tilewright.ir.program import Program
from tilewright.ir.roots import Root
from tilewright.ir.threads import ThreadProgram
from tilewright.lazy import cached_property
from tilewright.safety.bounds.verdict import Bounds, Verdict
from tilewright.safety.races.launches import Finding, LaunchProofs
from tilewright.safety.races.prove import prove_threads
from tilewright.transforms.rows import locate_rows

Arguments = Callable[[Argument], Any]  # gives the numbers that a launch passes


class Generated:
    """Stands in a `Request` for the function of a kernel whose tile IR a transform has made."""

    def __init__(self, program: Program) -> None:
        self.program, self.__name__ = program, program.name

    def built_for(self, request: Request) -> Built:
        roots = {name: root for name, root in request.parameters.items() if isinstance(root, Root)}
        for own in (op.root for op in self.program.body.find(MemoryAccess) if op.root.table is None):
            given = roots[own.name]
            # What its accesses take for granted must be what the launch has checked.
            assert (own.dtype, own.ndim, own.piece, own.scope) == (given.dtype, given.ndim, given.piece, given.scope)
        return Built(replace(self.program, roots=roots), [], {})


class Analysis:
    """A kernel's typed IR, with what can be proved about it before its arguments' sizes are known."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.traced = self.trace()
        self._prove()
        if self._launch_proofs and any(site.is_statement for site in self.traced.program.sites):
            # The race may be only in the values that an assert's message shows, so try without reading them.
            self.request = request._replace(messages_read=False)
            with_reads, self.traced = self.traced, self.trace()
            if not is_same_program(with_reads.program, self.traced.program):
                self._prove()
        self._specialised: dict[Verdict, Program] = {}
        self._effects: dict[Verdict, SideEffects] = {}
        self._candidates: dict[Verdict, Candidate | Refusal] = {}
        self._may_multicast: dict[Verdict, bool] = {}

    def trace(self) -> Built:
        function = self.request.function
        return function.built_for(self.request) if isinstance(function, Generated) else build_program(self.request)

    def _prove(self) -> None:
        self.program = self.traced.program
        passing: frozenset[int] = frozenset()
        self._launch_proofs: LaunchProofs | None = None
        with compiling(self.program.location):
            if self.program.threads:
                self.program, passing, doubt = prove_threads(self.program)
                self._launch_proofs = LaunchProofs(self.program, doubt) if doubt else None
            self.bounds = Bounds(self.program, passing)
            self.deciding_scalars = self.bounds.deciding_scalars()
            if self._launch_proofs:
                self.deciding_scalars |= self._launch_proofs.scalars

    def launch_proof(self, arguments: Arguments, pinned: Callable[[Any], int] = operator.index) -> Finding | None:
        """Prove the kernel for this launch's integers, or return None if it is already proved for all."""
        return self._launch_proofs.find(arguments, pinned) if self._launch_proofs else None

    def judge(
        self, arguments: Arguments, every_argument: Arguments, pinned: Callable[[Any], int] = operator.index
    ) -> Verdict:
        """Every launch comes through here. `pinned` is asked for each number whose very value the race proof needs.

        `every_argument` also gives the scalars that decide nothing, for an error about this very launch.
        """
        if (finding := self.launch_proof(arguments, pinned)) and finding.doubt:
            scalars = [name for name in self.request.parameters if Argument("scalar", name) in finding.case]
            raise race_error(self.program, finding.doubt, every_argument, scalars)
        with compiling(self.program.location):
            return self.bounds.judge(arguments)

    def certain_fault(self, verdict: Verdict, arguments: Arguments, grid: Sequence[int]) -> Exception | None:
        with compiling(self.program.location):
            return self.bounds.certain_fault(verdict, arguments, grid)

    def specialised(self, verdict: Verdict) -> Program:
        if verdict not in self._specialised:
            with compiling(self.program.location):
                self._specialised[verdict] = locate_rows(self.bounds.specialise(verdict))
        return self._specialised[verdict]

    def effects(self, verdict: Verdict) -> SideEffects:
        if verdict not in self._effects:
            self._effects[verdict] = side_effects(self.specialised(verdict), can_fail=bool(verdict.device_checks))
        return self._effects[verdict]

    def splittable_loop(self, verdict: Verdict) -> Candidate | Refusal:
        if verdict not in self._candidates:
            with compiling(self.program.location):
                self._candidates[verdict] = find_candidate(self.specialised(verdict))
        return self._candidates[verdict]

    def may_multicast(self, verdict: Verdict) -> bool:
        if verdict not in self._may_multicast:
            self._may_multicast[verdict] = products_keep_in_step(self.specialised(verdict))
        return self._may_multicast[verdict]

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.program)


class Variant:
    """One compiled form of an analysed kernel. Each stage runs when its result is first needed."""

    def __init__(self, analysis: Analysis, verdict: Verdict, setting: Setting) -> None:
        self.analysis = analysis
        self.verdict = verdict
        self.setting = setting

    @cached_property
    def lowered(self) -> ThreadProgram:
        """The thread IR, which is never read from the cache."""
        program = self.analysis.specialised(self.verdict)
        with compiling(program.location):
            return lower(program, self.setting)

    @cached_property
    def artifact(self) -> Artifact:
        with compiling(self.analysis.program.location):
            inputs = fingerprint((self.analysis.fingerprint, self.verdict, self.setting))
        return cache.fetch(inputs, self.build)

    def build(self) -> Artifact:
        """Compile `lowered`, whether or not the cache has the artifact."""
        lowered = self.lowered
        name, target = lowered.program.name, self.setting.target.name
        source, binary = self._compile(lowered)
        for blocks in blocks_within_reach(lowered, binary.registers, self.setting.target):
            denser = self._compile(replace(lowered, min_blocks=blocks))
            if not denser[1].spills:
                source, binary = denser
                break
        return Artifact(
            name=name,
            target=target,
            cubin=binary.cubin,
            entry=source.entry,
            arguments=tuple(source.arguments),
            maps=tuple(lowered.maps),
            block=block_shape(lowered),
            starts_early=lowered.starts_early,
            early_inputs=lowered.early_inputs,
            effects=self.analysis.effects(self.verdict),
            report=Report(
                cuda=source.text,
                log=binary.log,
                registers=binary.registers,
                spills=binary.spills,
                notes=tuple(lowered.notes),
                limits=tuple(lowered.limits),
                largest_tile=lowered.largest_tile,
            ),
        )

    def _compile(self, lowered: ThreadProgram) -> tuple[CudaSource, nvrtc.Binary]:
        with compiling(lowered.program.location):
            source = print_cuda(lowered)
        architecture = self.setting.architecture or self.setting.target.architecture
        # Our code uses no textures and no runtime, so NVRTC need not read their declarations.
        return source, nvrtc.compile_source(source.with_every_line(), lowered.program.name, architecture, "--minimal")


def block_shape(lowered: ThreadProgram) -> BlockShape:
    return BlockShape(
        lowered.threads,
        lowered.shared_bytes,
        lowered.cluster,
        lowered.pieces_per_block,
        lowered.resident,
        lowered.blocks_per_piece,
        lowered.slot_bytes,
        lowered.has_producer,
    )
