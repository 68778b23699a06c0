"""A group's loads and stores of consecutive elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.dtypes import int32, int64
from tilewright.errors import CompileError
from tilewright.hints import KernelArray
from tilewright.ir.threads import BLOCK, WARP
from tilewright.language import arithmetic, arrays, conversions, elements, functions, operands
from tilewright.language.collective import Team
from tilewright.language.coop import exchange
from tilewright.language.coop.items import Items, branch, choice, item_count, team_of
from tilewright.language.tile import Tile
from tilewright.language.views import In
from tilewright.language.windows import View

_ANY_GROUP = ("direct", "striped", "vectorize", "transpose")
_BLOCKS_ONLY = ("warp_transpose", "warp_transpose_timesliced")


def load(
    group: Any,
    x: Any,
    count: int,
    *,
    offset: Any = 0,
    algorithm: str = "direct",
    valid: Any = None,
    default: Any = None,
    storage: Any = None,
) -> KernelArray:
    """A local array of `count` items for each thread, from the elements of `x` at `offset` on.

    Thread t's item i is element t * count + i, or with "striped" t + i * group.size. Only the first `valid` elements
    are read. The other items are `default`, or without one invalid until they are assigned.
    """
    team = team_of(group, "load")
    transfer = _Transfer(team, x, item_count(count), offset, algorithm, valid)
    if default is not None:
        default = conversions.to_stored(default, x.dtype, "`default`")
        team.agree(default, "`default`")
    values = transfer.transposed(Items(transfer.read(default)), storage, to_striped=False).values
    if transfer.is_full is True or default is not None:
        return Items(values).as_array()
    if algorithm == "striped":
        flags = transfer.valid_flags(transfer.first, transfer.step)
    else:
        flags = transfer.valid_flags(team.rank * transfer.count, 1)
    return Items(values, flags).as_array()


def store(
    group: Any,
    x: Any,
    items: Any,
    *,
    offset: Any = 0,
    algorithm: str = "direct",
    valid: Any = None,
    storage: Any = None,
) -> None:
    """Write each thread's items to `x`, arranged as `load` gives them. Only the first `valid` elements are written.

    An algorithm that transposes leaves `items` in the striped order that it wrote.
    """
    team = team_of(group, "store")
    given = Items.of(items, "items")
    transfer = _Transfer(team, x, len(given.values), offset, algorithm, valid)
    if isinstance(x, In):
        x._require_writable()
    moved = transfer.transposed(given, storage, to_striped=True)
    if moved is not given and isinstance(items, View):
        arrays.fill(items, *moved)
    values = moved.require_valid(transfer.valid_flags(transfer.first, transfer.step))
    transfer.write([conversions.to_stored(value, x.dtype, "an item") for value in values])


class _Transfer:
    """The elements that one call moves. In memory, this thread's lie at `first`, `first + step` and so on."""

    def __init__(self, team: Team, view: Any, count: int, offset: Any, algorithm: str, valid: Any) -> None:
        if not isinstance(view, View) or view.ndim != 1 or view._root.space == "local":
            shown = f"{view!r}, with {view.ndim} axes" if isinstance(view, View) else operands.name_of(view)
            raise CompileError(f"{team.name} needs a tensor or a shared array with one axis, not {shown}")
        if team.span == BLOCK:
            choice(algorithm, _ANY_GROUP + _BLOCKS_ONLY, "an algorithm for a block")
        else:
            choice(algorithm, _ANY_GROUP, "an algorithm for a warp group")
        if algorithm in _BLOCKS_ONLY and team.size % WARP:
            raise CompileError(f"{algorithm!r} needs whole warps, and this block has {team.size} threads")
        self.team, self.view, self.count, self.algorithm = team, view, count, algorithm
        total = team.size * count
        self.offset = operands.to_scalar_index(offset, "`offset`")
        team.agree(self.offset, "`offset`")
        self.valid: Any = total
        if valid is not None:
            valid = operands.to_scalar_index(valid, "`valid`")
            team.agree(valid, "`valid`")
            self.valid = operands.known(functions.minimum(valid, total))
        self.is_full = self.valid == total
        self.allowed = self._check(True if valid is None else operands.known(valid) > 0)
        if algorithm in _BLOCKS_ONLY:
            self.first = team.warps.index * (WARP * count) + team.warps.rank
            self.step = WARP
        elif algorithm in ("direct", "vectorize"):
            self.first = team.rank * count
            self.step = 1
        else:
            self.first = team.rank
            self.step = team.size

    def _check(self, active: Any) -> Tile:
        """Check the bounds of the first element and the last, which cover all.

        `active` tests the caller's own `valid`, from which the proofs learn more than from its minimum with the total.
        """
        return self.view._check(0, self.offset, active) & self.view._check(0, self.offset + self.valid - 1, active)

    def valid_flags(self, first: Tile, step: int) -> list[Tile]:
        """Whether each of these positions is below `valid`."""
        limit = conversions.astype(functions.maximum(self.valid, 0), int32)
        return [first + i * step < limit for i in range(self.count)]

    def read(self, default: Tile | None) -> list[Tile]:
        def in_part() -> list[Tile]:
            found = [(mask, elements.read(self.view, [place], mask)[0]) for place, mask in self._one_by_one()]
            return [value if default is None else arithmetic.where(mask, value, default) for mask, value in found]

        return branch(
            self.is_full,
            lambda: elements.read(self.view, [self._start()], self.allowed, self.count, self.step),
            in_part,
        )

    def write(self, values: Sequence[Tile]) -> None:
        def whole() -> list[Tile]:
            elements.write(self.view, [self._start()], self.allowed, values, self.step)
            return []

        def in_part() -> list[Tile]:
            for (place, mask), value in zip(self._one_by_one(), values, strict=True):
                elements.write(self.view, [place], mask, [value])
            return []

        branch(self.is_full, whole, in_part)

    def transposed(self, items: Items, storage: Any, *, to_striped: bool) -> Items:
        team = self.team
        if self.algorithm == "warp_transpose_timesliced":
            return exchange.transposed_in_turns(team, items, storage, to_striped=to_striped)
        if self.algorithm == "warp_transpose":
            return exchange.transposed(team.warps, items, storage, to_striped=to_striped, waits=team)
        if self.algorithm == "transpose":
            return exchange.transposed(team, items, storage, to_striped=to_striped)
        return items

    def _start(self) -> Tile:
        return self.offset + self.first.astype(int64)

    def _one_by_one(self) -> list[tuple[Tile, Tile]]:
        start = self._start()
        flags = self.valid_flags(self.first, self.step)
        return [(start + i * self.step, self.allowed & flag) for i, flag in enumerate(flags)]
