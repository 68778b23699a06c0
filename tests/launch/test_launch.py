import threading

import numpy as np
import pytest
from kernels import add, matmul
from support import output_of

import tilewright as tw


@tw.kernel
def affine(z: tw.Out, x: tw.In, scale: float = 2.0, *, shift: int = 0, NEGATE: tw.Const = False):
    value = x.load_like(z) * scale + shift
    z.store(-value if NEGATE else value)


def test_defaults_and_keywords(real_device):
    z, x = tw.zeros(2), tw.tensor([1.0, 2.0])
    affine(z.partition(2), x)
    assert z.tolist() == [2, 4]
    affine(x=x, z=z.partition(2), NEGATE=True, scale=3, shift=np.int32(1))
    assert z.tolist() == [-4, -7]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda z, x: affine(z.partition(4)), TypeError, r"affine\(z: tw.Out, x: tw.In, .*missing `x`"),
        (lambda z, x: affine(z.partition(4), x, 1.0, 2), TypeError, "1 argument too many"),
        (lambda z, x: affine(z.partition(4), x, size=3), TypeError, "no parameter `size`"),
        (lambda z, x: affine(z, x), TypeError, r"z.partition\(shape\)"),
        (lambda z, x: affine(None, x), TypeError, r"z.partition\(shape\)"),
        (lambda z, x: affine(z.partition(4), x.partition(4)), TypeError, "`x` is a tw.In"),
        (lambda z, x: affine(z.partition(4), [1, 2, 3, 4]), TypeError, "`x` is a tw.In"),
        (lambda z, x: affine(z.partition(4), x, "2"), TypeError, "`scale` takes float"),
        (lambda z, x: affine(z.partition(4), x, 1j), TypeError, "`scale` takes float"),
        (lambda z, x: affine(z.partition(4), x, shift=1.0), TypeError, "`shift` takes int"),
        (lambda z, x: affine(z.partition(4), x, shift=2**63), ValueError, "does not fit"),
        (lambda z, x: affine(z.partition(4), x, NEGATE=[1]), TypeError, "tw.Const"),
        (lambda z, x: affine(z.partition(4), x, NEGATE=x), TypeError, "tw.Const"),
        (lambda z, x: affine(z.partition(None), x), tw.CompileError, "run time"),
        (lambda z, x: z.partition(0), ValueError, "positive"),
        (lambda z, x: z.partition(1.5), TypeError, "integer"),
        (lambda z, x: z.partition((2, 2)), ValueError, "one size for each axis"),
        (lambda z, x: affine.using(grid=3)(z.partition(2), x), ValueError, r"\(2,\) .* \(3,\)"),
        (lambda z, x: affine.using(grid=-1), ValueError, "negative"),
        (lambda z, x: affine.using(warps=0), ValueError, "positive"),
        (lambda z, x: affine.compile(z.partition(4), x, target="sm_70"), ValueError, "choose sm_80"),
    ],
)
def test_a_wrong_call_is_refused_with_the_choices(real_device, call, error, words):
    z, x = tw.ones(4), tw.ones(4)
    affine(tw.zeros(4).partition(4), x)  # the quick path must refuse it too
    with pytest.raises(error, match=words):
        call(z, x)
    assert z.tolist() == [1] * 4


def test_tensors_on_two_devices_are_refused(gpu):
    with pytest.raises(ValueError, match="`z` is on cuda:0 and `x` is on cpu"):
        affine(tw.zeros(4).partition(4), tw.ones(4, device="cpu"))


def test_a_kernel_with_no_output_needs_a_grid(real_device, capsys):
    @tw.kernel
    def hello():
        print(tw.block_index(), tw.grid_shape())

    with pytest.raises(ValueError, match="using"):
        hello()
    hello.using(grid=(1, 2))()
    hello.using(grid=(3, 0))()
    tw.synchronize()
    assert capsys.readouterr().out == "(0, 0) (1, 2)\n(0, 1) (1, 2)\n"


def test_outputs_must_give_one_grid(cpu):
    @tw.kernel
    def two(a: tw.Out, b: tw.Out):
        a.store(1)
        b.store(2)

    with pytest.raises(ValueError, match="one grid"):
        two(tw.zeros(8).partition(4), tw.zeros(8).partition(2))


