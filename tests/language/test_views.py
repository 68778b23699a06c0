import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernels import add, matmul
from support import integers

import tilewright as tw


@tw.kernel
def copy(out: tw.Out, x: tw.In):
    out.store(x.load_like(out))


def copied(view, piece):
    out = tw.zeros(view.shape, view.dtype)
    copy(out.partition(piece), view)
    return out.numpy()


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[:, 3:30], lambda x: x[::-1, ::-1], lambda x: x[1::2, ::3], lambda x: x[:, 4:36]],
)
def test_a_copy_reads_any_view(device, view):
    values = integers(50, 40, high=1000)
    np.testing.assert_array_equal(copied(view(tw.tensor(values)), (16, 32)), view(values))


def test_a_copy_reads_one_element_broadcast(device):
    assert copied(tw.tensor([7.0]).broadcast_to(512), 128).tolist() == [7] * 512


@given(st.sampled_from([np.uint8, np.float16, np.int32, np.float64, bool]), st.data())
def test_a_copy_between_any_two_views_touches_nothing_else(device, dtype, data):
    shape = data.draw(st.tuples(st.integers(1, 20), st.integers(1, 70)))

    def draw_view():
        starts = [data.draw(st.sampled_from([0, 0, 1, 4, 16])) for _ in shape]
        steps = [data.draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
        flip, width = data.draw(st.booleans()), data.draw(st.sampled_from([160, 164, 161]))

        def view(x):
            x = (x.T if flip else x)[starts[0] :, starts[1] :]
            return x[:: steps[0], :: steps[1]][: shape[0], : shape[1]]

        return integers(width, width, dtype=dtype, low=0, high=100, seed=sum(starts)), view

    (source, read), (target, write) = draw_view(), draw_view()
    out, piece = tw.tensor(target), tuple(data.draw(st.sampled_from([1, 4, 32, 64])) for _ in shape)
    piece = piece if shape[0] * shape[1] < 40 * piece[0] * piece[1] else (32, 64)
    copy(write(out).partition(piece), read(tw.tensor(source)))
    write(target)[...] = read(source)
    np.testing.assert_array_equal(out.numpy(), target)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_alignment_is_not_remembered_from_an_earlier_launch(device, order):
    @tw.kernel
    def increment(x: tw.Out):
        x.store(x.load() + 1)

    x = tw.zeros(4097)
    for start in order:
        increment(x[start : start + 4096].partition(1024))
    assert x.tolist() == [1, *[2] * 4095, 1]


def test_a_tile_follows_the_tensors_strides(device):
    @tw.kernel
    def corner(out: tw.Out, x: tw.In):
        out.store(x.tiles((2, 2))[0, 0])

    out = tw.zeros((2, 2), tw.int64)
    corner(out.partition((2, 2)), tw.arange(16).reshape(4, 4))
    assert out.tolist() == [[0, 1], [4, 5]]


def test_empty_tensors_are_a_no_op(every_target):
    add(tw.zeros(0).partition(256), tw.zeros(0), tw.zeros(0))
    for dtype in (tw.float32, tw.bfloat16):
        c = tw.ones((100, 72), dtype)
        matmul(c.partition((64, 64)), tw.zeros((100, 0), dtype), tw.zeros((0, 72), dtype))
        assert not c.numpy().any()


def test_no_tile_spills_into_the_next_piece(device):
    @tw.kernel
    def mark(out: tw.Out):
        tiles = out.tiles(16)
        for t in range(tiles.count[0]):
            if out.index[0] != 1:
                tiles[t] = out.index[0] + 1 + tiles[t]

    out = tw.zeros(170, tw.int64)
    mark(out.partition(50))
    assert out.tolist() == [1] * 50 + [0] * 50 + [3] * 50 + [4] * 20


@pytest.mark.parametrize("shift", [-40, -3, -1, 0, 4, 16, 99, 2**32, -(2**63), 2**63 - 1])
def test_a_load_at_any_offset_fills_what_lies_outside(device, shift):
    @tw.kernel
    def shifted(out: tw.Out, x: tw.In, shift: int):
        out.store(x[8:40].load(shift, 64, fill=-1))

    out = tw.zeros(64, tw.int32)
    shifted(out.partition(64), tw.arange(48, dtype=tw.int32), shift)
    assert out.tolist() == [i + shift + 8 if 0 <= i + shift < 32 else -1 for i in range(64)]


def test_a_store_at_an_offset_stays_in_its_piece(device):
    @tw.kernel
    def stripe(out: tw.Out):
        out.store(tw.full((2, 4), 1.0), offset=(-1, 2))
        out.store(tw.arange(4) + 5, offset=(2, -2), mask=tw.arange(4) != 2)

    out = tw.zeros((6, 7))
    stripe(out.partition((3, 4)))
    assert out.tolist() == [[0, 0, 1, 1, 0, 0, 1], [0] * 7, [0, 8, 0, 0, 0, 8, 0]] * 2


@pytest.mark.parametrize("shape", [(), (1,), (20,), (6, 1), (1, 20), (1, 1)])
def test_load_like_broadcasts_and_fills_past_the_edge(device, shape):
    @tw.kernel
    def total(out: tw.Out, x: tw.In):
        tile = x.load_like(out)
        out.store(tile + 1000 * tile.sum())

    values, out = integers(*shape), tw.zeros((6, 20), tw.int32)
    total(out.partition((8, 32)), tw.tensor(values))
    whole = np.broadcast_to(values, (6, 20))
    np.testing.assert_array_equal(out.numpy(), whole + 1000 * whole.sum())


def test_views_inside_a_kernel(device):
    @tw.kernel
    def pick(out: tw.Out, x: tw.In, j: int):
        out[0, :] = x[1, :, j].load(0, 4)
        out[1, :] = x.T[j, 2:, 0].load(0, 4, fill=-1)
        out[2, :] = x[1, 0, ::-2].load(0, 4, fill=-1)
        out[3, :] = x[0, 1, j : j + 4].load()
        out[4, 1] = x.permute(2, 0, 1)[j, 1, 3] + len(x[0, 1:j])
        out[5:6] = (x[0] if j > 1 else x[1])[None, 0].load((0, 0), (1, 4))

    x, out = np.arange(60).reshape(2, 5, 6), tw.zeros((6, 4), tw.int64)
    pick(out.partition((8, 4)), tw.tensor(x), 2)
    expected = [
        x[1, :4, 2],
        [*x[0, 2:, 2], -1],
        [*x[1, 0, ::-2], -1],
        x[0, 1, 2:],
        [0, x[1, 3, 2] + 1, 0, 0],
        x[0, 0, :4],
    ]
    np.testing.assert_array_equal(out.numpy(), expected)


@pytest.mark.parametrize(
    "key",
    [
        lambda i: (i, 1, 2),
        lambda i: (i, slice(0, 2), slice(2, 6)),
        lambda i: (slice(0, 4), i, 3),
        lambda i: (i, slice(0, 2), i),
        lambda i: (i[:, None], i[None, :], slice(0, 8, 2)),
        lambda i: (slice(1, 3), slice(0, 4), i),
    ],
)
def test_gather_follows_numpy(device, key):
    @tw.kernel
    def gather(out: tw.Out, x: tw.In, index: tw.In):
        out.store(x.gather(key(index.load(0, 8))))

    x, index = integers(5, 6, 7, high=1000), np.int16([4, 0, 0, 3, 1, 2, 4, 1])
    out = tw.zeros(x[key(index)].shape, tw.int32)
    gather(out.partition(out.shape), tw.tensor(x), tw.tensor(index))
    np.testing.assert_array_equal(out.numpy(), x[key(index)])


def test_masked_off_indices_are_neither_checked_nor_read(device):
    @tw.kernel
    def gather(out: tw.Out, x: tw.In, index: tw.In):
        i = index.load_like(out, fill=-5)
        out.store(x.gather(i, mask=out.valid & (i < 100), fill=-1))

    out = tw.zeros(3)
    gather(out.partition(4), tw.tensor([10.0, 11.0]), tw.tensor([1, 2**40, 0]))
    assert out.tolist() == [11, -1, 10]


def test_a_blocks_own_accesses_happen_in_program_order(device):
    @tw.kernel
    def shuffle(x: tw.Out, rounds: int):
        for _ in range(rounds):
            x.store(x.load(1, 1024) + x[0])
        x[1023] = x[5]
        x.store(x[::-1].load(0, 1024) * 2)

    values = integers(2, 1024)
    x = tw.tensor(values.reshape(-1))
    shuffle(x.partition(1024), 2)
    for _ in range(2):
        values = np.pad(values[:, 1:], ((0, 0), (0, 1))) + values[:, :1]
    values[:, 1023] = values[:, 5]
    np.testing.assert_array_equal(x.numpy(), values[:, ::-1].reshape(-1) * 2)


def test_a_piece_knows_where_it_is(device):
    @tw.kernel
    def describe(out: tw.Out, total: tw.Out):
        facts = (*out.index, *out.offset, *out.extent, *out.shape, *tw.grid_shape(), *tw.block_index())
        for i, fact in enumerate(facts):
            out[0, i] = fact
        total[0] = out.extent[0]

    out, total = tw.zeros((5, 12), tw.int64), tw.zeros(2, tw.int64)
    describe(out.partition((3, None)), total.partition(1))
    assert out.numpy()[::3].tolist() == [[0, 0, 0, 0, 3, 12, 3, 12, 2, 1, 0, 0], [1, 0, 3, 0, 2, 12, 3, 12, 2, 1, 1, 0]]
    assert total.tolist() == [3, 2]


def test_a_tensor_above_2_to_the_31_elements(real_device):
    @tw.kernel
    def least(out: tw.Out, x: tw.In):
        out.store(x.load(out.index[0] * 65536, 65536, fill=1).min())

    count = 2**31 + 1024
    x, lows = tw.ones(count, tw.uint8), tw.zeros(tw.cdiv(count, 65536), tw.uint8)
    least(lows.partition(1), x)
    assert lows.numpy().all() and x[-1].item() == 1
    x[count - 2] = 0
    least(lows.partition(1), x)
    assert np.flatnonzero(lows.numpy() == 0).tolist() == [lows.size - 1]


def test_a_grid_has_no_limit_of_65535(real_device):
    @tw.kernel
    def number(out: tw.Out):
        out.store(out.index[1] + out.index[2])

    out = tw.zeros((1, 70000, 2), tw.int32)
    number(out.partition((1, 1, 1)))
    np.testing.assert_array_equal(out.numpy()[0], np.arange(70000)[:, None] + [0, 1])


def test_a_grid_larger_than_the_hardwares(gpu):
    @tw.kernel
    def mark(out: tw.Out):
        out.store(out.index[0] % 251)

    out = tw.zeros(2**31 + 5, tw.uint8)
    mark(out.partition(1))
    assert out[-300:].tolist() == [i % 251 for i in range(out.size - 300, out.size)]
