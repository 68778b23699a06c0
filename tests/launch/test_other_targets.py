"""TILEWRIGHT_TARGET: with no GPU, on a stand-in for the driver, and on a GPU."""

from unittest import mock

import kernels
import numpy as np
import pytest
from support import integers

import tilewright as tw
from tilewright import ops
from tilewright.backends.cuda.target import TARGETS, Target
from tilewright.command import doctor, main
from tilewright.compiler import cache
from tilewright.launch.targets import missing_from
from tilewright.launch.tuning import TunedKernel
from tilewright.ops import fallback
from tilewright.runtime import devices
from tilewright.runtime.gpu import CudaDevice

ON_AN_H100 = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_120"]


def afresh(kernel):
    return tw.kernel(kernel.__wrapped__)


def product_arguments():
    a, c = (tw.zeros((256, 256), tw.bfloat16) for _ in range(2))
    return c.partition((128, 128)), a, a


def roomy(z: tw.Out):
    t, words = tw.this_block().rank, tw.shared(30_000)  # 117 KiB
    words[t] = 1
    z[t] = words[t]


@pytest.fixture
def run_as(monkeypatch):
    return lambda name: monkeypatch.setenv("TILEWRIGHT_TARGET", name)


@pytest.fixture
def pretend(nvrtc, monkeypatch):
    """Makes the default device a GPU of some architecture, whose driver does nothing. It can compile, but not run."""

    def install(architecture):
        api = mock.Mock()
        for name in ("cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxGetCurrent", "cuCtxPushCurrent"):
            getattr(api, name).return_value = 0, 1
        api.cuThreadExchangeStreamCaptureMode.return_value = api.cuCtxSynchronize.return_value = 0, 1
        api.cuDeviceGetAttribute.return_value = 0, 8
        api.cuDeviceGetName.return_value = 0, b"GPU"
        api.cuDeviceTotalMem.return_value = api.cuMemAlloc.return_value = 0, 1 << 30
        monkeypatch.setattr("tilewright.runtime.driver.api", lambda: api)
        gpu = CudaDevice(0)
        gpu.target = architecture
        monkeypatch.setitem(devices.OPEN, "cuda:0", gpu)
        monkeypatch.setenv("TILEWRIGHT_DEVICE", "cuda:0")

    yield install
    devices.OPEN["cuda:0"].drain = devices.OPEN["cuda:0"].settle = lambda: None


def test_an_h100_has_all_that_any_target_has():
    assert [name for name, row in TARGETS.items() if missing_from(TARGETS["sm_90a"], row)] == []


def test_without_a_gpu_it_is_the_default_of_compile_and_explain(nvrtc, run_as):
    args = product_arguments()
    expected = kernels.matmul.compile(*args, target="sm_89")
    run_as("sm_89")
    assert kernels.matmul.compile(*args) == expected and "matmul for sm_89" in kernels.matmul.explain(*args)
    assert "matmul for sm_90a" in kernels.matmul.explain(*args, target="sm_90a")
    run_as("")
    assert "matmul for sm_90a" in kernels.matmul.explain(*args)


def test_the_simulator_runs_whatever_the_target(cpu, run_as):
    run_as("sm_89")
    tw.thread_kernel(threads=4)(roomy)((z := tw.zeros(4)).partition(4))
    assert z.tolist() == [1] * 4


@pytest.mark.parametrize("name", ["sm_75", "sm_98", "89", "ada"])
def test_a_bad_name_writes_nothing_and_spoils_nothing(real_device, run_as, name):
    add, x, z = afresh(kernels.add), tw.ones(8), tw.full(8, 5.0)
    run_as(name)
    for launch in (add, tw.autotune(warps=[1, 2])(add)):
        with pytest.raises(ValueError, match=f"TILEWRIGHT_TARGET='{name}' is not a target.*sm_80, sm_86") as caught:
            launch(z.partition(8), x, x)
        assert not hasattr(caught.value, "__notes__"), "it is not that no configuration fits"
    run_as("")
    assert z.tolist() == [5] * 8
    add(z.partition(8), x, x)
    assert z.tolist() == [2] * 8


@pytest.mark.parametrize("name", ["sm_89", "sm_120"])
def test_the_code_is_the_target_s_and_the_cubin_the_gpu_s(pretend, run_as, name):
    pretend("sm_90a")
    run_as(name)
    args = product_arguments()
    compiled, own = kernels.matmul.compile(*args), kernels.matmul.compile(*args, target=name)
    assert compiled.cuda == own.cuda and "for 'sm_90a'" in compiled.log and f"for '{name}" in own.log
    assert tw.target_info() == {
        "name": name,
        "multiprocessors": 8,
        "shared_bytes": 99 * 1024,
        "tile_bytes": 2**20 if name == "sm_120" else 2**18,
        "tma": name == "sm_120",
        "wgmma": False,
    }
    assert f"this GPU, sm_90a, which TILEWRIGHT_TARGET runs as {name}" in kernels.matmul.explain(*args)


