"""A struct's methods are inlined like helpers, and what one assigns to `self` is never lost."""

import functools
import operator

import numpy as np
import pytest
from support import on_threads

import tilewright as tw
from tilewright.types import struct, vector

float2 = vector(tw.float32, 2)


@struct
class Dual:
    """A number and its derivative."""

    value: tw.float32
    slope: tw.float32

    @classmethod
    def variable(cls, x):
        return cls(x, 1)

    @staticmethod
    def of(x):
        return x if isinstance(x, Dual) else Dual(x, 0)

    @property
    def size(self):  # a tile has one too
        return abs(self.value)

    def squared(self, times=1):
        return self * self * times

    def __add__(self, other):
        other = self.of(other)
        return Dual(self.value + other.value, self.slope + other.slope)

    def __mul__(self, other):
        if not isinstance(other, Dual):
            return NotImplemented if other is None else Dual(self.value * other, self.slope * other)
        return Dual(self.value * other.value, self.value * other.slope + self.slope * other.value)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self):
        return self * -1

    def __abs__(self):
        return tw.where(self < 0, -self, self)

    def __lt__(self, other):
        return self.value < Dual.of(other).value

    def __eq__(self, other):
        return self.value == other.value

    def __bool__(self):
        return self.value != 0

    def __call__(self, step):
        return self.value + self.slope * step


THREE = Dual.variable(3)


def formula(x):
    d = Dual.variable(x)
    d += 1
    return sum([2 * d.squared(times=3), abs(d), -THREE]) + d.size + d(2) + (d != THREE) + (d < 1)


def expected_of(x):
    d = x + 1
    return np.stack([6 * d**2 + 2 * abs(d) - 3 + d + 2 + (d != 3) + (d < 1), 12 * d + np.where(d < 0, -1, 1) - 1], 1)


def test_methods_properties_and_operators(device):
    @tw.kernel
    def on_a_tile(y: tw.Out, x: tw.In):
        y.store(formula(x.load_like(y)))

    x, y = np.arange(-4, 4, dtype=np.float32), tw.zeros(8, Dual)
    on_a_tile(y.partition(8), tw.tensor(x))
    np.testing.assert_array_equal(y.tolist(), expected_of(x))
    np.testing.assert_array_equal(on_threads(lambda t, a: formula(a[t]), 8, x, Dual).tolist(), expected_of(x))


def test_methods_as_values_and_conditions(cpu):
    def use(t):
        d = Dual(t, 2)
        at, total = d.squared, tw.coop.reduce(tw.this_block(), d, operator.add)
        return sum(map(d, (0, 1))) + at().slope + Dual.squared(total).value + (100 if d else 0)

    assert on_threads(use, 2, dtype=tw.float32).tolist() == [2 + 0 + 1, 4 + 4 + 1 + 100]


@struct
class Counter:
    count: tw.int64

    def next(self, step=1):
        if step == 0:
            return -1
        self.count += step
        return self.count

    def peek(self):
        total = 0
        for _ in range(self.count):
            total += self.twice
        return total

    @property
    def twice(self):
        return 2 * self.count

    @twice.setter
    def twice(self, value):
        self.count = value // 2

    def __iadd__(self, step):
        self.count += step
        return self

    def __call__(self):
        return self.next()


@struct
class Walker:
    position: float2
    steps: Counter
    total: tw.int64

    def advance(self, by):
        self.position += by
        self.total += self.steps.next()

    def __getitem__(self, axis):
        return self.position[axis]

    def __setitem__(self, axis, value):
        self.position[axis] = value

    def __len__(self):
        return 2

    def __contains__(self, x):
        return self[0] <= x < self[1]


ZERO = Counter(0)


def in_loops(t):
    c = ZERO
    for i in range(t):
        while c.next(i + 1) % 4:
            pass
    return c.count


def in_branches(t):
    c = Counter(10)
    first = c.next(t) if t != 2 else 0
    _ = t > 2 and c() > 0
    return 100 * first + c.count


def in_arguments(t):
    c = Counter(t)
    c.next(c.next())
    c += c.next()
    c.twice += 2
    return c.count


def in_fields_and_memory(t):
    walkers = tw.local(2, Walker)
    for _ in range(t):
        walkers[1].advance(float2(1, 2))
    walkers[1].total += walkers[1].steps()
    walkers[1][t % len(walkers[0])] += 10
    w = walkers[1]
    return 1000 * w.total + 100 * w.steps.count + int(w[0]) + 50 * (1 in w)


def returned(c):
    return c.next(), c


