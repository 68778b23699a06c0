"""Integer and mask subscripts, against NumPy."""

import numpy as np
import pytest
from element_types import SAMPLES
from support import assert_same

import tilewright as tw
from tilewright.tensor_ops.indexing import compaction, repeats

KINDS = {"array": 0.35, "mask": 0.15, "slice": 0.15, "int": 0.1, "none": 0.1, "dots": 0.1, "bool": 0.05}


def on_device(key):
    if isinstance(key, tuple):
        return tuple(map(on_device, key))
    return tw.tensor(key) if isinstance(key, np.ndarray) else key


def assert_as_numpy(array, key, ours=None, view=lambda x: x):
    """Read, assign distinct values, and assign a number. `view` applies to both the array and the tensor."""
    array, tensor, ours = array.copy(), tw.tensor(array), on_device(key) if ours is None else ours
    expected = view(array)[key]
    assert_same(view(tensor)[ours], expected)
    for value in (-1 - np.arange(expected.size).reshape(expected.shape).astype(array.dtype), 7):
        view(array)[key] = value
        view(tensor)[ours] = on_device(value)
        assert_same(tensor, array)


def numbered(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def random_key(rng, shape):
    common = rng.integers(1, 4, rng.integers(0, 3))
    entries, axis, has_dots = [], 0, False
    while axis < len(shape) and rng.random() < 0.9:
        size, taken = shape[axis], 1
        kind = rng.choice(list(KINDS), p=list(KINDS.values()))
        if kind == "array":
            sizes = [n if rng.random() < 0.7 else 1 for n in common[rng.integers(0, len(common) + 1) :]]
            entries.append(np.asarray(rng.integers(-size, size, sizes)))
        elif kind == "mask":
            taken = min(rng.integers(1, 3), len(shape) - axis)
            entries.append(rng.random(shape[axis : axis + taken]) < 0.6)
        elif kind == "slice":
            entries.append(slice(rng.choice([None, 1, -2]), None, rng.choice([1, 2, -1])))
        elif kind == "int":
            entries.append(int(rng.integers(-size, size)))
        elif kind == "dots" and not has_dots:
            taken, has_dots = rng.integers(0, len(shape) - axis), True
            entries.append(...)
        else:
            taken = 0
            entries.append(bool(rng.random() < 0.8) if kind == "bool" else None)
        axis += taken
    return (*entries, *[slice(None)] * (len(shape) - axis if has_dots else 0))


def check_generated(seed):
    rng = np.random.default_rng(seed)
    array = numbered(*rng.integers(1, 5, rng.integers(1, 5)))
    view = [lambda x: x, lambda x: x.T, lambda x: x[::-1]][seed % 3]
    key = random_key(rng, view(array).shape)
    forms = [tw.tensor, tw.tensor, np.asarray]
    ours = tuple(forms[rng.integers(3)](entry) if isinstance(entry, np.ndarray) else entry for entry in key)
    try:
        view(array)[key]
    except IndexError:
        with pytest.raises(IndexError, match="broadcast"):
            view(tw.tensor(array))[ours]
    else:
        assert_as_numpy(array, key, ours, view)


@pytest.mark.parametrize("seed", range(60))
def test_generated_subscripts(cpu, seed):
    check_generated(seed)


@pytest.mark.parametrize("seed", range(60, 68))
def test_generated_subscripts_on_the_gpu(gpu, seed):
    check_generated(seed)


def test_lowered_kernels(device):
    array = numbered(5, 8)
    assert_as_numpy(array, np.array([3, -1, 3, 4, 0]))
    assert_as_numpy(array, array % 3 == 0)


ROWS, COLUMNS = np.array([[2], [0]]), np.array([1, -1, 1])


@pytest.mark.parametrize(
    "key",
    [
        (slice(None), ROWS, COLUMNS),
        (ROWS, slice(None), COLUMNS),
        (1, slice(None), COLUMNS),  # the integer counts as an array, so the new axis comes first
        (slice(None), ROWS, ..., COLUMNS),  # even an empty `...` parts them
        (slice(None), ROWS, None, COLUMNS),
        (np.array(1), np.array(-1)),
        (..., np.array(True)),
        (np.array(False), 1),
        (slice(None), np.array([True, False, True, True]), np.array([0, 4, 0])),
        (np.zeros((0, 3), np.int64), np.array([9])),  # nothing is chosen, so nothing is checked
        (np.array([1, 1]), slice(0)),
        np.zeros((3, 0), bool),
        np.zeros((0, 4, 5), bool),
    ],
)
def test_where_the_new_axes_go(real_device, key):
    assert_as_numpy(numbered(3, 4, 5), key)


def test_any_number_of_index_arrays(real_device):
    rng, array = np.random.default_rng(0), numbered(2, 3, 2, 3, 2, 3)
    for count in (4, 6):
        assert_as_numpy(array, tuple(rng.integers(-2, 2, 40) for _ in range(count)))


def test_python_values_as_indices(cpu):
    class Three:
        def __index__(self):
            return 3

    array = numbered(5)
    for key in (True, False, np.True_, (True, 2), [], [[0], [4]], range(3), [True] * 5, ((0, 0),), Three()):
        assert_as_numpy(array, key, key)
    assert_as_numpy(numbered(), np.array(True))
    assert_as_numpy(numbered(0, 3), np.zeros((0, 3), bool))


def test_another_library_s_arrays_as_index_and_value(real_device):
    torch = pytest.importorskip("torch")
    t, index = tw.arange(5), torch.tensor([4, 0], device=real_device)
    t[index] = torch.tensor([1.5, 7.5], device=real_device)
    assert t[index].tolist() == [1, 7]
    assert t[torch.arange(5, device=real_device) < 2].tolist() == [7, 1]


@pytest.mark.parametrize("name", ["int8", "uint8", "int32", "uint64"])
def test_integer_types(real_device, name):
    index = np.array([127, 0, 127, -128 if name[0] == "i" else 200], name)
    assert_as_numpy(numbered(300), index)


@pytest.mark.parametrize("dtype", SAMPLES, ids=str)
def test_element_types(cpu, dtype):
    check_element_type(dtype)


@pytest.mark.parametrize("dtype", [tw.bool, tw.float16, tw.complex128, tw.types.vector(tw.uint8, 3)], ids=str)
def test_element_types_on_the_gpu(gpu, dtype):
    check_element_type(dtype)


def check_element_type(dtype):
    pair = tw.tensor(SAMPLES[dtype], dtype)
    a, b = pair.tolist()
    t, mask = pair[tw.tensor([0, 1, 1, 0])], tw.tensor([True, True, False, False])
    assert (t.dtype, t.tolist(), t[mask].tolist()) == (dtype, [a, b, b, a], [a, b])
    t[tw.tensor([3, 3])] = pair
    t[mask] = pair[0]
    assert t.tolist() == [a, a, b, b]


def test_a_foreign_bool_is_any_nonzero_byte(cpu):
    flags = tw.from_dlpack(np.array([0, 2, 255], np.uint8).view(bool))
    assert flags[[2, 0]].reinterpret(tw.uint8).tolist() == [1, 0]
    assert flags[flags].reinterpret(tw.uint8).tolist() == [1, 1]


def test_the_result_is_a_copy(real_device):
    t = tw.zeros((2, 2))
    t[tw.tensor(0)][...] = 1
    assert not t.any()


def test_updates_count_a_repeated_index_once(real_device):
    t = tw.arange(4)
    t[tw.tensor([1, 1, 3])] += tw.tensor([10, 20, 30])
    t[t > 20] *= -1
    assert t.tolist() == [0, -21, 2, -33]


def test_values_broadcast_and_convert(real_device):
    array = np.zeros((3, 4), np.int32)
    t, rows = tw.tensor(array), np.array([True, False, True])
    for key, value in [
        ([2, 0], [[1], [2]]),
        (rows, np.arange(4) + 0.5),
        ((slice(None), [1]), [[[7]]]),
        (array > 0, []),
    ]:
        array[key] = value
        t[on_device(key)] = on_device(value)
        assert_same(t, array)


def test_what_overlaps_the_target_is_read_as_it_was(real_device):
    order = np.random.default_rng(0).permutation(3000)
    array, t = order.copy(), tw.tensor(order)
    array[order] = order[::-1]
    t[t] = t[::-1]
    assert_same(t, array)
    flags = tw.tensor([True, True, False, False])
    flags[flags[::-1]] = True
    flags[1:][flags[:3]] = flags[0]
    assert flags.tolist() == [True] * 4


@pytest.mark.parametrize(("length", "count"), [(50, 3000), (5000, 3000), (5000, 200), (10**6, 1500)])
@pytest.mark.parametrize("order", ["repeats", "distinct", "sorted"])
def test_the_last_assignment_wins_across_chunks(real_device, monkeypatch, length, count, order):
    monkeypatch.setattr(repeats, "_FEW", 512)
    monkeypatch.setattr(repeats, "_MOST_POSITIONS", 512)
    monkeypatch.setattr(repeats, "_MOST_ENTRIES", 2048)
    rng = np.random.default_rng(0)
    index = rng.permutation(length)[:count] if order == "distinct" else rng.integers(-length, length, count)
    assert_as_numpy(numbered(length), np.sort(index % length) if order == "sorted" else index)


@pytest.mark.parametrize("rows", [[4, 0, 2, 1], [4, 0, 4, 1], [0, 1, 2, 4]])
def test_a_bitmap_finds_repeats_among_rows(device, monkeypatch, rows):
    monkeypatch.setattr(repeats, "_FEW", 2)
    assert_as_numpy(numbered(5, 8), np.array(rows))


def test_an_index_that_is_broadcast_repeats(real_device, monkeypatch):
    monkeypatch.setattr(repeats, "_FEW", 2)
    t = tw.zeros(8, tw.int64)
    t[tw.tensor([5, 1]).broadcast_to((3, 2))] = tw.arange(6).reshape(3, 2)
    assert t.tolist() == [0, 5, 0, 0, 0, 4, 0, 0]


def test_chunks_of_indices_with_several_axes(real_device, monkeypatch):
    monkeypatch.setattr(repeats, "_MOST_ENTRIES", 8)
    rng = np.random.default_rng(0)
    for rows, columns in [(5, 3), (2, 11)]:
        key = slice(None), rng.integers(0, 3, (rows, 1)), rng.integers(0, 4, columns)
        assert_as_numpy(numbered(2, 3, 4, 2), key)


def test_millions_of_indices(gpu):
    rng, array = np.random.default_rng(0), numbered(3_000_001)
    for index in (rng.permutation(array.size), *(rng.integers(0, most, 2_500_000) for most in (array.size, 100, 1))):
        assert_as_numpy(array, index)
    assert_as_numpy(array, rng.random(array.size) < 0.5)
    assert_as_numpy(numbered(1000, 300), rng.integers(0, 1000, 20_000))


def test_more_than_two_billion_elements(gpu):
    t, index = tw.zeros(2**31 + 50, tw.uint8), tw.tensor([2**31 + 7, 5, -1, 2**31 + 7])
    t[index] = tw.tensor([1, 2, 3, 4], tw.uint8)
    assert t[index].tolist() == [4, 2, 3, 4]
    assert t[t != 0].tolist() == [2, 4, 3]
    assert tw.nonzero(t)[0].tolist() == [5, 2**31 + 7, 2**31 + 49]


@pytest.mark.parametrize(
    ("key", "error", "words"),
    [
        (np.array([0, 3]), tw.BoundsError, "index 3 is out of range for axis 0, which has size 3"),
        ((None, 1, np.array([-5, 0], np.int8)), tw.BoundsError, "index -5 .* axis 1, which has size 4"),
        ((np.array([True, False, True]), np.array([0, 4])), tw.BoundsError, "index 4 .* axis 1,"),
        (np.array([0, 2**64 - 1], np.uint64), tw.BoundsError, f"index {2**64 - 1} "),
        ((np.array([3]), slice(0)), tw.BoundsError, "index 3 "),
        ((..., [1, 7, 9]), tw.BoundsError, "index 7 .* axis 1,"),
        ([-1, 2**70], tw.BoundsError, f"index {2**70} "),
        ((True, 0, 4), tw.BoundsError, "index 4 .* axis 1,"),
        (np.ones((3, 5), bool), IndexError, r"mask of shape \(3, 5\) does not match axis 1, which has size 4"),
        ((np.ones((3, 4), bool), 0), IndexError, "too many indices: 3 for 2 axes"),
        (([0, 1], [0, 1, 2]), IndexError, "do not broadcast"),
        ((..., [0], ...), IndexError, "only one"),
        (np.zeros(2), TypeError, "not by an array of float64"),
        ([0.5], TypeError, "not by an array of float64"),
        ("name", TypeError, "not by str"),
        (([0], slice(0.5)), TypeError, "slice"),
    ],
)
def test_a_bad_subscript_raises_at_once_and_changes_nothing(real_device, key, error, words):
    t, key = tw.tensor(numbered(3, 4)), on_device(key)
    with pytest.raises(error, match=words):
        t[key]
    with pytest.raises(error, match=words):
        t[key] = -1
    tw.synchronize()
    assert_same(t, numbered(3, 4))


def test_no_index_fits_an_empty_axis(real_device):
    with pytest.raises(tw.BoundsError, match="index 0 .* size 0"):
        tw.zeros((0, 2))[tw.tensor([0])]


def test_a_bad_value_or_target_changes_nothing(real_device):
    t = tw.ones(4)
    for key in (tw.tensor([0, 1]), tw.tensor([True, True, False, False])):
        with pytest.raises(ValueError, match=r"value of shape \(3,\) does not broadcast to .* \(2,\)"):
            t[key] = tw.zeros(3)
        with pytest.raises(TypeError, match="complex"):
            t[key] = tw.zeros(2, tw.complex64)
        with pytest.raises(tw.OwnershipError, match="overlaps itself"):
            t[:1].broadcast_to(4)[key] = 0
        with pytest.raises(tw.OwnershipError, match="shared"):
            t.share()[key] = 0
    assert t.tolist() == [1] * 4
    with pytest.raises(TypeError, match="into_plain"):
        tw.zeros(2).into_atomic()[[0]]


def test_an_index_on_another_device_is_refused(late):
    with pytest.raises(ValueError, match="index is on cpu, and the tensor on late:0"):
        tw.zeros(2)[tw.tensor([0], device="cpu")]


def test_checks_wait_for_indices_from_another_stream(queued, monkeypatch):
    monkeypatch.setattr(repeats, "_FEW", 2)
    t, index = tw.arange(4), tw.tensor([9, 9, 9])
    for given, expected in [([3, 0, 1], [8, 9, 2, 7]), ([2, 1, 2], [8, 8, 9, 7])]:
        with tw.Stream():
            index[...] = tw.tensor(given)
        t[index] = tw.arange(7, 10)
        assert t.tolist() == expected
    with tw.Stream():
        assert t[t > 7].tolist() == [8, 8, 9]
        index += 2
    for value in (0, tw.arange(3)):
        with pytest.raises(tw.BoundsError, match="index 4 "):
            t[index] = value
    assert t.tolist() == [8, 8, 9, 7]


def test_a_damaged_index_raises_its_own_fault(any_device):
    @tw.kernel
    def look_up(out: tw.Out, x: tw.In):
        out.store(x[x[0]])

    t, index = tw.arange(4), tw.zeros(1, tw.int64)
    look_up(index.partition(1), tw.tensor([5]))
    for _ in range(2):
        with pytest.raises(tw.BoundsError, match="index 5 .* `x`"):
            t[index]


def test_a_mask_that_shrinks_after_its_count_shows_no_stale_memory(cpu, monkeypatch):
    t, mask, count = tw.arange(100, 200), tw.ones(100, tw.bool), compaction._run_ends

    def count_and_clear(flat):
        counted = count(flat)
        mask[10:] = False
        return counted

    monkeypatch.setattr(compaction, "_run_ends", count_and_clear)
    assert t[mask].tolist() == [*range(100, 110), *[100] * 90]


def test_graphs_follow_their_indices(any_device):
    t, index, values = tw.arange(5), tw.tensor([0, 0, 1]), tw.tensor([7, 8, 9])
    with tw.capture() as graph:
        t[index] = values
        t[t == 4] = -4
        chosen = t[index] + t[[4, 4, 4]]
    graph.replay()
    index[...] = [3, 2, -2]
    graph.replay()
    assert (t.tolist(), chosen.tolist()) == ([8, 9, 8, 9, -4], [5, 4, 5])


def test_in_a_graph_a_bad_index_is_a_fault_that_spares_the_tensor(any_device):
    t, index, values = tw.arange(5), tw.tensor([0, -6]), tw.tensor([7, 8])
    with tw.capture() as assigning:
        t[index] = values
    with tw.capture() as reading:
        chosen = t[index]
    for graph in (assigning, reading):
        graph.replay()
        with pytest.raises(tw.BoundsError, match="index -6 is out of range for axis 0, which has size 5"):
            tw.synchronize()
    assert t.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(tw.BoundsError):
        chosen.tolist()
    index[1] = 1
    assigning.replay(), reading.replay()
    assert chosen.tolist() == [7, 8]


def test_pytorch_s_graph_records_subscripts(gpu):
    torch = pytest.importorskip("torch")
    t, index, values, graph = tw.arange(5), tw.tensor([0, 0, 1]), tw.tensor([7, 8, 9]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        t[index] = values
        chosen = t[index]
    index[...] = [3, 2, -2]
    tw.synchronize()
    graph.replay()
    torch.cuda.synchronize()
    assert (t.tolist(), chosen.tolist()) == ([0, 1, 8, 9, 4], [9, 8, 9])


def test_a_graph_cannot_select_by_a_mask(any_device):
    t = tw.arange(5)
    with pytest.raises(tw.Error, match="data decides its size"), tw.capture():
        t[t > 2]


@pytest.mark.parametrize(("shape", "axis"), [((3, 6), 1), ((2, 4), 0), ((1, 2), -1), ((7,), None), ((3, 0), 1)])
def test_take_along_axis(real_device, shape, axis):
    array, index = numbered(4, 3), np.random.default_rng(0).integers(-3, 3, shape)
    taken = tw.take_along_axis(tw.tensor(array).T, tw.tensor(index), axis)
    assert_same(taken, np.take_along_axis(array.T, index, axis))


def test_take_along_axis_broadcasts_the_tensor_and_names_mistakes(real_device):
    t = tw.tensor([[5, 6, 7]])
    assert tw.take_along_axis(t, [[2], [0]]).tolist() == [[7], [5]]
    for indices, error, words in [
        (tw.tensor([[3]]), tw.BoundsError, "index 3 .* axis 1, which has size 3"),
        ([0], ValueError, "2 axes"),
        ([[True]], TypeError, "not bools"),
    ]:
        with pytest.raises(error, match=words):
            tw.take_along_axis(t, indices)
    with pytest.raises(IndexError, match="do not broadcast"):
        tw.take_along_axis(t, [[0, 0]], 0)
