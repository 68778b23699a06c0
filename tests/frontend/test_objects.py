"""A kernel notices a change to any Python object that it read."""

import array
import builtins
import collections
import enum
import functools
import math
from fractions import Fraction
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from support import result_of

import tilewright as tw
from tilewright.compiler import driver

Vector = tw.types.vector(tw.float32, 2)
STATE = SimpleNamespace(n=2)


@tw.types.struct
class Pair:
    first: tw.float32
    rest: Vector


class Box:
    def __init__(self, n=2):
        self.n = n

    def __len__(self):
        return self.n

    def __index__(self):
        return self.n

    def __float__(self):
        return float(self.n)

    def __iter__(self):
        return iter(range(self.n))

    def __contains__(self, item):
        return item == self.n

    def __bool__(self):
        return self.n == 3

    def __format__(self, spec):
        return "x" * self.n

    def __neg__(self):
        return self.n

    def __mul__(self, other):
        return self.n * other

    def __add__(self, other):
        try:  # which a kernel cannot hold, so Python must run this method
            return self.n + other
        finally:
            pass

    @property
    def fresh(self):
        return Box(self.n)


class Dual(NamedTuple):
    value: object
    slope: object = 0

    def __add__(self, other):
        return Dual(self.value + other.value * STATE.n, self.slope)

    @property
    def scaled(self):
        return self.value * STATE.n


def kernel_of(read, thing):
    @tw.kernel
    def put(out: tw.Out, one: int):
        out.store(read(thing, one))

    return put


def grow(box):
    box.n = 3


def set_first(items):
    items[0] = 3


def grow_state(_):
    STATE.n = 3


# What is made, how a kernel reads 2 from it, and the change after which that gives 3. `one` is a run-time 1.
READINGS = {
    "a struct": (lambda: Pair(2, [0, 0]), lambda p, one: p.first, lambda p: setattr(p, "first", 3)),
    "a struct's vector": (lambda: Pair(0, [2, 0]), lambda p, one: p.rest.x, lambda p: set_first(p.rest)),
    "a struct in a tuple": (lambda: (Pair(2, [0, 0]),), lambda p, one: p[0].first, lambda p: set_first(p[0])),
    "a vector": (lambda: Vector(2, 5), lambda v, one: v.x, set_first),
    "an array's element": (lambda: tw.types.array(tw.int8, 2)(2, 0), lambda v, one: v[one - 1], set_first),
    "a dict in a partial": (
        lambda: functools.partial(lambda d: d[0], {0: 2}), lambda f, one: f(), lambda f: set_first(f.args[0])
    ),
    "a list by keyword": (
        lambda: functools.partial(lambda w: w[0], w=[2]), lambda f, one: f(), lambda f: set_first(f.keywords["w"])
    ),
    "a new keyword": (lambda: functools.partial(lambda n=2: n), lambda f, one: f(), lambda f: f.keywords.update(n=3)),
    "a default": (lambda: lambda *, w=[2]: w[0], lambda f, one: f(), lambda f: set_first(f.__kwdefaults__["w"])),
    "__call__": (
        lambda: type("Helper", (), {"__call__": lambda self: 2})(),
        lambda f, one: f(),
        lambda f: setattr(type(f), "__call__", lambda self: 3),
    ),
    "a deque": (lambda: collections.deque([2]), lambda d, one: sum(d), set_first),
    "an array.array": (lambda: array.array("i", [2]), lambda a, one: max(a), set_first),
    "a bytearray": (lambda: bytearray([2]), lambda a, one: [*a][0], set_first),
    "a defaultdict": (
        lambda: collections.defaultdict(lambda: 2), lambda d, one: d[0] + d.get(1, 0), set_first
    ),
    "a dict's attribute": (lambda: type("D", (dict,), {"n": 2})(), lambda d, one: d.n, grow),
    "an int's attribute": (lambda: type("I", (int,), {"n": 2})(), lambda i, one: i.n, grow),
    "a mapping's items": (
        lambda: collections.ChainMap({"n": 2}), lambda m, one: (lambda n: n)(**m), lambda m: m.update(n=3)
    ),
    "len": (Box, lambda b, one: len(b), grow),
    "range": (Box, lambda b, one: len(range(b)), grow),
    "an index": (Box, lambda b, one: (0, 1, 2, 3)[b], grow),
    "an index in tw": (Box, lambda b, one: tw.cdiv(b, 1), grow),
    "float": (Box, lambda b, one: math.fabs(b), grow),
    "iteration": (Box, lambda b, one: sum(1 for _ in b), grow),
    "in": (Box, lambda b, one: 3 if 3 in b else 2, grow),
    "truth": (Box, lambda b, one: 3 if b else 2, grow),
    "a comprehension's test": (Box, lambda b, one: 2 + len([0 for _ in (0,) if b]), grow),
    "an f-string": (Box, lambda b, one: len(f"{b}"), grow),
    "a unary operator": (Box, lambda b, one: -b, grow),
    "an operator on a constant": (Box, lambda b, one: b * 1, grow),
    "an operator on a tile": (Box, lambda b, one: b * one, grow),
    "an operator that only Python can run": (Box, lambda b, one: b + (one - 1), grow),
    "a property that makes objects": (Box, lambda b, one: b.fresh.n, grow),
    "a Fraction's sum": (lambda: [Fraction(1)], lambda f, one: float(f[0] + 1), lambda f: f.insert(0, Fraction(2))),
    "a key function": (lambda: lambda x: abs(x - STATE.n), lambda key, one: min((2, 3), key=key), grow_state),
    "a sort's key": (lambda: lambda x: abs(x - STATE.n), lambda key, one: sorted((2, 3), key=key)[0], grow_state),
    "a named tuple's operator": (lambda: Dual, lambda kind, one: (kind(0) + kind(one)).value, grow_state),
    "a named tuple's property": (lambda: Dual, lambda kind, one: kind(one).scaled, grow_state),
}  # fmt: skip
TRACED_AGAIN = {"an operator that only Python can run", "a property that makes objects"}


