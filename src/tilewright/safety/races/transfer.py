"""The transfer functions of the race proof: what each pure operation makes of affine forms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tilewright.dtypes import DType, bool_
from tilewright.ir.core import Op
from tilewright.ir.evaluate import EVALUATORS
from tilewright.ir.threads import BLOCK
from tilewright.safety.bounds.intervals import Interval
from tilewright.safety.races import affine
from tilewright.safety.races.affine import LARGE, Affine, Definition, Equation, Unknown, unknown, weighted

_SCALES = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}
_BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_COMMUTATIVE = ("mul", *_BITWISE)
_COMPARISONS = ("lt", "le", "eq", "ne")


def evaluate(op: Op, operands: Sequence[Affine], bounds: Interval | None, *, exact: bool) -> Affine:
    """`exact` says that the operation cannot wrap. Floats stay unknown, since the GPU may round otherwise."""
    dtype = op.result.dtype
    if not dtype.is_float and not any(operand.terms for operand in operands):
        return Affine(np.asarray(EVALUATORS[op.kind](op, *(operand.numbers for operand in operands))))
    if op.kind == "where":
        return _select(operands, dtype)
    level = affine.least_level(operands)
    on_integers = all(value.dtype.is_integer for value in op.operands)
    result = Unknown(level, bounds, op.location)
    if dtype.is_integer and on_integers and all(operand.is_small for operand in operands):
        total = _integer_rule(op.kind, operands, 0 if exact else _modulus_of(dtype), dtype)
        result.definition = _definition(op.kind, operands, dtype, exact=exact)
        if total is not None:
            if result.definition and not total.modulus:
                for each in total.terms:
                    if each.serial > result.serial:  # the rule made it
                        each.definition = result.definition._replace(result=total)
            return affine.as_value(total, dtype, level)
    elif dtype is bool_ and op.kind in ("not", "and", "or"):
        _limit_outcomes(result, op.kind, operands)
        result.definition = Definition(op.kind, operands)
    elif on_integers and op.kind in _COMPARISONS:
        a, b = operands
        result.definition = Definition(op.kind, operands)
        if op.kind in ("eq", "ne") and (difference := weighted((1, a), (-1, b))) is not None:
            result.equation = Equation(op.kind == "eq", difference)
    return result.as_affine()


def _definition(kind: str, operands: Sequence[Affine], dtype: DType, *, exact: bool) -> Definition | None:
    """Describe a product, a quotient, a remainder or an extreme, if it cannot wrap."""
    if len(operands) != 2:
        return None
    a, b = operands
    if kind in _COMMUTATIVE and not a.terms:
        a, b = b, a
    if b.constant is not None:
        kind, amount = _as_arithmetic(kind, b.constant, dtype)
        b = affine.number(amount)
        exact = exact or (kind == "floordiv" and amount > 0)
    is_followed = kind in ("mod", "minimum", "maximum") or (exact and kind in ("mul", "floordiv"))
    return Definition(kind, (a, b)) if is_followed else None


def _select(operands: Sequence[Affine], dtype: DType) -> Affine:
    condition, a, b = operands
    if condition.terms:
        merged = affine.either(a, b, condition.level, dtype)
    else:
        merged = affine.by_thread(condition.numbers, a, b, dtype)
    if dtype is bool_:
        merged = affine.one_of(merged, [(condition.may_be(True), a), (condition.may_be(False), b)])
    if not dtype.is_float:
        affine.define_choice(merged, condition, a, b)
    return merged


def _limit_outcomes(result: Unknown, kind: str, conditions: Sequence[Affine]) -> None:
    """Record the threads in which a `not`, an `and` or an `or` may be false, and those in which it may be true."""
    a, b = conditions[0], conditions[-1]
    if kind == "not":
        result.may_be_false = a.may_be(True)
        result.may_be_true = a.may_be(False)
    elif kind == "and":
        result.may_be_false = a.may_be(False) | b.may_be(False)
        result.may_be_true = a.may_be(True) & b.may_be(True)
    else:
        result.may_be_false = a.may_be(False) & b.may_be(False)
        result.may_be_true = a.may_be(True) | b.may_be(True)


def _modulus_of(dtype: DType) -> int:
    """Return a divisor of the modulus at which this type wraps."""
    return min(2**dtype.bits, LARGE)


def _integer_rule(kind: str, operands: Sequence[Affine], modulus: int, dtype: DType) -> Affine | None:
    if kind in _SCALES:
        return weighted(*zip(_SCALES[kind], operands, strict=True), modulus=modulus)
    if kind == "stepped":
        index, *_ = operands
        return index
    if kind == "cast":
        (source,) = operands
        return _converted(source, modulus, _modulus_of(dtype))
    if len(operands) != 2:
        return None
    a, b = operands
    if kind in _COMMUTATIVE and not a.terms:
        a, b = b, a
    if b.constant is not None:
        kind, amount = _as_arithmetic(kind, b.constant, dtype)
        if kind == "mul":
            return weighted((amount, a), modulus=modulus)
        if kind == "floordiv" and amount > 0:
            return _quotient(a, amount)
        if kind == "mod" and amount > 0:
            return _remainder(a, amount)
    if kind == "mul":
        multiple = unknown(affine.least_level(operands))
        return weighted((a.divisor * b.divisor, multiple), modulus=math.gcd(modulus, a.modulus, b.modulus))
    if kind in _BITWISE and not b.terms:
        return _on_low_bits(kind, a, b)
    return None


def _as_arithmetic(kind: str, amount: int, dtype: DType) -> tuple[str, int]:
    """Restate a shift as a product or a quotient, and a mask of low bits as a remainder."""
    if kind in ("shl", "shr") and 0 <= amount < dtype.bits and 2**amount < LARGE:
        return ("mul" if kind == "shl" else "floordiv"), 2**amount
    if kind == "and" and amount >= 0 and (amount + 1).bit_count() == 1:
        return "mod", amount + 1
    return kind, amount


def _converted(value: Affine, modulus: int, capacity: int) -> Affine | None:
    """Cast to a type that wraps at `capacity`. Widening keeps the old type's wrapping, as an unknown multiple."""
    if not value.modulus:
        return Affine(value.numbers, value.terms, modulus)
    if value.modulus >= capacity:
        return Affine(value.numbers, value.terms, capacity)
    return weighted((1, Affine(value.numbers, value.terms)), (value.modulus, unknown(value.level)), modulus=modulus)


