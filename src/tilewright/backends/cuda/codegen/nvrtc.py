"""Compiles CUDA C++ with NVRTC, which needs no GPU and no toolkit."""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright import cuda_libraries, disk_cache
from tilewright.errors import CompileError

# Fusing is off because `transforms.fusion` does it. The suppressed notes are about unused helpers and their templates.
_OPTIONS = (
    "-std=c++17",
    "--fmad=false",
    "-lineinfo",
    "--ptxas-options=-v",
    "-diag-suppress=68,111,128,177,186,514,550",
)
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


def identity() -> str:
    """Text that changes whenever NVRTC does, for the keys of caches."""
    with _finding_nvrtc():
        return repr(cuda_libraries.nvrtc_file())


def library() -> cuda_libraries.Nvrtc:
    """Load NVRTC, and refuse one that is too old."""
    with _finding_nvrtc():
        nvrtc = cuda_libraries.nvrtc()
    if nvrtc.version < cuda_libraries.OLDEST_NVRTC:
        raise CompileError(f"{nvrtc}, is too old", _advice())
    return nvrtc


def compile_source(text: str, kernel: str, target: str, *extra_options: str) -> Binary:
    options = (f"-arch={target}", *_OPTIONS, *extra_options)
    key = disk_cache.key_of(text, identity(), *options)
    stored = disk_cache.read(key)
    if stored is None:
        nvrtc = library()
        if int(target.removeprefix("sm_").removesuffix("a")) not in _architectures(nvrtc.functions):
            advice = "A newer GPU needs NVIDIA driver 580 or later, and `pip install --upgrade nvidia-cuda-nvrtc`."
            raise CompileError(f"{nvrtc}, does not know {target}", advice)
        if nvrtc.version >= _FIRST_WITH_A_CACHE:
            options += ("--no-cache",)  # what comes from the driver's cache has no report of registers and spills
        stored = _run(nvrtc.functions, text, options, f"NVRTC could not compile `{kernel}` for {target}")
        disk_cache.write(key, stored)
    log, _, cubin = stored.partition(b"\0")
    return Binary(cubin, log.decode(errors="replace"))


@contextlib.contextmanager
def _finding_nvrtc() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CompileError(f"compiling for a GPU needs NVRTC, which did not load: {error}", _advice()) from None


def _advice() -> str:
    if os.environ.get("TILEWRIGHT_NVRTC"):
        return "Unset TILEWRIGHT_NVRTC, or set it to the libnvrtc.so of CUDA 12.8 or later."
    package = cuda_libraries.NVRTC_PACKAGES[cuda_libraries.suitable_majors()[0]]
    return f'On Linux, run `pip install "{package}"`. If PyTorch forbids that, take its build for CUDA 12.8 or later.'


def _architectures(nvrtc: Any) -> list[int]:
    count = ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    numbers = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(numbers)
    return list(numbers)


def _run(nvrtc: Any, text: str, options: tuple[str, ...], failure: str) -> bytes:
    """Compile, and return the log and the cubin with a zero byte between them."""
    program = ctypes.c_void_p()

    def fetch(part: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return buffer.raw

    if status := nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernel.cu", 0, None, None):
        raise CompileError(f"{failure}: {nvrtc.nvrtcGetErrorString(status).decode()}")
    try:
        words = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        status = nvrtc.nvrtcCompileProgram(program, len(options), words)
        log = fetch("ProgramLog").replace(b"\0", b"")
        if status:
            reason = nvrtc.nvrtcGetErrorString(status).decode()
            raise CompileError(f"{failure}: {reason}\n{log.decode(errors='replace').strip()[:4000]}")
        return log + b"\0" + fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