def through_a_helper(t):
    c = Counter(t)
    first, c = returned(c)
    copy = c
    copy.next(5)
    return 10 * first + c.count


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (in_loops, [0, 4, 8, 20]),
        (in_branches, [-90, 1111, 10, 1314]),
        (in_arguments, [7, 11, 15, 19]),
        (in_fields_and_memory, [1110, 3251, 6312, 10403]),
        (through_a_helper, [11, 22, 33, 44]),
    ],
)
def test_a_method_changes_the_place_that_it_is_called_on(device, function, expected):
    assert on_threads(function, 4).tolist() == expected


def test_methods_change_tiles_and_pieces(device):
    @tw.kernel
    def walk(y: tw.Out, n: int):
        walkers = y.load()
        for _ in range(n):
            walkers.advance(1.5)
        y.store(walkers)
        y[0].advance(1)

    y = tw.zeros(3, Walker)
    walk(y.partition(4), 2)
    assert y.tolist() == [([4, 4], (3,), 6), ([3, 3], (2,), 3), ([3, 3], (2,), 3)]


def test_a_method_that_changes_nothing_writes_nothing(cpu):
    counters = np.array([(2,), (3,)], Counter.numpy)
    assert on_threads(lambda t, a: a[t].peek() + a[0].peek(), 2, counters).tolist() == [16, 26]


def passing_on(function):
    return lambda self: function(self)


@struct
class Careless:
    x: tw.int64

    def bump(self):
        self.x += 1
        return self.x

    @passing_on
    def decorated(self):
        self.x += 1

    @property
    def ticket(self):
        return self.bump()

    def replace(self):
        self = Careless(0)  # noqa: F841

    def fill(self, other):
        other.x = self.x

    def __add__(self, other):
        self.x += other
        return self


def assigns_a_property(t, a):
    a[t].ticket = 1


def in_a_comprehension(t, a):
    c = a[t]
    return [c.bump() for _ in range(2)]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda t, a: a[t].bump(), "read-only"),
        (lambda t, a: Careless(t).bump(), r"`Careless\(t\)` cannot be changed here"),
        (lambda t, a: (a[t],)[0].bump(), "a kernel cannot change"),
        (in_a_comprehension, "`c` cannot be changed here"),
        (lambda t, a: Careless.bump(a[t]), "`bump` changes `self`, and here the change would be lost"),
        (lambda t, a: functools.partial(a[t].bump)(), "`bump` changes `self`"),
        (lambda t, a: a[t].decorated(), "`decorated` changes `self`"),
        (lambda t, a: a[t].ticket, "`ticket` changes `self`"),
        (lambda t, a: a[t] + 1, r"`__add__` changes `self`(.|\n)*copy = self"),
        (lambda t, a: a[t].replace(), "cannot assign to `self` itself"),
        (lambda t, a: a[t].fill(a[0]), r"`other` is a copy(.|\n)*Return `other`"),
        (lambda t, a: (lambda c: c.bump())(a[t]), "`c` is a copy"),
        (assigns_a_property, "no field `ticket` to assign"),
        (lambda t, a: a[t] - 1, "no arithmetic on Careless.*such as __add__"),
        (lambda t, a: THREE * None, "expected a tile or a number|unsupported operand"),
        (lambda t, a: a[t].absent(), "has no attribute `absent`"),
    ],
)
def test_a_change_that_would_be_lost_is_refused(cpu, function, words):
    with pytest.raises(tw.CompileError, match=words):
        on_threads(function, 2, np.zeros(2, Careless.numpy))


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"x": lambda self: 0}, "has `x`"),
        ({"LIMIT": 3}, "has `LIMIT`"),
        ({"size": staticmethod(len)}, "needs another name"),
        ({"__init__": lambda self: None, "get": lambda self: 0}, "`__init__` would never run"),
    ],
)
def test_what_a_class_cannot_hold(members, words):
    with pytest.raises(TypeError, match=words):
        struct(type("Bad", (), {"__annotations__": {"x": tw.int32}, **members}))


class TestChanges:
    @pytest.fixture
    def artifact_cache(self):
        """The disk cache is in use."""

    def test_a_changed_method_compiles_again(self, device):
        scale = 2

        class Plain:
            x: tw.int64

            def get(self, offset=0):
                return self.x * scale + offset

        point = struct(Plain)

        @tw.thread_kernel(threads=1)
        def read(y: tw.Out, p: point):
            y[0] = p.get()

        def launch():
            read((y := tw.zeros(1, tw.int64)).partition(1), point(5))
            return y.item()

        assert launch() == launch() == 10
        scale = 3
        assert launch() == 15
        point.get.__defaults__ = (1,)
        assert launch() == 16
        Plain.get = lambda self: -self.x
        assert launch() == -5
