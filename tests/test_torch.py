import pytest
from kernels import add
from support import ROOT, hold_back, lookup, output_of

import tilewright as tw
from tilewright import ops

torch = pytest.importorskip("torch")


@tw.kernel
def scaled_square(y: tw.Out, x: tw.In, scale: float):
    y.store(x.load_like(y) ** 2 * scale)


def backward(ctx, gradient):
    (x,), (scale,) = ctx.saved_tensors, ctx.constants
    return gradient * 2 * scale * x, None


@tw.torch.custom_op(backward=backward)
def square(x: torch.Tensor, scale: float) -> torch.Tensor:
    y = torch.empty_like(x)
    scaled_square(tw.partition(y, (1, 64)), x, scale)
    return y


@tw.torch.custom_op("tests::add_into", mutates_args=["z"])
def add_into(z: torch.Tensor, x: torch.Tensor) -> None:
    add(tw.partition(z, 64), x, x)


def test_an_operator_has_autograd_and_compiles_whole(real_device):
    def model(x):
        z = torch.zeros_like(x[0])
        add_into(z, x[0].detach())
        return (square(x + 1, 3.0) * z).sum()

    compiled = torch.compile(model, fullgraph=True, backend="inductor" if real_device == "cuda" else "aot_eager")
    for rows, function in ((3, model), (3, compiled), (5, compiled)):
        x = torch.randn(rows, 100, device=real_device, requires_grad=True)
        function(x).backward()
        torch.testing.assert_close(x.grad, 12 * (x + 1) * x[0])
    torch.library.opcheck(square, (x, 2.0))


def test_launches_inside_a_cuda_graph(gpu):
    x, index, table = (
        torch.ones(2, 64, device="cuda"),
        torch.zeros(64, dtype=torch.int64, device="cuda"),
        tw.arange(4.0),
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, found = square(square(x, 1.0), 1.0), torch.empty(64, device="cuda")
        lookup(tw.partition(found, 64), table, index)
    del table
    tw.full(4, 9.0)
    x.fill_(2), index.fill_(3)
    graph.replay()
    assert (y == 16).all() and (found == 3).all()
    index[5] = 4
    graph.replay()
    with pytest.raises(tw.BoundsError):
        tw.synchronize()


def test_the_quick_path_for_pytorch_checks_what_the_first_launch_did(gpu):
    kernel = tw.kernel(add.__wrapped__)
    z, x = torch.zeros(1025, device="cuda"), torch.ones(1025, device="cuda")
    for start in (0, 0, 1, 1):
        version = z._version
        kernel(tw.partition(z[start:][:1024], 256), x[:1024], x[:1024])
        assert z._version > version
    assert (z == 2).all()
    with pytest.raises(tw.OwnershipError):
        kernel(tw.partition(z[:1024], 256), z[:1024], x[:1024])
    with pytest.raises(ValueError, match="negation"):
        kernel(tw.partition(z[:1024], 256), x[:1024]._neg_view(), x[:1024])
    with pytest.raises(TypeError, match="missing"):
        kernel(tw.partition(z[:1024], 256), x[:1024])
    ours = tw.zeros(4)
    kernel(ours.partition(4), tw.ones(4), x[:4])
    assert ours.tolist() == [2] * 4 and torch.cuda.current_device() == 0


def test_a_pytorch_tensor_outlives_our_work_on_another_stream(gpu):
    side, z = torch.cuda.Stream(), torch.zeros(4096, device="cuda")
    for _ in range(3):
        x = torch.ones(4096, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
            add(tw.partition(z, 256), x, x)
        del x
        nines = torch.full((4096,), 9.0, device="cuda")
        torch.cuda.synchronize()
        assert (z == 2).all() and (nines == 9).all()


def test_jax_arrays_are_read_only(real_device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x = jax.device_put(jax.numpy.ones(8, "bfloat16"), jax.devices("gpu" if real_device == "cuda" else "cpu")[0])
    z = tw.zeros(8, tw.bfloat16)
    add(z.partition(8), x, x)
    assert jax.numpy.from_dlpack(z).sum() == 16
    with pytest.raises(tw.OwnershipError, match="read-only"):
        add(tw.partition(x, 8), z, z)


def test_the_sharded_example(real_device):
    ranks = 2 if real_device == "cpu" else 1
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    assert "matches" in output_of(
        *launcher, ROOT / "examples" / "sharded_matmul.py", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"
    )


def test_another_librarys_pinned_memory_may_change_at_once(gpu):
    host = torch.ones(1 << 20).pin_memory()
    hold_back(50)
    made = tw.tensor(host.numpy())
    host.fill_(2)
    assert (made.numpy() == 1).all()


def test_an_error_names_the_argument(cpu):
    @tw.kernel
    def copy(y: tw.Out, x: tw.In):
        y.store(x.load_like(y))

    with pytest.raises(ValueError, match="`x`: a meta tensor"):
        copy(tw.partition(torch.zeros(2), 2), torch.zeros(2, device="meta"))
    with pytest.raises(TypeError, match="a size of the grid must be an integer"):
        copy.using(grid=1.5)
    with pytest.raises(TypeError, match="`b` of ops.matmul: expected a tensor, not str"):
        ops.matmul(torch.zeros(2), "ab")
