"""Random programs on several streams and Python threads, against their sequential meaning in NumPy.

They launch, copy, share, fail and overwrite, directly, in our graphs and in another library's.
"""

import contextlib
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from support import foreign_graph, hold_back, lookup

import tilewright as tw
from tilewright.runtime import damage, foreign_capture
from tilewright.runtime import graph as graphs
from tilewright.runtime.device import Queue

LENGTH = 64
VIEWS = [np.s_[:], np.s_[:32], np.s_[32:], np.s_[16:48], np.s_[::2], np.s_[1::2]]


class Variable:
    def __init__(self, tensor, model):
        self.tensor, self.model, self.damaged = tensor, model, np.zeros(LENGTH, bool)
        self.alias, self.is_abroad = None, False


class Step(NamedTuple):
    """A write, with what it does to the model."""

    target: Variable
    source: Variable
    apply: Callable[[], None]


class Program:
    def __init__(self, seed):
        self.rng, self.variables, self.graphs, self.foreign_graphs = random.Random(seed), [], [], []
        self.wrong_index, self.unreported = tw.full(LENGTH, LENGTH, tw.int32), 0

    def attempt(self, action):
        """An earlier fault may be reported in its place, at most once. It has then done nothing."""
        while True:
            try:
                return action()
            except tw.BoundsError as error:
                if hasattr(error, "__notes__") and "wholly overwritten" in error.__notes__[-1]:
                    raise
                assert self.unreported, "a fault that never happened, or one reported twice"
                self.unreported -= 1

    def allocate(self):
        kind = self.rng.choice(["zeros", "full", "data", "pinned"])
        model = np.zeros(LENGTH, np.int32) + {"full": 7, "data": np.arange(LENGTH, dtype=np.int32)}.get(kind, 0)
        makers = {"zeros": tw.zeros, "pinned": tw.pinned, "full": lambda n, dtype: tw.full(n, 7, dtype)}
        tensor = self.attempt(lambda: makers[kind](LENGTH, tw.int32) if kind in makers else tw.tensor(model))
        self.variables.append(Variable(tensor, model))

    def update(self, candidates, kind=None):
        """Issue one write."""
        target, source = self.rng.choice(candidates), self.rng.choice(candidates)
        left, right = self.rng.choices(VIEWS[1:], k=2) if self.rng.random() < 0.7 else VIEWS[:1] * 2
        is_copy = target.tensor.device != source.tensor.device or self.rng.random() < 0.3
        is_idle = target is source and left == right  # such a copy is no work at all
        kind = kind or ("copy" if is_copy and not is_idle else "add")

        def write(a, b):
            a[left] = b[right] if kind == "copy" else a[left] * 3 + b[right] if kind == "add" else 5

        def issue():
            if kind != "fail":
                return write(target.tensor, source.tensor)
            return lookup(target.tensor[left].partition(16), self.wrong_index, self.wrong_index[left])

        def apply():
            write(target.model, source.model.copy())
            first, *_, last = range(LENGTH)[right]
            is_upload = source.tensor.device == "cpu" != target.tensor.device  # which takes a view's gaps along
            read = source.damaged[slice(first, last + 1) if is_upload else right]
            reads = {"copy": [read], "add": [read, target.damaged[left]]}
            target.damaged[left] = kind == "fail" or np.any(reads.get(kind, []))
            self.unreported += kind == "fail"

        try:
            with pytest.raises(tw.OwnershipError) if target.alias is not None else contextlib.nullcontext():
                self.attempt(issue)
        except tw.BoundsError:  # a copy between devices may be a read on the host
            assert target.tensor.device != source.tensor.device and source.damaged[right].any()
            return Step(target, source, lambda: None)
        return Step(target, source, apply if target.alias is None else lambda: None)

    def writable_on_the_device(self):
        return [v for v in self.variables if v.alias is None and v.tensor.device != "cpu"]

    def launch(self):
        self.update(self.variables).apply()

    def overwrite(self):
        self.update([v for v in self.variables if v.damaged.any()] or self.variables, "fill").apply()

    def fail(self):
        if candidates := self.writable_on_the_device():
            self.update(candidates, "fail").apply()

    def drop(self):
        self.variables.pop(self.rng.randrange(len(self.variables)))
        self.allocate()

    def share(self):
        variable = self.rng.choice(self.variables)
        is_shareable = variable.alias is None and not variable.is_abroad  # what another library holds is copied
        variable.alias = variable.tensor.share() if is_shareable and self.rng.random() < 0.5 else None

    def capture(self, kinds=(None,)):
        if candidates := self.writable_on_the_device():
            with tw.capture() as graph:
                steps = [self.update(candidates, kind) for kind in self.rng.choices(kinds, k=4)]
            self.graphs = [*self.graphs[-1:], (graph, steps)]

    def capture_a_failure(self):
        self.capture([None, None, "fill", "fail"])

    def replay(self):
        for graph, steps in self.graphs[self.rng.randrange(2) :]:
            if any(step.target.alias is not None for step in steps):
                with pytest.raises(tw.OwnershipError):
                    self.attempt(graph.replay)
                continue
            self.attempt(graph.replay)
            for step in steps:
                step.apply()

    def capture_abroad(self):
        if candidates := self.writable_on_the_device():
            with foreign_graph() as replay:
                steps = [self.update(candidates) for _ in range(3)]
            self.foreign_graphs = [(replay, steps)]
            for step in steps:
                step.target.is_abroad = step.source.is_abroad = True

    def replay_abroad(self):
        """That library asks nothing of us first, so its user must order the replay, and avoid damage."""
        for replay, steps in self.foreign_graphs:
            if not any(v.damaged.any() for step in steps for v in (step.target, step.source)):
                self.attempt(tw.synchronize), replay(), tw.synchronize()
                for step in steps:
                    step.apply()

    def read(self, variable=None):
        variable, view = variable or self.rng.choice(self.variables), VIEWS[0] if variable else self.rng.choice(VIEWS)
        if not variable.damaged[view].any():
            np.testing.assert_array_equal(self.attempt(variable.tensor[view].numpy), variable.model[view])
            return
        for _ in range(2):
            with pytest.raises(tw.BoundsError):
                variable.tensor[view].numpy()


