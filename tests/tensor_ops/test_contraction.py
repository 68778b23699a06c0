"""`einsum` and `tensordot` against NumPy, and the routes that they and `@` take."""

import numpy as np
import pytest
from stand_in_gpu import stand_in_gpu
from support import output_of

import tilewright as tw
from tilewright.tensor_ops.products import dots, gemm_variants, pairwise
from tilewright.tensors import tensor

TYPES = [np.float32, np.float64, np.complex64, np.complex128, np.float16, np.int8, np.int64, np.bool_]


@pytest.fixture
def as_if_large(monkeypatch):
    """Small operands then take the routes of large ones: thin products, copies that pay, and sums in parts."""
    monkeypatch.setattr(pairwise, "_SMALL_VOLUME", 0)
    monkeypatch.setattr(pairwise, "_LAUNCH", 0)
    monkeypatch.setattr(gemm_variants, "_MIN_DEPTH", 1)
    monkeypatch.setattr(dots, "_TILE_BYTES", 512)
    monkeypatch.setattr(dots, "_MIN_TRIPS", 2)


@pytest.fixture
def allocations(monkeypatch):
    sizes, allocate = [], tensor.allocate_storage
    monkeypatch.setattr(tensor, "allocate_storage", lambda *args: sizes.append(args[1]) or allocate(*args))
    return sizes


def whole(rng, shape, dtype):
    """Small whole numbers, so that every product is exact."""
    real, imaginary = rng.integers(-2, 3, (2, *shape))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def shapes_of(subscripts, lengths):
    lengths = {label: length for labels, length in lengths.items() for label in labels}
    return [tuple(lengths[label] for label in term) for term in subscripts.partition("->")[0].split(",")]


def check(subscripts, *arrays):
    result = tw.einsum(subscripts, *map(tw.tensor, arrays))
    np.testing.assert_array_equal(result.numpy(), np.einsum(subscripts, *arrays), strict=True)


