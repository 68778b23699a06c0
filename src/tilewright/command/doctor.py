"""Tries each thing that tilewright needs."""

import platform
from collections.abc import Callable
from importlib import metadata
from typing import Any

import tilewright as tw
from tilewright import cuda_libraries, disk_cache
from tilewright.backends.cuda.codegen import nvrtc
from tilewright.command.demo import add
from tilewright.launch.targets import destination_of, requested_target
from tilewright.runtime import devices, driver
from tilewright.runtime.gpu import CudaDevice


def _packages() -> str:
    def version(name: str) -> str:
        try:
            return f"{name} {metadata.version(name)}"
        except metadata.PackageNotFoundError:
            return f"{name} not installed"

    return ", ".join([f"Python {platform.python_version()}", *map(version, ("tilewright", "numpy", "cuda-bindings"))])


def _driver() -> str:
    version = cuda_libraries.driver_version()
    return f"has CUDA {version[0]}.{version[1]}" if version else "none"


def _gpus() -> str:
    def describe(number: int) -> str:
        try:
            gpu: Any = devices.get_device(f"cuda:{number}")
        except tw.DeviceError as problem:  # the launch shows whether it matters
            return str(problem)
        return f"{gpu.name} is {gpu.model}, {gpu.target}"

    count = driver.device_count()
    if not count:
        return f"none; one needs Linux, sm_80 or later, and {driver.NEEDED}"
    return "; ".join(map(describe, range(count)))


def _target() -> str:
    device = devices.get_device()
    target, architecture = destination_of(device)
    chosen = f"{target.name}, with {target.shared_kib} KiB of shared memory"
    if requested_target():
        chosen += ", from TILEWRIGHT_TARGET"
    if not isinstance(device, CudaDevice):
        return f"{chosen}; only for `compile` and `explain`, since the simulator has no target"
    if architecture != target.architecture:
        return f"{chosen}; {device.name}, an {architecture}, stands in for it"
    return chosen


def _compiler() -> str:
    if platform.system() != "Linux":
        return "NVRTC is only for Linux"
    x, y, z = (tw.zeros(8, device="cpu") for _ in range(3))
    add.compile(z.partition(8), x, y, target="sm_80")
    return f"{nvrtc.library()}, compiles a kernel"


def _launch() -> str:
    z = tw.zeros(8)
    add(z.partition(8), tw.ones(8), tw.ones(8))
    if z.tolist() != [2] * 8:
        raise tw.DeviceError(f"on {z.device}, 1 + 1 gave {z.tolist()}")
    return f"a kernel runs on {'the simulator' if z.device == 'cpu' else z.device}"


def describe_cache() -> str:
    sizes = disk_cache.entries().values()
    most = disk_cache.limit() // 10**6
    return f"{len(sizes)} entries, {sum(sizes) / 1e6:.1f} MB of at most {most}, in {disk_cache.directory()}"


def run() -> bool:
    """Print each finding, and return whether all is well. Having no GPU is not a problem."""
    checks: dict[str, Callable[[], str]] = {
        "packages": _packages,
        "driver": _driver,
        "GPUs": _gpus,
        "target": _target,
        "compiler": _compiler,
        "launch": _launch,
        "cache": describe_cache,
    }
    well = True
    for subject, check in checks.items():
        try:
            finding = check()
        except (tw.Error, ValueError) as problem:
            well = False
            finding = f"PROBLEM: {problem}"
        print(f"{subject:10}{finding}")
    return well
