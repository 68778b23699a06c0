"""`tw.constant`."""

import pickle

import numpy as np
import pytest
from support import integers, on_threads, on_tiles, output_of

import tilewright as tw

SQUARES = tw.constant([i * i for i in range(10)], tw.int32)


@tw.kernel
def look_up(out: tw.Out, at: tw.In, TABLE: tw.Const = SQUARES):
    out.store(TABLE[at.load_like(out)])


def looked_up(table, at):
    out = tw.zeros(len(at), table.dtype)
    look_up(out.partition(32), tw.tensor(at), table)
    return out.numpy()


def test_tile_and_thread_kernels_read_globals_closures_and_consts(device):
    cubes, at = tw.constant(np.arange(10) ** 3), integers(64, low=0, high=10)
    expected = at**2 + at.astype(np.int64) ** 3
    assert np.array_equal(on_tiles(lambda i: SQUARES[i] + cubes.gather(i), at, like=expected), expected)
    assert np.array_equal(on_threads(lambda t, i: SQUARES[i[t]] + cubes[i[t]], 64, at), expected)
    assert np.array_equal(looked_up(cubes, at), at**3)


PAIR = np.dtype([("weight", np.float32), ("count", np.int32)], align=True)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16, np.float64, np.complex64, np.complex128, PAIR])
def test_any_element_type(device, dtype):
    dtype = np.dtype(dtype)
    data = integers(7 * dtype.itemsize, dtype=np.uint8, low=0, high=2 if dtype.kind == "b" else 100).view(dtype)
    table, at = tw.constant(data), integers(32, low=0, high=7)
    assert looked_up(table, at).tobytes() == data[at].tobytes()
    assert on_threads(lambda t, i: table[i[t]], 32, at, table.dtype).tobytes() == data[at].tobytes()


def test_it_has_the_views_and_loads_of_an_input(device):
    data = integers(9, 37, dtype=np.int16)
    table, row = tw.constant(data), tw.constant(data[0])

    @tw.kernel
    def read(out: tw.Out):
        rows, columns = table.shape
        total = table.load() + table.T.load().T + row.load_like(out) + len(table) + table[2, 3]
        total += table.tiles((rows, columns))[0, 0] + table.load((-1, 3), (rows, columns), fill=5)
        for each in tw.constant((1, 20)):
            total += table[4, ::-1].load() * each
        out.store(total)

    out, shifted = tw.zeros(data.shape, tw.int64), np.pad(data, ((1, 0), (0, 3)), constant_values=5)[:9, 3:]
    read(out.partition(data.shape))
    assert np.array_equal(out.numpy(), 3 * data + data[0] + 9 + data[2, 3] + shifted + 21 * data[4, ::-1])


@pytest.mark.parametrize(("columns", "says"), [(64, "TMA cannot reach"), (61, "`weights` is copied through registers")])
def test_it_feeds_a_product_and_never_by_tma(every_target, columns, says):
    data, x = integers(256, columns, dtype=np.float16, low=-2, high=3), integers(64, 256, dtype=np.float16)
    weights = tw.constant(data)

    @tw.kernel
    def project(out: tw.Out, x: tw.In):
        total = tw.zeros((64, 64))
        for k in range(x.tiles((64, 32)).count[1]):
            total += x.tiles((64, 32))[0, k] @ weights.tiles((32, 64))[k, 0]
        out.store(total)

    out = tw.zeros((64, columns))
    args = out.partition((64, 64)), tw.tensor(x)
    assert says in project.explain(*args, target="sm_90a")
    project(*args)
    assert np.array_equal(out.numpy(), x.astype(np.float32) @ data)


def test_cooperative_loads_read_it(device):
    table = tw.constant(np.arange(128, dtype=np.int32))

    def second(t):
        return tw.coop.load(tw.this_block(), table, 4)[1]

    assert np.array_equal(on_threads(second, 32), np.arange(1, 128, 4))


@pytest.mark.parametrize("index", [10, -1])
def test_subscripts_are_checked(device, index):
    with pytest.raises(tw.BoundsError, match=f"index {index} is out of range for axis 0 of `TABLE`, which has size 10"):
        looked_up(SQUARES, [index])
    with pytest.raises(tw.BoundsError, match=f"index {index} is out of range for axis 0 of `SQUARES`"):
        on_threads(lambda t, i: SQUARES[i[0]], 1, [index])


