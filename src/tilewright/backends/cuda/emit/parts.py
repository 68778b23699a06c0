"""Combines the parts of a split loop through the launch's workspace. No block waits for another without a bound.

Each part but the owner's writes its registers to its slot, and increments the piece's counter. The owner polls that a
few times. If all have arrived it finishes the piece, and otherwise it writes and increments too, and whoever
increments last finishes. Either way the parts are added in the order of their numbers, so the bits are the same.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.abi import COUNTERS, WORKSPACE
from tilewright.backends.cuda.emit.grid import Part
from tilewright.backends.cuda.thread_builder import ThreadBuilder, vector
from tilewright.dtypes import DType, bool_, int64, uint32, uint64, unsigned
from tilewright.ir.core import Value
from tilewright.ir.layout import is_padding, span
from tilewright.ir.ops.parts import CombineParts, identity
from tilewright.ir.ops.threads import BarrierAny, LoadGlobal, StoreGlobal, Update
from tilewright.ir.roots import Root
from tilewright.ir.scheduled import ScheduledProgram

_ROOT = Root(WORKSPACE, uint32, uint32, single=(False,), scope="device")
_POLLS = 32  # of about half a microsecond each; giving up costs only one more write
_VECTOR = 4  # words
_WORDS_IN_FLIGHT, _MOST_PARTS_IN_FLIGHT = 64, 8


class _Sum(NamedTuple):
    """Where a thread's registers of one sum lie among its words of a slot."""

    kind: str
    dtype: DType
    registers: list[int]  # those that are not padding in every thread
    start: int

    @property
    def stop(self) -> int:
        return self.start + len(self.registers) * (2 if self.dtype.size == 8 else 1)


def _sums_of(kernel: ScheduledProgram, op: CombineParts) -> list[_Sum]:
    sums: list[_Sum] = []
    for value, kind, sizes in zip(op.sums, op.kinds, op.sizes, strict=True):
        indices = enumerate(span(kernel.layout_of(value).registers))
        real = [register for register, index in indices if not is_padding(index, value.shape, sizes)]
        sums.append(_Sum(kind, value.dtype, real, sums[-1].stop if sums else 0))
    return sums