@pytest.mark.parametrize(
    ("own", "wanted", "words"),
    [
        ("sm_89", "sm_80", r"lacks 163 KiB of shared memory \(it has 99\).*choose from sm_86, sm_89$"),
        ("sm_80", "sm_120", "lacks tma, clusters of 8 blocks"),
        ("sm_100", "sm_90a", "lacks wgmma"),
    ],
)
def test_what_a_gpu_lacks_is_named(pretend, run_as, capsys, own, wanted, words):
    pretend(own)
    run_as(wanted)
    for action in (kernels.matmul, kernels.matmul.explain, tw.autotune(BK=[32, 64])(kernels.matmul)):
        with pytest.raises(tw.DeviceError, match=f"is {own}, and cannot run as TILEWRIGHT_TARGET={wanted}: it {words}"):
            action(*product_arguments())
    assert main(["doctor"]) == 1 and f"target    PROBLEM: cuda:0 is {own}" in capsys.readouterr().out


def test_cached_artifacts_are_kept_apart_by_target_and_by_gpu(pretend, run_as):
    keys = []
    for own, wanted in [("sm_90a", ""), ("sm_90a", "sm_89"), ("sm_89", ""), ("sm_89", "sm_89")]:
        pretend(own)
        run_as(wanted)
        with mock.patch.object(cache, "fetch", lambda inputs, build: keys.append(inputs) or build()):
            afresh(kernels.add).compile(tw.zeros(8).partition(8), tw.zeros(8), tw.zeros(8))
    assert len(set(keys)) == 3 and keys[2] == keys[3]


def test_tuning_results_are_kept_apart_by_target(pretend, run_as, monkeypatch, tmp_path):
    pretend("sm_90a")
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(TunedKernel, "_tune", mock.Mock(side_effect=[0, 1]))
    monkeypatch.setattr(TunedKernel, "_why_unfit", lambda *args: None)
    depths = []
    for name in ("", "sm_89", "", "sm_89"):
        run_as(name)
        depths.append(tw.autotune(BK=[64, 32])(kernels.matmul).best(*product_arguments())["BK"])
    assert depths == [64, 32, 64, 32]


def test_an_operation_s_tiles_shrink_only_where_they_did_not_fit():
    launch = mock.Mock(side_effect=[tw.CompileError("too much shared memory"), None, None, None])
    for device in ("cuda:0", "cuda:0", "cuda:1"):
        fallback.launch_first_that_fits(launch, [128, 64], device)
    assert [call.args[0] for call in launch.call_args_list] == [128, 64, 64, 128]


def test_the_doctor_names_the_target(nvrtc, run_as, capsys):
    run_as("sm_86")
    assert main(["doctor"]) == 0
    assert "sm_86, with 99 KiB of shared memory, from TILEWRIGHT_TARGET" in capsys.readouterr().out
    run_as("sm_8")
    assert main(["doctor"]) == 1 and "'sm_8' is not a target" in capsys.readouterr().out


@pytest.mark.parametrize(("wanted", "stands_in"), [("", False), ("sm_120", False), ("sm_89", True)])
def test_the_doctor_says_when_a_gpu_stands_in(pretend, run_as, wanted, stands_in):
    pretend("sm_120")
    run_as(wanted)
    assert ("stands in for it" in doctor._target()) == stands_in


@pytest.mark.parametrize("name", ON_AN_H100)
def test_a_gpu_stands_in(gpu, run_as, capsys, name):
    if missing := missing_from(Target.named(devices.get_device().target), TARGETS[name]):
        pytest.skip(f"the GPU lacks {', '.join(missing)}")
    values = integers(304, 304, low=-2, high=3)
    matmul, a, c = afresh(kernels.matmul), tw.tensor(values, tw.bfloat16), tw.zeros((304, 304))
    run_as(name)
    with mock.patch.object(CudaDevice, "load", autospec=True, side_effect=CudaDevice.load) as load:
        matmul(c.partition((128, 128)), a, a)
    np.testing.assert_array_equal(c.numpy(), values @ values)
    compiled = matmul.compile(c.partition((128, 128)), a, a)
    assert load.call_args.args[1] == compiled.cubin and "mma.sync" in compiled.cuda and "wgmma.mma" not in compiled.cuda
    assert main(["doctor"]) == 0 and f"target    {name}, with" in capsys.readouterr().out


def test_a_gpu_keeps_to_the_target_s_shared_memory(gpu, run_as):
    z, q = tw.zeros(4), tw.tensor(np.ones((1, 1, 77, 256)))
    run_as("sm_86")
    with pytest.raises(tw.CompileError, match="shared memory, and sm_86 has 99"):
        tw.thread_kernel(threads=4)(roomy)(z.partition(4))
    assert z.tolist() == [0] * 4
    np.testing.assert_allclose(ops.attention(q, q, q).numpy(), 1)
