"""Finds the float32 operations that may be computed to about 1e-5, since their results are rounded further."""

from __future__ import annotations

from tilewright.dtypes import float32
from tilewright.ir.core import Op, Region, users
from tilewright.ir.ops.threads import Join, Pick
from tilewright.ir.ops.values import Apply, Cast

_HAS_APPROXIMATION = ("exp", "div", "erf")  # the prelude has an `x_roughly` for each
_PLAIN_ARITHMETIC = ("add", "sub", "mul", "div", "fma", "neg", "where", "mul_unless_zero", "mul_unless_either_zero")


def approximations(body: Region) -> dict[Op, str]:
    """Map each to its function in the prelude. They go only, through plain arithmetic, into floats of up to 16 bits."""
    readers = users(body)
    rounded_later: set[Op] = set()
    functions: dict[Op, str] = {}

    def hides_error(reader: Op) -> bool:
        if isinstance(reader, Cast):
            return reader.result.dtype.is_float and reader.result.dtype.size <= 2
        return reader in rounded_later and _passes_error_on(reader)

    for op in reversed(list(body.walk())):
        is_candidate = (_passes_error_on(op) or op.kind in _HAS_APPROXIMATION) and op.result.dtype is float32
        if is_candidate and all(map(hides_error, readers.get(op.result, []))):
            rounded_later.add(op)
            if op.kind in _HAS_APPROXIMATION:
                functions[op] = _cheapest(op, readers.get(op.result, []))
    return functions


def _passes_error_on(op: Op) -> bool:
    return isinstance(op, Pick | Join) or (isinstance(op, Apply) and op.kind in _PLAIN_ARITHMETIC)


def _cheapest(op: Op, readers: list[Op]) -> str:
    """Half of an approximation's work is its care for subnormal numbers, which a sigmoid mostly does not need."""
    if op.kind == "exp" and all(map(_is_one_plus_exp, readers)):
        return "exp_beside_one"
    if op.kind == "div" and _is_one_plus_exp(op.operands[1].op):
        return "div_by_one_or_more"
    return f"{op.kind}_roughly"


def _is_one_plus_exp(op: Op) -> bool:
    terms = op.operands
    return op.kind == "add" and any(x.constant == 1 for x in terms) and any(x.op.kind == "exp" for x in terms)