@pytest.fixture
def traces(monkeypatch):
    """Each run of the frontend."""
    runs, build = [], driver.build_program
    monkeypatch.setattr(driver, "build_program", lambda request: runs.append(request) or build(request))
    return runs


@pytest.mark.parametrize("name", READINGS)
def test_a_change_is_noticed(real_device, monkeypatch, traces, name):
    monkeypatch.setattr(STATE, "n", 2)
    make, read, change = READINGS[name]
    put = kernel_of(read, thing := make())
    assert [result_of(put, 1), result_of(put, 1)] == [2, 2]
    before = len(traces)
    assert result_of(put, 1) == 2
    assert (len(traces) > before) == (name in TRACED_AGAIN)
    change(thing)
    assert result_of(put, 1) == 3


def test_explain_says_what_makes_a_launch_trace_again(nvrtc):
    def explain(name):
        make, read, _ = READINGS[name]
        return kernel_of(read, make()).explain(tw.zeros(1).partition(1), 1)

    assert "trace the kernel again" not in explain("an operator on a tile")
    assert "b + (one - 1)" in explain("an operator that only Python can run").partition("trace the kernel again")[2]


def test_a_modules_attribute_and_a_builtin_change(cpu, monkeypatch):
    monkeypatch.setattr(builtins, "injected", 1, raising=False)
    put = kernel_of(lambda _, one: math.floor(math.e) * injected, None)  # noqa: F821
    assert result_of(put, 1) == 2
    monkeypatch.setattr(math, "e", 3.0)
    assert result_of(put, 1) == 3
    monkeypatch.setattr(builtins, "injected", 2)
    assert result_of(put, 1) == 6


def test_what_changes_at_each_reading_still_compiles(cpu):
    class Clock:
        ticks = 0

        def __float__(self):
            self.ticks += 1
            return float(self.ticks)

    put = kernel_of(lambda clock, one: float(clock), Clock())
    assert result_of(put, 1) < result_of(put, 1)
    once = kernel_of(lambda items, one: sum(items), iter([1, 2]))
    assert [result_of(once, 1), result_of(once, 1)] == [3, 3]


def test_an_enum_and_an_abstract_class_cost_no_tracing(cpu, traces):
    Mode = enum.IntEnum("Mode", "A B")
    put = kernel_of(lambda mode, one: one * mode + (mode == Mode.B) + isinstance(one, collections.abc.Mapping), Mode.B)
    assert [result_of(put, 1), result_of(put, 1)] == [3, 3]
    assert len(traces) == 1


@tw.kernel
def apply(out: tw.Out, fn: tw.Const, read: tw.Const):
    out.store(read(fn))


def test_functions_from_one_factory_differ_by_their_attributes(real_device, traces):
    def factory(neutral, name="f"):
        def f():
            return 0

        f.neutral, f.__name__ = neutral, name
        return f

    assert [result_of(apply, factory(n), lambda f: f.neutral) for n in (2, 3, 2, 3)] == [2, 3, 2, 3]
    assert len(traces) == 2
    assert [result_of(apply, factory(0, name), lambda f: len(f.__name__)) for name in ("ab", "abc")] == [2, 3]


@pytest.mark.parametrize("kind", ["is", "dict", "in", "partial"])
def test_functions_from_one_factory_differ_by_identity(cpu, kind):
    factories = {
        "is": lambda: lambda: 0,
        "dict": lambda: lambda: 1,
        "in": lambda: lambda: 2,
        "partial": lambda: functools.partial(max, 1),
    }
    first, second = factories[kind](), factories[kind]()
    readers = {"dict": lambda f: {first: 2, second: 3}[f], "in": lambda f: 2 if f in (first,) else 3}
    read = readers.get(kind, lambda f: 2 if f is first else 3)
    assert [result_of(apply, f, read) for f in (first, second, first)] == [2, 3, 2]


def test_a_vector_is_a_const_argument(device):
    assert [result_of(apply, Vector(1, y), lambda v: v.y) for y in (2, 3)] == [2, 3]
    with pytest.raises(TypeError, match="tw.Const"):
        result_of(apply, np.ones(2, np.float32), lambda v: v[0])
