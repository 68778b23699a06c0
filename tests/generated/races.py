"""Tries the race proof on the kernels of `guarded`, against two detectors: the machine simulator's, and plain Python.

A launch that is accepted must have no race, and a collision that an error names must be one that happens.

For a long campaign: PYTHONPATH=src:tests python -m generated.races FIRST_SEED STOP_SEED
"""

import random
import re
import sys
from unittest import mock

import numpy as np
from generated.comparison import campaign, kernel_in
from generated.guarded import LENGTH, GuardedWriter
from generated.plain_threads import collisions

import tilewright as tw
from tilewright.launch.call import Call
from tilewright.runtime import devices
from tilewright.runtime.host import HostDevice
from tilewright.simulator.reference.collisions import FILLS, invented

SMALL = (-3, -2, -1, 0, 0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 13)
HUGE = (2**20, 2**32, 2**32 + 1, 2**62, 2**62 + 1, 2**63 - 1, -(2**63))
NAMED = re.compile(r"threads (\d+) and (\d+) may touch (\w)\[(.*?)\]")
EMULATED = HostDevice(emulates="sm_90a")
OTHERS = 4


class Launch:
    """Random arguments, or with a `case` random ones that it holds."""

    def __init__(self, chance, case=None):
        def pick(kind, name, choices):
            low, high = next((r for which, r in (case or {}).items() if r and which[:2] == (kind, name)), EVERYTHING)
            return chance.choice([each for each in choices if low <= each <= high] or [low])

        self.n, self.k = (pick("scalar", name, SMALL * 2 + HUGE) for name in "nk")
        blocks = pick("grid", "", [1, 1, 1, 2])
        self.length = pick("shape", "y", [blocks * LENGTH - short for short in (0, 0, 1, 2, 3, 4, 5, 6, 200)])
        self.x = np.array([chance.randint(-1, 6) for _ in range(pick("shape", "x", [2, 3, 5, 10, 11]))])

    def arguments(self):
        return tw.zeros(self.length, tw.int64).partition(LENGTH), tw.tensor(self.x), self.n, self.k

    def collisions(self, source, threads, x=None):
        x = self.x if x is None else x
        pieces = [(start, min(LENGTH, self.length - start)) for start in range(0, self.length, LENGTH)]
        return set().union(*(collisions(source, threads, *piece, x, self.n, self.k) for piece in pieces))

    def __repr__(self):
        return f"n = {self.n}, k = {self.k}, {self.length} elements of y, and x = {self.x}"


EVERYTHING = -(2**63), 2**63


def finding_for(kernel, arguments):
    definition = kernel._definition
    call = Call(definition.name, definition.parameters, arguments, kernel._options)
    analysis = definition.form_for(call).analysis
    analysis.judge(call.argument, call.any_argument)
    return analysis.launch_proof(call.argument)


def refusal(error, source, threads, launch):
    named = NAMED.match(error.message)
    if not named:
        return "refused, and it races" if launch.collisions(source, threads) else "refused, with no race seen"
    t, u, memory, index = named.groups()
    claim = (memory, *map(int, index.split(","))), frozenset((int(t), int(u)))
    fills = FILLS if "for some values of" in error.message else ()
    data = [invented(fill, [np.arange(len(launch.x))]) for fill in fills] or [launch.x]
    assert any(claim in launch.collisions(source, threads, x) for x in data), f"{error}\ncannot happen with {launch}"
    return "refused, naming a real collision"


def attempt(seed, folder, *_):
    """Return what became of this program's launch. Plain Python also runs others that the same proof would serve."""
    writer, chance = GuardedWriter(seed), random.Random(seed)
    source, launch = writer.program(), Launch(chance)
    kernel = kernel_in(source, folder)
    with mock.patch.dict(devices.OPEN, {"cpu": EMULATED}):
        try:
            finding = finding_for(kernel, launch.arguments())
        except tw.DivergenceError:
            return "divergent"
        except tw.RaceError as error:
            return refusal(error, source, writer.threads, launch)
        for each in [launch, *(Launch(chance, finding and finding.case) for _ in range(OTHERS))]:
            assert not each.collisions(source, writer.threads), f"a race was accepted, with {each}, in\n{source}"
        accepted = "accepted for its own integers" if finding else "accepted for all arguments"
        try:
            kernel(*launch.arguments())
            tw.synchronize()
        except (tw.BoundsError, ValueError) as fault:
            assert isinstance(fault, tw.BoundsError) or "step of a range" in str(fault)
            return f"{accepted}, and faulted"
    return accepted


if __name__ == "__main__":
    sys.exit(campaign(attempt, *sys.argv[1:]))
