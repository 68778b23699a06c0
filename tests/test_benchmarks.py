import importlib
import json
import os
import sys
from unittest import mock

import pytest
from support import ROOT, python

STAND_INS = """
import os, pathlib
import harness
from harness import Figure, rehearsed, require_close

def note(word):
    with pathlib.Path(__file__).with_name("log").open("a") as log:
        print(word, harness.is_rehearsal, file=log)

@rehearsed(lambda: note("part"), lambda: 1 / 0)
def first():
    note("first")
    yield Figure("first", "us", 1, "named", 8, 0.85)
    yield Figure("first", "us", 1, "fastest", 2, None)

@rehearsed()
def second():
    note("second")
    yield Figure("second", "us", 4, "peer", 32, 0.85)

def wrong():
    yield Figure("before the error", "us", 1, "peer", 1, None)
    raise SystemExit("a wrong result")

def dying():
    os._exit(1)
"""
RUN = """
import run, workloads
run.GPU_MODULES, run.CPU_MODULES, workloads.MODULES = [], ["broken", "sound"], ["sound"]
run.main()
"""


def test_a_run_rehearses_then_times_and_outlives_failures(tmp_path):
    (tmp_path / "sound.py").write_text(f"{STAND_INS}\nBENCHMARKS = [first, second]")
    (tmp_path / "broken.py").write_text(f"{STAND_INS}\nBENCHMARKS = [wrong, dying]")
    for library in ("torch", "triton"):  # which are slow to import
        (tmp_path / f"{library}.py").write_text("raise ImportError")
    paths = os.pathsep.join(map(str, (ROOT / "src", ROOT / "benchmarks", tmp_path)))
    done = python("-c", RUN, "--json", tmp_path / "run.json", TILEWRIGHT_DEVICE="cpu", PYTHONPATH=paths)
    assert done.returncode == 1
    assert "a wrong result" in done.stderr and done.stderr.endswith("failed: wrong, dying\n")
    log = (tmp_path / "log").read_text().splitlines()
    assert sorted(log[:2]) == ["part True", "second True"] and log[2:] == ["first False", "second False"]
    figures = json.loads((tmp_path / "run.json").read_text())["figures"]
    assert [(figure["name"], round(figure["ratio"], 6)) for figure in figures] == [
        ("before the error", 1), ("first", 8), ("first", 2), ("second", 8), ("geometric mean of all 2", 4),
    ]  # fmt: skip


@pytest.fixture
def workloads(monkeypatch):
    """Imports a module of the workloads, with stand-ins for Triton's kernels."""
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    for subject in ("rows", "products", "attention", "recurrences"):
        monkeypatch.setitem(sys.modules, f"workloads.{subject}.triton_peers", mock.Mock())
    return lambda name: importlib.import_module(f"workloads.{name}")


SMALL = {
    "rows.add_rmsnorm": (40, 3),
    "rows.rmsnorm_backward": (40, 7),
    "rows.cross_entropy_in_place": (9001, 3),
    "rows.quantise": (384, 5),
    "rows.adamw": (1500,),
    "products.block_scaled": (70, 256, 256),
    "products.w4a16": (20, 128, 256),
    "products.split_k": (70, 130, 300),
    "products.stream_k": (70, 130, 300, 3),
    "products.mixture_of_experts": (9, 16, 3, 2, 256, 128),
    "products.conv2d": (1, 5, 64),
    "attention.forward": (96, 96, 30.0, 1, 2, 150),
    "attention.backward": (64, 1, 2, 150),
    "attention.packed": ((140, 9), 1),
    "attention.paged_prefill": (16, (20, 7), (150, 7), 2, 1),
    "attention.latent_decode": (16, 2, 123),
    "recurrences.delta_prepare": ("doubling", 1, 2, 128, 64),
    "recurrences.delta_scan": (1, 2, 128, 64),
    "recurrences.delta_decode": (2, 2, 64),
    "recurrences.selective_scan": (1, 4, 150),
    "recurrences.causal_conv1d": (2, 37, 70),
}


@pytest.mark.parametrize("name", SMALL)
def test_a_small_workload_matches_its_reference(workloads, name):
    subject, function = name.split(".")
    case = getattr(workloads(f"{subject}.cases"), function)(*SMALL[name])
    workloads("case").check(name, case._replace(ours=case.ours[:1], peers={}))


def test_the_small_benchmarks_of_chosen_rows_match_their_references(workloads, cpu):
    outputs = importlib.import_module("outputs_on_gpu")
    for case in (outputs.cache_case(10, 2, 16), outputs.state_case(2, 2, 64)):
        workloads("case").check("rows", case._replace(ours=case.ours[:1]))
    outputs.check_distinct(sys.modules["torch"].tensor([4, 0, 2]), 5)


def test_a_run_that_writes_nothing_fails_after_one_that_was_right(workloads):
    case = workloads("attention.cases").write_cache(sys.modules["torch"].float8_e4m3fn, 10, 2, 16)
    outputs = case.ours[0]()
    with pytest.raises(SystemExit, match="by idle, entrant 0, is wrong"):
        workloads("case").check("a write", case._replace(peers={"idle": [lambda: outputs]}))
    case = workloads("recurrences.cases").causal_conv1d(1, 8, 8)
    output = case.ours[0]()
    with pytest.raises(SystemExit, match="by tilewright, entrant 1, is wrong"):
        workloads("case").check("a convolution", case._replace(ours=[case.ours[0], lambda: output], peers={}))
