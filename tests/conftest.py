"""One suite runs on every device present.

- `cpu` is the simulator.
- `sm_80` and `sm_90a` lower each kernel for that target, compile it with NVRTC, and simulate its threads.
- `cuda` is the GPU, and `cuda-sm_89` and the like are the GPU under that TILEWRIGHT_TARGET.

Where the suite itself is run with TILEWRIGHT_TARGET, it applies to `cuda`, and to no test that needs no GPU.
"""

import contextlib
import functools
import gc
import math
import os
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from late_device import LateDevice
from support import HAS_NVRTC, ROOT, building_every_artifact, compiling_what_is_emulated, forget_choices, noting_pytorch

import tilewright as tw
from tilewright.backends.cuda.target import Target
from tilewright.launch import gradients
from tilewright.launch.dispatcher import Dispatcher
from tilewright.launch.forms import Form
from tilewright.launch.specialisation import Plan
from tilewright.launch.targets import missing_from
from tilewright.runtime import allocator, devices, driver
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.host import HostDevice
from tilewright.runtime.work import Work
from tilewright.tensors import transfer

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
_PYTORCH_POOL = 2048  # MiB
GPU = [
    pytest.param(name, marks=[pytest.mark.gpu, pytest.mark.skipif(not driver.device_count(), reason="needs a GPU")])
    for name in ("cuda", "cuda-sm_80", "cuda-sm_89", "cuda-sm_120")
]


def pytest_addoption(parser):
    parser.addoption("--exact-allocations", action="store_true", help="no rounding up, so compute-sanitizer sees edges")
    parser.addoption("--fill-tma-outputs", action="store_true", help="for initcheck, which sees no store by TMA")
    parser.addoption("--most-elements", type=int, help="skip a test when it launches on a larger tensor or grid")
    parser.addoption("--update-records", action="store_true", help="rewrite tests/cuda/records and the public names")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on the GPU")
    Dispatcher._passing = noting_pytorch
    gc.set_threshold(50_000, 5, 20)  # the compiler makes so many objects that the default spends a tenth of the time
    if "TILEWRIGHT_CACHE" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="tilewright-")
        config.add_cleanup(folder.cleanup)
        os.environ["TILEWRIGHT_CACHE"] = folder.name
    if config.getoption("--exact-allocations"):
        allocator.size_class = lambda nbytes: max(nbytes, 1)
    if config.getoption("--fill-tma-outputs"):
        _fill_tma_outputs()
    if most := config.getoption("--most-elements"):
        _skip_launches_above(most)


def _skip_launches_above(most):
    """Every plan is given its sizes, whether the full analysis makes it or a rule does."""
    slot = Plan.sizes

    def check(plan, sizes):
        grid, _, *tensors = sizes
        for shape in (grid, *(shape for shape, _ in tensors)):
            if all(type(n) is int for n in shape) and math.prod(shape) > most:  # a rule is derived on symbols
                pytest.skip(f"it launches on over {most} elements")
        slot.__set__(plan, sizes)

    Plan.sizes = property(slot.__get__, check)


def _fill_tma_outputs():
    """Every other kernel that overwrites a fresh output still gets it unfilled."""
    make_launcher, replaces_all = Form.launcher, Work.replaces_all
    stored_by_tma = {}  # the side effects of those kernels, by id

    def noting_tma_stores(form, variant, call):
        if any(op.kind == "tma_store" for op in variant.lowered.program.body.walk()):
            stored_by_tma[id(variant.artifact.effects)] = variant.artifact.effects
        return make_launcher(form, variant, call)

    Form.launcher = noting_tma_stores
    gradients.allocate_unfilled = gradients.allocate
    Work.replaces_all = lambda work, *rest: (
        replaces_all(work, *rest) and id(getattr(work, "effects", None)) not in stored_by_tma
    )


@pytest.fixture(autouse=True)
def _pytorch_s_memory_is_filled(request, monkeypatch):
    """TMA also stores to PyTorch's tensors, so for initcheck its pools start written. Each graph has its own pools."""
    if not request.config.getoption("--fill-tma-outputs"):
        return
    import torch

    def fill_pools(large_mib, small_blocks):
        sizes = (large_mib, *[1] * small_blocks)
        blocks = [torch.zeros(size << 20, dtype=torch.uint8, device="cuda") for size in sizes]
        blocks.clear()

    def begin_by_filling(graph, *args, begin=torch.cuda.CUDAGraph.capture_begin, **options):
        begin(graph, *args, **options)
        fill_pools(large_mib=32, small_blocks=8)  # captured, so it runs at each replay

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", begin_by_filling)
    if torch.cuda.memory_reserved() < _PYTORCH_POOL << 20:
        fill_pools(large_mib=_PYTORCH_POOL, small_blocks=128)


