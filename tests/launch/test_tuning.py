import numpy as np
import pytest
from kernels import matmul
from support import integers, output_of, python

import tilewright as tw
from tilewright.runtime.recording import CaptureError


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))


def double(x: tw.Out, BY: tw.Const = 2):
    x.store(x.load() * BY)


def test_a_kernel_that_doubles_in_place_does_so_once(real_device):
    tuned, whole = tw.autotune(x=[64, 256, 1024], warps=[1, 4])(tw.kernel(double)), tw.ones(2000)
    tuned(whole[1::2])
    assert whole.tolist() == [1, 2] * 1000
    tuned(whole[1::2], BY=3)
    assert whole.tolist() == [1, 6] * 1000


def test_explain_reports_as_chosen_only_what_the_call_left_open(nvrtc):
    tuned, x = tw.autotune(x=[64, 256], BY=[2, 4], warps=[1])(tw.kernel(double)), tw.ones(2000)
    assert "nothing is timed: it takes x=64, warps=1\n" in tuned.explain(x, 3)
    assert "it takes BY=2, warps=1\n" in tuned.explain(x.partition(512))


def test_an_atomic_sum_is_right_on_the_first_call(real_device, capsys):
    @tw.autotune(BLOCK=[16, 32, 128])
    @tw.kernel
    def total(out: tw.Atomic, x: tw.In, BLOCK: tw.Const):
        before = out.add(0, x.tiles(BLOCK)[tw.block_index()[0]].sum())
        assert before < 100
        if tw.block_index()[0] == 0:
            print("once")

    out = tw.zeros(1)
    total.using(grid=lambda chosen: tw.cdiv(100, chosen["BLOCK"]))(out, tw.ones(100))
    assert out.item() == 100 and capsys.readouterr().out == "once\n"


def test_configurations_that_do_not_fit_are_skipped(real_device, capsys):
    tuned = tw.autotune([{"c": (4096, 4096)}, {"c": (64, 64)}], BK=[0, 32])(matmul)
    x, c = integers(100, 100, dtype=np.float16), tw.zeros((100, 100))
    assert tuned.best(c, tw.tensor(x), tw.tensor(x)) == {"c": (64, 64), "BK": 32} and not c.numpy().any()
    tuned(c, tw.tensor(x), b=tw.tensor(x))
    assert np.array_equal(c.numpy(), x.astype(np.float32) @ x)
    assert ("3 did not fit" in capsys.readouterr().err) == (real_device == "cuda")


def test_if_none_fits_the_first_error_is_raised(real_device):
    x = tw.ones(8)
    with pytest.raises(tw.CompileError, match="(?s)too large.*No configuration fits"):
        tw.autotune(x=[2**21, 2**22])(tw.kernel(double))(x)
    assert x.tolist() == [1] * 8


def test_what_a_call_gives_is_not_tuned(real_device):
    @tw.autotune(y=[4], VALUE=[1], threads=[1])
    @tw.thread_kernel(threads=64)
    def mark(y: tw.Out, VALUE: tw.Const):
        y[0] = VALUE

    y, z = tw.zeros(8), tw.zeros(8)
    mark(y)
    mark(z.partition(2), VALUE=5)
    assert y.tolist() == [1, 0, 0, 0] * 2 and z.tolist() == [5, 0] * 4


def test_the_faster_configuration_wins(gpu):
    @tw.autotune(x=[256], SPINS=[100_000, 10, 30_000])
    @tw.kernel
    def slow(x: tw.Out, SPINS: tw.Const):
        value = x.load()
        for _ in range(SPINS):
            value = tw.sqrt(value)
        x.store(value)

    assert slow.best(tw.ones(256))["SPINS"] == 10 and "tuned to x=256, SPINS=10" in slow.explain(tw.ones(256))


