"""Words the error for a collision that was seen to happen, and for one that the proof could not rule out."""

from __future__ import annotations

import os
from typing import NamedTuple

from tilewright.diagnostics import Site
from tilewright.errors import RaceError
from tilewright.ir.core import Op
from tilewright.ir.ops.groups import Sync, Vote
from tilewright.ir.ops.memory import Atomic, Read, Write
from tilewright.ir.ops.values import LaunchArgument
from tilewright.ir.program import Program
from tilewright.safety.races.causes import data_deciding

_SCRATCH = "Put block.sync() between calls by different kinds of group."
_OWN_ELEMENTS = "Give each thread elements of its own, or let one thread write, as in `if block.rank == 0:`."
_MEANT_APART = "If the threads should touch different elements, check their guards and their loops' bounds instead."
_BY_DATA = "If the data keeps them apart, guard or index by the rank and parameters instead, or use atomic memory."
_NOT_FOLLOWED = (
    "If they never do: give the thread an axis of its own, loop by range(rank, n, size), or say how the parameters are "
    "related, as in `if n > pitch: return`."
)
_ATOMIC = "The proof allows for any data; atomic memory takes such writes."


class Doubt(NamedTuple):
    """Two accesses that the proof could not keep apart. `limit` says which of its limits it met, if any."""

    first: Read | Write | Atomic
    second: Read | Write | Atomic
    limit: str = ""


class Collision(NamedTuple):
    """Two accesses that `threads` made to one element, in a simulated run of a `block`."""

    first: Read | Write | Atomic
    second: Read | Write | Atomic
    threads: tuple[int, int]
    element: tuple[int, ...]
    block: tuple[int, ...]


def collision_error(program: Program, collision: Collision, integers: str) -> RaceError:
    """`integers` lists the scalars with which it happened."""
    a, b, (t, u), element, block = collision
    place = _memory(b) if _is_scratch(b) else f"{b.root.label}[{', '.join(map(str, element))}]"
    lines = [f"threads {t} and {u} may touch {place} with no barrier between them"]
    lines += _table([(a, f"thread {t}"), (b, f"thread {u}")])
    barriers = [op for op in program.body.walk() if isinstance(op, Sync | Vote)]
    data = data_deciding(program, a, b) or data_deciding(program, *barriers)
    circumstances = [f"in block {block}" if any(block) else "", f"with {integers}" if integers else ""]
    if data:
        circumstances.append(f"for some values of {_quoted(program, data)}")
    if any(circumstances):
        lines.append(f"That happens {', '.join(filter(None, circumstances))}.")
    advice = _remedy(a, b) + (
        f" {_ATOMIC}" if isinstance(data, Read) and a is b and not _is_of_partition(program, data) else ""
    )
    return RaceError("\n".join(lines), advice, b.location)


def doubt_error(program: Program, doubt: Doubt, integers: str, failed: Site | None) -> RaceError:
    """`failed` is the check at which the search for a collision stopped."""
    a, b, limit = doubt
    given = f", even with {integers}" if integers else ""
    lines = [f"cannot rule out that two threads touch one element of {_memory(b)} with no barrier between them{given}"]
    lines += _table([(a, "one thread"), (b, "another")])
    remedy = _remedy(a, b)
    advice = [f"If they do: {remedy[0].lower()}{remedy[1:]}"]
    if failed and failed.location:
        lines.append(f"No collision was found, because the check in line {failed.location.line} failed first.")
        advice.insert(0, f"Mend that first: `{failed.location.text.strip()}`.")
    elif data := data_deciding(program, a, b):
        lines.append(f"No collision was found, but the proof allows for any value of {_quoted(program, data)}.")
        advice.append(_BY_DATA)
    else:
        lines.append("No collision was found, but the proof could not follow these indices.")
        advice.append(_NOT_FOLLOWED)
    if limit:
        advice.append(f"Shorter loops would help: {limit}.")
    return RaceError("\n".join(lines), "\n".join(advice), b.location)


def _is_scratch(op: Read | Write | Atomic) -> bool:
    return bool(op.root.array and op.root.array.area)


def _memory(op: Read | Write | Atomic) -> str:
    return f"the scratch area `{op.root.label}`" if _is_scratch(op) else f"`{op.root.label}`"


def _is_of_partition(program: Program, op: Op) -> bool:
    """Whether this is a load that a block makes before its first statement, to find its piece."""
    return op.location == program.location


def _quoted(program: Program, op: Op) -> str:
    if _is_of_partition(program, op) and isinstance(op, Read):
        return "the partition's splits or rows"
    if isinstance(op, LaunchArgument):
        return f"`{op.which.name}`"
    place = op.location
    return f"`{place.text[place.start : place.end]}` in line {place.line}" if place else "its data"


def _remedy(a: Read | Write | Atomic, b: Read | Write | Atomic) -> str:
    if _is_scratch(b):
        return _SCRATCH
    if a is b:
        return _OWN_ELEMENTS
    first, second = a.location, b.location
    where = "between these lines"
    if first and second and first.function == second.function:
        if first.line == second.line:
            where = "after each trip, or between a read into a variable and the write"
        elif first.line > second.line:
            where += " in each trip"
    return f"Put block.sync() {where}, where every thread reaches it.\n{_MEANT_APART}"


def _table(accesses: list[tuple[Read | Write | Atomic, str]]) -> list[str]:
    """Lay out each access's source line and thread in columns."""
    rows = []
    for op, thread in accesses:
        if location := op.location:
            where = f"{os.path.basename(location.file)}:{location.line}"
            rows.append((where, location.text.strip(), f"{thread} {'reads' if isinstance(op, Read) else 'writes'}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