@functools.cache
def _open(name):
    if name in ("cpu", "cuda"):
        return devices.get_device(name)
    if name.startswith("sm_"):
        return HostDevice(emulates=name)
    return CudaDevice(0)  # plans are kept by device, so each target gets one of its own


def _select(name, monkeypatch):
    chosen = _open(name)
    if name.startswith("cuda-"):
        target = name.removeprefix("cuda-")
        if missing := missing_from(Target.named(chosen.target), Target.named(target)):
            pytest.skip(f"the GPU lacks {', '.join(missing)}")
        monkeypatch.setenv("TILEWRIGHT_TARGET", target)
    monkeypatch.setitem(devices.OPEN, chosen.name, chosen)
    monkeypatch.setenv("TILEWRIGHT_DEVICE", chosen.name)
    with compiling_what_is_emulated():
        yield name
    tw.synchronize()


@pytest.fixture(params=["cpu", "sm_90a", GPU[0]])
def device(request, monkeypatch):
    yield from _select(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "sm_80", "sm_90a", *GPU])
def every_target(request, monkeypatch):
    """For matrix products, the one thing that is lowered differently for each target."""
    yield from _select(request.param, monkeypatch)


@pytest.fixture(params=["cpu", GPU[0]])
def real_device(request, monkeypatch):
    """For what is too large to simulate thread by thread, or does not depend on lowering."""
    yield from _select(request.param, monkeypatch)


@pytest.fixture(params=GPU[:1])
def gpu(request, monkeypatch):
    yield from _select(request.param, monkeypatch)


@pytest.fixture
def cpu(monkeypatch):
    yield from _select("cpu", monkeypatch)


@pytest.fixture
def nvrtc(cpu):
    if not HAS_NVRTC:
        pytest.skip("needs NVRTC")


@pytest.fixture
def clusters():
    """Under TILEWRIGHT_TARGET, a GPU may rightly refuse a tile that only a cluster can hold."""
    if Target.named(tw.target_info()["name"]).max_cluster == 1:
        pytest.skip("needs clusters")


@pytest.fixture(autouse=True)
def artifact_cache():
    """Any test may patch the compiler, so none uses cached artifacts unless its file overrides this fixture."""
    with building_every_artifact():
        yield


@pytest.fixture(autouse=True)
def _only_the_gpu_follows_the_suite_s_target(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.delenv("TILEWRIGHT_TARGET", raising=False)


@pytest.fixture(autouse=True)
def _no_choice_outlives_its_test():
    forget_choices()


@pytest.fixture(autouse=True)
def _no_fault_outlives_its_test():
    yield
    with contextlib.suppress(Exception):
        tw.synchronize()


@pytest.fixture
def transformers(monkeypatch):
    # It must not take examples/kernels.py for the package of that name.
    monkeypatch.delitem(sys.modules, "kernels", raising=False)
    monkeypatch.syspath_prepend(ROOT)  # this saves the path, so it must come before any folder is removed
    sys.path[:] = [folder for folder in sys.path if Path(folder).name != "examples"]
    yield pytest.importorskip("transformers")
    gc.freeze()  # or each later collection walks all that it imported


@pytest.fixture
def quick_collections():
    """Spares `gc.collect()` the millions of objects that were there before the test."""
    gc.freeze()


@pytest.fixture
def late(monkeypatch):
    """Two devices that put work off, "late:0" and "late:1"."""
    for name in ("late:0", "late:1"):
        monkeypatch.setitem(devices.OPEN, name, LateDevice(name))
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "late:0")
    pool, host = LateDevice("pinned").allocator, devices.OPEN["cpu"].default_queue
    monkeypatch.setattr(transfer, "pinned_block", lambda nbytes: pool.allocate(nbytes, host))
    yield "late"
    tw.synchronize()


@pytest.fixture(params=["late", GPU[0]])
def queued(request):
    """A device whose work does not run at once."""
    return request.getfixturevalue("late") if request.param == "late" else request.getfixturevalue("_on_gpu")


@pytest.fixture(params=["cpu", "late", GPU[0]])
def any_device(request):
    return request.getfixturevalue("_on_gpu" if request.param == "cuda" else request.param)


@pytest.fixture
def _on_gpu(monkeypatch):
    yield from _select("cuda", monkeypatch)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The models' tests are long, so they start first, and no worker is left alone with them at the end."""
    items.sort(key=lambda item: item.path.name != "test_models.py")
    gc.freeze()  # what has been imported stays, so no collection need walk it
