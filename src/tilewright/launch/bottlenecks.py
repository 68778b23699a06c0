"""The lines with which `explain` begins: what most limits a kernel's speed, worst first."""

from __future__ import annotations

import re

from tilewright.backends.cuda.remarks import counted
from tilewright.compiler.artifact import Artifact, Report
from tilewright.errors import Location
from tilewright.launch.targets import H100_MULTIPROCESSORS

_MAX_LINES = 4
_SERIALISED = re.compile(r"wgmma.* are serialized (.*?) (?:for|in) (?:the )?function")
_ENOUGH_OF_THEM = 0.8
_FEW_BYTES = 64  # of spills, which stay in L1 and cost next to nothing


def bottlenecks(artifact: Artifact, kernel: Location, items: int, multiprocessors: int | None) -> list[str]:
    """Each finding starts with a line number and ends with that line's text. `multiprocessors` is None off a GPU.

    `items` counts the pieces, and one that is split once for each part.
    """
    report = artifact.report
    findings = [_spill(report, kernel)] if report.spills > _FEW_BYTES else []
    if serialised := _SERIALISED.search(report.log):
        findings.append(kernel.remark(f"ptxas runs the products one at a time, {serialised[1]}"))
    elif "wgmma.wait_group is injected" in report.log:
        findings.append(kernel.remark("ptxas adds a wait for a product, so less overlaps than is said below"))
    count = multiprocessors or H100_MULTIPROCESSORS
    blocks = artifact.block.count(items, capacity=count)
    if blocks < _ENOUGH_OF_THEM * count:
        whose = "the GPU's" if multiprocessors else "an H100's"
        is_known = multiprocessors or artifact.target.startswith("sm_90")
        unknown = f"{counted(blocks, 'SM')}, and a large GPU has over 100"
        filled = f"{blocks} of {whose} {count} SMs" if is_known else unknown
        findings.append(kernel.remark(f"too few pieces: they fill {filled}"))
    slight = [_spill(report, kernel)] if 0 < report.spills <= _FEW_BYTES else []
    return [*findings, *report.limits, *slight][:_MAX_LINES]


def _spill(report: Report, kernel: Location) -> str:
    spilled = f"{report.spills} bytes spill from registers"
    if not report.largest_tile:
        return kernel.remark(spilled)
    line, tile = report.largest_tile.split(": ", 1)
    return f"{line}: {spilled}, and the largest value is {tile}"