def strided(rng, shape, dtype):
    """A tensor and an array with equal values, whose axes are shuffled, stepped, reversed or broadcast."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 1, 1, 2, -1], len(shape)).tolist()
    array = whole(rng, [shape[axis] * abs(steps[axis]) for axis in order], dtype)
    back, key = np.argsort(order).tolist(), tuple(slice(None, None, step) for step in steps)
    ours, array = tw.tensor(array).permute(back)[key], array.transpose(back)[key]
    if shape and rng.random() < 0.1:
        return ours[:1].broadcast_to(shape), np.broadcast_to(array[:1], shape)
    return ours, array


def check_generated(seed):
    rng = np.random.default_rng(seed)
    labels = list("abcdef"[: rng.integers(1, 7)])
    lengths = {label: int(rng.choice([2, 3, 5, 8, 17, 33] if len(labels) < 5 else [1, 2, 3, 4])) for label in labels}
    ranks = np.minimum(rng.integers(0, 5, rng.choice([1, 2, 2, 2, 2, 3, 4])), len(labels))
    terms = ["".join(rng.choice(labels, rank, replace=rng.random() < 0.2)) for rank in ranks]
    output = "".join(label for label in rng.permutation(sorted(set("".join(terms)))) if rng.random() < 0.55)
    subscripts, usual, operands = f"{','.join(terms)}->{output}", rng.choice(TYPES), []
    for term in terms:
        own = {label: 1 if rng.random() < 0.07 else lengths[label] for label in term}
        operands.append(strided(rng, tuple(map(own.get, term)), usual if rng.random() < 0.8 else rng.choice(TYPES)))
    result = tw.einsum(subscripts, *(ours for ours, _ in operands)).numpy()
    expected = np.einsum(subscripts, *(array.astype(complex) for _, array in operands))
    assert result.shape == expected.shape, subscripts
    np.testing.assert_allclose(result, expected, rtol=2e-3 * (result.dtype == np.float16), err_msg=subscripts)


@pytest.mark.parametrize("first", range(0, 30, 10))
def test_generated_contractions(real_device, first):
    for seed in range(first, first + 10):
        check_generated(seed)


@pytest.mark.parametrize("first", range(100, 140, 10))
def test_generated_contractions_on_the_routes_of_large_ones(real_device, as_if_large, first):
    for seed in range(first, first + 10):
        check_generated(seed)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ja,Bj", [(2, 3), (4, 2)]),
        (" i j , j -> i ", [(2, 3), (3,)]),
        ("...ij,...jk", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i...j,j...->...i", [(2, 5, 3), (3, 4, 1)]),
        ("ij->...ji", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("iij,jkk->ik", [(2, 2, 3), (3, 4, 4)]),
        ("ij,jk", [(2, 1), (3, 4)]),
        (",ij", [(), (2, 3)]),
        (",", [(), ()]),
        ("ij,jk", [(2, 0), (0, 4)]),
        ("ij,jk", [(0, 3), (3, 4)]),
        ("ij,ij->i", [(2, 1), (2, 0)]),
        ("i,j,k", [(2,), (3,), (4,)]),
    ],
)
def test_the_forms_of_subscripts(cpu, subscripts, shapes):
    check(subscripts, *(whole(np.random.default_rng(seed), shape, np.float32) for seed, shape in enumerate(shapes)))


def test_sublists_and_operands_that_are_not_our_tensors(cpu):
    x, y = np.arange(24.0).reshape(2, 3, 4), np.arange(12.0).reshape(4, 3)
    for args in ([x, [..., 9, 1], y, [1, 0]], [x, (0, 1, 2), y, [2, 1], []], [x, [2, 1, 0]], ["i,", y[0], 0.1]):
        np.testing.assert_array_equal(tw.einsum(*args).numpy(), np.einsum(*args), strict=True)
    assert tw.einsum("i,i", tw.ones(2, tw.float64), [0.1, 0], optimize="greedy").item() == 0.1
    assert tw.einsum("i,", tw.ones(2, tw.float16), 2.0).dtype is tw.float16
    torch = pytest.importorskip("torch")
    np.testing.assert_array_equal(tw.einsum("abi,ic", torch.tensor(x), y).numpy(), x @ y)


def test_a_sum_has_the_type_of_a_matrix_product_and_no_sum_that_of_a_product(cpu):
    small, flags, half = tw.full(3, 100, tw.int8), tw.ones(3, tw.bool), tw.full(3, 2049, tw.int32).astype(tw.float16)
    results = [tw.einsum("i,i", small, small), tw.einsum("i,i,i", small, small, small), tw.einsum("i,i", flags, flags)]
    assert [(x.item(), x.dtype) for x in results] == [(30_000, tw.int32), (3_000_000, tw.int32), (3, tw.int32)]
    assert [tw.einsum("i,j", x, x).dtype for x in (small, flags)] == [tw.int8, tw.bool]
    assert tw.einsum("i,i,", half, half, tw.tensor(1.0, tw.float64)).item() == 3 * 2048**2  # beyond float16


def test_one_operand_with_no_sum_gives_a_view_and_others_give_new_memory(cpu):
    x = tw.zeros((2, 2))
    tw.einsum("ii->i", x)[...] = 1
    tw.einsum("ij,", x, 1)[...] = 5
    tw.einsum("ijk->ij", x[..., None])[...] = 5
    assert x.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("args", "error", "words"),
    [
        (["ij,jk", (2, 3), (2, 3)], ValueError, "label 'j' has the length 2 in operand 1, but 3 before"),
        (["...,...", (2,), (3,)], ValueError, "an axis of '...'"),
        (["ii", (1, 3)], ValueError, "diagonal along 'i'"),
        (["ijk", (2, 3)], ValueError, r"shape \(2, 3\), which does not fit 'ijk'"),
        (["...ijk", (2, 3)], ValueError, "does not fit"),
        (["i,i", (2,)], ValueError, "subscripts for 2 operands, but was given 1"),
        (["i"], ValueError, "was given 0"),
        (["i->ii", (2,)], ValueError, "twice"),
        (["i->j", (2,)], ValueError, "which no operand has"),
        (["...i->i", (2, 3)], ValueError, "needs a '...' too"),
        (["i..", (2,)], ValueError, "cannot read '.'"),
        (["i->i->i", (2,)], ValueError, "cannot read '-'"),
        ([(2,), [-1]], ValueError, "integers from 0 up"),
        ([(2,), "i"], TypeError, "a list of integers"),
        ([(2,)], TypeError, "a list of integers"),
        (["i,", (2,), None], TypeError, "not NoneType"),
    ],
)
def test_bad_input_is_explained(cpu, args, error, words):
    with pytest.raises(error, match=words):
        tw.einsum(*(tw.zeros(x) if isinstance(x, tuple) else x for x in args))


def test_operands_must_be_numbers_on_one_device(late):
    with pytest.raises(ValueError, match="on one device"):
        tw.einsum("i,i", tw.zeros(2), tw.zeros(2, device="late:1"))
    with pytest.raises(TypeError, match="char"):
        tw.einsum("i->", tw.zeros(2, tw.char))


def test_tensordot(cpu):
    x, y = np.arange(24.0).reshape(2, 3, 4), np.arange(24.0).reshape(4, 3, 2)
    for axes in (0, 1, np.int64(1), (0, -1), ([1, 2], [1, 0]), [range(3), (2, 1, 0)], ((), ())):
        np.testing.assert_array_equal(
            tw.tensordot(tw.tensor(x), y, axes).numpy(), np.tensordot(x, y, axes), strict=True
        )
    refusals = {2: "cannot pair axis 1", 4: "sum over 4", (0, 3): "out of range", ((1, 1), (1, 0)): "named twice"}
    for axes, words in refusals.items():
        with pytest.raises(ValueError, match=words):
            tw.tensordot(x, y, axes)


@pytest.mark.parametrize(
    ("subscripts", "lengths", "dtype"),
    [
        ("ik,kj", {"ij": 18, "k": 40}, np.complex128),
        ("ki,jk", {"ij": 18, "k": 40}, np.complex128),
        ("ki,jk", {"ij": 17, "k": 35}, np.complex64),
        ("asb,bsc", {"ac": 16, "s": 3, "b": 20}, np.float32),
        ("ki,kj", {"ij": 16, "k": 100}, np.float16),
        ("bij,bjk->bik", {"b": 20, "ijk": 3}, np.float32),
        ("ij,ji", {"i": 30, "j": 21}, np.complex128),
    ],
    ids=str,
)
def test_each_kernel_when_lowered(device, as_if_large, subscripts, lengths, dtype):
    check(subscripts, *(whole(np.random.default_rng(shape), shape, dtype) for shape in shapes_of(subscripts, lengths)))


@pytest.mark.parametrize("dtype", [tw.float32, tw.complex128], ids=str)
@pytest.mark.parametrize(
    ("subscripts", "lengths"),
    [
        ("bqhd,bkhd->bhqk", {"bh": 8, "qk": 1024, "d": 64}),
        ("bhqk,bkhd->bqhd", {"bh": 8, "qk": 1024, "d": 64}),
        ("ijk,jl->ilk", {"ijkl": 320}),
        ("abcd,cdij->ijab", {"abcd": 64, "ij": 24}),
        ("asb,bsc->ac", {"abc": 1024, "s": 4}),
        ("ki,jk->ij", {"ijk": 3001}),
        ("bij,bjk->bik", {"b": 1 << 22, "ijk": 3}),
        ("bi,bi->b", {"b": 1 << 20, "i": 100}),
    ],
    ids=str,
)
def test_only_the_result_is_allocated(nvrtc, allocations, subscripts, lengths, dtype):
    with stand_in_gpu() as launches:
        operands = [tw.empty(shape, dtype) for shape in shapes_of(subscripts, lengths)]
        allocations.clear()
        result = tw.einsum(subscripts, *operands)
        assert allocations == [result.size * dtype.size] and len(launches) == 1


@pytest.mark.parametrize(("m", "n"), [(1, 1), (4, 4), (64, 64)])
def test_a_long_sum_is_shared_by_the_whole_gpu(nvrtc, allocations, m, n):
    with stand_in_gpu():
        a, b = tw.empty((m, 1 << 24)), tw.empty((1 << 24, n))
        allocations.clear()
        a @ b
    result, partial_sums = allocations
    assert 132 <= partial_sums // result <= 1024


def test_three_operands_take_a_cheap_order(cpu, allocations):
    x = tw.ones((40, 40))
    assert tw.einsum("ij,jk,k->i", x, x, x[0]).tolist() == [1600] * 40
    assert max(allocations[1:]) == 40 * 4


def test_a_graph_replays_a_contraction(real_device):
    x = tw.ones((40, 40))
    with tw.capture() as graph:
        y = tw.einsum("ij,jk,ki,->", x, x, x, 2)
    x *= 2
    graph.replay()
    assert y.item() == 2 * 80**3


def test_opt_einsum_is_imported_only_when_needed():
    program = "import sys, tilewright as tw; tw.einsum('i,i', [1], [2]); print('opt_einsum' in sys.modules)"
    assert output_of("-c", program, TILEWRIGHT_DEVICE="cpu") == "False"


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize(
    ("subscripts", "lengths"),
    [
        ("bqhd,bkhd->bhqk", {"bh": 3, "qk": 500, "d": 72}),
        ("awb,asc,wstv,btd->cvd", {"abcd": 200, "st": 2, "wv": 5}),
        ("acik,kbcj->abij", {"abc": 41, "ijk": 13}),
        ("ki,kj", {"ij": 40, "k": 100_001}),
        ("i,ij", {"ij": 3000}),
        ("i,i", {"i": 5_000_001}),
    ],
    ids=str,
)
def test_large_contractions(gpu, subscripts, lengths, dtype):
    arrays = [whole(np.random.default_rng(shape), shape, dtype) for shape in shapes_of(subscripts, lengths)]
    expected = np.einsum(subscripts, *(x.astype(complex) for x in arrays), optimize=("optimal", 1 << 30))
    np.testing.assert_allclose(tw.einsum(subscripts, *map(tw.tensor, arrays)).numpy(), expected, rtol=1e-5)
