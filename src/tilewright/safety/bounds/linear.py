"""Proves inequalities that intervals cannot, such as `n - 1 - i >= 0` for `i in range(n)`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tilewright.ir.core import Value
from tilewright.ir.ops.values import Apply, Cast
from tilewright.safety.bounds.intervals import Interval

# A sum of multiples of values, with the constant term under None. A fact is a form that is known to be >= 0.
Form = dict[Value | None, int]
_MAX_DEPTH = 4  # facts that one proof may chain
_MAX_STEPS = 200  # goals that one proof may try
_MAX_NESTING = 24  # levels of arithmetic that a form looks through
_SCALES = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


def combine(*terms: tuple[int, Form], constant: int = 0) -> Form:
    """Add up `scale * form` for each term, and `constant`."""
    total: Form = {None: constant}
    for scale, form in terms:
        for atom, coefficient in form.items():
            total[atom] = total.get(atom, 0) + scale * coefficient
    return {atom: coefficient for atom, coefficient in total.items() if coefficient}


class Prover:
    """Subtracts known facts from a goal until intervals settle it, as Fourier-Motzkin elimination does.

    `exact` holds the results that cannot have wrapped. Only those are taken apart.
    """

    def __init__(self, range_of: Callable[[Value], Interval], exact: set[Value]) -> None:
        self.range_of, self.exact = range_of, exact
        self.steps = 0

    def form(self, value: Value, depth: int = 0) -> Form:
        """Write `value` as a sum of multiples of the values that it was computed from."""
        if value.constant is not None:
            return {None: int(value.constant)}
        if value not in self.exact or depth > _MAX_NESTING:
            return {value: 1}
        terms = self._linear_terms(value)
        if terms is None:
            return {value: 1}
        return combine(*((scale, self.form(operand, depth + 1)) for scale, operand in terms if scale))

    def _linear_terms(self, value: Value) -> list[tuple[int, Value]] | None:
        """If `value` is linear in its operands, return each with its scale."""
        op = value.op
        if isinstance(op, Cast):
            return [(1, op.source)]
        if not isinstance(op, Apply):
            return None
        if op.kind in _SCALES:
            return list(zip(_SCALES[op.kind], op.inputs, strict=True))
        if op.kind == "mul":
            for other, factor in (op.inputs, op.inputs[::-1]):
                if (scale := self._known(factor)) is not None:
                    return [(scale, other)]
        elif op.kind == "shl":
            shifted, amount = op.inputs
            if amount.constant is not None:
                return [(2**amount.constant, shifted)]
        elif op.kind == "where":
            condition, if_true, if_false = op.inputs
            if (outcome := self._known(condition)) is not None:
                return [(1, if_true if outcome else if_false)]
        return None

    def gap(self, low: Value, high: Value, least: int = 0) -> Form:
        """Express the fact that `high - low >= least`."""
        return combine((1, self.form(high)), (-1, self.form(low)), constant=-least)

    def proves(self, goal: Form, facts: Sequence[Form]) -> bool:
        self.steps = _MAX_STEPS
        return any(self._search(goal, facts, depth) for depth in range(1, _MAX_DEPTH + 1))

    def _known(self, value: Value) -> int | None:
        """Return the one number in the range of `value`, if there is only one."""
        low, high = self.range_of(value)
        return low if low == high else None

    def _search(self, goal: Form, facts: Sequence[Form], depth: int) -> bool:
        terms = [(atom, coefficient) for atom, coefficient in goal.items() if atom is not None]
        least = goal.get(None, 0)
        for atom, coefficient in terms:
            low, high = self.range_of(atom)
            least += coefficient * (high if coefficient < 0 else low)
        if least >= 0:
            return True
        self.steps -= 1
        if depth == 0 or self.steps <= 0:
            return False
        for atom, coefficient in terms:
            for fact in (*facts, *self._defining_facts(atom)):
                scale = fact.get(atom, 0)
                if scale * coefficient > 0:
                    # For integers, goal >= 0 exactly when k * goal + k - 1 >= 0.
                    rest = combine((abs(scale), goal), (-abs(coefficient), fact), constant=abs(scale) - 1)
                    if self._search(rest, facts, depth - 1):
                        return True
            if isinstance(atom.op, Apply) and atom.op.kind in ("minimum", "maximum"):
                cases = (combine((1, goal), (coefficient, self.gap(atom, choice))) for choice in atom.op.inputs)
                if all(self._search(case, facts, depth - 1) for case in cases):
                    return True
        return False

    def _defining_facts(self, atom: Value) -> Iterator[Form]:
        """Yield the facts that follow from how `atom` was computed."""
        op = atom.op
        if not isinstance(op, Apply):
            return
        if op.kind == "minimum":
            yield from (self.gap(atom, choice) for choice in op.inputs)
        elif op.kind == "maximum":
            yield from (self.gap(choice, atom) for choice in op.inputs)
        elif op.kind == "mod":
            _, modulus = op.inputs
            if self.range_of(modulus)[0] > 0:
                yield self.gap(atom, modulus, 1)
        elif op.kind in ("floordiv", "cdiv", "shr") and atom in self.exact:
            dividend, right = op.inputs
            amount = self._known(right)
            if amount is not None and amount > 0:
                divisor = 2**amount if op.kind == "shr" else amount
                rounding = divisor - 1 if op.kind == "cdiv" else 0
                remainder = combine((1, self.form(dividend)), (-divisor, {atom: 1}), constant=rounding)
                yield remainder
                yield combine((-1, remainder), constant=divisor - 1)
