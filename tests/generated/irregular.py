"""Thread kernels whose loops and indices come from data, some of it out of range or near 2**31.

Lowered, each must give the simulator's result or its message. The simulator stops at a fault, so what a faulty launch
leaves is compared with the same kernel, lowered with its checks as they are.
For a long campaign: PYTHONPATH=src:tests python -m generated.irregular FIRST_SEED STOP_SEED DEVICE ...
"""

import contextlib
import random
import sys
from unittest import mock

import numpy as np
from generated.comparison import campaign, kernel_in, running_on

import tilewright as tw
from tilewright.backends.cuda import lower
from tilewright.runtime import devices
from tilewright.runtime.host import HostDevice
from tilewright.transforms.checks.cheapen import Cheapened

LENGTH = 40
EXTREMES = [-1, -3, LENGTH - 1, LENGTH, 2**30, 2**31 - 2, 2**31, 2**32 + 3, -(2**31), 2**62, 2**63 - 9]
CHAINS = [
    *["{0}"] * 5,
    "{0} + {1}",
    "{1} - {0}",
    "2 * {0} + 1",
    "{0} * {1}",
    "({0} + {1}) // 2",
    "({0} >> 1) + 3",
    "39 - {0}",
    "tw.int32({0}) + tw.int32({1})",
    "tw.int32(tw.int64({0}) + 2**32)",
    "tw.int64({0}) * 2**31 * 2**33",
    "{0} * 7 % 40",
    "{0} * (9 - {0})",
]


class Writer:
    def __init__(self, seed):
        self.random, self.lines, self.indices, self.count = random.Random(seed), [], [], 0
        self.may_share = seed % 3 == 0  # an atomic, or a read of the output, keeps a stretch from starting again

    def choose(self, *options):
        return self.random.choice(options)

    def name(self):
        return self.choose("a", "b", "c", "n", *self.indices[-1:] * 2, *self.indices)

    def index(self):
        return self.choose(*CHAINS).format(self.choose(self.name(), *self.indices[-1:] * 3), self.name())

    def load(self):
        return f"{self.choose('wide', 'narrow')}[{self.index()}]"

    def block(self, depth, *last):
        for _ in range(self.random.randint(1, 3)):
            self.statement(depth)
        self.lines += ["    " * depth + line for line in last]

    def statement(self, depth):
        def line(text):
            self.lines.append("    " * depth + text)

        kinds = ["sum", "sum", "assign", "assign", "write", "push", "pop", "leave", "assert", *["share", "sweep"] * 2]
        kind, variable = self.choose(*kinds, *["for", "for", "while", "if"] * (4 - depth)), self.choose("a", "b", "c")
        self.count += 1
        if kind == "for":
            first, step, j = self.name(), self.choose(1, 1, 1, 2, 3, -1, -2), f"j{self.count}"
            line(f"for {j} in range({first}, {first} + {step} * ({self.load()} & 3) + {self.choose(0, step)}, {step}):")
            self.indices.append(j)
            self.block(depth + 1)
            self.indices.pop()
        elif kind == "sweep":
            start, index = self.choose(0, 0, 1, 30), self.choose(*CHAINS).format("k", self.name())
            line(f"for k in range({start}, {start} + ({self.name()} & 15)):")
            line(f"    total = total * 3 + wide[{self.choose(index, f'narrow[{index}]')}]")
        elif kind == "while":
            line(f"fuel{self.count} = 0")
            line(f"while fuel{self.count} < 4 and {self.name()} {self.choose('<', '!=', '>')} {self.name()}:")
            line(f"    fuel{self.count} += 1")
            self.indices.append(variable)
            self.block(depth + 1, f"{variable} = {self.choose(self.load(), self.index(), f'{variable} + 1')}")
            self.indices.pop()
        elif kind == "if":
            line(f"if {self.name()} < {self.choose(self.name(), self.load(), 'wide.shape[0]')}:")
            self.block(depth + 1)
        elif kind == "leave":
            line(f"if {self.name()} % 5 == 1: {self.choose('return', *['break', 'continue'] * 2 * bool(self.indices))}")
        elif kind == "share" and self.may_share:
            line(self.choose(f"counts.add({self.index()}, 1)", f"y[t, 3] += {self.load()}"))
        else:
            texts = {
                "assign": f"{variable} = {self.choose(self.load(), self.index())}",
                "write": f"y[t, 4 + {self.name()} % 4] = total",
                "push": f"stack[top] = {self.name()}; top += 1",
                "pop": f"top = max(top - 1, 0); total += stack[top]; {variable} = stack[top] & 7",
                "assert": f"assert {self.name()} != 17",
            }
            line(texts.get(kind, f"total = total * 3 + {self.load()}"))

    def source(self):
        self.block(1), self.block(1, "y[t, 0], y[t, 1], y[t, 2] = total, a + b, c")
        return "\n".join(
            [
                "import tilewright as tw",
                "@tw.thread_kernel(threads=1)",
                "def kernel(y: tw.Out, counts: tw.Atomic, wide: tw.In, narrow: tw.In, n: int):",
                "    t, total, top, stack = tw.this_block().rank, tw.int64(0), 0, tw.local(6, tw.int64)",
                "    a, b, c = wide[t], tw.int64(narrow[t + 1]), wide[t + 2]",
                *self.lines,
            ]
        )


def outcomes(source, seed, folder, name):
    kernel, found = kernel_in(source, folder), []
    for trial in range(8):
        numbers = np.random.default_rng([seed, trial])
        data = np.where(numbers.random(LENGTH) < trial % 4 / 8, numbers.choice(EXTREMES, LENGTH), 0)
        data += numbers.integers(0, 7, LENGTH)
        threads = 1 if trial < 7 else 4  # of several threads that fail, any may be the one that reports
        arrays = np.zeros((threads, 8), np.int64), np.zeros(LENGTH, np.int64), data, data[::-1].astype(np.int32)
        with running_on(name) as place:
            y, counts, *inputs = map(place, arrays)
            try:
                kernel.using(threads=threads)(tw.partition(y, (threads, 8)), counts, *inputs, 3)
                tw.synchronize()
                fault = None
            except (tw.BoundsError, AssertionError) as error:
                fault = str(error) if threads == 1 else "a fault"
        found.append((fault, y.tolist(), counts.tolist()))
    return found


@contextlib.contextmanager
def with_plain_checks():
    with (
        mock.patch.dict(devices.OPEN, cpu=HostDevice(emulates="sm_90a")),
        mock.patch.object(lower, "cheapen_checks", Cheapened),
    ):
        yield


def compare(seed, folder, *names):
    source = Writer(seed).source()
    with with_plain_checks():
        expected = outcomes(source, seed, folder, "cpu")
    for name in ("cpu", *names):
        for found, wanted in zip(outcomes(source, seed, folder, name), expected, strict=True):
            agrees = found[0] == wanted[0] if name == "cpu" and wanted[0] else found == wanted
            assert agrees, f"{name} gives {found}, not {wanted}, for\n{source}"
    faults = sum(fault is not None for fault, *_ in expected)
    return "always faulted" if faults == len(expected) else "sometimes faulted" if faults else "ran"


if __name__ == "__main__":
    sys.exit(campaign(compare, *sys.argv[1:]))
