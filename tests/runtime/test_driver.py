"""What is said of each kind of machine, here a folder and a stand-in for the driver."""

from types import SimpleNamespace
from unittest import mock

import pytest

import tilewright as tw
from tilewright import cuda_libraries
from tilewright.command import main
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
        monkeypatch.setattr(cuda_libraries, "driver", lambda: None if status is None else library)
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
    [("dev/nvidia0", None, 0, "no libcuda.so.1"), ("dev/nvidia0", 0, 12020, "only CUDA 12.2.*550"),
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
    with pytest.warns(UserWarning, match="driver 550"):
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


@pytest.fixture
def install(monkeypatch):
    def packages(bindings, nvrtc):
        api = mock.Mock(side_effect=None if bindings else tw.DeviceError("absent"))
        api.return_value.CUDA_VERSION = bindings
        monkeypatch.setattr(driver, "api", api)
        load = mock.Mock(return_value=cuda_libraries.Nvrtc(None, nvrtc, ""), side_effect=None if nvrtc else OSError)
        monkeypatch.setattr(cuda_libraries, "nvrtc", load)

    monkeypatch.delenv("TILEWRIGHT_NVRTC", raising=False)
    return packages


@pytest.mark.parametrize(
    ("version", "bindings", "nvrtc"),
    [(12040, 12090, (12, 8)), (12080, 12090, (12, 9)), (13000, 12090, (13, 5)), (13000, 13050, (12, 8))],
)
def test_a_driver_runs_packages_of_its_own_cuda_or_an_earlier_one(count_gpus, install, version, bindings, nvrtc):
    install(bindings, nvrtc)
    assert count_gpus("dev/nvidia0", status=0, version=version) == 2


BINDINGS, NVRTC = '"cuda-bindings>=12.9.4,<13"', '"nvidia-cuda-nvrtc-cu12>=12.8"'


@pytest.mark.parametrize(
    ("bindings", "nvrtc", "wanted"),
    [(13050, (13, 5), f"{BINDINGS} {NVRTC}"), (None, None, f"{BINDINGS} {NVRTC}"), (13000, (12, 8), BINDINGS),
     (12090, (13, 0), NVRTC), (12090, (12, 6), NVRTC)],
)  # fmt: skip
def test_a_cuda_12_driver_is_told_just_what_it_lacks(count_gpus, install, bindings, nvrtc, wanted):
    install(bindings, nvrtc)
    with pytest.raises(tw.DeviceError, match=f"only CUDA 12.8, so run `pip install {wanted}`.*driver 580"):
        count_gpus("dev/nvidia0", status=0, version=12080)


def test_the_doctor_says_the_same(count_gpus, install, cpu, monkeypatch, capsys):
    install(13050, None)
    monkeypatch.setenv("TILEWRIGHT_NVRTC", "libnvrtc.so.13")
    with pytest.raises(tw.DeviceError, match="unset TILEWRIGHT_NVRTC and run") as caught:
        count_gpus("dev/nvidia0", status=0, version=12080)
    monkeypatch.setattr(driver, "device_count", driver.device_count.__wrapped__)
    assert main(["doctor"]) == 1
    assert f"driver    has CUDA 12.8\nGPUs      PROBLEM: {caught.value}\n" in capsys.readouterr().out