def test_it_is_copied_when_it_is_made(real_device):
    array, tensor = np.arange(4), tw.arange(4)
    tables = tw.constant(array), tw.constant(tensor, tw.float16)
    array[:], tensor[:] = 9, 9
    assert [looked_up(table, [3, 1]).tolist() for table in tables] == [[3, 1]] * 2
    assert tables[1].dtype == tw.float16 and tw.constant([0.5]).dtype == tw.float32
    assert pickle.loads(pickle.dumps(tables[0])) == tables[0]


def test_a_changed_global_or_const_is_noticed(device, monkeypatch):
    @tw.kernel
    def third(out: tw.Out):
        out.store(SQUARES[3])

    out = tw.zeros(1, tw.int32)
    for value in (1, 2, 1):
        table = tw.constant([0, 0, 0, value], tw.int32)
        monkeypatch.setitem(globals(), "SQUARES", table)
        third(out.partition(1))
        assert out.item() == looked_up(table, [3])[0] == value


def test_an_equal_table_compiles_nothing_new(cpu):
    forms = look_up._definition._forms
    looked_up(tw.constant([4, 5, 6]), [0])
    before = list(forms.values())
    looked_up(tw.constant([4, 5, 6]), [0])
    assert list(forms.values()) == before


def test_the_disk_cache_tells_tables_apart(nvrtc, tmp_path):
    program = """
        import sys, tilewright as tw
        TABLE = tw.constant([int(sys.argv[1], 16)], tw.int32)
        @tw.kernel
        def read(out: tw.Out):
            out.store(TABLE[0])
        print(sys.argv[1] in read.compile(tw.zeros(1, tw.int32).partition(1), target="sm_90a").cuda)
    """
    options = {"TILEWRIGHT_CACHE": str(tmp_path), "TILEWRIGHT_DEVICE": "cpu"}
    assert [output_of("-c", program, word, **options) for word in ("0x123abc", "0x456def")] == ["True"] * 2


def test_tables_under_one_name_stay_apart(device):
    both = tw.constant([1, 2]), tw.constant([30, 40])
    assert on_threads(lambda t: both[0][t] + both[1][t], 2).tolist() == [31, 42]


def test_a_table_may_share_its_name_with_a_scalar_parameter(device):
    def square(i):
        return SQUARES[i]

    @tw.kernel
    def read(out: tw.Out, SQUARES: int):
        out.store(square(SQUARES))

    read((out := tw.zeros(1, tw.int32)).partition(1), 7)
    assert out.item() == 49


def test_the_largest_tables_work(device):
    data = integers(2, 2**14, low=0, high=2**30)
    first, second = map(tw.constant, data)
    assert np.array_equal(on_threads(lambda t: first[2**14 - 1 - t] - second[t], 1), [data[0, -1] - data[1, 0]])


def assign_element(i):
    SQUARES[0] = 1


def scatter(i):
    SQUARES[i] = 1


def store(i):
    SQUARES[2:4].store(1)


def assign_tile(i):
    SQUARES.tiles(2)[0] = 1


@pytest.mark.parametrize("write", [assign_element, scatter, store, assign_tile])
def test_a_kernel_cannot_write_it(cpu, write):
    with pytest.raises(tw.CompileError, match="`SQUARES` is a tw.constant, which cannot be changed"):
        on_tiles(write, np.arange(2), like=np.arange(2))


def test_mistakes_are_named(cpu):
    with pytest.raises(TypeError, match="cannot be changed"):
        SQUARES[0] = 1
    for data in (np.zeros(2**16 + 1, np.uint8), tw.zeros(2**16 + 1, tw.uint8)):
        with pytest.raises(ValueError, match="65537 bytes, and the limit is 64 KiB"):
            tw.constant(data)
    with pytest.raises(ValueError, match="cannot be empty"):
        tw.constant([])
    with pytest.raises(TypeError, match="nothing may write it"):
        tw.constant([1], tw.types.atomic(tw.int32))
    with pytest.raises(tw.CompileError, match="only compile-time constants"):
        on_threads(lambda t: tw.constant((t, 1))[0], 1)
