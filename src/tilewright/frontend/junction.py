"""The points where paths of control meet: the end of a branch, a scope or a trip."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.frontend.merging import UNASSIGNED, Form, Variables, disabled_by_zeros, flatten, form_of, slot_types
from tilewright.ir.builder import Builder
from tilewright.ir.core import Label, Region, next_serial


@dataclass
class Junction:
    """A point that control may reach along several edges, each of which ends a region.

    The `abandoned` regions end by giving up after a fault. They have no values to offer, and pass zeros.
    """

    label: Label = field(default_factory=Label)
    mark: int = field(default_factory=next_serial)  # the values made before this are in scope after the junction
    edges: list[tuple[Region, Variables]] = field(default_factory=list)
    abandoned: list[Region] = field(default_factory=list)

    def arrive(self, builder: Builder, variables: Variables) -> None:
        self.edges.append((builder.region, dict(variables)))

    def values_of(self, name: str) -> list[Any]:
        return [variables.get(name, UNASSIGNED) for _, variables in self.edges]

    def form_of(self, values: Sequence[Any]) -> Form:
        form = form_of(values, self.mark)
        return disabled_by_zeros(form) if self.abandoned else form

    def forms(self) -> dict[str, Form]:
        names = dict.fromkeys(name for _, variables in self.edges for name in variables)
        return {name: self.form_of(self.values_of(name)) for name in names}

    def emit_exits(self, builder: Builder, forms: dict[str, Form]) -> None:
        for region, variables in self.edges:
            with builder.inside(region):
                builder.exit(self.label, flatten(forms, variables))
        for region in self.abandoned:
            with builder.inside(region):
                builder.exit(self.label, [builder.const(0, dtype) for dtype, _ in slot_types(forms.values())])