def _words_of(sums: Sequence[_Sum]) -> int:
    """In each thread. They make whole vectors, or one narrower one."""
    words = sums[-1].stop
    return words if words < 3 else -(-words // _VECTOR) * _VECTOR


def slot_bytes(kernel: ScheduledProgram) -> int:
    """What one part takes of the workspace, or 0 if the kernel is not split."""
    return sum(4 * kernel.threads * _words_of(_sums_of(kernel, op)) for op in kernel.program.body.find(CombineParts))


class PartCombiner:
    def __init__(self, emit: ThreadBuilder, kernel: ScheduledProgram, op: CombineParts, part: Part) -> None:
        self.emit, self.part, self.sums = emit, part, _sums_of(kernel, op)
        self.words = _words_of(self.sums)
        self.width = min(self.words, _VECTOR)

    def run(self, parts: Value, values: list[Value]) -> list[Value]:
        """Give the totals, and whether this block finishes."""
        emit, part = self.emit, self.part.number
        is_owner, false = emit.eq(part, 0), emit.const(False, bool_)
        own = [emit.pick(value, each.registers) for value, each in zip(values, self.sums, strict=True)]

        def together() -> list[Value]:
            (has_all,) = emit.branch(is_owner, lambda: [self._await_others(parts)], lambda: [false])
            hands_over = emit.and_(emit.not_(has_all), emit.lt(part, parts))
            (finishes,) = emit.branch(hands_over, lambda: [self._hand_over(own, parts)], lambda: [has_all])
            return [has_all, finishes]

        has_all, finishes = emit.branch(emit.lt(1, parts), together, lambda: [is_owner, is_owner])
        self._counter("store", "relaxed", 0, when=emit.and_(finishes, emit.lt(1, parts)))
        # A block that handed its sums over starts afresh, from the owner's slot.
        initial = [
            emit.where(has_all, x, identity(each.kind, each.dtype)) for x, each in zip(own, self.sums, strict=True)
        ]
        totals = self._add_up(initial, emit.cast(has_all, uint32), emit.where(finishes, parts, 0))
        return [*map(self._with_padding, totals, values, self.sums), finishes]

    def _with_padding(self, total: Value, value: Value, each: _Sum) -> Value:
        places = {register: at for at, register in enumerate(each.registers)}
        return self.emit.pick(total, [places.get(register, 0) for register in range(value.size)])

    # The counter.

    def _counter(self, operation: str, order: str, value: int, when: Value | None = None) -> Value:
        """The first thread acts. A barrier extends the order of its access to the others."""
        emit = self.emit
        mask = emit.and_(emit.eq(emit.thread, 0), when or emit.true())
        number = emit.const(value, uint32)
        return emit.result(
            Update(emit.cast(self.part.piece, int64), mask, number, number, _ROOT, operation, order), uint32
        )

    def _tell_all(self, flag: Value) -> Value:
        emit = self.emit
        return emit.result(BarrierAny(emit.and_(emit.eq(emit.thread, 0), flag), emit.threads), bool_)

    def _await_others(self, parts: Value) -> Value:
        emit = self.emit

        def poll(polls: Value, has_all: Value) -> tuple[Value, list[Value]]:
            has_all = self._tell_all(emit.eq(self._counter("load", "acquire", 0), emit.sub(parts, 1)))
            return emit.and_(emit.not_(has_all), emit.lt(polls, _POLLS)), [emit.add(polls, 1), has_all]

        return emit.repeat([emit.const(1), emit.const(False, bool_)], poll)[1]

    def _hand_over(self, own: list[Value], parts: Value) -> Value:
        """Give whether this part was the last to arrive."""
        emit = self.emit
        words = [word for value in own for word in _to_words(emit, value)]
        words += [emit.const(0, uint32)] * (self.words - self.sums[-1].stop)
        offsets = self._offsets(self.part.number)
        emit.insert(StoreGlobal(offsets, emit.true(), emit.join(words), _ROOT, self.width, adds=False))
        emit.barrier()
        return self._tell_all(emit.eq(self._counter("add", "acq_rel", 1), emit.sub(parts, 1)))

    # The slots.

    def _offsets(self, part: Value) -> Value:
        """Neighbouring threads have neighbouring vectors."""
        emit, row = self.emit, self.emit.threads * self.width
        slot = emit.add(emit.mul(self.part.piece, self.part.parts), part)
        within = emit.add(emit.mul(emit.cast(emit.thread, uint32), self.width), COUNTERS)
        first = emit.cast(emit.add(emit.mul(slot, emit.threads * self.words), within), int64)
        vectors = self.words // self.width
        return emit.broadcast(emit.add(first, emit.table(range(0, vectors * row, row), int64)), vector(vectors))

    def _add_up(self, initial: list[Value], start: Value, stop: Value) -> list[Value]:
        """Small sums are loaded for several parts at once, since each load takes far longer than its addition."""
        emit = self.emit
        group = min(max(_WORDS_IN_FLIGHT // self.words, 1), _MOST_PARTS_IN_FLIGHT)

        def add_group(number: Value, *totals: Value) -> list[Value]:
            parts = [emit.add(emit.add(start, emit.mul(number, group)), i) for i in range(group)]
            exist = [emit.true(), *(emit.lt(part, stop) for part in parts[1:])]
            loaded = list(map(self._load, parts, exist))
            return functools.reduce(self._add, zip(loaded, exist, strict=True), list(totals))

        groups = emit.floordiv(emit.add(emit.sub(emit.maximum(stop, start), start), group - 1), group)
        return emit.count(emit.const(0, uint32), groups, initial, add_group)

    def _load(self, part: Value, exists: Value) -> Value:
        load = LoadGlobal(self._offsets(part), exists, self.emit.const(0, uint32), _ROOT, self.width)
        return self.emit.result(load, uint32, vector(self.words))

    def _add(self, totals: list[Value], slot: tuple[Value, Value]) -> list[Value]:
        emit, (words, exists) = self.emit, slot
        terms = (_from_words(emit, emit.pick(words, range(each.start, each.stop)), each.dtype) for each in self.sums)
        return [
            emit.where(exists, emit.apply(each.kind, total, term), total)
            for each, total, term in zip(self.sums, totals, terms, strict=True)
        ]


def _to_words(emit: ThreadBuilder, value: Value) -> list[Value]:
    """One word for each element, or else the low words and then the high ones."""
    bits = value if value.dtype is bool_ else emit.bitcast(value, unsigned(value.dtype.size))
    halves = [bits, emit.shr(bits, 32)] if value.dtype.size == 8 else [bits]
    return [emit.cast(half, uint32) for half in halves]


def _from_words(emit: ThreadBuilder, words: Value, dtype: DType) -> Value:
    if dtype is bool_:
        return emit.ne(words, 0)
    if dtype.size < 8:
        return emit.bitcast(emit.cast(words, unsigned(dtype.size)), dtype)
    low, high = (emit.cast(half, uint64) for half in emit.split(words, 2))
    return emit.bitcast(emit.or_(low, emit.shl(high, 32)), dtype)