def run(seed, steps=60, alone=False):
    """A fault is reported to whoever waits next, and PyTorch's captures forbid much, so both need to be `alone`."""
    program, streams = Program(seed), [contextlib.nullcontext(), tw.Stream(), tw.Stream(), tw.Stream()]
    weights = {"launch": 8, "drop": 2, "share": 1, "capture": 1, "replay": 1, "read": 2, "overwrite": 1}
    if alone:
        weights |= {"fail": 0.7, "capture_a_failure": 0.4, "overwrite": 4, "capture_abroad": 0.7, "replay_abroad": 3}

    def step(action):
        with program.rng.choice(streams):
            program.attempt(lambda: hold_back(program.rng.choice([0, 0, 2])))
            getattr(program, action)()

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for action in ["allocate"] * 5 + program.rng.choices(list(weights), list(weights.values()), k=steps):
            program.rng.choice([first, second]).submit(step, action).result()
    for variable in program.variables:
        program.read(variable)
    program.attempt(tw.synchronize)


@pytest.fixture(autouse=True)
def _quick_collections(monkeypatch):
    """These programs make no cycles, and a full collection for each refusal would be most of their time."""
    monkeypatch.setattr("gc.collect", lambda: 0)


@pytest.mark.parametrize("seed", range(24))
def test_results_are_as_if_each_operation_ran_when_it_was_issued(queued, seed):
    run(seed, alone=seed % 3 > 0)


def test_programs_on_several_threads_at_once(queued):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(100, 103)))


@pytest.mark.parametrize(
    ("holder", "name", "without"),
    [(Queue, "wait_for", lambda *args: None), (graphs, "_dependencies", lambda nodes: [[] for _ in nodes])],
)
def test_the_model_notices_a_missing_wait(late, monkeypatch, holder, name, without):
    monkeypatch.setattr(holder, name, without)
    with pytest.raises(AssertionError, match="not equal"):
        for seed in range(12):
            run(seed)


@pytest.mark.parametrize(
    ("holder", "name"), [(damage.Damage, "add"), (damage.Damage, "heal"), (foreign_capture, "adopt")]
)
def test_the_model_notices_missing_bookkeeping(late, monkeypatch, holder, name):
    monkeypatch.setattr(holder, name, lambda *args, **options: None)
    with pytest.raises((AssertionError, pytest.fail.Exception, tw.BoundsError)):
        for seed in range(12):
            run(seed, alone=True)
    with contextlib.suppress(tw.BoundsError):
        tw.synchronize()
