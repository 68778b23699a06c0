"""Combines the parts of a split loop through the launch's workspace. No block waits for another without a bound.

Each part but the owner's writes its registers to its slot, and sets its bit in the piece's counter. The owner adds
those to its own in order, as they arrive. If it polls for too long, it writes its total over the last slot that it
has added, and sets its bit too, with that slot's number. Whoever sets the last bit then goes on from there. Either
way the additions are the same, and so are the result's bits.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.abi import COUNTERS, MAX_PARTS, WORKSPACE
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
_MOST_MISSES = 32  # polls, of about half a microsecond each; giving up costs only one more write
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
    return sum(
        4 * kernel.computing_threads * _words_of(_sums_of(kernel, op)) for op in kernel.program.body.find(CombineParts)
    )


class PartCombiner:
    def __init__(self, emit: ThreadBuilder, kernel: ScheduledProgram, op: CombineParts, part: Part) -> None:
        self.emit, self.part, self.sums = emit, part, _sums_of(kernel, op)
        self.threads = kernel.computing_threads
        self.words = _words_of(self.sums)
        self.width = min(self.words, _VECTOR)
        # Small sums are loaded for several parts at once, since a load takes far longer than its addition.
        self.group = min(max(_WORDS_IN_FLIGHT // self.words, 1), _MOST_PARTS_IN_FLIGHT)
        self.is_first = emit.eq(emit.thread, 0)

    def run(self, parts: Value, values: list[Value]) -> list[Value]:
        """Give the totals, and whether this block finishes."""
        emit, number = self.emit, self.part.number
        is_owner, is_split = emit.eq(number, 0), emit.lt(1, parts)
        own = [emit.pick(value, each.registers) for value, each in zip(values, self.sums, strict=True)]
        added, *totals = emit.branch(
            emit.and_(is_owner, is_split), lambda: self._collect(own, parts), lambda: [emit.const(1, uint32), *own]
        )
        has_all = emit.and_(is_owner, emit.eq(added, parts))
        slot = emit.where(is_owner, emit.sub(added, 1), number)
        finishes, *totals = emit.branch(
            emit.and_(emit.not_(has_all), emit.lt(number, parts)),
            lambda: self._hand_over(totals, slot, parts),
            lambda: [has_all, *totals],
        )
        self._counter(
            "store", "relaxed", emit.const(0, uint32), emit.and_(self.is_first, emit.and_(finishes, is_split))
        )
        return [*map(self._with_padding, totals, values, self.sums), finishes]

    def _collect(self, own: list[Value], parts: Value) -> list[Value]:
        """Give how many parts the totals hold, and the totals. Each poll overlaps the loads before it."""
        emit = self.emit

        def poll() -> Value:
            return self._counter("load", "acquire", emit.const(0, uint32), self.is_first)

        def step(added: Value, misses: Value, seen: Value, *totals: Value) -> tuple[Value, list[Value]]:
            following = emit.minimum(emit.add(added, self.group), parts)
            have_arrived = self._has_bits(seen, added, following)

            def add_group() -> list[Value]:
                others = [emit.add(added, i) for i in range(1, self.group)]
                slots = [self._load(added, emit.true()), *(self._load(each, emit.lt(each, parts)) for each in others)]
                return [following, misses, poll(), *functools.reduce(self._add, slots, list(totals))]

            state = emit.branch(have_arrived, add_group, lambda: [added, emit.add(misses, 1), poll(), *totals])
            return emit.and_(emit.lt(state[0], parts), emit.lt(state[1], _MOST_MISSES)), state

        added, _, _, *totals = emit.repeat([emit.const(1, uint32), emit.const(0), poll(), *own], step)
        return [added, *totals]

    def _hand_over(self, totals: list[Value], slot: Value, parts: Value) -> list[Value]:
        """Give whether this block was the last to arrive, and if so the whole totals."""
        emit, number = self.emit, self.part.number
        words = [word for value in totals for word in _to_words(emit, value)]
        words += [emit.const(0, uint32)] * (self.words - self.sums[-1].stop)
        emit.insert(StoreGlobal(self._offsets(slot), emit.true(), emit.join(words), _ROOT, self.width, adds=False))
        emit.barrier(self.threads)
        mark = emit.or_(emit.shl(1, number), emit.where(emit.eq(number, 0), emit.shl(slot, MAX_PARTS), 0))
        seen = emit.add(self._counter("add", "acq_rel", mark, self.is_first), mark)
        is_last = self._has_bits(seen, emit.const(0, uint32), parts)
        return [is_last, *emit.branch(is_last, lambda: self._take_over(parts), lambda: totals)]

    def _take_over(self, parts: Value) -> list[Value]:
        emit = self.emit
        first = emit.shr(self._counter("load", "relaxed", emit.const(0, uint32), emit.true()), MAX_PARTS)
        emit.barrier(self.threads)  # before the counter is reset
        nothing = [
            emit.broadcast(emit.const(identity(each.kind, each.dtype), each.dtype), vector(len(each.registers)))
            for each in self.sums
        ]
        return emit.count(first, parts, nothing, lambda slot, *totals: self._add(totals, self._load(slot, emit.true())))

    def _with_padding(self, total: Value, value: Value, each: _Sum) -> Value:
        places = {register: at for at, register in enumerate(each.registers)}
        return self.emit.pick(total, [places.get(register, 0) for register in range(value.size)])

    # The counter.

    def _counter(self, operation: str, order: str, value: Value, mask: Value) -> Value:
        place = self.emit.cast(self.part.piece, int64)
        return self.emit.result(Update(place, mask, value, value, _ROOT, operation, order), uint32)

    def _has_bits(self, seen: Value, start: Value, stop: Value) -> Value:
        """Whether the first thread has seen these parts arrive. The barrier extends its acquire to the others."""
        emit = self.emit
        wanted = emit.sub(emit.shl(1, stop), emit.shl(1, start))
        has_all = emit.and_(self.is_first, emit.eq(emit.and_(seen, wanted), wanted))
        return emit.result(BarrierAny(has_all, self.threads), bool_)

    # The slots.

    def _offsets(self, number: Value) -> Value:
        """Neighbouring threads have neighbouring vectors."""
        emit, row = self.emit, self.threads * self.width
        slot = emit.add(emit.mul(self.part.piece, self.part.parts), number)
        within = emit.add(emit.mul(emit.cast(emit.thread, uint32), self.width), COUNTERS)
        first = emit.cast(emit.add(emit.mul(slot, self.threads * self.words), within), int64)
        vectors = self.words // self.width
        return emit.broadcast(emit.add(first, emit.table(range(0, vectors * row, row), int64)), vector(vectors))

    def _load(self, slot: Value, exists: Value) -> tuple[Value, Value]:
        load = LoadGlobal(self._offsets(slot), exists, self.emit.const(0, uint32), _ROOT, self.width)
        return self.emit.result(load, uint32, vector(self.words)), exists

    def _add(self, totals: Sequence[Value], slot: tuple[Value, Value]) -> list[Value]:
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