@pytest.mark.parametrize(
    ("written", "read", "refused"),
    [
        (np.s_[:, :4], np.s_[:, 4:], False),
        (np.s_[::2], np.s_[1::2], False),
        (np.s_[:4], np.s_[4:], False),
        (np.s_[:], np.s_[:], True),
        (np.s_[:4], np.s_[3:7], True),
        (np.s_[:, :4], np.s_[::-1, 3:7], True),
    ],
)
def test_a_launch_is_refused_only_if_written_memory_overlaps(real_device, written, read, refused):
    values = np.arange(64, dtype=np.float32).reshape(8, 8)
    whole = tw.tensor(values)
    affine(tw.zeros((8, 8))[written].partition((4, 4)), tw.zeros((8, 8))[read])  # the same plan, with no overlap
    if refused:
        with pytest.raises(tw.OwnershipError, match="`z` is written, and overlaps `x`"):
            affine(whole[written].partition((4, 4)), whole[read])
    else:
        affine(whole[written].partition((4, 4)), whole[read])
        values[written] = 2 * values[read]
    np.testing.assert_array_equal(whole.numpy(), values)


def test_other_writes_that_could_race_are_refused(real_device):
    a = tw.ones((16, 16))
    with pytest.raises(tw.OwnershipError, match="overlaps `a`"):
        matmul(a.partition((16, 16)), a, tw.ones((16, 16)))
    with pytest.raises(tw.OwnershipError, match="overlaps itself"):
        affine(tw.ones(1).broadcast_to(8).partition(4), tw.ones(8))


def test_a_fresh_output_that_is_partly_written_is_zero_elsewhere(real_device):
    @tw.kernel
    def some(z: tw.Out, how: tw.Const, flag: bool):
        if how == "return" and flag:
            return
        if how == "branch" and not flag or how in ("return", "view"):
            z.store(1)
        z.store(z.load() if how == "read" else 1, mask=how == "read" or (how == "mask" and tw.arange(512) < 0))

    for how in ("return", "branch", "mask", "read", "view"):
        tw.full(512, 9.0).sync()
        z = tw.empty(512)
        some(z[: 8 if how == "view" else None].partition(512), how, True)
        assert z.numpy().sum() == 8 * (how == "view")


def test_two_python_threads_make_the_first_call_at_once(real_device):
    kernel, start, results = tw.kernel(affine.__wrapped__), threading.Barrier(4), {}

    def work(n):
        z, x = tw.zeros(100), tw.full(100, n)
        start.wait()
        for _ in range(50):
            kernel(z.partition(64), x, shift=n)
        results[n] = set(z.tolist())

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: {3 * n} for n in range(4)}


def test_annotations_may_be_strings(cpu):
    element = tw.int8

    @tw.kernel
    def put(z: "tw.Out", x: "tw.In | None", n: "element"):
        z.store(n + n if x is None else 0)

    z = tw.zeros(1, tw.int32)
    put(z.partition(1), None, 100)
    assert z.item() == -56


def test_importing_loads_no_cuda_library_and_no_pytorch():
    script = """
        import os, sys, tilewright
        maps = open("/proc/self/maps").read() if os.path.exists("/proc/self/maps") else ""
        print([name for name in ("libcuda", "libnvrtc") if name in maps], end=" ")
        print([name for name in ("torch", "cuda.bindings") if name in sys.modules])
    """
    assert output_of("-c", script) == "[] []"


def test_a_forked_child_gets_a_clear_error(gpu):
    script = """
        import os, tilewright as tw
        from kernels import add
        def child(work):
            if os.fork() == 0:
                try:
                    print(work(), flush=True)
                except tw.DeviceError as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()
        child(lambda: tw.ones(1).item())
        z, x = tw.zeros(4).partition(4), tw.ones(4)
        add(z, x, x), add(z, x, x)
        child(lambda: add(z, x, x))
        child(lambda: tw.ones(1).item())
        print(x.numpy().sum())
    """
    before, launch, allocation, parent = output_of("-c", script).splitlines()
    assert (before, parent) == ("1.0", "4.0") and launch == allocation and "fork" in launch and "spawn" in launch


def test_compile_runs_nothing(nvrtc):
    z = tw.zeros(4)
    compiled = add.compile(z.partition(4), tw.ones(4), tw.ones(4), target="sm_80")
    assert "__global__" in compiled.cuda and "sm_80" in compiled.log and not z.numpy().any()
