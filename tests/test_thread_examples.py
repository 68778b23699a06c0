import ast
import importlib
import importlib.util

import pytest
from support import ROOT

import tilewright as tw
from tilewright.runtime import devices
from tilewright.runtime.host import HostDevice

FOLDER = ROOT / "examples" / "threads"
SMALL = {"bitonic": 64, "nbody": 40, "radix_sort": 300, "transpose": 40}
SMALL |= {"cell_lists": 100, "traversal": 100, "cholesky": 6, "red_black": 21}
NAMES = sorted(path.stem for path in FOLDER.glob("*.py"))


def barriers_in(name):
    calls = (node for node in ast.walk(ast.parse((FOLDER / f"{name}.py").read_text())) if isinstance(node, ast.Call))
    return [call.lineno for call in calls if getattr(call.func, "attr", "") == "sync"]


@pytest.mark.parametrize("name", NAMES)
def test_an_example_checks_its_own_result(device, name):
    size = {"cuda": [], "cpu": [SMALL.get(name, 3000) * 7]}.get(device, [SMALL.get(name, 600)])
    importlib.import_module(f"threads.{name}").check(*size)


@pytest.mark.parametrize(("name", "line"), [(name, line) for name in NAMES for line in barriers_in(name)])
def test_without_one_barrier_an_example_is_refused_or_has_no_race(monkeypatch, tmp_path, name, line):
    lines = (FOLDER / f"{name}.py").read_text().split("\n")
    lines[line - 1] = lines[line - 1].replace(lines[line - 1].strip(), "pass")
    (tmp_path / "mutant.py").write_text("\n".join(lines))
    spec = importlib.util.spec_from_file_location("mutant", tmp_path / "mutant.py")
    mutant = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(mutant)
    monkeypatch.setitem(devices.OPEN, "cpu", HostDevice(emulates="sm_90a"))
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "cpu")
    # A barrier between atomics guards a result, not memory. The detector raises MachineError if it was more than that.
    guards_atomics = "atomic" in "".join(lines) and not (name == "radix_sort" and "targets[t] =" in lines[line - 2])
    try:
        mutant.check(600 if name == "nbody" else SMALL.get(name, 600))  # one tile of bodies needs no second barrier
    except tw.RaceError:
        return
    except (AssertionError, tw.BoundsError):
        pass
    assert guards_atomics, "the proof let a needed barrier go"


def test_the_examples_need_no_check_on_the_device(nvrtc):
    from threads import bitonic, histogram, nbody, reduction, scan, transpose

    x, y = tw.zeros((100, 100)), tw.zeros((100, 100))
    for compiled in (
        bitonic.bitonic_sort.compile(tw.zeros((2, 1024)).partition((1, 1024))),
        histogram.histogram.using(grid=7).compile(tw.zeros(256, tw.uint32), tw.zeros(9999, tw.uint8)),
        nbody.accelerate.compile(tw.zeros(999, nbody.Body).partition(256), tw.zeros(999, nbody.Body)),
        reduction.partial_sums.compile(tw.zeros(3).partition(1), tw.zeros(9999), target="sm_80"),
        scan.scan.compile(tw.zeros(9999).partition(4096), tw.zeros(9999), tw.zeros(3, scan.PROGRESS[tw.float32])),
        transpose.transpose.compile(y.partition((32, 32)), x, target="sm_80"),
    ):
        assert [check for check in compiled.checks if check.where == "device"] == [] and not compiled.spills
