"""Rows that start anywhere move in aligned vectors, and touch nothing outside their view."""

import numpy as np
import pytest
from support import integers, launch_saying

import tilewright as tw

SHIFTED = "16-byte accesses, shifted in shared memory"


@tw.kernel
def shifted_sum(y: tw.Out, x: tw.In, w: tw.In, by: int):
    moved = x.load((y.offset[0], y.offset[1] + by), y.shape, fill=3)
    y.store(y.load() + moved + w.load(y.offset[1], y.shape[1]))


@pytest.mark.parametrize(
    ("dtype", "shape", "piece"),
    [
        (np.float16, (3, 1001), (1, 1001)),
        (np.float16, (2, 1001), (1, 2048)),
        (np.float16, (21, 67), (16, 80)),
        (np.int16, (7, 333), (3, 128)),
        (np.int8, (5, 1203), (2, 1024)),
        (np.int8, (9, 511), (1, 512)),
        (np.float32, (2, 1001), (1, 1024)),
    ],
    ids=str,
)
def test_loads_and_stores(device, dtype, shape, piece):
    xs, ys, ws = (integers(*sizes, dtype=dtype, seed=i) for i, sizes in enumerate([shape, shape, shape[1:]]))
    for by in (0, 5, -11, shape[1] - 2):
        whole = tw.tensor(np.pad(ys, ((1, 1), (3, 1)), constant_values=77))
        args = whole[1:-1, 3:-1].partition(piece), tw.tensor(xs), tw.tensor(ws), by
        launch_saying(shifted_sum.using(warps=1 if dtype is np.float32 else None), *args, says=[SHIFTED])
        del args
        moved = np.pad(xs, ((0, 0), (11, shape[1])), constant_values=3)[:, 11 + by :][:, : shape[1]]
        np.testing.assert_array_equal(whole.numpy(), np.pad(ys + moved + ws, ((1, 1), (3, 1)), constant_values=77))


def test_columns_that_are_contiguous_and_a_constant(device):
    @tw.kernel
    def centred(y: tw.Out, z: tw.Out, x: tw.In):
        tile = x.load_like(y, fill=-99)
        y.store(tile - tile.max(axis=0, keepdims=True))
        z.store(5)

    xs, y, z = integers(6, 301, dtype=np.float16), tw.zeros((6, 301), tw.float16), tw.zeros((6, 301), tw.float16)
    launch_saying(centred, y.T.partition((301, 4)), z.T.partition((301, 4)), tw.tensor(xs).T, says=[SHIFTED])
    assert (y.numpy() == xs - xs.max(axis=1, keepdims=True)).all() and (z.numpy() == 5).all()


def test_a_stencil_shifts_its_few_elements_in_registers(device):
    @tw.kernel
    def differences(y: tw.Out, x: tw.In):
        (i, j), shape = y.offset, y.shape
        y.store(x.load((i, j + 1), shape, fill=2) - x.load((i, j - 3), shape))

    xs, y = integers(20, 264, dtype=np.float16), tw.zeros((20, 264), tw.float16)
    launch_saying(differences, y.partition((16, 128)), tw.tensor(xs), says=["16-byte accesses, shifted in registers"])
    after, before = np.pad(xs, ((0, 0), (0, 1)), constant_values=2)[:, 1:], np.pad(xs, ((0, 0), (3, 0)))[:, :-3]
    np.testing.assert_array_equal(y.numpy(), after - before)


@tw.kernel
def incremented(y: tw.Out):
    y.store(y.load() + 1)


@pytest.mark.parametrize(("shape", "piece"), [((1, 1001), (4, 1002)), ((4093,), (4096,))], ids=str)
def test_a_lone_row_with_a_cut_vector_is_updated_in_place(device, shape, piece):
    ys = integers(*shape, dtype=np.float16)
    y = tw.tensor(ys)
    incremented(y.partition(piece))
    np.testing.assert_array_equal(y.numpy(), ys + 1)
