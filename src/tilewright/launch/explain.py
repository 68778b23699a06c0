"""The text of `kernel.explain`."""

from tilewright.launch.call import Call
from tilewright.launch.forms import Compiled, Variant


def explanation(compiled: Compiled, variant: Variant, call: Call) -> str:
    lowered = variant.lowered
    lines = [
        f"{lowered.program.name} for {variant.target.name}",
        f"  grid {call.grid}; a block has {lowered.threads} threads and {lowered.pieces_per_block} pieces",
        f"  {variant.binary.registers} registers, {compiled.spills} bytes spilled, "
        f"{lowered.shared_bytes} bytes of shared memory",
        "checks",
        *dict.fromkeys([f"  line {c.line}: {c.where:6}  {c.text}" for c in compiled.checks] or ["  none"]),
        "shared memory" if lowered.program.threads else "layouts and pipeline",
        *(f"  {note}" for note in lowered.notes or ["none"]),
        "ptxas",
        *(f"  {line.strip()}" for line in compiled.log.splitlines() if line.strip()),
    ]
    return "\n".join(lines)
