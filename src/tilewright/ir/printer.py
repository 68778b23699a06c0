"""A program as text, for people who work on the compiler."""

import numpy as np

from tilewright.ir.core import Label, Region, Value
from tilewright.ir.program import Program
from tilewright.ir.roots import Root


def format_program(program: Program) -> str:
    names: dict[object, int] = {}
    lines = [f"kernel {program.name}"]

    def name(item: Value | Label) -> str:
        return f"{'%' if isinstance(item, Value) else '^'}{names.setdefault(item, len(names))}"

    def declare(values: list[Value]) -> str:
        return ", ".join(f"{name(value)}: {value.dtype}{list(value.shape) or ''}" for value in values)

    def attribute(value: object) -> str:
        if isinstance(value, Label | Root):
            return name(value) if isinstance(value, Label) else value.label
        return getattr(value, "__qualname__", None) or str(value)

    def show(region: Region, indent: str) -> None:
        for op in region.ops:
            operands = [
                *map(name, op.args),
                *(f"{key}={attribute(value)}" for key, value in op.attributes.items() if key != "kind"),
            ]
            results = f"{declare(op.results)} = " if op.results else ""
            lines.append(f"{indent}{results}{op.kind} {', '.join(operands)}".rstrip())
            for inner in op.regions:
                lines.append(f"{indent}  ({declare(inner.params)}):")
                show(inner, indent + "    ")

    show(program.body, "  ")
    return "\n".join(lines)


def structure(program: Program) -> tuple[object, ...]:
    """Equal for two programs only if they do the same, which the text alone does not show."""

    def detail(value: object) -> object:
        if isinstance(value, Root):
            return value.element, value.scope, value.unchecked, value.array and (value.array.space, value.array.sizes)
        return value.tobytes() if isinstance(value, np.ndarray) else None if isinstance(value, Label) else value

    details = [detail(value) for op in program.body.walk() for value in op.attrs.values()]
    roots: dict[object, int] = {}
    touched = [roots.setdefault(op.attrs["root"].name, len(roots)) for op in program.body.walk() if "root" in op.attrs]
    return format_program(program), details, touched, program.sites, program.messages
