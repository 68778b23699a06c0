"""The lines with which `explain` begins: what most limits a kernel's speed, worst first."""

from __future__ import annotations

import re

from tilewright.compiler.artifact import Artifact
from tilewright.ir.program import Program

_MAX_LINES = 4
_NUMBERED = re.compile(r"line (\d+): (.*)", re.DOTALL)


def bottlenecks(artifact: Artifact, program: Program, pieces: int, multiprocessors: int | None) -> list[str]:
    """Each finding starts with a line number and ends with that line's text. `multiprocessors` is None off a GPU."""
    report = artifact.report
    whole_kernel = f"line {program.location.line}: " if program.location else ""
    findings = []
    if report.spills:
        spilled = f"{report.spills} bytes spill from registers"
        if tile := _NUMBERED.fullmatch(report.largest_tile):
            findings.append(f"line {tile[1]}: {spilled}, and the largest value is {tile[2]}")
        else:
            findings.append(whole_kernel + spilled)
    if multiprocessors is not None:
        blocks = artifact.block.count(pieces, capacity=multiprocessors)
        if blocks < multiprocessors:
            findings.append(f"{whole_kernel}too few pieces: they fill {blocks} of the GPU's {multiprocessors} SMs")
    findings += report.limits
    source = _source_lines(program)
    return [_with_source(finding, source) for finding in findings[:_MAX_LINES]]


def _source_lines(program: Program) -> dict[int, str]:
    """Map line numbers to text. Where a helper in another file has the same number, the kernel's own line wins."""
    own_file = program.location.file if program.location else None
    lines: dict[int, str] = {}
    for place in [program.location, *(op.location for op in program.body.walk())]:
        while place is not None:
            if place.file == own_file or place.line not in lines:
                lines[place.line] = place.text.strip()
            place = place.caller
    return lines


def _with_source(finding: str, source: dict[int, str]) -> str:
    numbered = _NUMBERED.fullmatch(finding)
    if numbered is None or int(numbered[1]) not in source:
        return finding
    return f"{finding}: `{source[int(numbered[1])]}`"
