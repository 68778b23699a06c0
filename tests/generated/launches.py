"""Requires that a rule's plan is the very plan of the full analysis, for generated kernels and arguments.

Nothing runs, so the tensors are only geometries, of any size. Each call is a small change of an earlier one, which
finds the edges of the rules' conditions.

For a long campaign: PYTHONPATH=src:tests python -m generated.launches FIRST_SEED STOP_SEED
"""

import collections
import contextlib
import random
import sys
from typing import NamedTuple

from generated import products
from generated.comparison import campaign, kernel_in
from generated.programs import generate

import tilewright as tw
from tilewright.launch.call import Call
from tilewright.launch.plan import plan_for
from tilewright.launch.rules import derive_rule
from tilewright.launch.symbols import TooSpecificError
from tilewright.runtime.host import HostDevice
from tilewright.tensors.geometry import Geometry, row_major_strides

REFUSALS = (tw.BoundsError, tw.OwnershipError, AssertionError, ValueError)
EMULATED = HostDevice(emulates="sm_90a")  # for which a plan names its variant and its split


class Layout(NamedTuple):
    """A tensor's rows are `padding` longer than they need be, and its axes lie in this `order`."""

    shape: tuple
    padding: int = 0
    order: int = 1
    step: int = 1

    def tensor(self, dtype, device):
        *outer, last = self.shape[:: self.order]
        strides = row_major_strides((*outer, max(last + self.padding, 0)))[:: self.order]
        made = object.__new__(tw.Tensor)
        made._geometry = Geometry(device, dtype, self.shape, tuple(self.step * stride for stride in strides), 0, False)
        return made


def partition(tensor, piece):
    made = object.__new__(tw.Partition)
    made._cut, made._tensor = tensor._geometry.cut(piece), tensor
    return made


def nearby(chance, n):
    edge = 2 ** chance.choice([1, 2, 4, 6, 7, 8, 10, 16, 24, 31, 32])
    return chance.choice(
        [n + 1, n - 1, n + 4, n + 16, n + 16, n + 64, n + 128, 2 * n, n // 2, edge, edge - 1, edge + 1]
    )


def changed(chance, layouts, n):
    """Mostly one length changes in every tensor that has it, as a user's would."""
    layouts, at, kind = list(layouts), chance.randrange(len(layouts)), chance.random()
    old = chance.choice(layouts[at].shape)
    new = max(nearby(chance, old), 0)
    if kind < 0.7:
        for i in range(len(layouts)) if kind < 0.55 else [at]:
            layouts[i] = layouts[i]._replace(shape=tuple(new if size == old else size for size in layouts[i].shape))
    elif kind < 0.8:
        choices = {"padding": [0, 1, 8, -1], "order": [1, -1], "step": [1, 1, 2, -1, 0]}
        name = chance.choice(list(choices))
        layouts[at] = layouts[at]._replace(**{name: chance.choice(choices[name])})
    else:
        n = nearby(chance, n) * chance.choice([1, 1, 1, -1])
    return layouts, n


def described(plan):
    return plan.specialisation, plan.run, plan.numbers, plan.sizes


def compare(kernel, values, rules, grid=None):
    """Check every rule that admits these values, and derive one if none does. Return what became of the call."""
    definition, options = kernel._definition, kernel._options._replace(grid=grid)
    passing, expected = kernel._dispatcher._passing(values), None
    with contextlib.suppress(*REFUSALS):
        expected = plan_for(definition, Call(definition.name, definition.parameters, values, options), passing)
    key = definition.entries.key_of(grid, *values)
    plans = [plan for rule in rules if (plan := rule(key))]
    if expected is None:
        assert not plans, f"a rule admits {key}, which the analysis refuses"
        return "refused"
    fate = "admitted" if plans else "analysed"
    if not plans:
        try:
            rules.append(derive_rule(definition, options, key, values, passing))
        except TooSpecificError:
            return "no rule"
        plans = [rules[-1](key)]
    assert all(described(plan) == described(expected) for plan in plans), f"a rule differs from the analysis on {key}"
    return fate


def wander(kernel, seed, layouts, arguments, calls):
    """`arguments(layouts, n)` gives a call's values."""
    chance, fates, rules, earlier = random.Random(seed), collections.Counter(), [], [(layouts, 2)]
    for _ in range(calls):
        layouts, n = changed(chance, *chance.choice(earlier))
        try:
            values = arguments(layouts, n)
        except ValueError:  # too many elements
            continue
        fates[fate := compare(kernel, values, rules)] += 1
        if fate != "refused":
            earlier.append((layouts, n))
    return fates


def fates_of(seed, folder, calls=150):
    program = products.ProductWriter(seed).program(adds=seed % 10 == 0) if seed % 5 == 0 else generate(seed)
    kernel = kernel_in(program.source, folder)
    dtypes = [tw.int32, tw.int32, tw.float16, *([getattr(tw, program.sums)] if program.sums else [])]

    def arguments(layouts, n):
        y, x, w, *sums = (layout.tensor(dtype, EMULATED) for layout, dtype in zip(layouts, dtypes, strict=True))
        return [partition(y, program.piece), x, w, n, *sums]

    layouts = [Layout(shape) for shape in (program.shape, program.shape, (72, 80), program.shape)[: len(dtypes)]]
    try:
        return wander(kernel, seed, layouts, arguments, calls)
    except (tw.RaceError, tw.DivergenceError):
        return collections.Counter()


if __name__ == "__main__":
    total = collections.Counter()
    failed = campaign(lambda seed, folder: total.update(fates_of(seed, folder)) or "agreed", *sys.argv[1:])
    print(dict(total))
    sys.exit(failed)
