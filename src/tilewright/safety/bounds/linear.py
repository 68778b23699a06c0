"""Proves inequalities that intervals cannot, such as `n - 1 - i >= 0` for `i in range(n)`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tilewright.ir.core import Value
from tilewright.safety.bounds.intervals import Interval

# A sum of multiples of values, with the constant term under None. A fact is a form that is known to be >= 0.
Form = dict[Value | None, int]
_MAX_DEPTH, _MAX_STEPS = 4, 200


def combine(*terms: tuple[int, Form], constant: int = 0) -> Form:
    total: Form = {None: constant}
    for scale, form in terms:
        for atom, coefficient in form.items():
            total[atom] = total.get(atom, 0) + scale * coefficient
    return {atom: coefficient for atom, coefficient in total.items() if coefficient}


class Prover:
    """`exact` holds the operations' results that cannot have wrapped; only those are taken apart."""

    def __init__(self, range_of: Callable[[Value], Interval], exact: set[Value]) -> None:
        self.range_of, self.exact = range_of, exact
        self.steps = 0

    def form(self, value: Value, depth: int = 0) -> Form:
        if value.constant is not None:
            return {None: int(value.constant)}
        kind, args = value.op.kind, value.op.args
        if value not in self.exact or depth > 24:
            return {value: 1}
        scales: Sequence[int] = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "cast": (1,)}.get(kind, ())
        if kind == "mul":
            known = [self._single(arg) for arg in args]
            scales = (known[1], 0) if known[1] is not None else (0, known[0]) if known[0] is not None else ()
        elif kind == "shl" and args[1].constant is not None:
            scales = (1 << args[1].constant, 0)
        elif kind == "where" and (chosen := self._single(args[0])) is not None:
            scales = (0, chosen, 1 - chosen)
        if not scales:
            return {value: 1}
        return combine(*((scale, self.form(arg, depth + 1)) for scale, arg in zip(scales, args, strict=True) if scale))

    def gap(self, low: Value, high: Value, least: int = 0) -> Form:
        """The fact that `high - low >= least`."""
        return combine((1, self.form(high)), (-1, self.form(low)), constant=-least)

    def proves(self, goal: Form, facts: Sequence[Form]) -> bool:
        self.steps = _MAX_STEPS
        return any(self._search(goal, facts, depth) for depth in range(1, _MAX_DEPTH + 1))

    def _single(self, value: Value) -> int | None:
        low, high = self.range_of(value)
        return low if low == high else None

    def _search(self, goal: Form, facts: Sequence[Form], depth: int) -> bool:
        terms = [(atom, coefficient) for atom, coefficient in goal.items() if atom is not None]
        if goal.get(None, 0) + sum(c * self.range_of(atom)[c < 0] for atom, c in terms) >= 0:
            return True
        self.steps -= 1
        if depth == 0 or self.steps <= 0:
            return False
        for atom, coefficient in terms:
            for fact in (*facts, *self._definition(atom)):
                scale = fact.get(atom, 0)
                if scale * coefficient > 0:
                    # For integers, goal >= 0 exactly when k * goal + k - 1 >= 0.
                    rest = combine((abs(scale), goal), (-abs(coefficient), fact), constant=abs(scale) - 1)
                    if self._search(rest, facts, depth - 1):
                        return True
            if atom.op.kind in ("minimum", "maximum"):
                cases = (combine((1, goal), (coefficient, self.gap(atom, arg))) for arg in atom.op.args)
                if all(self._search(case, facts, depth - 1) for case in cases):
                    return True
        return False

    def _definition(self, atom: Value) -> Iterator[Form]:
        """The facts that follow from how `atom` was computed."""
        kind, args = atom.op.kind, atom.op.args
        if kind in ("minimum", "maximum"):
            yield from (self.gap(atom, arg) if kind == "minimum" else self.gap(arg, atom) for arg in args)
        elif kind == "mod" and self.range_of(args[1])[0] > 0:
            yield self.gap(atom, args[1], 1)
        elif kind in ("floordiv", "cdiv", "shr") and atom in self.exact and (self._single(args[1]) or 0) > 0:
            amount = self.range_of(args[1])[0]
            divisor = 1 << amount if kind == "shr" else amount
            excess = combine((1, self.form(args[0])), (-divisor, {atom: 1}), constant=(divisor - 1) * (kind == "cdiv"))
            yield excess
            yield combine((-1, excess), constant=divisor - 1)
