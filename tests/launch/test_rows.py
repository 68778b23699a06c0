import numpy as np
import pytest
from element_types import SAMPLES, Nested
from support import peek, raising_at_the_end

import tilewright as tw
from tilewright.launch.dump import printed_ir


@tw.kernel
def put(cache: tw.Out, k: tw.In):
    cache.store(k.load_like(cache))


@tw.kernel
def swap(pool: tw.Out, old: tw.Out, valid: tw.Out, k: tw.In):
    old.store(pool.load(fill=-7))
    valid.store(pool.valid)
    pool.store(k.load_like(pool))


def chosen(count, limit, seed=0):
    """Distinct indices, with -1 for about a fifth of them."""
    random = np.random.default_rng(seed)
    rows = random.choice(limit, count, replace=False)
    rows[random.choice(count, (count + 3) // 5, replace=False)] = -1
    return rows


def numbers(*shape, start=0):
    return np.arange(start, start + np.prod(shape), dtype=np.int32).reshape(shape)


def assigned(before, rows, values):
    after = before.copy()
    after[rows[rows >= 0]] = values[rows >= 0]
    return after


@pytest.mark.parametrize(("piece", "width"), [((1, 32), 40), ((4, 128), 136), ((3, 6), 7)])
def test_rows_are_read_and_written_where_they_lie(device, piece, width):
    rows, before, k = chosen(10, 17), numbers(17, width), numbers(10, width, start=5000)
    pool, old, valid = tw.tensor(before), tw.zeros(k.shape, tw.int32), tw.zeros(k.shape, tw.bool)
    swap(pool.partition(piece, rows=tw.tensor(rows)), old.partition(piece), valid.partition(piece), tw.tensor(k))
    exists = np.broadcast_to(rows[:, None] >= 0, k.shape)
    assert np.array_equal(pool.numpy(), assigned(before, rows, k))
    assert np.array_equal(old.numpy(), np.where(exists, before[rows], -7)) and np.array_equal(valid.numpy(), exists)


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.complex128])
def test_elements_of_any_type_are_scattered(device, dtype):
    rows, k = chosen(37, 50), (np.arange(37) % 3 * (1 + 2j if dtype is np.complex128 else 1)).astype(dtype)
    out = tw.zeros(50, dtype)
    put(out.partition(32, rows=tw.tensor(rows, tw.int16)), tw.tensor(k))
    assert np.array_equal(out.numpy(), assigned(np.zeros(50, dtype), rows, k))


@pytest.mark.parametrize("dtype", [Nested, tw.int128], ids=str)
def test_composite_elements_are_scattered(real_device, dtype):
    @tw.thread_kernel(threads=2)
    def put_by_threads(y: tw.Out, k: tw.In):
        if (t := tw.this_block().rank) < y.extent[0]:
            y[t] = k[y.offset[0] + t]

    old, new = SAMPLES[dtype]
    for kernel, size in ((put, 2), (put_by_threads, 1), (put_by_threads, 2)):
        out = tw.tensor([old] * 4, dtype)
        kernel(out.partition(size, rows=tw.tensor([3, -1, 0])), tw.tensor([new] * 3, dtype))
        assert out.numpy().tobytes() == tw.tensor([new, old, old, new], dtype).numpy().tobytes()


def through_views(x):
    """Each way to reach a piece's memory, in turn."""
    last = x.extent[0] - 1
    x[last].store(x[0].load() + 1)
    x[0, 3] = x[last, 2] * 2
    x[::-1].store(x.load((-1, 0), (4, 8), fill=9), offset=(0, 0))
    columns = x.T.tiles((2, 4))
    columns[1, 0] = columns[3, 0] - 5
    x.tiles((1, 8))[last, 0] = x.gather((tw.arange(8) % x.extent[0], tw.arange(8)), fill=3)
    tw.unsafe.unchecked(x)[tw.arange(8) % x.extent[0], tw.arange(8)] = x[:, 1].load(0, 8)


@tw.kernel
def rearrange(x: tw.Out):
    through_views(x)


@pytest.mark.parametrize("size", [1, 4, None])
def test_every_view_of_a_piece_goes_through_the_indices(device, size):
    rows, before = np.random.default_rng(1).permutation(9)[:7], numbers(9, 8)
    scattered, together = tw.tensor(before), before[rows]
    rearrange(scattered.partition((size, 8), rows=tw.tensor(rows)))
    rearrange(tw.partition(together, (size, 8)))
    assert np.array_equal(scattered.numpy(), assigned(before, rows, together))


