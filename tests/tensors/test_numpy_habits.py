"""NumPy's dtypes and functions, used on tensors."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import dtypes

MATRIX = np.array([[4, 1, 2], [1, 5, 0], [2, 0, 7]], np.float32)


@pytest.mark.parametrize("dtype", dtypes.NUMBERS, ids=str)
def test_a_type_equals_numpy_s_of_its_name_and_no_other(dtype):
    for other in dtypes.NUMBERS:
        for theirs in np.dtype(other.name), np.dtype(other.name).type:
            assert (dtype == theirs) == (theirs == dtype) == (not dtype != theirs) == (dtype is other)  # noqa: SIM202
    assert np.dtype(dtype) == np.zeros(3, dtype).dtype == np.dtype(dtype.name)
    assert {np.dtype(dtype.name): 1}[dtype] == {dtype: 1}[np.dtype(dtype.name)] == 1


def test_what_a_type_does_not_equal():
    @tw.types.struct
    class float32:
        x: tw.float32

    for ours in tw.tfloat32, tw.types.atomic(tw.float32), float32:
        assert ours != np.float32 and np.dtype("float32") != ours and ours != tw.float32
    assert tw.float64 not in (None, np.floating, np.generic, np.dtype(">f8"), np.float64(0))
    assert np.issubdtype(tw.float64, np.floating) and np.finfo(tw.float32).bits == 32


def test_a_kernel_tells_numpy_s_type_from_ours(cpu):
    @tw.kernel
    def is_ours(out: tw.Out, kind: tw.Const):
        out.store(tw.full(out.shape, kind is tw.float32))

    for kind in tw.float32, np.dtype("float32"), np.float32, tw.float32:
        out = tw.zeros(1, tw.bool)
        is_ours(out.partition(1), kind)
        assert out.item() == (kind is tw.float32)


@pytest.mark.parametrize(
    "call",
    [
        np.sum, np.exp, np.transpose, np.round, np.linalg.norm, np.linalg.inv, np.median, np.std, np.cumsum, np.sort,
        np.unique, np.fft.fft, np.argmax, np.diff, np.around, np.add.reduce,
        lambda x: np.sum(x, 0, np.float64),
        lambda x: np.sum(x, where=x > 1, initial=3),
        lambda x: np.sum(a=x, axis=1, out=np.zeros(3)),
        lambda x: np.max(x, axis=0, keepdims=True),
        lambda x: np.max(x * 1j),
        lambda x: np.sum(x.astype(np.int32) + 2**30),
        lambda x: np.mean(x > 1, axis=1),
        lambda x: np.concatenate([x, MATRIX, x], axis=1),
        lambda x: np.block([[x, x], [x, x]]),
        lambda x: np.reshape(x, -1, order="F"),
        lambda x: np.moveaxis(x, 0, 1),
        lambda x: np.clip(x, 1, 4),
        lambda x: np.allclose(x, MATRIX),
        lambda x: np.where(x > 1, x, 0),
        lambda x: np.einsum("ij,jk", x, x),
        lambda x: np.result_type(x, np.int8),
        lambda x: np.shares_memory(x, x[1:]),
        lambda x: f"{x[0, 0]:.2f}",
    ],
)  # fmt: skip
def test_a_numpy_function_gives_what_it_gives_for_an_array(real_device, call):
    got, expected = call(tw.tensor(MATRIX)), call(MATRIX)
    assert type(got) is type(expected)
    np.testing.assert_array_equal(got, expected, strict=True)


def test_what_stays_on_the_device(real_device, monkeypatch):
    x = tw.tensor(MATRIX)
    np.testing.assert_allclose(x, MATRIX)
    monkeypatch.setattr(tw.Tensor, "numpy", None)
    assert {type(y) for y in (MATRIX + x, np.float32(2) * x, np.real(x), np.flip(x))} == {tw.Tensor}
    assert (np.shape(x), np.size(x), np.iscomplexobj(x)) == ((3, 3), 9, False)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.copyto(x[1], 5),
        lambda x: np.copyto(dst=x, src=x[::-1], where=MATRIX > 1),
        lambda x: np.sum(MATRIX, 0, None, x[0]),
        lambda x: np.cumsum(x, axis=0, out=x),
        lambda x: np.clip(x, 1, 2, out=(x,)),
        lambda x: np.dot(MATRIX, MATRIX, x),
        lambda x: np.fill_diagonal(x, -1),
        lambda x: np.putmask(x, x > 2, 0),
        lambda x: (np.put(x, [1], np.nan), np.nan_to_num(x, copy=False, nan=8)),
    ],
)
def test_what_numpy_writes_reaches_the_tensor(real_device, write):
    x, expected = tw.tensor(MATRIX), MATRIX.copy()
    write(x)
    write(expected)
    assert x.tolist() == expected.tolist() != MATRIX.tolist()


def test_a_write_that_cannot_reach_the_tensor_is_refused(cpu):
    x = tw.tensor(MATRIX)
    assert np.round(x, out=x) is x
    with pytest.raises(TypeError):
        np.exp(x, out=x)
    with pytest.raises(TypeError):
        np.add.at(x, 0, 1)
    with pytest.raises(ValueError, match="broadcast"):
        np.copyto(x, np.ones(2))
    with pytest.raises(tw.OwnershipError):
        np.copyto(x.share(), 1)
    assert x.tolist() == MATRIX.tolist()


def test_another_library_s_array_gets_its_turn(cpu):
    class Other:
        def __array_function__(self, function, types, args, options):
            return args[0][0]

    x = tw.zeros(1)
    assert np.concatenate([x, Other()]) is x
