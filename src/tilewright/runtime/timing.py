"""Times a function's work on a device."""

import statistics
from collections.abc import Callable
from typing import Any

from tilewright.runtime.devices import synchronize
from tilewright.runtime.streams import Event

_ROUNDS = 7
_ROUND_MS = 5.0
_MAX_CALLS = 1000  # in a round


def benchmark(fn: Callable[[], Any], *, device: Any = None) -> float:
    """The median milliseconds of a call of `fn`, between events on the current stream. The first call is not timed.

    Work that is shorter than its launch is timed by that; capture many launches in a graph, and pass its `replay`.
    """

    def each_of(calls: int) -> float:
        start, end = Event(device), Event(device)
        fn()  # keeps the device busy while the first timed call is queued
        start.record()
        for _ in range(calls):
            fn()
        end.record()
        synchronize()
        return start.elapsed_time(end) / calls

    estimate = max(each_of(1), _ROUND_MS / _MAX_CALLS)
    calls = max(round(_ROUND_MS / estimate), 1)
    return statistics.median(each_of(calls) for _ in range(_ROUNDS))
