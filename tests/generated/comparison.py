"""Runs generated kernels everywhere, and requires the same results and the same faults.

For a long campaign: PYTHONPATH=src:tests python -m generated.comparison FIRST_SEED STOP_SEED DEVICE ...
"""

import collections
import contextlib
import sys
import tempfile
import traceback
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
from generated.programs import generate
from support import compiling_what_is_emulated

import tilewright as tw
from tilewright.runtime import devices
from tilewright.runtime.host import HostDevice
from tilewright.safety.bounds import verdict

GUARD = -77


@contextlib.contextmanager
def running_on(name):
    """Gives a function that puts an array there, as another library's, so that it can be read after a fault."""
    if name == "cuda":
        import torch

        yield lambda array: torch.tensor(array, device="cuda")
    elif name == "all-checks":
        with (
            mock.patch.object(verdict.Bounds, "judge", lambda self, _: verdict.Verdict(self.sites, narrow=False)),
            mock.patch.object(verdict.Bounds, "certain_fault", lambda *args: None),
        ):
            yield np.array
    else:
        with (
            mock.patch.dict(devices.OPEN, {} if name == "cpu" else {"cpu": HostDevice(emulates=name)}),
            compiling_what_is_emulated(),
        ):
            yield np.array


def kernel_in(source, folder):
    """Defined afresh, so that it has compiled nothing yet."""
    path = Path(folder, f"program_{zlib.crc32(source.encode())}.py")
    path.write_text(source)
    exec(compile(source, path, "exec"), names := {"__name__": path.stem})
    return names["kernel"]


def outcomes(folder, program, seed, name):
    kernel, found = kernel_in(program.source, folder), []
    for n in (1, 2 if seed % 5 else 2**32 + 2):
        random, margin = np.random.default_rng([seed, n]), 8 if seed % 3 else 1
        arrays = [random.integers(0, 5, program.shape, np.int32) for _ in range(2)]
        arrays.append(random.integers(-2, 3, (72, 80)).astype(np.float16))
        if program.sums:
            arrays.append(np.ones((program.shape[0], program.shape[1] // 4 * 4), program.sums))
        with running_on(name) as place:
            padded = [place(np.pad(array, margin, constant_values=GUARD)) for array in arrays]
            y, x, w, *sums = (array[margin:-margin, margin:-margin] for array in padded)
            try:
                kernel(tw.partition(y, program.piece), x, w, n, *sums)
                tw.synchronize()
                found.append([output.tolist() for output in (y, *sums)])
            except tw.BoundsError:
                found.append("fault")
        for output in (y, *sums):
            output[...] = GUARD
        assert all((array == GUARD).all() for array in (padded[0], *padded[3:])), f"{name} wrote outside its output"
        for array, original in zip(padded[1:3], arrays[1:3], strict=True):
            assert (array == place(np.pad(original, margin, constant_values=GUARD))).all(), f"{name} changed an input"
    return found


def compare(seed, folder, *names, write=generate):
    """What became of this program. The simulators raise at a race, so an accepted program had none."""
    program = write(seed)
    try:
        expected = outcomes(folder, program, seed, "cpu")
    except (tw.RaceError, tw.DivergenceError) as refusal:
        return type(refusal).__name__
    for name in (name for name in names if name != "sm_80" or " @ " in program.source):  # only products differ
        assert outcomes(folder, program, seed, name) == expected, f"{name} disagrees on\n{program.source}"
    return "faulted" if "fault" in expected else "ran"


def campaign(trial, first, stop, *names):
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(int(first), int(stop)):
            try:
                counts[trial(seed, folder, *names)] += 1
            except Exception:
                counts["FAILED"] += 1
                print(f"seed {seed}: {traceback.format_exc(limit=-2)}", flush=True)
    print(dict(counts))
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(campaign(compare, *sys.argv[1:]))
