import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tilewright as tw
from tilewright.dtypes import SCALARS

SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)


@pytest.mark.parametrize("dtype", SCALARS, ids=str)
def test_every_type_makes_a_round_trip(real_device, dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype.numpy)
    tensor = tw.tensor(values)
    assert (tensor.dtype, tensor.shape, tensor.strides) == (dtype, (2, 3), (3, 1))
    assert tensor.T.copy().to("cpu").numpy().tobytes() == values.T.tobytes()
    assert tw.ones(3, dtype).numpy().tobytes() == np.ones(3, dtype.numpy).tobytes()


def test_default_types(real_device):
    made = [tw.zeros(1), tw.full(1, 3), tw.arange(2), tw.arange(2.0), tw.tensor([1.5]), tw.tensor([1]), tw.tensor(True)]
    assert [t.dtype for t in made] == [tw.float32, tw.float32, tw.int64, tw.float32, tw.float32, tw.int64, tw.bool]
    assert tw.tensor(np.ones(1)).dtype is tw.float64 and tw.tensor([0.1], tw.float64).item() == 0.1
    assert tw.tensor([2**64 - 1, 1], tw.uint64).tolist() == [2**64 - 1, 1]


def test_ranges_and_eye(real_device):
    for args in ((5,), (2, 3000, 7), (5, -5, -3), (0,), (3, 1), (0.5, 2.0, 0.25)):
        np.testing.assert_array_equal(tw.arange(*args).numpy(), np.arange(*args))
    for args, options in (((0, 1, 7), {}), ((3, -2, 1), {}), ((0, 1, 0), {}), ((0, 1, 4), {"endpoint": False})):
        np.testing.assert_allclose(
            tw.linspace(*args, tw.float64, **options).numpy(), np.linspace(*args, **options), 1e-15
        )
    for args in ((3, 5), (5, 3), (1,), (4,)):
        np.testing.assert_array_equal(tw.eye(*args).numpy(), np.eye(*args))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: tw.zeros((2**40, 2**40)), ValueError, "overflows"),
        (lambda: tw.zeros((2**62, 2**62, 0)), ValueError, "overflows"),
        (lambda: tw.zeros(-1), ValueError, "negative"),
        (lambda: tw.zeros(1.5), TypeError, "integer"),
        (lambda: tw.zeros(1, "text"), TypeError, "element type"),
        (lambda: tw.zeros(1, tw.tfloat32), TypeError, "only in kernels"),
        (lambda: tw.zeros(1, device="gpu"), ValueError, "choose"),
        (lambda: tw.zeros(1, device="cuda:99"), tw.DeviceError, "no cuda:99"),
        (lambda: tw.eye(0), ValueError, "row"),
        (lambda: tw.full(1, 300, tw.uint8), ValueError, "does not fit"),
        (lambda: tw.tensor([300], tw.uint8), ValueError, "does not fit"),
        (lambda: tw.tensor(["ab"]), TypeError, "element type"),
        (lambda: tw.rand(1, tw.int32), TypeError, "float"),
        (lambda: tw.arange(0, 1, 0), ValueError, "zero"),
        (lambda: tw.zeros(12).reshape(5, 5), ValueError, "reshape must preserve the tensor's size"),
        (lambda: tw.zeros(3).broadcast_to(4), ValueError, "broadcast"),
        (lambda: tw.zeros(3)[3], IndexError, "out of range"),
        (lambda: tw.zeros(3)[0.5], TypeError, "indexed by"),
        (lambda: tw.zeros(3).item(), ValueError, "one element"),
        (lambda: tw.Tensor(), TypeError, "tw.tensor"),
    ],
)
def test_mistakes_are_named(real_device, make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_running_out_of_memory_leaves_the_device_usable(real_device):
    with pytest.raises(tw.OutOfMemoryError) as caught:
        tw.zeros(2**44)
    assert isinstance(caught.value, MemoryError) and tw.ones(2).tolist() == [1, 1]


def test_reused_memory_reads_as_zeros(real_device):
    for read in (lambda t: t.numpy(), lambda t: t.copy().numpy(), lambda t: t[::7].numpy()):
        tw.full(5000, 9.0).sync()
        assert not read(tw.empty(5000)).any()


@given(SHAPES, st.data())
def test_views_follow_numpy(real_device, shape, data):
    values = np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)
    tensor, order = tw.tensor(values), tuple(data.draw(st.permutations(range(len(shape)))))
    key = data.draw(arrays.basic_indices(values.transpose(order).shape, allow_newaxis=True))
    view, expected = tensor.permute(order)[key], values.transpose(order)[key]
    np.testing.assert_array_equal(view.numpy(), expected, strict=True)
    np.testing.assert_array_equal(view.reshape(-1).numpy(), expected.reshape(-1), strict=True)
    view[...] = -1
    values.transpose(order)[key] = -1
    np.testing.assert_array_equal(tensor.numpy(), values)


def test_assignment_broadcasts_converts_and_reads_an_overlap_as_it_was(real_device):
    tensor = tw.zeros((3, 3), tw.int32)
    tensor[0], tensor[1:] = [1, 2, 3], np.array([[4.9], [7.2]])
    tensor[...] = tensor.T
    assert tensor.tolist() == [[1, 4, 7], [2, 4, 7], [3, 4, 7]]


def test_copies_are_independent(real_device):
    source = np.ones(3, np.float32)
    tensor = tw.tensor(source)
    copies = [tensor.copy(), copy.deepcopy(tensor), tw.tensor(tensor), tensor.numpy()]
    source[:], tensor[0] = 5, 2
    assert tensor.tolist() == [2, 1, 1] and all(np.array_equal(each, [1, 1, 1]) for each in copies)


def test_repr_is_like_numpys(cpu):
    assert repr(tw.tensor([1.5, 2], tw.bfloat16)) == "tensor([1.5, 2. ], dtype=bfloat16, device='cpu')"
    assert repr(tw.tensor(3)) == "tensor(3, dtype=int64, device='cpu')"
    assert repr(tw.zeros((0, 3))) == "tensor([], shape=(0, 3), dtype=float32, device='cpu')"
    values = np.arange(7 * 500 * 9).reshape(7, 500, 9)
    assert np.array2string(values, separator=", ", prefix="tensor(") in repr(tw.tensor(values))
    assert "..." in repr(tw.ones(1).broadcast_to(2**50))


def test_pythons_protocols(real_device):
    tensor = tw.arange(6).reshape(3, 2)
    assert len(tensor) == 3 and [row.tolist() for row in tensor] == [[0, 1], [2, 3], [4, 5]]
    assert (bool(tensor[0, 0]), bool(tensor[0, 1:]), float(tensor[2, 1]), "abcd"[tensor[1, 0]]) == (False, True, 5, "c")
    with pytest.raises(TypeError):
        iter(tensor[0, 0])
