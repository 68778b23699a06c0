"""Gradients through branches and loops."""

import numpy as np
import pytest
from differences import Cut, check_gradients, floats

import tilewright as tw
from tilewright.transforms.gradients import tapes


@tw.kernel
def looping(y: tw.Out, x: tw.In, w: tw.In, counts: tw.In, body: tw.Const):
    y.store(body(x[y.index[0]].tiles((1, 4)), w.load((0, 0), (1, 4)), counts[y.index[0]]))


def a_branch(rows, w, n):
    v = rows[0, 0]
    if n > 3:
        v = tw.sin(v) * w
    elif v.sum() > 0:
        v = v * rows[1, 0]
    return v * v


def returns(rows, w, n):
    if n == 0:
        return w * w
    v = rows[0, 0]
    if n > 3:
        if v.sum() > 0:
            return v * w
        v = tw.exp(v)
    return v * rows[1, 0]


def a_sum(rows, w, n):
    total, scale = w, 1
    for i in range(n):
        scale = scale * 3 % 5
        if i == 2:
            continue
        total -= tw.tanh(rows[i, 0] * w) * scale
    return total * total


def a_recurrence(rows, w, n):
    h, other = w * 0, w
    for i in range(n):
        h, other = tw.tanh(h * w + rows[i, 0]) + other, h
    return h


def steps(rows, w, n):
    h = w
    for i in range(n - 1, -1, -2):
        h = tw.sin(h) * rows[i, 0]
    for i in range(1, 7, n + 1):
        h = tw.cos(h) + rows[i, 0]
    return h


def a_break(rows, w, n):
    h = w
    for i in range(7):
        h = tw.tanh(h + rows[i, 0])
        if i >= n:
            break
        h = h * w
    else:
        h = h * h
    return h


def nested(rows, w, n):
    h = w
    for i in range(n):
        inner = rows[i, 0]
        for j in range(i):
            if j == 3:
                return inner * h
            inner = tw.sin(inner * h) + rows[j, 0]
        h = h * 0.5 + inner
    return h


def a_running_maximum(rows, w, n):
    top, total = w, w * 0
    for i in range(n):
        new = tw.maximum(top, rows[i, 0])
        top, total = new, total * tw.exp(top - new) + tw.exp(rows[i, 0] - new)
    return top + total


BODIES = [a_branch, returns, a_sum, a_recurrence, steps, a_break, nested, a_running_maximum]
COUNTS = np.array([0, 1, 4, 7, 5, 3])


def check(body):
    return check_gradients(looping, Cut(np.zeros((6, 4)), (1, 4)), floats(6, 7, 4), floats(1, 4), COUNTS, body)


@pytest.mark.parametrize("body", BODIES)
def test_control(device, body):
    assert all(gradient.any() for gradient in check(body).values())


@pytest.mark.parametrize("body", [a_recurrence, steps, nested])
def test_a_tape_with_too_few_slots_replays(device, monkeypatch, body):
    monkeypatch.setattr(tapes, "_FACTOR", 0)
    monkeypatch.setattr(tapes, "_LEAST_BYTES", 0)
    check(lambda *args: body(*args))  # a new function, so that no plan is reused


def test_a_break_spares_the_iterations_after_it(real_device):
    def converging(rows, w, n):
        h = rows[0, 0]
        for i in range(10**9):
            if i > n:
                break
            h = tw.sin(h) * w
        return h

    check(converging)
