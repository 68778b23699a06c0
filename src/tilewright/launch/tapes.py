"""Replays a host function that only allocates, takes views and launches, for PyTorch's tensors.

The third call with some shapes, strides and options is recorded, or the first while the function's tapes earn their
cost, as in the layers of a model. Later calls check their inputs once, allocate and fire, with no views, partitions or
look-ups between. Where a recording meets anything else, the function just runs.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.launch.memo import remember
from tilewright.launch.specialisation import Plan
from tilewright.runtime.overlap import reach
from tilewright.runtime.recording import CAPTURES
from tilewright.tensors import pytorch
from tilewright.tensors.taping import TAPING, Launch, Notes

_MAX_TAPES = 256  # of one function
# The calls that may be recorded, counted from 0. Many only come twice, and a launch's first, slow calls spoil a tape.
_FIRST_TRY, _GIVEN_UP = 2, 5
_COST, _MOST_SAVED = 3, 24  # in replays: of a recording made at once, and what a function may save up for those
_OPTION_CLASSES = {kind: kind for kind in (int, float, bool, str, type(None))}  # no other is surely unchanged


def taped(function: Callable[..., Any], tensor_count: int, known: dict[Any, Any]) -> Callable[..., Any]:
    """The first `tensor_count` arguments are tensors that `function` only reads, or None. `known` keeps the tapes.

    It must allocate through `taping.noted`, and depend on nothing but its arguments' descriptions.
    """
    plain = pytorch.PLAIN_CLASSES
    saved = 0

    def run(*args: Any) -> Any:
        nonlocal saved
        key: list[Any] = []
        tensors, pointers = [], []
        try:
            for option in args[tensor_count:]:
                key += _OPTION_CLASSES[option.__class__], option
            for x in args[:tensor_count]:
                if x is None:
                    key.append(())
                    continue
                tensors.append(x)
                pointers.append(pointer := plain[x.__class__] and x.data_ptr())
                key.append((x.shape, x.stride(), x.dtype, x.get_device(), pointer & 15, x.is_neg()))
            found = known.get(signature := tuple(key), 0)
        except (KeyError, RuntimeError, TypeError):
            found = _GIVEN_UP
        if found.__class__ is _Tape:
            saved += saved < _MOST_SAVED
            result = found.replay(tensors, pointers)
            return function(*args) if result is None else result
        if found >= _GIVEN_UP:
            return function(*args)
        if found < _FIRST_TRY:
            if saved < _COST:
                remember(known, signature, found + 1, _MAX_TAPES)
                return function(*args)
            saved -= _COST
        with Notes() as notes:
            result = function(*args)
        remember(known, signature, _Tape.of(notes, tensors, result) or found + 1, _MAX_TAPES)
        return result

    return run


class _Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    zeroed_bytes: int


class _Step(NamedTuple):
    plan: Plan
    fire: Callable[..., Any] | None  # None if the launch needs bookkeeping
    bound: tuple[Any, ...]
    pick: Callable[[list[Any]], tuple[Any, ...]]  # what it is sent, from the tape's values


def _span(x: Any) -> tuple[int, int]:
    return x.data_ptr(), x.data_ptr() + reach(x.shape, x.stride(), x.element_size())[1]


class _Tape:
    """A replay's *values* are the inputs' pointers, the allocations', those of views into them, and the scalars."""

    def __init__(self, device: Any, inputs: Sequence[Any], allocated: Sequence[tuple[Any, bool]]) -> None:
        self._device, self._ordinal = device, device.dlpack_id[1]
        self._empty = pytorch.allocator(allocated[0][0].device)
        self._stream_of = (lambda ordinal: 0) if device.is_synchronous else pytorch.current_stream()
        self._spans = [*map(_span, inputs), *(_span(x) for x, _ in allocated)]
        self._sizes = [(x.element_size(), high - low) for x, (low, high) in zip(inputs, self._spans, strict=False)]
        # A view of memory that several inputs share may be of any of them, so they must go on sharing it alike.
        pairs = itertools.combinations(enumerate(self._spans[: len(inputs)]), 2)
        self._distances = [(i, j, b[0] - a[0]) for (i, a), (j, b) in pairs if a[0] < b[1] and b[0] < a[1]]
        self._allocations = [
            _Allocation(tuple(x.shape), x.stride(), x.dtype, x.nbytes if is_zeroed else 0) for x, is_zeroed in allocated
        ]
        self._views: list[tuple[int, int]] = []  # each as the value that it starts from, and its offset
        self._scalars: list[Any] = []
        self._steps: list[_Step] = []
        self._results: int | tuple[int | None, ...] = ()  # by the allocations' numbers

    @staticmethod
    def of(notes: Notes, inputs: Sequence[Any], result: Any) -> _Tape | None:
        """Give None unless all that the function did was noted, and all the memory that it used is accounted for."""
        if (
            notes.is_spoilt
            or not (notes.launches and notes.allocations)
            or any(x.is_complex() or not x.numel() for x in inputs)
        ):
            return None
        tape = _Tape(notes.launches[0].plan.specialisation.device, inputs, notes.allocations)
        try:
            tape._add_steps(notes.launches)
            tape._add_results(result, [x for x, _ in notes.allocations])
        except LookupError:
            return None
        return tape

    def _add_steps(self, launches: Sequence[Launch]) -> None:
        located = [
            [
                self._locate(pointer, nbytes, known)
                for pointer, nbytes in zip(pointers, plan.numbers[-len(pointers) :], strict=True)
            ]
            for plan, pointers, _, known in launches
        ]
        for (plan, _, scalars, _), places in zip(launches, located, strict=True):
            first = len(self._spans) + len(self._views) + len(self._scalars)
            self._scalars += scalars
            places += range(first, first + len(scalars))
            shared = plan.specialisation
            if len(places) < 2:  # `itemgetter` gives a tuple only of several
                raise LookupError
            is_watched = shared.effects.can_fail or shared.effects.prints
            fire = shared.launcher.fire if shared.launcher and not is_watched else None
            self._steps.append(_Step(plan, fire, plan.numbers[0], operator.itemgetter(*places)))

    def _locate(self, pointer: int, nbytes: int, allocations: int) -> int:
        """Return the number of the value that is this pointer."""
        for number, (low, high) in enumerate(self._spans[: len(self._sizes) + allocations]):
            if low <= pointer < pointer + nbytes <= high:
                if pointer == low:
                    return number
                self._views.append((number, pointer - low))
                return len(self._spans) + len(self._views) - 1
        raise LookupError  # a copy that PyTorch made, say

    def _add_results(self, result: Any, allocated: Sequence[Any]) -> None:
        """A result must be the whole of an allocation, which is then made in the result's shape."""
        unused = {(x.data_ptr(), x.dtype, x.numel()): number for number, x in enumerate(allocated)}
        numbers: list[Any] = []
        for x in result if type(result) is tuple else [result]:
            numbers.append(number := None if x is None else unused.pop((x.data_ptr(), x.dtype, x.numel())))
            if number is not None:
                self._allocations[number] = self._allocations[number]._replace(shape=tuple(x.shape), strides=x.stride())
        self._results = tuple(numbers) if type(result) is tuple else numbers[0]

    def replay(self, inputs: list[Any], values: list[Any]) -> Any:
        """`values` starts as the inputs' pointers. Return None, with nothing done, if the function must run instead."""
        device, stream = self._device, self._stream_of(self._ordinal)
        if CAPTURES or TAPING or (device.imports.visible and (stream or device.has_streams)):
            return None
        for x, pointer, (itemsize, nbytes) in zip(inputs, values, self._sizes):  # noqa: B905, since `strict` is slow
            if not pointer or x.storage_offset() * itemsize + nbytes > x.untyped_storage().nbytes():
                return None
        for i, j, distance in self._distances:
            if values[j] - values[i] != distance:
                return None
        if stream:
            pytorch.keep_for(stream, inputs)
        made = []
        for shape, strides, dtype, zeroed_bytes in self._allocations:
            made.append(x := self._empty(shape, strides, dtype))
            values.append(pointer := x.data_ptr())
            if zeroed_bytes:
                device.zero(stream, pointer, zeroed_bytes)
        for number, offset in self._views:
            values.append(values[number] + offset)
        values += self._scalars
        with device.lock:
            has_news = device.watch.unseen or (device.watch.log and device.alarmed())
            for plan, fire, bound, pick in self._steps:
                if fire is None or has_news:
                    plan.as_work().run(
                        device.foreign_queue(stream) if stream else device.default_queue, (), pick(values)
                    )
                else:
                    fire(bound, stream, 0, *pick(values))
        results = self._results
        if isinstance(results, int):
            return made[results]
        return tuple([None if number is None else made[number] for number in results])
