"""SHIM: builds operations from their old, untyped spelling. It goes once its last user is converted."""

from collections.abc import Sequence
from typing import Any

from tilewright.ir.core import OPERATIONS, Op, Region, Value
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.ops import control, engines, faults, groups, memory, threads, tiles, values  # noqa: F401

GROUP_OPERATIONS = frozenset({"sync", "vote", "match", "shuffle", "agree"})
POINTWISE = frozenset({*ELEMENTWISE, "cast", "bitcast"})


def untyped(kind: Any, args: Sequence[Value], attrs: dict[str, Any], regions: Sequence[Region] = ()) -> Op:
    if kind in ELEMENTWISE:
        return values.Apply(kind, list(args))
    cls, fields, rest = OPERATIONS[kind], {}, list(args)
    lists = [name for name, is_list in cls.operand_fields.items() if is_list]
    for name, is_list in cls.operand_fields.items():
        count = 1 if not is_list else len(rest) if name == lists[-1] else attrs["root"].ndim
        taken, rest = rest[:count], rest[count:]
        fields[name] = taken if is_list else taken[0]
    return cls(**fields, **attrs, **dict(zip(cls.region_fields, regions, strict=True)))