def test_results_are_kept_on_disk_for_each_class_of_shapes(gpu, tmp_path):
    script = """
        import sys, tilewright as tw
        @tw.autotune(x=[64, 256])
        @tw.kernel
        def fill(x: tw.Out):
            x.store(1)
        for n in sys.argv[1:]:
            fill(tw.zeros(int(n)))
    """
    assert python("-c", script, 1000, 1001, 9000).stderr.count("2 configurations") == 2
    assert python("-c", script, 999).stderr == ""
    for entry in tmp_path.iterdir():
        entry.write_bytes(b"damaged")
    assert "2 configurations" in python("-c", script, 999).stderr and output_of("-c", script, 999) == ""


def test_a_capture_needs_the_tuning_done_beforehand(gpu):
    tuned, x = tw.autotune(x=[64, 256])(tw.kernel(double)), tw.ones(500)
    with pytest.raises(CaptureError, match="launch it once beforehand"), tw.capture():
        tuned(x)
    tuned.best(x)
    with tw.capture() as graph:
        tuned(x)
    graph.replay()
    assert x.tolist() == [2] * 500


def test_pytorch_tensors_are_tuned_on_too(real_device):
    torch = pytest.importorskip("torch")
    tuned, x = tw.autotune(x=[64, 256])(tw.kernel(double)), torch.ones(300, device=real_device)
    for _ in range(3):
        tuned(x)
    assert x.tolist() == [8] * 300


def test_mistakes_are_explained(cpu):
    kernel = tw.kernel(double)
    with pytest.raises(ValueError, match="nothing to tune named `y`; choose from x, BY, warps"):
        tw.autotune(y=[1])(kernel)
    with pytest.raises(ValueError, match="from 1 to 1024 configurations"):
        tw.autotune(x=[])
    for wrong, words in (
        (lambda: tw.autotune(x=(64, 64)), "must be a list"),
        (lambda: tw.autotune(kernel), "takes lists of choices"),
        (lambda: tw.autotune(x=[1])(double), "goes above @tw.kernel"),
        (lambda: tw.autotune(x=[1])(kernel)(), "is missing `x`"),
        (lambda: tw.autotune(x=[1])(kernel)(tw.ones(1), z=1), "cannot take these arguments"),
        (lambda: tw.autotune(BY=[1])(kernel)(tw.ones(1)), "partition"),
    ):
        with pytest.raises(TypeError, match=words):
            wrong()


def test_kernels_from_one_factory_keep_their_own_choices(real_device):
    def factory(size):
        @tw.autotune(x=[16, 32])
        @tw.kernel
        def count(x: tw.Out):
            x.store(tw.arange(size))

        return count

    for size in (16, 32):
        factory(size)(x := tw.zeros(64))
        assert x.max().item() == size - 1


def only_whole(x: tw.Out, step: int, SIZE: tw.Const, WHERE: tw.Const, SLOW: tw.Const):
    """A `SIZE` of 1 always fits, and is slow."""
    assert step % SIZE == 0
    if tw.block_index()[0] == WHERE:
        assert x.extent[1] % SIZE == 0
    value = tw.float32(step)
    for _ in range(200_000 if SIZE == 1 and SLOW else 0):
        value = tw.sqrt(value)
    x[0, 0] += 1 + (value < 0)


@pytest.mark.parametrize("where", [0, 1], ids=["found by the host", "found by the device"])
def test_a_choice_that_fails_on_another_shape_or_scalar_is_made_again(real_device, where):
    tuned = tw.autotune([{"x": (1, None)}], SIZE=[8, 1], SLOW=[real_device == "cuda"])(tw.kernel(only_whole))
    for width, step in ((1000, 8), (1001, 8), (1000, 8), (1000, 3)):
        tuned(x := tw.zeros((3, width)), step, WHERE=where)
        assert x[:, 0].tolist() == [1] * 3
    assert tuned.best(tw.zeros((3, 1008)), 8, WHERE=where)["SIZE"] == 8
