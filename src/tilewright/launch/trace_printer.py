"""Prints a trace's conditions, and results that hold its symbols, as Python expressions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.launch.generated import listed
from tilewright.launch.symbols import Monomial, Opaque, Symbol, Terms, Trace, Within


class TracePrinter:
    """Each intermediate is assigned where it is first printed, so the expressions must run in the order of printing."""

    def __init__(self, trace: Trace, namespace: dict[str, Any]) -> None:
        """`namespace` receives the objects that the expressions name."""
        self._trace, self._namespace = trace, namespace
        self._names: dict[Any, str] = {}

    def conditions(self) -> list[str]:
        printed = []
        for condition in self._trace.conditions:
            if not isinstance(condition, Within):
                printed.append(f"{self.of(condition.left)} {condition.operator} {self.of(condition.right)}")
                continue
            low, middle, high = condition.low, self._sum(condition.terms, 0), condition.high
            if low == high:
                printed.append(f"{middle} == {low}")
            else:
                printed.append(" <= ".join(str(part) for part in (low, middle, high) if part is not None))
        return printed

    def of(self, x: Any) -> str:
        if isinstance(x, Symbol):
            if x.constant == 0 and [coefficient for _, coefficient in x.terms] == [1]:
                return self._monomial(x.terms[0][0])
            return self._once((x.terms, x.constant), lambda: self._sum(x.terms, x.constant))
        if isinstance(x, Opaque):
            return self._once(id(x), lambda: f"{self.of(x.function)}({listed(map(self.of, x.arguments))})")
        if type(x) is tuple:
            return f"({listed(map(self.of, x))})"
        if x is None or type(x) in (int, bool):
            return repr(x)
        self._namespace[name := f"object{len(self._namespace)}"] = x
        return name

    def _once(self, key: Any, expression: Callable[[], str]) -> str:
        if key in self._names:
            return self._names[key]
        self._names[key] = name = f"t{len(self._names)}"
        return f"({name} := {expression()})"

    def _sum(self, terms: Terms, constant: int) -> str:
        parts = []
        for monomial, coefficient in sorted(terms, key=lambda term: term[1] < 0):
            factor = "" if abs(coefficient) == 1 else f"{abs(coefficient)} * "
            parts.append(f"{'-' if coefficient < 0 else '+'} {factor}{self._monomial(monomial)}")
        if constant:
            parts.append(f"{constant:+}")
        return " ".join(parts).removeprefix("+ ")

    def _monomial(self, monomial: Monomial) -> str:
        if len(monomial) > 1:
            return self._once(monomial, lambda: f"{self._monomial(monomial[:-1])} * {self._monomial(monomial[-1:])}")
        (name,) = monomial
        if name not in self._trace.definitions:
            return name
        template, operands = self._trace.definitions[name]
        return self._once(name, lambda: template.format(*map(self.of, operands)))