@tw.thread_kernel(threads=8)
def add_by_threads(pool: tw.Out, old: tw.Out):
    t = tw.this_block().rank
    for j in range(3):
        if t < pool.extent[0]:
            old[t, j] = pool.gather((t, j), fill=-7)
            pool[t, j] += pool.offset[0] + t


@pytest.mark.parametrize("size", [1, 8])
def test_threads_own_the_rows_of_a_piece(device, size):
    rows, before = chosen(11, 20), numbers(20, 3)
    pool, old = tw.tensor(before), tw.zeros((11, 3), tw.int32)
    add_by_threads(pool.partition((size, 3), rows=tw.tensor(rows)), old.partition((size, 3)))
    assert np.array_equal(pool.numpy(), assigned(before, rows, before[rows] + np.arange(11)[:, None]))
    assert np.array_equal(old.numpy(), np.where(rows[:, None] >= 0, before[rows], -7))


@pytest.mark.parametrize("size", [1, 4])
def test_a_thread_asks_which_elements_are_valid(device, size):
    @tw.thread_kernel(threads=8)
    def count(y: tw.Out, total: tw.Atomic):
        t = tw.this_block().rank - 1
        for j in range(4):
            if y.valid[t, j]:
                y[t, j] = 1
                total.add(0, 1)

    y, total = tw.zeros((6, 3), tw.int32), tw.zeros(1, tw.int32)
    count(y.partition((size, 4), rows=tw.tensor([5, -1, 0, 2, -1])), total)
    assert total.item() == 9 and y.numpy().sum(axis=1).tolist() == [3, 0, 3, 0, 0, 3]


def test_a_thread_cannot_test_all_of_valid(cpu):
    @tw.thread_kernel(threads=1)
    def careless(y: tw.Out):
        if y.valid:
            y[0] = 1

    with pytest.raises(tw.CompileError, match="`y.valid` needs an index"):
        careless(tw.zeros(2).partition(1, rows=tw.tensor([-1])))


def test_cooperative_loads_and_stores_follow_the_rows(device):
    @tw.thread_kernel(threads=4)
    def double(x: tw.Out):
        block = tw.this_block()
        for view, valid in ((x[:, 0], x.extent[0]), (x[0, 4:], 8)):
            items = tw.coop.load(block, view, 2, valid=valid, default=0)
            for i in range(2):
                items[i] *= 2
            tw.coop.store(block, view, items, valid=valid)
            block.sync()

    rows, before = chosen(13, 20), numbers(20, 12)
    x, expected = tw.tensor(before), before[rows]
    double(x.partition((8, 12), rows=tw.tensor(rows)))
    expected[:, 0] *= 2
    expected[::8, 4:] *= 2
    assert np.array_equal(x.numpy(), assigned(before, rows, expected))


