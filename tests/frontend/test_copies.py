"""Structs and vectors are values. A change that Python would make to the original is refused, or gets a warning."""

import numpy as np
import pytest
from support import on_threads

import tilewright as tw
from tilewright.types import struct, vector

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
int2 = vector(tw.int64, 2)


@struct
class Counter:
    n: tw.int64

    @classmethod
    def of(cls, x):
        return x if isinstance(x, Counter) else cls(x)

    def next(self):
        self.n += 1
        return self.n

    def doubled(self):
        self.n *= 2
        return self

    def through_an_alias(self):
        alias = self
        alias.next()

    def __iadd__(self, step):
        self.n += step
        return self

    def __sub__(self, step):
        return Counter(self.n - step)


def run(function):
    """Give `function` a counter at 3, a local array of two at 3 and 5, and a vector (3, 5), all at run time."""

    def body(t, x):
        counters = tw.local(2, Counter)
        counters[0], counters[1] = Counter(x[0]), Counter(x[1])
        return function(Counter(x[0]), counters, int2(x[0], x[1]))

    return on_threads(body, 1, np.array([3, 5])).item()


def on_a_loop_s_item(c, a, v):
    for item in (a[0], a[1]):
        item.next()
    return 0


def on_an_item_that_is_read(c, a, v):
    total = 0
    for item in a:
        item += 1
        total += item.n
    return total


def in_place(c, a, v):
    c += 5
    return 0


def before_an_assignment(c, a, v):
    c.next()
    if c.n > 100:
        c = Counter(0)
    return 0


def after_an_assignment_on_one_path(c, a, v):
    if c.n > 100:
        c = Counter(0)
    return c.next()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (on_a_loop_s_item, r"`item` is a copy of the loop's item(.|\n)*Loop over the indices"),
        (on_an_item_that_is_read, "`item` is a copy of the loop's item"),
        (lambda c, a, v: sum([item.next() for item in a]), "`item` is a copy of the loop's item"),
        (in_place, r"`c` is a copy of the caller's value(.|\n)*Return `c`"),
        (before_an_assignment, "`c` is a copy of the caller's value"),
        (after_an_assignment_on_one_path, "`c` is a copy of the caller's value"),
        (lambda c, a, v: Counter.of(a[0]).next(), r"`Counter.of\(a\[0\]\)` cannot be changed here"),
    ],
)
def test_a_method_s_lost_change_is_refused(cpu, function, words):
    with pytest.raises(tw.CompileError, match=words):
        run(function)


def sets_a_field(c, a, v):
    if c.n > 0:
        c.n = 9
        return 3
    return c.n


def fills_a_vector(c, a, v):
    for i in range(2):
        v[i] += 1
    return 3


def adds_to_a_vector(c, a, v):
    v += 1
    return 3


def sets_each_element(c, a, v):
    for i in range(c.n - 1):
        element = a[i]
        element.n = element.n + 1
    return a[0].n


def draws_from_an_element(c, a, v):
    element = a[0]
    return element.next() - 4 + a[0].n


def sets_each_item(c, a, v):
    for item in a:
        item.n = 0
    return a[0].n


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (sets_a_field, "`c` is a copy of the caller's value, and nothing reads this change to it. Return `c`"),
        (fills_a_vector, "Return `v`"),
        (adds_to_a_vector, "Return `v`"),
        (sets_each_element, r"Store it back with `a\[i\] = element`"),
        (draws_from_an_element, r"`element` is a copy of `a\[0\]`"),
        (sets_each_item, "`item` is a copy of the loop's item"),
        (lambda c, a, v: a[0].through_an_alias() or a[0].n, "Change `self` itself"),
    ],
)
def test_a_change_that_nothing_reads_gets_a_warning(cpu, function, words):
    with pytest.warns(UserWarning, match=words) as caught:
        assert run(function) == 3
    assert {warning.filename for warning in caught} == {__file__}


def stores_items_back(c, a, v):
    for i, item in enumerate(a):
        item.next()
        a[i] = item
    return a[0].n + a[1].n


def replaces_its_argument(c, a, v):
    if c.n > 100:
        c = Counter(0)
    else:
        c -= 1
    return c.next()


def changes_a_copy(c, a, v):
    copy = c
    return copy.next() + c.n


def reads_in_the_next_trip(c, a, v):
    total = 0
    while total < 10:
        total += v.x
        v.x += 1
    return total


def reads_after_a_break(c, a, v):
    for i in range(c.n):
        if i == 1:
            v.y = 7
            break
        v = int2(0, 0)
    return v.y


def reads_in_a_closure(c, a, v):
    def get():
        return c.n

    c.n = 8
    return get()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (stores_items_back, 10),
        (replaces_its_argument, 3),
        (changes_a_copy, 7),
        (reads_in_the_next_trip, 12),
        (reads_after_a_break, 7),
        (reads_in_a_closure, 8),
        (lambda c, a, v: Counter(v.y).doubled().next(), 11),
        (lambda c, a, v: Counter.of(v.x).next() + (c - 1).next() + c.n, 10),
    ],
)
def test_a_change_that_is_not_lost_passes_quietly(cpu, function, expected):
    assert run(function) == expected
