"""A kernel's IR after each of the compiler's passes, for people who work on it. This is not public."""

from __future__ import annotations

from typing import Any

from tilewright.backends.cuda.lower import lower
from tilewright.ir.printer import format_program
from tilewright.ir.program import Program
from tilewright.ir.scheduled import ScheduledProgram
from tilewright.launch.kernel import Kernel


def printed_ir(kernel: Kernel, /, *args: Any, target: str | None = None, **options: Any) -> dict[str, str]:
    """Map each pass's name to the IR that it left, in the order that they ran. The arguments are `explain`'s."""
    form, (variant, *_), _ = kernel._choice(args, options, target)
    checked = form.analysis.specialised(variant.verdict)
    printed = {"frontend": format_program(form.analysis.traced.program), "safety": format_program(checked)}

    def keep(name: str, ir: Program | ScheduledProgram) -> None:
        printed[name] = format_program(ir)

    lower(checked, variant.setting, keep)
    return printed
