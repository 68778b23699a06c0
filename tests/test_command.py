import pytest

from tilewright import disk_cache
from tilewright.command import main
from tilewright.errors import DeviceError
from tilewright.runtime import driver


def test_the_demo_stops_mistakes_and_checks_results(real_device, capsys):
    assert main(["demo"]) == 0
    shown = capsys.readouterr().out
    assert "RaceError" in shown and "BoundsError" in shown and shown.count("matches NumPy") == 2


def test_the_doctor_finds_a_working_device(real_device, capsys):
    assert main(["doctor"]) == 0
    assert f"runs on {'the simulator' if real_device == 'cpu' else 'cuda:0'}" in capsys.readouterr().out


def test_the_doctor_goes_on_after_a_problem_and_fails(cpu, monkeypatch, capsys):
    def old_driver():
        raise DeviceError("the driver is too old")

    monkeypatch.setattr(driver, "device_count", old_driver)
    assert main(["doctor"]) == 1
    shown = capsys.readouterr().out
    assert "PROBLEM: the driver is too old" in shown and "entries" in shown


@pytest.mark.parametrize("command", ["doctor", "demo"])
def test_an_unknown_device_is_named(command, monkeypatch, capsys):
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "tpu")
    assert main([command]) == 1
    assert "'tpu' is not a device" in "".join(capsys.readouterr())


def test_clearing_the_cache_spares_other_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "new"))
    assert main(["cache"]) == 0 and capsys.readouterr().out.startswith("0 entries")
    disk_cache.write(disk_cache.key_of("kernel"), bytes(300_000))
    (notes := tmp_path / "new" / "notes.txt").write_text("mine")
    assert main(["cache", "show"]) == 0 and "0.3 MB" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0 and list(notes.parent.iterdir()) == [notes]
