"""The lines with which `explain` begins: what most limits a kernel's speed, worst first."""

from __future__ import annotations

import re

from tilewright.compiler.artifact import Artifact
from tilewright.errors import Location

_MAX_LINES = 4
_SERIALISED = re.compile(r"wgmma.* are serialized (.*?) (?:for|in) (?:the )?function")
_H100_MULTIPROCESSORS = 132
_ENOUGH_OF_THEM = 0.8


def bottlenecks(artifact: Artifact, kernel: Location, items: int, multiprocessors: int | None) -> list[str]:
    """Each finding starts with a line number and ends with that line's text. `multiprocessors` is None off a GPU.

    `items` counts the pieces, and one that is split once for each part.
    """
    report = artifact.report
    findings = []
    if report.spills:
        spilled = f"{report.spills} bytes spill from registers"
        if report.largest_tile:
            line, tile = report.largest_tile.split(": ", 1)
            findings.append(f"{line}: {spilled}, and the largest value is {tile}")
        else:
            findings.append(kernel.remark(spilled))
    if serialised := _SERIALISED.search(report.log):
        findings.append(kernel.remark(f"ptxas runs the products one at a time, {serialised[1]}"))
    elif "wgmma.wait_group is injected" in report.log:
        findings.append(kernel.remark("ptxas adds a wait for a product, so less overlaps than is said below"))
    whose = "the GPU's" if multiprocessors else "an H100's"
    multiprocessors = multiprocessors or _H100_MULTIPROCESSORS
    blocks = artifact.block.count(items, capacity=multiprocessors)
    if blocks < _ENOUGH_OF_THEM * multiprocessors:
        findings.append(kernel.remark(f"too few pieces: they fill {blocks} of {whose} {multiprocessors} SMs"))
    return [*findings, *report.limits][:_MAX_LINES]
