"""What `kernel.explain` gives: text for a terminal, and the same with drawings for a notebook."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.abi import Argument, Dealing
from tilewright.backends.cuda.remarks import counted
from tilewright.backends.cuda.schedule.split import Candidate
from tilewright.compiler.driver import Variant
from tilewright.ir.roots import LISTING_PREFIX
from tilewright.launch.bottlenecks import bottlenecks
from tilewright.launch.call import Call
from tilewright.launch.forms import Choice, Form, bounds_checks
from tilewright.launch.pictures import Picture
from tilewright.launch.targets import Destination, multiprocessors_of
from tilewright.runtime.gpu import CudaDevice


class Section(NamedTuple):
    heading: str
    lines: Sequence[str]
    is_open: bool = True  # whether a notebook shows its lines at first


class Explanation(str):
    """Text that an interactive prompt shows as it would be printed, and a notebook as HTML."""

    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def explanation(form: Form, choice: Choice, call: Call, remarks: Sequence[str], gradients: Sequence[str]) -> str:
    variant = choice.variant
    artifact, program = variant.artifact, form.analysis.program
    multiprocessors = call.device.multiprocessors if isinstance(call.device, CudaDevice) else None
    assert program.location is not None
    dealing = _dealing(form, choice, call)
    items = dealing.whole + (call.pieces - dealing.whole) * dealing.parts
    limits = bottlenecks(artifact, program.location, items, multiprocessors)
    outputs = [root for root in program.roots.values() if root.piece is not None]
    checks = dict.fromkeys(f"line {check.line}: {check.where:6}  {check.text}" for check in bounds_checks(variant))
    log = [line.strip() for line in artifact.report.log.splitlines() if line.strip()]
    parts: list[Section | Picture] = [
        Section("what most limits its speed", limits or ["nothing that the compiler can see"]),
        Section(f"{artifact.name} for {artifact.target}", [*remarks, *_resources(variant, call)]),
        *(Picture(root, call.geometries[root.name].shape) for root in outputs),
        Section("checks", list(checks)),
        *(section for section in (_races(form, call), _precisions(form), _retracing(form)) if section.lines),
        Section(
            "memory" if program.threads else "layouts and pipeline",
            [*artifact.report.notes, *_splitting(choice, call, dealing)],
        ),
        *([Section("gradients", gradients)] if gradients else []),
        Section("ptxas", log, is_open=False),
    ]
    result = Explanation("\n".join(map(_as_text, parts)))
    result._html = f"<div>{''.join(map(_as_html, parts))}</div>"
    return result


def _resources(variant: Variant, call: Call) -> list[str]:
    block, report = variant.artifact.block, variant.artifact.report
    pieces = "1 piece" if block.pieces_per_block == 1 else f"{block.pieces_per_block} pieces"
    if block.blocks_per_piece > 1:
        pieces = f"1/{block.blocks_per_piece} of a piece"
    lines = [
        f"grid {call.grid}; a block has {block.threads} threads and {pieces}",
        f"{report.registers} registers, {report.spills} bytes spilled, {block.shared_bytes} bytes of shared memory",
    ]
    target, architecture = variant.setting.target, variant.setting.architecture
    if architecture not in (None, target.architecture):
        lines.append(f"the cubin is for this GPU, {architecture}, which TILEWRIGHT_TARGET runs as {target.name}")
    return lines


def _dealing(form: Form, choice: Choice, call: Call) -> Dealing:
    """Without a GPU, a multiprocessor is taken to hold one block."""
    variant, split, _ = choice
    if split and isinstance(call.device, CudaDevice) and variant.setting.architecture == _own(call.device):
        return form.launcher(variant, call).deal(call.pieces, split)
    return variant.artifact.block.deal(call.pieces, multiprocessors_of(call.device), split)


def _own(device: CudaDevice) -> str:
    return Destination.named(device.target).architecture


def _splitting(choice: Choice, call: Call, dealing: Dealing) -> list[str]:
    variant, split, why_not = choice
    if split is None:
        return [f"no loop is split among blocks: {why_not}"] if why_not else []
    if dealing.parts == 1:
        return ["no loop is split among blocks: the GPU has no room for more parts"]
    candidate = variant.analysis.splittable_loop(variant.verdict)
    assert isinstance(candidate, Candidate) and candidate.found.loop.location
    count = call.pieces - dealing.whole
    which = f"each of the last {counted(count, 'piece')}" if dealing.whole else "each piece"
    parts = f"{dealing.parts} blocks"
    if candidate.counting is None and not split.is_forced:
        parts = f"as many of {parts} as its trips pay for"
    done = f"the loop of {which} is split among {parts}, and their sums are added in a fixed order"
    return [f"line {candidate.found.loop.location.line}: {done}"]


def _races(form: Form, call: Call) -> Section:
    if not form.analysis.program.threads:
        return Section("races", [])
    finding = form.analysis.launch_proof(call.argument)
    if finding is None:
        return Section("races", ["proved free of races for all arguments"])
    if not call.pieces:
        return Section("races", ["not proved, since this launch has no blocks"])
    known = {_named(which): found for which, found in finding.case.items() if found and not _is_hidden(which)}
    exact = ", ".join(f"{name} = {low}" for name, (low, high) in known.items() if low == high)
    summary = "proved free of races for this launch's own integers"
    lines = [f"{summary}: {exact}" if exact else f"{summary}, and others of their magnitude"]
    for low, high in sorted({(low, high) for low, high in known.values() if low < high}):
        names = ", ".join(name for name, interval in known.items() if interval == (low, high))
        lines.append(f"the proof holds while these are from {low} to {high:,}: {names}")
    return Section("races", [*lines, "any other launch is proved again, once for each set of integers"])


def _is_hidden(which: Argument) -> bool:
    """Whether it is a size of a partition's table, which the user never sees."""
    return which.name.startswith(LISTING_PREFIX)


def _named(which: Argument) -> str:
    if which.kind == "scalar":
        return which.name
    return f"axis {which.axis} of {'the grid' if which.kind == 'grid' else which.name}"


def _precisions(form: Form) -> Section:
    precisions = form.analysis.traced.precisions
    return Section("float parameters", [f"`{name}` is {dtype}" for name, dtype in precisions.items()])


def _retracing(form: Form) -> Section:
    places = (guard.location for guard in form.guards if not guard.holds())
    lines = dict.fromkeys(f"line {place.line}: {place.text[place.start : place.end]}" for place in places if place)
    return Section("each launch takes milliseconds to trace the kernel again, for a change in", list(lines))


def _as_text(part: Section | Picture) -> str:
    if isinstance(part, Picture):
        return _indented(part.title, part.lines())
    return _indented(part.heading, part.lines or ["none"])


def _indented(heading: str, lines: Sequence[str]) -> str:
    return "\n".join([heading, *(textwrap.indent(line, "  ") for line in lines)])


def _as_html(part: Section | Picture) -> str:
    if isinstance(part, Picture):
        return f"<p><b>{html.escape(part.title)}</b></p>{part.svg()}"
    text = html.escape("\n".join(part.lines) or "none")
    tag = "<details open>" if part.is_open else "<details>"
    return f"{tag}<summary><b>{html.escape(part.heading)}</b></summary><pre>{text}</pre></details>"
