"""A program as text, for people who work on the compiler."""

from tilewright.ir.core import Label, Region, Value
from tilewright.ir.program import Program, Root


def format_program(program: Program) -> str:
    names: dict[object, int] = {}
    lines = [f"kernel {program.name}"]

    def name(item: Value | Label) -> str:
        return f"{'%' if isinstance(item, Value) else '^'}{names.setdefault(item, len(names))}"

    def declare(values: list[Value]) -> str:
        return ", ".join(f"{name(value)}: {value.dtype}{list(value.shape) or ''}" for value in values)

    def attribute(value: object) -> str:
        return name(value) if isinstance(value, Label) else value.label if isinstance(value, Root) else str(value)

    def show(region: Region, indent: str) -> None:
        for op in region.ops:
            operands = [*map(name, op.args), *(f"{key}={attribute(value)}" for key, value in op.attrs.items())]
            results = f"{declare(op.results)} = " if op.results else ""
            lines.append(f"{indent}{results}{op.kind} {', '.join(operands)}".rstrip())
            for inner in op.regions:
                lines.append(f"{indent}  ({declare(inner.params)}):")
                show(inner, indent + "    ")

    show(program.body, "  ")
    return "\n".join(lines)
