"""What is said of each kind of machine, here a folder and a stand-in for the driver."""

from types import SimpleNamespace
from unittest import mock

import pytest

import tilewright as tw
from tilewright.backends.cuda.codegen import nvrtc as compiler
from tilewright.runtime import devices, driver, gpu


@pytest.fixture
def count_gpus(tmp_path, monkeypatch):
    def count(*files, status=None, version=13000):
        for name, text in (file.partition("=")[::2] for file in files):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        library = SimpleNamespace(
            cuInit=lambda flags: status,
            cuDriverGetVersion=lambda out: setattr(out._obj, "value", version),
            cuDeviceGetCount=lambda out: setattr(out._obj, "value", 2),
        )
        monkeypatch.setattr(driver, "_load", lambda: None if status is None else library)
        return driver.device_count.__wrapped__()

    monkeypatch.setattr(driver, "_ROOT", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return count


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("status", "expected"), [(None, 0), (34, 0), (100, 0), (0, 2)])
def test_no_gpu_is_no_problem(count_gpus, status, expected):
    assert count_gpus(status=status) == expected


@pytest.mark.parametrize(
    ("file", "status", "version", "words"),
    [("dev/nvidia0", None, 0, "no libcuda.so.1"), ("dev/nvidia0", 0, 12040, "only CUDA 12.4.*580"),
     ("dev/nvidia0", 803, 13000, "error 803"), ("dev/nvidia3", 100, 13000, "error 100"), ("dev/dxg", 999, 0, "999")],
)  # fmt: skip
def test_an_unusable_gpu_gets_one_sentence(count_gpus, file, status, version, words):
    with pytest.raises(tw.DeviceError, match=words) as caught:
        count_gpus(file, status=status, version=version)
    assert "TILEWRIGHT_DEVICE=cpu" in str(caught.value) and ". " not in str(caught.value)


def test_gpus_that_the_user_hid_are_no_problem(count_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert count_gpus("dev/nvidia0", status=100) == 0


def test_a_card_with_no_driver_is_mentioned(count_gpus):
    with pytest.warns(UserWarning, match="driver 580"):
        assert count_gpus("sys/bus/pci/devices/1/vendor=0x10de\n", "sys/bus/pci/devices/1/class=0x030200\n") == 0


def test_the_advice_works_for_pinned_memory_too(monkeypatch):
    monkeypatch.setattr(devices, "OPEN", {"cpu": devices.OPEN["cpu"]})
    monkeypatch.setattr(driver, "device_count", mock.Mock(side_effect=tw.DeviceError("unusable")))
    monkeypatch.delenv("TILEWRIGHT_DEVICE", raising=False)
    with pytest.raises(tw.DeviceError, match="unusable"):
        tw.pinned(2)
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "cpu")
    assert tw.pinned(2).tolist() == [0, 0]


def test_a_gpu_before_sm_80_is_refused(monkeypatch):
    api = mock.Mock(cuDeviceGet=lambda ordinal: (0, 0), **{"cuDeviceGetAttribute.side_effect": [(0, 7), (0, 5)]})
    monkeypatch.setattr(driver, "api", lambda: api)
    monkeypatch.setattr(driver, "device_count", lambda: 0)
    with pytest.raises(tw.DeviceError, match="cuda:0 is sm_75, and tilewright needs sm_80 or later"):
        gpu.CudaDevice(0)


def test_windows_is_told_that_the_simulator_runs(count_gpus, monkeypatch):
    monkeypatch.setattr(driver.sys, "platform", "win32")
    with pytest.warns(UserWarning, match="simulator"):
        assert count_gpus() == 0


@pytest.mark.parametrize(("version", "target"), [((11, 8), "sm_90a"), ((12, 4), "sm_120")])
def test_an_nvrtc_that_is_too_old_is_named(nvrtc, monkeypatch, version, target):
    old = mock.Mock(nvrtcVersion=lambda: (0, *version), nvrtcGetSupportedArchs=lambda: (0, [80, 86, 89, 90]))
    monkeypatch.setattr(compiler, "_library", lambda: (old, "old"))
    with pytest.raises(tw.CompileError, match=rf"NVRTC {version[0]}\.\d, from .*too old for {target}\n.*PyTorch"):
        compiler.compile_source("", "kernel", target)
