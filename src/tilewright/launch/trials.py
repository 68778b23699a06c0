"""Times a kernel's configurations, on stand-ins for whatever it writes."""

from __future__ import annotations

import contextlib
import io
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tilewright.errors import BoundsError, CompileError
from tilewright.launch.forms import compiled
from tilewright.launch.tuning_partitions import served
from tilewright.runtime.devices import synchronize
from tilewright.runtime.streams import Event
from tilewright.tensors import transfer
from tilewright.tensors.tensor import Tensor

# The errors which mean that a configuration does not suit the kernel, the target or the shapes.
UNFIT = (CompileError, BoundsError, ValueError, AssertionError)
_FIRST_ROUNDS = 2  # of every configuration
_FINALISTS = 4
_FINAL_ROUNDS = 5
_SAMPLE_MILLISECONDS = 2.0
_MAX_REPEATS = 20


class Progress:
    """A progress line, updated in place on a terminal. A log gets only its first and last state."""

    def __init__(self, name: str, total: int) -> None:
        self._start = f"tuning {name}: "
        self._total = total
        self._live = sys.stderr.isatty()
        print(f"{self._start}{total} configurations", end="" if self._live else "\n", file=sys.stderr, flush=True)

    def show(self, verb: str, done: int) -> None:
        if self._live:
            print(f"\r{self._start}{verb} {done} of {self._total}\033[K", end="", file=sys.stderr, flush=True)

    def finish(self, text: str) -> None:
        print(("\r\033[K" if self._live else "") + self._start + text, file=sys.stderr, flush=True)


class Trials:
    """`bind(i, values)` gives configuration i's kernel and its arguments. `unfit` collects why some did not run."""

    def __init__(
        self, bind: Callable[[int, dict[str, Any]], Any], values: dict[str, Any], written: Sequence[str]
    ) -> None:
        self._bind = bind
        self._device = next((x.device for x in values.values() if isinstance(x, Tensor)), None)
        self._pairs = [(transfer.blank_twin(values[name]), values[name]) for name in written]
        self._values = values | {name: twin for name, (twin, _) in zip(written, self._pairs, strict=True)}
        self.unfit: dict[int, Exception] = {}

    def fastest(self, count: int, progress: Progress) -> tuple[int, float] | None:
        """Return the best configuration and its milliseconds, or None if none fits."""
        synchronize()  # so that an earlier kernel's fault or output is not taken for a trial's
        with ThreadPoolExecutor() as pool:  # NVRTC runs without Python's lock
            for done, _ in enumerate(pool.map(self._compile, range(count)), 1):
                progress.show("compiled", done)
        samplers: dict[int, Callable[[], float]] = {}
        with contextlib.redirect_stdout(io.StringIO()):
            for i in range(count):
                if i in self.unfit:
                    continue
                with self._noting_failure(i):
                    samplers[i] = self._sampler(i)
                progress.show("tried", i + 1)
            times: dict[int, list[float]] = {i: [] for i in samplers}
            for rounds in (_FIRST_ROUNDS, _FINAL_ROUNDS):
                for _ in range(rounds):
                    for i, samples in times.items():  # in turns, so that heat and clocks treat all alike
                        samples.append(samplers[i]())
                ranking = sorted(times, key=lambda i: statistics.median(times[i]))
                times = {i: times[i] for i in ranking[:_FINALISTS]}
        if not ranking:
            return None
        return ranking[0], statistics.median(times[ranking[0]])

    def check(self, i: int) -> None:
        """Run one configuration once, and note it in `unfit` if it fails."""
        synchronize()
        with contextlib.redirect_stdout(io.StringIO()), self._noting_failure(i):
            kernel, values = self._bind(i, self._values)
            self._restore()
            kernel(**values)
            synchronize()

    @contextlib.contextmanager
    def _noting_failure(self, i: int) -> Iterator[None]:
        try:
            yield
        except UNFIT as error:
            self.unfit[i] = error

    def _compile(self, i: int) -> None:
        with self._noting_failure(i):
            kernel, values = self._bind(i, self._values)
            _, choice, _ = kernel._choice((), values, None)
            compiled(choice.variant)

    def _restore(self) -> None:
        for twin, original in self._pairs:
            transfer.copy_bytes(twin, original)

    def _sampler(self, i: int) -> Callable[[], float]:
        """Return a function that times configuration i.

        A kernel that reads what it writes runs once on fresh copies each time. Others run back to back.
        """
        kernel, values = served(*self._bind(i, self._values))
        self._restore()
        plan = kernel._dispatcher.launch(kernel._options.grid, list(values.values()))
        has_state = any(access.reads and access.writes for access in plan.specialisation.effects.accesses)

        def sample(repeats: int) -> float:
            if has_state:
                self._restore()
            else:
                kernel(**values)  # so that the timed launches queue behind work
            start = Event(self._device).record()
            for _ in range(repeats):
                kernel(**values)
            return start.elapsed_time(Event(self._device).record()) / repeats

        once = sample(1)
        fitting = int(_SAMPLE_MILLISECONDS / max(once, 1e-3))
        repeats = 1 if has_state else min(max(fitting, 1), _MAX_REPEATS)
        return lambda: sample(repeats)
