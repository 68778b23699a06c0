"""Words the error for two accesses that race."""

from __future__ import annotations

import os

from tilewright.errors import RaceError
from tilewright.ir.threads import BLOCK
from tilewright.safety.races.accesses import Access
from tilewright.safety.races.affine import Affine


def race_error(a: Access, b: Access, thread_a: int, thread_b: int) -> RaceError:
    root = b.op.root
    if root.array and root.array.area:
        element = f"the scratch area `{root.label}`"
        advice = "Put block.sync() between calls by different kinds of group."
    else:
        index = [_coordinate([(x, thread_a), (y, thread_b)]) for x, y in zip(a.coordinates, b.coordinates, strict=True)]
        element = f"{root.label}[{', '.join(index)}]"
        advice = _advice(a, b, has_run_time_index="?" in index)
    headline = f"threads {thread_a} and {thread_b} may touch {element} with no barrier between them"
    return RaceError("\n".join([headline, *_table([(a, thread_a), (b, thread_b)])]), advice, b.op.location)


def _advice(a: Access, b: Access, *, has_run_time_index: bool) -> str:
    if a.op is b.op and (a.time == b.time or has_run_time_index):
        advice = "Give each thread elements of its own, or let one thread write, as in `if block.rank == 0:`."
    elif _is_in_later_trip(a, b):
        advice = "Put block.sync() between these lines in each trip."
    else:
        advice = "Put block.sync() between these lines."
    if has_run_time_index:
        advice += " An index that is known only at run time may be any; atomic memory takes such writes."
    return advice


def _is_in_later_trip(a: Access, b: Access) -> bool:
    first, second = a.op.location, b.op.location
    return bool(first and second and first.function == second.function and first.line >= second.line)


def _table(accesses: list[tuple[Access, int]]) -> list[str]:
    """Lay out each access's source line and thread in columns."""
    rows = []
    for access, thread in accesses:
        if location := access.op.location:
            where = f"{os.path.basename(location.file)}:{location.line}"
            rows.append((where, location.text.strip(), f"thread {thread} {'writes' if access.writes else 'reads'}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _coordinate(candidates: list[tuple[Affine, int]]) -> str:
    """Show a coordinate as far as either thread's form gives it. For an output, that is within the piece."""
    known = [(value, thread) for value, thread in candidates if all(each.level == BLOCK for each in value.terms)]
    if not known:
        return "?"
    value, thread = min(known, key=lambda candidate: len(candidate[0].terms))
    return str(int(value.numbers[thread % len(value.numbers)]))
