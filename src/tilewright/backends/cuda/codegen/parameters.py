"""The struct that is a kernel's one parameter. It has a field for each launch argument that the kernel reads."""

from __future__ import annotations

import re
from typing import NamedTuple, get_args, get_type_hints

from tilewright.ir.roots import Argument

_KIND_ORDER = get_args(get_type_hints(Argument)["kind"])


class _Field(NamedTuple):
    ctype: str
    name: str


class ParameterStruct:
    def __init__(self) -> None:
        self._fields: dict[Argument, _Field] = {}

    def field(self, which: Argument, ctype: str = "u64") -> str:
        """Return the expression that reads an argument, adding its field on first use."""
        if which not in self._fields:
            name = re.sub(r"\W", "_", f"{which.kind}{len(self._fields)}_{which.name}", flags=re.ASCII).rstrip("_")
            self._fields[which] = _Field("TensorMap" if which.kind == "map" else f"alignas(8) {ctype}", name)
        return f"given.{self._fields[which].name}"

    def arguments(self) -> list[Argument]:
        """List the arguments in the order of their fields."""
        return sorted(self._fields, key=lambda which: _KIND_ORDER.index(which.kind))

    def definition(self) -> list[str]:
        fields = (self._fields[which] for which in self.arguments())
        return ["struct Arguments {", *(f"  {field.ctype} {field.name};" for field in fields), "};"]
