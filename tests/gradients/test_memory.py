"""Gradients through every kind of load and store."""

import numpy as np
import pytest
from differences import Cut, check_gradients, floats

import tilewright as tw


@tw.kernel
def reading(y: tw.Out, x: tw.In, w: tw.In, body: tw.Const):
    y.store(tw.sin(body(y, x, w)))


READS = {
    "like the piece": lambda y, x, w: x.load_like(y) * w.load_like(y),
    "with a halo": lambda y, x, w: x.load((y.offset[0] - 1, y.offset[1] + 2), (4, 4)) * x.load_like(y),
    "twice with two fills": lambda y, x, w: x.load_like(y, fill=1) * x.load_like(y, fill=2),
    "with a fill that varies": lambda y, x, w: x.load((y.offset[0] + 3, -2), (4, 4), fill=w[1] * 2),
    "through a stepped view": lambda y, x, w: x[::-2, 1::2].T.load(y.offset, (4, 4)),
    "through an indexed view": lambda y, x, w: x[y.index[0] + 1][None].tiles((1, 4))[0, y.index[1]] * w[y.index[0]],
    "by a gather that repeats": lambda y, x, w: x[(tw.arange(4) // 2 + y.index[0])[:, None], tw.arange(4) % 3],
    "by a masked gather": lambda y, x, w: w.gather(tw.arange(4) * 3, mask=tw.arange(4) < 2, fill=x[0, y.index[1]]),
}


@pytest.mark.parametrize("name", READS)
def test_a_load(device, name):
    assert check_gradients(reading, Cut(np.zeros((10, 7)), (4, 4)), floats(10, 7), floats(7), READS[name])["x"].any()


@tw.kernel
def writing(y: tw.Out, x: tw.In, body: tw.Const):
    body(y, x.load((y.offset[0], 0), (4, 8)))


def masked(y, v):
    y.store(v * v, mask=v > 0)


def in_parts(y, v):
    y.store(tw.exp(v[:, :2]), offset=(0, 0))
    y.store(v[:2, :4] * v[2:, 4:], offset=(1, 3))


def overwriting(y, v):
    y.store(v * v)
    y[1:, ::2].store(tw.sin(v[:2, :4]), offset=(0, 0))
    y[0, 0] = v[3, 3]


def in_place(y, v):
    y.store(tw.tanh(y.load(fill=1)) * v)


def reading_back(y, v):
    y.store(tw.exp(v))
    y.store(y.load() * y.load((1, 1), (4, 8), fill=v[0, 0]))


def row_by_row(y, v):
    rows = y.tiles((1, 8))
    for i in range(1, y.extent[0]):
        rows[i, 0] = tw.sin(rows[i - 1, 0]) * v[i] + rows[i, 0]


def again_and_again(y, v):
    for i in range(3):
        for _ in range(i + y.index[0]):
            y.store(tw.cos(y.load()) * v)


def gathering_back(y, v):
    y.store(v * y.load())
    y.store(tw.sin(y.gather((0, tw.arange(8) // 3))) * v)


WRITES = [masked, in_parts, overwriting, in_place, reading_back, row_by_row, again_and_again, gathering_back]


@pytest.mark.parametrize("wrt", [("x",), ("y", "x")])
@pytest.mark.parametrize("body", WRITES)
def test_a_store(device, body, wrt):
    assert check_gradients(writing, Cut(floats(10, 7, seed=1), (4, 8)), floats(10, 8), body, wrt=wrt)["x"].any()


@pytest.mark.parametrize("wrt", [("x",), ("y", "x")])
@pytest.mark.parametrize("listing", [{"rows": [7, 2, -1, 0, 9, 4]}, {"splits": [0, 3, 3, 10]}], ids=["rows", "splits"])
@pytest.mark.parametrize("body", [masked, in_place, reading_back])
def test_listed_pieces(real_device, body, listing, wrt):
    check_gradients(writing, Cut(floats(10, 7, seed=1), (4, 8), **listing), floats(10, 8), body, wrt=wrt)


def test_one_chosen_row(device):
    check_gradients(writing, Cut(floats(5, 8), (1, 8), rows=[3, -1, 0]), floats(5, 8), one_row, wrt=("y", "x"))


def one_row(y, v):
    y.store(y.load() * v[:1])


@tw.kernel
def with_statistics(y: tw.Out, top: tw.Out, place: tw.Out, x: tw.In, unused: tw.In, scale: float):
    row = x.load_like(y, fill=-np.inf) * scale
    y.store(tw.exp(row - row.max()))
    top.store(row.max())
    place.store(row.argmax())


def test_several_outputs(device):
    outputs = Cut(np.zeros((3, 6)), (1, 8)), Cut(np.zeros(3), 1), Cut(np.zeros(3, np.int64), 1)
    assert not check_gradients(with_statistics, *outputs, floats(3, 6), floats(2), 0.3)["unused"].any()


def test_no_blocks_and_no_axes(device):
    @tw.kernel
    def scaled(y: tw.Out, x: tw.In, scale: tw.In):
        y.store(x.load_like(y) * scale[()])

    assert check_gradients(scaled, Cut(np.zeros(0), 4), floats(0), np.array(2.0))["scale"] == 0
    check_gradients(scaled, Cut(np.zeros(()), ()), np.array(3.0), np.array(2.0), wrt=("x", "scale", "y"))
