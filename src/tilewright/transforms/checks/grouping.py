"""Brings a hopeful copy's checks together, so that one branch serves several, as for `a[i] < b[j]`.

There it does not matter which check fails first, so one may move above reads and arithmetic that it does not need.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.ir.core import Effect, Op
from tilewright.ir.ops.faults import Fallible, Faulted
from tilewright.ir.ops.memory import Read
from tilewright.ir.rewrite import needed_by


def grouped(ops: Sequence[Op]) -> Iterator[list[Op]]:
    """Each group is one operation, or some checks with the arithmetic between them."""
    checks: list[Op] = []
    overtaken: list[Op] = []
    for op in ops:
        if checks and (op.effects is Effect.NONE or isinstance(op, Read)):
            overtaken.append(op)
            continue
        if is_test := isinstance(op, Fallible | Faulted):
            needed = needed_by([op], overtaken)
            if not any(isinstance(each, Read) for each in needed):
                checks += [*needed, op]
                overtaken = [each for each in overtaken if each not in needed]
                continue
        yield from (checks, *([each] for each in overtaken))
        checks, overtaken = [op] if is_test else [], []
        if not checks:
            yield [op]
    yield from (checks, *([each] for each in overtaken))
