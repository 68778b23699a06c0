"""`ops.matmul` takes what `@` takes, on our tensors and PyTorch's."""

import numpy as np
import pytest
from support import integers

import tilewright as tw
from tilewright import ops

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
PAIRS = [
    ("int8", "int8"), ("bool", "bool"), ("uint8", "int64"), ("complex128", "complex128"), ("float16", "float32"),
    ("int32", "float16"), ("float64", "complex64"),
]  # fmt: skip


def values(dtype, *shape):
    return (integers(*shape, low=0) * (1 - 2j if dtype.startswith("complex") else 1)).astype(dtype)


@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_every_type_gives_what_the_operator_does(real_device, left, right):
    for x, y in ((values(left, 2, 5, 9), values(right, 7, 9).T), (values(left, 0), values(right, 0, 3))):
        a, b = tw.tensor(x), tw.tensor(y.T).T
        expected, theirs = (a @ b).numpy(), [torch.tensor(each, device=real_device) for each in (x, y)]
        np.testing.assert_array_equal(expected, x.astype(complex) @ y)
        for result in (ops.matmul(a, b).numpy(), ops.matmul(*theirs).cpu(), ops.matmul(*theirs, split_k=1).cpu()):
            np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_host_data_beside_a_tensor(real_device, dtype):
    x = values(dtype, 2, 2)
    ours, theirs = tw.tensor(x), torch.tensor(x, device=real_device)
    for data in ([0.1, 2], ([1, 2], [3, 4]), np.arange(2.0)[::-1]):
        for order in (1, -1):
            expected = tw.Tensor.__matmul__(ours, data) if order == 1 else ours.__rmatmul__(data)
            for tensor in (ours, theirs):
                result = tw.from_dlpack(ops.matmul(*(tensor, data)[::order]))
                assert result.dtype is expected.dtype
                np.testing.assert_allclose(result.numpy(), expected.numpy(), rtol=1e-15 if dtype == "float64" else 1e-6)
    assert isinstance(ops.matmul([1, 2], theirs), torch.Tensor) and isinstance(ops.matmul(x, theirs), tw.Tensor)


def test_bad_types_are_explained(cpu):
    with pytest.raises(TypeError, match="no integer type holds both"):
        ops.matmul(tw.zeros(2, tw.uint64), tw.zeros(2, tw.int8))
    with pytest.raises(TypeError, match="`a` of ops.matmul: expected a tensor, not list"):
        ops.matmul([1], [1])
    with pytest.raises(ValueError, match="do not multiply"):
        ops.matmul(torch.zeros(2, 1, 3, dtype=torch.int8), torch.zeros(3, 3, 1))


def promoted(a, b):
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(dtype) @ b.to(dtype)


def with_gradients(multiply, a, b):
    c = multiply(a, b.mH)
    return c, torch.autograd.grad(c.sin().real.sum(), [x for x in (a, b) if x.requires_grad])


def leaves(left, right, device):
    a, b = (torch.tensor(x, device=device) for x in (values(left, 2, 3, 4), values(right, 5, 4)))
    return [(x / 32).requires_grad_() if x.is_floating_point() or x.is_complex() else x for x in (a, b)]


@pytest.mark.parametrize(
    ("left", "right"),
    [("complex128", "complex128"), ("float32", "complex128"), ("complex64", "float32"), ("int8", "float32")],
)
def test_gradients(real_device, left, right):
    a, b = leaves(left, right, real_device)
    torch.testing.assert_close(with_gradients(ops.matmul, a, b), with_gradients(promoted, a, b), atol=1e-4, rtol=1e-5)


def test_under_the_compiler(real_device):
    def products(multiply, a, b, whole):
        return multiply(a, b.mH), multiply(whole, whole), multiply(a, np.ones(4)), multiply([1, 0.5, 2], a)

    def plain(a, b):
        return promoted(*(torch.as_tensor(x, device=real_device) for x in (a, b)))

    (a, b), whole = leaves("float32", "complex128", real_device), torch.full((2, 2), 100, dtype=torch.int8)
    compiled = torch.compile(products, fullgraph=True, backend="aot_eager")
    results = compiled(ops.matmul, a, b, whole.to(real_device))
    expected = [plain(a, b.mH), torch.full((2, 2), 20_000, dtype=torch.int32, device=real_device)]
    expected += [plain(a, np.ones(4)), plain([1, 0.5, 2], a)]
    torch.testing.assert_close(results, expected)
    gradients = (torch.autograd.grad(sum(y.abs().sum() for y in ys), (a, b)) for ys in (results, expected))
    torch.testing.assert_close(*gradients)
