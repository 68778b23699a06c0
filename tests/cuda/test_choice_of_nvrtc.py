"""Which NVRTC is taken where both may be installed, and what is said of one that does not do."""

import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright import cuda_libraries
from tilewright.backends.cuda.codegen import nvrtc as compiler

WHEELS = {13: "nvidia/cu13/lib/libnvrtc.so.13", 12: "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"}


@pytest.fixture
def uncached(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_NVRTC", raising=False)
    for name in ("nvrtc_file", "nvrtc"):
        monkeypatch.setattr(cuda_libraries, name, getattr(cuda_libraries, name).__wrapped__)


@pytest.fixture
def machine(uncached, tmp_path, monkeypatch):
    def set_up(driver, *wheels):
        for file in (tmp_path / WHEELS[major] for major in wheels):
            file.parent.mkdir(parents=True)
            file.write_bytes(b"not a library")
        monkeypatch.setattr(cuda_libraries, "driver_version", lambda: driver)

    monkeypatch.setattr(sys, "path", [str(tmp_path), *(folder for folder in sys.path if "-packages" not in folder)])
    monkeypatch.setattr(cuda_libraries, "_open", lambda name: None)
    return set_up


@pytest.mark.parametrize(
    ("driver", "wheels", "chosen"),
    [((13, 0), (12, 13), 13), ((14, 0), (12, 13), 13), (None, (12, 13), 13), ((12, 8), (12, 13), 12),
     ((13, 0), (12,), 12), ((12, 8), (13,), 13)],
)  # fmt: skip
def test_the_driver_decides(machine, tmp_path, driver, wheels, chosen):
    machine(driver, *wheels)
    assert Path(cuda_libraries.nvrtc_file().path) == (tmp_path / WHEELS[chosen]).resolve()


def test_one_that_is_in_no_wheel_is_left_to_the_system_s_loader(nvrtc, monkeypatch):
    loaded = compiler.library()
    monkeypatch.delenv("TILEWRIGHT_NVRTC", raising=False)
    monkeypatch.setattr(sys, "path", [])
    assert Path(cuda_libraries._find_nvrtc(loaded.version[0])).samefile(loaded.path)


def test_each_file_and_each_release_of_it_has_its_own_identity(machine, tmp_path, monkeypatch):
    machine((13, 0), 12, 13)
    identities = [compiler.identity()]
    (tmp_path / WHEELS[13]).write_bytes(b"a newer release")
    identities.append(compiler.identity())
    monkeypatch.setenv("TILEWRIGHT_NVRTC", str(tmp_path / WHEELS[12]))
    assert len({*identities, compiler.identity()}) == 3


@pytest.mark.parametrize("wheels", [(), (12, 13)], ids=["absent", "damaged"])
@pytest.mark.parametrize(("driver", "package"), [(None, "nvrtc==13"), ((12, 8), "nvrtc-cu12>=12.8")])
def test_without_one_the_package_for_the_driver_is_named(machine, driver, wheels, package):
    machine(driver, *wheels)
    with pytest.raises(tw.CompileError, match=f'did not load.*\n.*pip install "nvidia-cuda-{package}'):
        compiler.compile_source("", "kernel", "sm_80")


@pytest.mark.parametrize(
    "name", ["absent.so", __file__, np._core._multiarray_umath.__file__], ids=["absent", "text", "other"]
)
def test_a_wrong_setting_is_not_passed_over(uncached, monkeypatch, name):
    monkeypatch.setenv("TILEWRIGHT_NVRTC", name)
    with pytest.raises(tw.CompileError, match="did not load.*\n.*Unset TILEWRIGHT_NVRTC"):
        compiler.compile_source("", "kernel", "sm_80")


def test_one_that_is_too_old_is_named(machine, monkeypatch):
    machine((12, 6), 12)
    monkeypatch.setattr(cuda_libraries, "nvrtc", lambda: cuda_libraries.Nvrtc(None, (12, 6), "there"))
    with pytest.raises(tw.CompileError, match=r"NVRTC 12\.6, from there, is too old\n.*cu12>=12\.8.*PyTorch"):
        compiler.compile_source("", "kernel", "sm_80")


@pytest.mark.parametrize("target", ["sm_95", "sm_990"])
def test_an_architecture_that_it_does_not_know_is_named(nvrtc, target):
    with pytest.raises(tw.CompileError, match=f"NVRTC .* does not know {target}\n.*--upgrade"):
        compiler.compile_source("", "kernel", target)
