"""Compiles the peers that are written in CUDA C++, with nvcc, and calls their launchers."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch
from harness import Run

from tilewright import disk_cache


def launcher(file_name: str, name: str, *arguments: torch.Tensor | int) -> Run:
    """Bind the function `run_<name>` of a file in this folder."""
    passed = (x if isinstance(x, int) else ctypes.c_void_p(x.data_ptr()) for x in arguments)
    return functools.partial(getattr(_library(file_name), f"run_{name}"), *passed)


@functools.cache
def _library(file_name: str) -> ctypes.CDLL:
    """CUB is slow to compile, so the library is kept in our disk cache."""
    source = Path(__file__).with_name(file_name)
    command = ["nvcc", "-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
    version = subprocess.check_output(["nvcc", "--version"], text=True)
    key = disk_cache.key_of(source.read_text(), *command, version, torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "peers.so")
        if stored := disk_cache.read(key):
            library.write_bytes(stored)
        else:
            subprocess.run([*command, "-o", library, source], check=True)
            disk_cache.write(key, library.read_bytes())
        return ctypes.CDLL(str(library))
