"""Checks each kernel's result, then prints its speed beside its peer's from the same run.

The GPU benchmarks run if there is a GPU, and need PyTorch, Triton, CuPy and nvcc. Those that compile much are first
rehearsed side by side, untimed, to fill the disk caches. Then one process times each in turn, alone on the machine.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import platform
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

import harness
import workloads
from harness import Figure

import tilewright as tw

_GPU_SUBJECTS = [
    "kernels",
    "products",
    "shapes",
    "targets",
    "library",
    "attention",
    "attention_backward",
    "decoding",
    "streaming",
    "experts",
    "losses",
    "float8",
    "widths",
    "threads",
    "outputs",
    "irregular",
    "tensors",
    "subscripts",
    "sorting",
    "sampling",
    "quantized",
    "gradients",
    "einsum",
    "runtime",
    "host",
    "training",
]
GPU_MODULES = [*(f"{subject}_on_gpu" for subject in _GPU_SUBJECTS), *workloads.MODULES]
CPU_MODULES = ["on_cpu", "compile_time"]
_MOST_REHEARSERS = 16  # they share the GPU's memory


class Entry(NamedTuple):
    """A benchmark, in a form that passes between processes."""

    module: str
    name: str
    rehearsals: int

    @property
    def subject(self) -> str:
        return self.module.removesuffix(".cases")

    @property
    def names(self) -> tuple[str, ...]:
        """What chooses it on the command line, such as workloads, workloads.rows and adamw."""
        return self.subject.partition(".")[0], self.subject, self.name

    def load(self) -> Any:
        return next(each for each in importlib.import_module(self.module).BENCHMARKS if each.__name__ == self.name)


def _survey(gpu_modules: list[str], cpu_modules: list[str]) -> tuple[str, list[Entry]]:
    """The machine's name, and the benchmarks that it can run."""
    has_gpu = tw.zeros(0).device != "cpu"
    entries = [
        Entry(module, benchmark.__name__, len(getattr(benchmark, "rehearsals", ())))
        for module in (gpu_modules if has_gpu else []) + cpu_modules
        for benchmark in importlib.import_module(module).BENCHMARKS
    ]
    return sys.modules["torch"].cuda.get_device_name() if has_gpu else f"no GPU, {platform.machine()}", entries


def _release_memory() -> None:
    tw.empty_cache()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()


def _rehearse(entry: Entry, part: int, scratch: str) -> None:
    harness.is_rehearsal = True
    # torch.compile would store what it chose by timing a busy GPU, so it shares only Triton's cache with the real run.
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=scratch, TORCHINDUCTOR_COMPILE_THREADS="1")
    try:
        list(entry.load().rehearsals[part]() or ())
    finally:
        _release_memory()


def _fill_caches(entries: list[Entry], context: Any) -> None:
    """A rehearsal that fails costs only time, since the real run compiles what is missing."""
    parts = [(entry, part) for entry in entries for part in range(entry.rehearsals)]
    if len(parts) < 2:
        return
    start, count = time.perf_counter(), min(len(parts), os.cpu_count() or 1, _MOST_REHEARSERS)
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(count, context) as pool:
        for entry, future in [(entry, pool.submit(_rehearse, entry, part, scratch)) for entry, part in parts]:
            if error := future.exception():
                print(f"the rehearsal of {entry.name} stopped: {error!r:.200}", file=sys.stderr)
    print(f"filled the caches in {time.perf_counter() - start:.0f} s", file=sys.stderr)


def _show(figure: Figure) -> None:
    verdict = "" if figure.target is None else f"{figure.target:8.2f}{'  short' * (figure.ratio < figure.target)}"
    numbers = f"{figure.ours:9.4g} {figure.unit:8}{figure.peer:9.4g} {figure.peer_name:10}{figure.ratio:6.2f}"
    print(f"{figure.name:50}{numbers}{verdict}", flush=True)


def _measure(entry: Entry) -> tuple[list[Figure], str | None]:
    """A benchmark's figures, and the error that ended it, if one did."""
    figures = []
    try:
        for figure in entry.load()():
            _show(figure)
            figures.append(figure)
        _release_memory()
    except (Exception, SystemExit):
        return figures, traceback.format_exc()
    return figures, None


def _save(path: Path | None, machine: str, measured: list[tuple[str, Figure]]) -> None:
    if path:
        rows = [{"subject": subject, **figure._asdict(), "ratio": figure.ratio} for subject, figure in measured]
        path.write_text(json.dumps({"machine": machine, "figures": rows}, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the benchmarks or subjects to run; all by default")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()

    sys.path.insert(1, str(Path(__file__).parent.parent / "examples"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton/cache"))  # else torch.compile picks its own
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(["torch", "triton"])  # if they are installed
    timer = ProcessPoolExecutor(1, context)
    machine, entries = timer.submit(_survey, GPU_MODULES, CPU_MODULES).result()
    known = dict.fromkeys(name for entry in entries for name in entry.names)
    if unknown := set(options.names) - set(known):
        parser.error(f"cannot run {', '.join(unknown)} here; choose from {', '.join(known)}")
    chosen = [entry for entry in entries if set(entry.names) & set(options.names or known)]
    _fill_caches(chosen, context)

    print(f"{machine}\n{'':50}{'ours':>9} {'':8}{'peer':>9} {'':10}{'ratio':>6}{'target':>8}", flush=True)
    measured, failed = [], []
    every_workload = {entry.name for entry in entries if entry.module in workloads.MODULES}
    for entry in chosen:
        try:
            figures, error = timer.submit(_measure, entry).result()
        except BrokenProcessPool:
            figures, error = [], "its process died"
        measured += [(entry.subject, figure) for figure in figures]
        if error:
            print(f"{entry.name} FAILED: {error}", file=sys.stderr, flush=True)
            failed.append(entry.name)
            timer.shutdown()
            timer = ProcessPoolExecutor(1, context)  # an error on the GPU can spoil its process for good
        elif entry.name in every_workload:
            so_far = [figure for _, figure in measured if figure.name in every_workload]
            if {figure.name for figure in so_far} == every_workload:
                _show(mean := workloads.geometric_mean(so_far))
                measured.append(("workloads", mean))
        _save(options.json, machine, measured)  # after each, so that a run that is stopped leaves what it had
    timer.shutdown()
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