def _quotient(value: Affine, divisor: int) -> Affine | None:
    if math.gcd(value.stride, value.modulus) % divisor:
        return None
    whole = Affine(value.numbers // divisor, {each: multiple // divisor for each, multiple in value.terms.items()})
    # Threads with one quotient lie in one aligned run, so they wrap alike.
    return weighted((1, whole), (value.modulus // divisor, unknown(whole.level)))


def _remainder(value: Affine, divisor: int) -> Affine | None:
    kept = {each: multiple for each, multiple in value.terms.items() if multiple % divisor}
    if not kept and value.modulus % divisor == 0:
        return Affine(value.numbers % divisor)
    if affine.level_of(value.numbers) == BLOCK or any(each.level == 1 for each in kept):
        return None  # nothing here tells threads apart, so the remainder's bounds are worth more
    return weighted((1, Affine(value.numbers, kept)), (math.gcd(divisor, value.modulus), unknown(value.level)))


def _on_low_bits(kind: str, value: Affine, mask: Affine) -> Affine | None:
    """Follow a bitwise operation if it leaves alone all the bits that the unknowns can change."""
    bits = mask.numbers.astype(np.int64)
    alignment = math.gcd(value.stride, LARGE)
    changed = ~bits if kind == "and" else bits
    if changed.min() < 0 or changed.max() >= alignment:
        return None
    return Affine(_BITWISE[kind](value.numbers, bits), value.terms, value.modulus)