def test_a_race_within_chosen_rows_is_refused(cpu):
    @tw.thread_kernel(threads=8)
    def collide(x: tw.Out):
        x[tw.this_block().rank // 2] = 1

    with pytest.raises(tw.RaceError):
        collide(tw.zeros(9).partition(8, rows=tw.arange(8)))


def test_a_product_is_scattered_by_segments(every_target):
    @tw.kernel
    def experts(c: tw.Out, a: tw.In, b: tw.In):
        total = tw.zeros(c.shape)
        for k in range(0, a.shape[1], 32):
            total += a.load((c.offset[0], k), (64, 32)) @ b[c.segment].load((k, 0), (32, 32))
        c.store(total)

    random, rows = np.random.default_rng(2), chosen(80, 90)
    a, b = (random.integers(-2, 3, shape).astype(np.float16) for shape in ((80, 64), (2, 64, 32)))
    c = tw.zeros((90, 32), tw.float16)
    experts(c.partition((64, 32), rows=tw.tensor(rows), splits=tw.tensor([0, 70, 80])), tw.tensor(a), tw.tensor(b))
    products = np.concatenate([a[:70] @ b[0], a[70:] @ b[1]])
    assert np.array_equal(c.numpy(), assigned(np.zeros((90, 32), np.float16), rows, products))


@pytest.mark.parametrize("size", [1, 3, None])
def test_rows_combine_with_splits(real_device, size):
    @tw.thread_kernel(threads=1)
    def number(out: tw.Out):
        for i in range(out.extent[0]):
            out[i] = 10 * out.segment + out.whole_shape[0]

    rows, out = chosen(7, 12), tw.zeros(12, tw.int64)
    number(out.partition(size, rows=tw.tensor(rows), splits=tw.tensor([0, 0, 5, 7, 7])))
    assert np.array_equal(out.numpy(), assigned(np.zeros(12), rows, np.array([17] * 5 + [27] * 2)))


# One block, small and large; a bitmap; a hash table.
CHECKS = [(200, 300), (3000, 10**6), (5000, 5000), (5000, 10**6)]


@pytest.mark.parametrize(("count", "limit"), CHECKS)
def test_each_way_to_check_takes_distinct_indices_and_no_others(real_device, count, limit):
    rows, k = chosen(count, limit), numbers(count, start=1)
    out = tw.zeros(limit, tw.int32)
    put(out.partition(256, rows=tw.tensor(rows)), tw.tensor(k))
    assert np.array_equal(out.numpy(), assigned(np.zeros(limit), rows, k))
    for wrong, error in ((rows.max(), tw.OwnershipError), (limit, tw.BoundsError), (-2, tw.BoundsError)):
        spoilt, out = rows.copy(), tw.zeros(limit, tw.int32)
        spoilt[np.flatnonzero(rows < 0)[-1]], seen = wrong, peek(out)
        indices, values = tw.tensor(spoilt), tw.tensor(k)
        with raising_at_the_end(error, f"row index {wrong} is"):
            put(out.partition(256, rows=indices), values)
        assert not seen.any()


@pytest.mark.parametrize("limit", [40, 2**40])
def test_the_checks_for_many_indices_as_they_are_compiled(device, monkeypatch, limit):
    monkeypatch.setattr("tilewright.tensor_ops.rows._MOST_IN_ONE_BLOCK", 0)
    rows = np.maximum(chosen(30, 40) * (limit // 40), -1)
    assert np.array_equal(tw.distinct(tw.tensor(rows), limit)._table.numpy() - 2, rows)
    repeated = tw.tensor([*rows, rows.max()])
    with raising_at_the_end(tw.OwnershipError, f"{rows.max()} is repeated"):
        table = tw.distinct(repeated, limit)._table
    table._storage.damage.clear()
    assert not table.numpy().any()


@pytest.mark.parametrize("index", [np.uint64(2**64 - 1), np.int64(2**32 + 1), np.int64(2**63 - 1), np.uint8(255)])
def test_no_index_wraps_into_range(real_device, index):
    with pytest.raises(tw.BoundsError, match="neither -1 nor below 4"):
        tw.distinct(tw.tensor(np.array([index])), 4)
        tw.synchronize()


@pytest.mark.parametrize("size", [1, 4])
def test_wrong_rows_stop_every_output_of_a_launch(device, size):
    outputs = [tw.zeros((5, 8), dtype) for dtype in (tw.int32, tw.int32, tw.bool)]
    seen, k = list(map(peek, outputs)), tw.ones((5, 8), tw.int32)
    indices = tw.tensor([3, 0, 1, -1, 3])
    with raising_at_the_end(tw.OwnershipError, "index 3 is repeated"):
        swap(outputs[0].partition((size, 8), rows=indices), *(x.partition((size, 8)) for x in outputs[1:]), k)
    assert not any(x.any() for x in seen)


@tw.kernel
def put_and_count(cache: tw.Out, count: tw.Atomic, k: tw.In):
    cache.store(k.load_like(cache))
    count.add(0, 1)


def test_wrong_rows_stop_atomic_updates(device):
    out, count, k = tw.zeros(4), tw.zeros(1, tw.int32), tw.ones(3)
    put_and_count(out.partition(1, rows=tw.tensor([3, -1, 0])), count, k)
    seen, indices = peek(count), tw.tensor([3, 0, 4])
    with raising_at_the_end(tw.BoundsError, "index 4"):
        put_and_count(out.partition(1, rows=indices), count, k)
    assert seen.tolist() == [3]


def test_a_short_kernel_loads_before_it_knows_that_its_rows_are_right(cpu):
    arguments = tw.zeros((8, 128)).partition((1, 128), rows=tw.arange(4)), tw.ones((4, 128))
    ir = printed_ir(put, *arguments, target="sm_90a")
    assert "skips_block" in ir["safety"] and "skips_block" not in ir["fusion"]


def test_wrong_shared_indices_spoil_each_later_launch(any_device):
    with pytest.raises(tw.OwnershipError):
        rows = tw.distinct(tw.tensor([1, 1]), 2)
        tw.synchronize()
    out = tw.zeros(2)
    put(out.partition(1, rows=rows), tw.ones(2))
    with pytest.raises(tw.OwnershipError, match="is repeated"):
        out.numpy()


def test_wrong_shared_indices_are_refused_for_another_library_s_output(cpu):
    with pytest.raises(tw.OwnershipError):
        rows = tw.distinct(tw.tensor([1, 1]), 2)
        tw.synchronize()
    with pytest.raises(tw.OwnershipError, match="is repeated"):
        put(tw.partition(np.zeros(2), 1, rows=rows), np.ones(2))


def test_an_output_may_hold_its_own_indices(real_device):
    out = tw.tensor([2, 0, 1, 3])
    put(out.partition(2, rows=out), tw.tensor([10, 11, 12, 13]))
    assert out.tolist() == [11, 12, 10, 13]


@pytest.mark.parametrize(("count", "limit"), [(3, 3), *CHECKS[2:]])
def test_a_replay_on_wrong_indices_does_not_use_the_last_replay_s(real_device, count, limit):
    indices, k, out = tw.arange(count), tw.ones(count), tw.zeros(limit)
    seen = peek(out)
    with tw.capture() as graph:
        put(out.partition(1024, rows=indices), k)
    graph.replay()
    indices[1], k[...] = 0, 2
    with pytest.raises(tw.OwnershipError, match="index 0 is repeated"):
        graph.replay()
        tw.synchronize()
    assert (seen[:count] == 1).all()
    indices[1], out[...] = 1, 0
    graph.replay()
    assert out.numpy().sum() == 2 * count


def test_rows_that_are_left_alone_are_neither_stale_nor_healed(any_device):
    tw.full(64, 5.0).sync()  # its memory is the next tensor's
    out = tw.empty(64)
    put(out.partition(1, rows=tw.tensor([3])), tw.ones(1))
    assert out.tolist() == [float(i == 3) for i in range(64)]
    outside, one = tw.tensor([64]), tw.ones(1)
    with raising_at_the_end(tw.BoundsError, "index 64"):
        put(out.partition(1, rows=outside), one)
    put(out.partition(1, rows=tw.tensor([3])), one)
    assert out[3].item() == 1
    with pytest.raises(tw.BoundsError):
        out[4].item()


def test_indices_are_copied_and_a_graph_copies_them_each_time(any_device):
    indices, k = tw.tensor([2, 0]), tw.tensor([1, 2])
    outs = [tw.zeros(4, tw.int64) for _ in range(3)]
    before = tw.distinct(indices, 4)
    with tw.capture() as graph:
        put(outs[0].partition(1, rows=before), k)
        inside = tw.distinct(indices, 4)
        put(outs[1].partition(1, rows=inside), k)
    put(outs[2].partition(1, rows=inside), k)  # no replay has checked them yet
    indices[0] = 3
    graph.replay()
    assert [out.tolist() for out in outs] == [[2, 0, 1, 0], [2, 0, 0, 1], [0] * 4]
    indices[0] = 0
    with pytest.raises(tw.OwnershipError):
        graph.replay()
        tw.synchronize()


def test_pytorch_s_graphs_check_the_rows_at_each_replay(gpu):
    torch = pytest.importorskip("torch")
    indices, offsets = torch.tensor([2, 0], device="cuda"), torch.tensor([0, 1, 2], device="cuda")
    out, k = torch.zeros(4, device="cuda"), torch.tensor([1.0, 2.0], device="cuda")

    def step(splits):
        put(tw.partition(out, 2, rows=tw.distinct(indices, 4), splits=splits), k)

    step(tw.segments(offsets))
    shared, graph = tw.segments(offsets), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(shared)
    indices[0] = 3
    for launch in (lambda: step(shared), graph.replay):
        out.zero_()
        launch()
        assert out.tolist() == [2, 0, 0, 1]
    indices[0] = 0
    out.zero_()
    with pytest.raises(tw.OwnershipError):
        graph.replay()
        torch.cuda.synchronize()
        tw.synchronize()
    assert not out.any()


def test_shared_indices_add_no_launch(cpu):
    rows, splits, out, k = tw.distinct(tw.tensor([2, 0]), 3), tw.segments(tw.tensor([0, 2])), tw.zeros(4), tw.ones(2)
    put(out.partition(2, rows=rows, splits=splits), k)
    with tw.capture() as graph:
        put(out.partition(2, rows=rows, splits=splits), k)
        put(out[1:].partition(1, rows=rows), k)
    assert len(graph._nodes) == 2


def test_no_indices_and_no_rows(real_device):
    out, nothing = tw.zeros(3), tw.zeros(0, tw.int64)
    put(out.partition(2, rows=nothing), tw.ones(0))
    put(tw.zeros(0).partition(1, rows=tw.tensor([-1, -1])), tw.ones(2))
    assert out.tolist() == [0, 0, 0] and out.partition(2, rows=nothing).grid == (0,)


def test_other_libraries_arrays_take_rows(cpu):
    rows, k, out = chosen(6, 8), numbers(6, 4), np.zeros((4, 8), np.int32).T
    for given in (rows, tw.distinct(rows, 8)):
        out[...] = -1
        put(tw.partition(out, (4, 4), rows=given), k)
        assert np.array_equal(out, assigned(np.full((8, 4), -1), rows, k))
    with pytest.raises(tw.OwnershipError, match="repeated"):
        put(tw.partition(out, (4, 4), rows=np.zeros(6, int)), k)
    assert np.array_equal(out, assigned(np.full((8, 4), -1), rows, k))


@pytest.mark.parametrize("size", [1, 2])
def test_an_array_that_shrinks_after_the_check_is_not_overrun(cpu, size):
    class Shapeless:
        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    memory, lender = np.zeros(8), Shapeless()
    lender.array = whole = memory[:]
    silent, honest = (tw.partition(x, size, rows=np.array([1, 6])) for x in (lender, whole))
    lender.array, whole.shape = memory[:4], (2, 4)
    put(silent, np.ones(2))
    assert np.flatnonzero(memory).tolist() == [1]
    with pytest.raises(ValueError, match="had 8 rows when it was partitioned, and now has 2"):
        put(honest, np.ones(2))


def test_a_tuned_kernel_takes_rows(real_device, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    tuned = tw.autotune([dict.fromkeys(("pool", "old", "valid"), (size, 8)) for size in (1, 4)])(swap)
    rows, k = chosen(6, 9), numbers(6, 8, start=1)
    old, valid = tw.zeros((6, 8), tw.int32), tw.zeros((6, 8), tw.bool)
    for given in (tw.tensor(rows), tw.distinct(tw.tensor(rows), 9)) * 2:  # the second time, by a shortcut
        pool, cache = (tw.zeros((9, 8), tw.int32) for _ in range(2))
        tuned(pool, old, valid, tw.tensor(k), rows={"pool": given})
        tw.autotune(cache=[(1, 8), (2, 8)])(put)(cache, tw.tensor(k), rows=given)
        assert pool.tolist() == cache.tolist() == assigned(np.zeros((9, 8)), rows, k).tolist()
        assert old.numpy().max() == 0
    with pytest.raises(TypeError, match="`k`, which is not a tw.Out"):
        tuned(pool, old, valid, tw.tensor(k), rows={"k": given})


@pytest.mark.parametrize("size", [1, 4])
def test_rows_move_in_whole_vectors(nvrtc, size):
    cache, k = tw.zeros((64, 8, 128), tw.bfloat16), tw.zeros((16, 8, 128), tw.bfloat16)
    text = put.explain(cache.partition((size, 8, 128), rows=tw.arange(16)), k, target="sm_90a")
    assert "of the chosen rows" in text
    assert "16-byte accesses" in next(line for line in text.splitlines() if "store of `cache`" in line)


def test_mistakes_with_rows_are_explained(cpu):
    x, rows = tw.zeros(8), tw.tensor([1, 2])
    for wrong, error, words in (
        (lambda: x.partition(4, rows=[0, 1]), TypeError, "`rows` must be a tensor of integers"),
        (lambda: x.partition(4, rows=tw.segments(tw.tensor([0, 8]))), TypeError, "not Segments"),
        (lambda: x.partition(4, rows=tw.zeros(2, tw.bool)), TypeError, "must hold integers"),
        (lambda: x.partition(4, rows=rows[None]), ValueError, "must have one axis"),
        (lambda: tw.zeros(()).partition((), rows=rows), ValueError, "has no rows"),
        (lambda: x.partition(4, rows=tw.distinct(rows, 9)), ValueError, "limit of 9, and the tensor has 8 rows"),
        (lambda: tw.distinct(rows, -1), ValueError, "a number of rows"),
        (lambda: tw.distinct(rows, 8.0), TypeError, "must be an integer"),
        (lambda: put(x.partition(4, rows=rows), tw.ones(8)), ValueError, "has size 8, .* with 2"),
        (lambda: put(x.partition(4, rows=rows), x[:2]), tw.OwnershipError, "overlaps"),
    ):
        with pytest.raises(error, match=words):
            wrong()
