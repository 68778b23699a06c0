"""Each function here runs both as plain Python and inside a kernel, and must give the same answers."""

import functools
import math
from typing import NamedTuple

import numpy as np
import pytest

import tilewright as tw

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def branches(n):
    if n < 0:
        kind = -1
    elif n % 2 and n > 4 or n == 2:
        kind = 10
    else:
        kind = n
    return kind + (5 if 0 < n < 4 else 7) + (not n) + (n or 9) + (n and 3)


@program
def loops_with_break_continue_and_else(n):
    total = 0
    for i in range(n):
        if i == 2:
            continue
        for j in range(i, 0, -2):
            if j * i > 20:
                break
            total += j
        else:
            total += 100
        if total > 450:
            break
    return total


@program
def while_loops(n):
    steps, n = 0, abs(n) + 1
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    while True:
        last = steps * 2
        steps -= 4
        if steps < 0:
            break
    return steps + last


@program
def return_from_a_nested_loop(n):
    for i in range(10):
        for j in range(i):
            if i * j == n:
                return i * 100 + j
    return -1


@program
def carried_values_swap(n):
    a, b, pair = 0, 1, (1, 2)
    for _ in range(n):
        a, b, pair = b, a + b, pair[::-1]
    return a * 10 + pair[0]


@program
def a_carried_value_widens(n):
    total = 0
    for i in range(n):
        total += i / 2
    return int(total * 2)


@program
def the_loop_variable_outlives_its_loop(n):
    j = -5
    for i in range(3):
        square = i * i + n
    for j in range(n):
        j *= 2
    return i + j + square


@program
def run_time_steps(n):
    total = 0
    for i in range(-3, 20 * (n % 3 - 1), n % 5 - 2 or 7):
        total = total * 2 % 1000 + i
    for i in reversed(range(1, n, 2)):
        total = total * 3 % 1000 + i
    return total


@program
def ranges_at_the_end_of_int64(n):
    count = 0
    for _ in range(2**63 - 1 - abs(n), 2**63 - 1, 4):
        count += 1
    return count


@program
def constant_loops_unroll(n):
    table, total = (n, 3, n * n), 0
    for i in range(3):
        total += table[i] * (i + 1)
    for name, weight in zip("abc", table, strict=True):
        if weight == 4:
            break
        if weight < 0:
            continue
        total += len(name * 2) * weight
    size = 4
    while size > 1:
        size //= 2
        total += table[size]
    return total


class Point(NamedTuple):
    x: int
    y: int = 2

    def norm(self):
        return abs(self.x) + abs(self.y)


def power(base, exponent=2, *, start=1):
    return start if exponent == 0 else base * power(base, exponent - 1, start=start)


@program
def functions(n):
    def scaled(x, *more, by=3, **named):
        return (x + sum(more) + named["extra"]) * by + offset

    offset, double = n, lambda x: 2 * x
    first, *middle, last = [double(i + n) for i in range(5) if i != 1]
    cube = functools.partial(power, exponent=3)
    return scaled(first, *middle, extra=last) + cube(n, start=2) + Point(n).norm() + max(map(double, (n, 1, -n)))


@program
def builtins(n):
    q, r = divmod(n, 4)
    flags = any(n == k for k in (1, 2)) + 2 * all((n > 0, n < 6)) + 4 * (n in (3, 5)) + 8 * ((q, r) == (1, 1))
    rounded = math.floor(n / 2) + math.ceil(n / 4) + round(n / 2) + int(math.sqrt(n * n)) + int(float(n) * 1.5)
    return flags + rounded * 16 + min(n, 3, q) + (m := n**2) + m + math.prod((n, 2)) + {"a": n}["a"]


@program
def names_that_cpp_reserves(n):
    int_, template, größe, shared, given = n, 1, 2, 3, 4
    return int_ + template + größe + shared + given


@tw.kernel
def für_each(double: tw.Out, template: tw.In, größe: tw.Const):
    double.store(größe(template[double.index[0]]))


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_a_kernel_computes_what_python_does(device, function):
    inputs = list(range(-3, 13))
    out = tw.zeros(len(inputs), tw.int64)
    für_each(out.partition(1), tw.tensor(inputs), function)
    assert out.tolist() == [function(n) for n in inputs]


def test_tiles_are_carried_through_branches_and_loops(device):
    @tw.kernel
    def halve(out: tw.Out, bias: tw.In):
        tile, total = out.load(), 0
        while tile.max() > 4:
            tile = tile // 2 if tile.sum() % 2 else tile - 1
            total += tile
        out.store(total if bias is None else total + bias.load_like(out))

    values = np.random.default_rng(0).integers(0, 60, (3, 1024)) // [[1], [3], [30]]
    out = tw.tensor(values)
    halve(out.partition((1, 1024)), None)
    for row, result in zip(values, out.numpy(), strict=True):
        total = 0
        while row.max() > 4:
            row = row // 2 if row.sum() % 2 else row - 1
            total += row
        np.testing.assert_array_equal(result, total)


def test_print(device, capsys):
    @tw.kernel
    def show(out: tw.Out, s: float):
        (i,) = out.index
        print("block", i, out.load(), (i, "a"), f"{s * 2:.2f} {i > 0}")
        if i == 1:
            print('"done" %d {}', end="!\n")

    show(tw.tensor([1.5, 2, 3]).partition(2), 0.3)
    tw.synchronize()
    assert capsys.readouterr().out.splitlines() == [
        "block 0 [1.5 2. ] (0, 'a') 0.60 False",
        "block 1 [3. 0.] (1, 'a') 0.60 True",
        '"done" %d {}!',
    ]


def test_a_view_that_a_branch_or_a_loop_slices(device):
    @tw.kernel
    def shifted(y: tw.Out, x: tw.In, n: int):
        view = x
        if y.index[0]:
            view = x[1:]
        for _ in range(n):
            view = view[2:]
        y.store(view.load(0, 2))

    y = tw.zeros(4, tw.int64)
    shifted(y.partition(2), tw.arange(7), 2)
    assert y.tolist() == [4, 5, 5, 6]
