"""Compiles CUDA C++ with NVRTC, which needs no GPU and no toolkit."""

import functools
import os
import re
from typing import Any, NamedTuple

from tilewright import disk_cache
from tilewright.errors import CompileError

# Fusing is off because `transforms.fusion` does it. The suppressed notes are about unused helpers and their templates.
_OPTIONS = (
    "-std=c++17",
    "--fmad=false",
    "-lineinfo",
    "--ptxas-options=-v",
    "-diag-suppress=68,111,128,177,186,514,550",
)
_OLDEST_VERSION = (12, 8)  # the first that has every instruction which we print
_FIRST_WITH_A_CACHE = (12, 9)


class Binary(NamedTuple):
    cubin: bytes
    log: str

    @property
    def spills(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log)))

    @property
    def registers(self) -> int:
        return max(map(int, re.findall(r"Used (\d+) registers", self.log)), default=0)


@functools.cache
def _library() -> tuple[Any, str]:
    """Load NVRTC, and return its bindings and its identity."""
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = load_nvidia_dynamic_lib("nvrtc").abs_path
        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:
        advice = "On Linux, install it with `pip install cuda-bindings nvidia-cuda-nvrtc`."
        raise CompileError(f"compiling for a GPU needs NVRTC, which did not load: {error}", advice) from None
    # The version has no patch number, so the file stands for it.
    stamp = None
    if path and os.path.exists(path):
        status = os.stat(path)
        stamp = status.st_size, status.st_mtime_ns
    return nvrtc, f"{major}.{minor} {stamp}"


def identity() -> str:
    """Load NVRTC, and return text that changes whenever NVRTC does, for the keys of caches."""
    return _library()[1]


def compile_source(text: str, kernel: str, target: str, *extra_options: str) -> Binary:
    nvrtc, _ = _library()
    options = (f"-arch={target}", *_OPTIONS, *extra_options)
    key = disk_cache.key_of(text, identity(), *options)
    stored = disk_cache.read(key)
    if stored is None:
        _require_suitable(nvrtc, target)
        if nvrtc.nvrtcVersion()[1:] >= _FIRST_WITH_A_CACHE:
            options += ("--no-cache",)  # what comes from the driver's cache has no report of registers and spills
        stored = _run(nvrtc, text, options, f"NVRTC could not compile `{kernel}` for {target}")
        disk_cache.write(key, stored)
    log, _, cubin = stored.partition(b"\0")
    return Binary(cubin, log.decode(errors="replace"))


def _require_suitable(nvrtc: Any, target: str) -> None:
    """A process has one NVRTC, which may be an older one that another library loaded first."""
    _, major, minor = nvrtc.nvrtcVersion()
    _, targets = nvrtc.nvrtcGetSupportedArchs()
    generation = int(target.removeprefix("sm_").removesuffix("a"))
    if (major, minor) < _OLDEST_VERSION or generation > max(targets):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        loaded = f"NVRTC {major}.{minor}, from {load_nvidia_dynamic_lib('nvrtc').abs_path}"
        advice = "Upgrade nvidia-cuda-nvrtc. If a library such as PyTorch loaded this one, install its CUDA 13 build."
        raise CompileError(f"this process has {loaded}, which is too old for {target}", advice)


def _run(nvrtc: Any, text: str, options: tuple[str, ...], failure: str) -> bytes:
    """Compile, and return the log and the cubin with a zero byte between them."""
    status, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    if status:
        raise CompileError(f"{failure}: {status.name}")
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        log = log.replace(b"\0", b"")
        if status:
            raise CompileError(f"{failure}: {status.name}\n{log.decode(errors='replace').strip()[:4000]}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(log + b"\0" + cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
