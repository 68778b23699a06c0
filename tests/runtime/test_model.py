"""Random programs on several streams and Python threads, against their sequential meaning in NumPy."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import hold_back

import tilewright as tw
from tilewright.runtime import graph as graphs
from tilewright.runtime.device import Queue

LENGTH = 64
VIEWS = [np.s_[:], np.s_[:32], np.s_[32:], np.s_[16:48], np.s_[::2], np.s_[1::2]]


class Variable:
    def __init__(self, tensor, model):
        self.tensor, self.model, self.alias = tensor, model, None


class Program:
    def __init__(self, seed):
        self.rng, self.variables, self.graphs = random.Random(seed), [], []

    def allocate(self):
        kind = self.rng.choice(["zeros", "full", "data", "pinned"])
        model = np.zeros(LENGTH, np.int32) + {"full": 7, "data": np.arange(LENGTH, dtype=np.int32)}.get(kind, 0)
        makers = {"zeros": tw.zeros, "pinned": tw.pinned, "full": lambda n, dtype: tw.full(n, 7, dtype)}
        self.variables.append(Variable(makers[kind](LENGTH, tw.int32) if kind in makers else tw.tensor(model), model))

    def update(self, candidates):
        """Issue one write. Gives its target, and the same for the model."""
        target, source = self.rng.choice(candidates), self.rng.choice(candidates)
        left, right = self.rng.choices(VIEWS[1:], k=2) if self.rng.random() < 0.7 else VIEWS[:1] * 2
        copies = target.tensor.device != source.tensor.device or self.rng.random() < 0.3

        def apply(a, b):
            a[left] = b[right] if copies else a[left] * 3 + b[right]

        with pytest.raises(tw.OwnershipError) if target.alias is not None else contextlib.nullcontext():
            apply(target.tensor, source.tensor)
        return target, (lambda: apply(target.model, source.model.copy())) if target.alias is None else lambda: None

    def launch(self):
        self.update(self.variables)[1]()

    def drop(self):
        self.variables.pop(self.rng.randrange(len(self.variables)))
        self.allocate()

    def share(self):
        variable = self.rng.choice(self.variables)
        variable.alias = variable.tensor.share() if variable.alias is None and self.rng.random() < 0.5 else None

    def capture(self):
        candidates = [v for v in self.variables if v.alias is None and v.tensor.device != "cpu"]
        if candidates:
            with tw.capture() as graph:
                steps = [self.update(candidates) for _ in range(4)]
            self.graphs = [*self.graphs[-1:], (graph, steps)]

    def replay(self):
        for graph, steps in self.graphs[self.rng.randrange(2) :]:
            if any(target.alias is not None for target, _ in steps):
                with pytest.raises(tw.OwnershipError):
                    graph.replay()
                continue
            graph.replay()
            for _, apply in steps:
                apply()

    def read(self, variable=None):
        variable, view = variable or self.rng.choice(self.variables), VIEWS[0] if variable else self.rng.choice(VIEWS)
        np.testing.assert_array_equal(variable.tensor[view].numpy(), variable.model[view])


def run(seed, steps=60):
    program, streams = Program(seed), [contextlib.nullcontext(), tw.Stream(), tw.Stream(), tw.Stream()]
    actions = [
        *[program.launch] * 8,
        program.drop,
        program.drop,
        program.share,
        program.capture,
        program.replay,
        program.read,
    ]

    def step(action):
        with program.rng.choice(streams):
            hold_back(program.rng.choice([0, 0, 2]))
            action()

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for action in [program.allocate] * 5 + program.rng.choices(actions, k=steps):
            program.rng.choice([first, second]).submit(step, action).result()
    for variable in program.variables:
        program.read(variable)


@pytest.fixture(autouse=True)
def _quick_collections(monkeypatch):
    """These programs make no cycles, and a full collection for each refusal would be most of their time."""
    monkeypatch.setattr("gc.collect", lambda: 0)


@pytest.mark.parametrize("seed", range(12))
def test_results_are_as_if_each_operation_ran_when_it_was_issued(queued, seed):
    run(seed)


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
