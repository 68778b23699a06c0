from unittest import mock

import pytest
from generated import elements, formulas, irregular, mutants, planted, products, races
from generated.comparison import compare

from tilewright.backends.cuda.schedule import split

_PASSED_UNHARMED = set()  # trials with their seeds, since several faults may share one


@pytest.mark.parametrize("first", [0, 1000])
def test_generated_programs_agree(real_device, tmp_path, first):
    names = ["cuda"] if real_device == "cuda" else ["sm_90a", "sm_80", "all-checks"]
    fates = [compare(seed, tmp_path, *names) for seed in range(first, first + 12)]
    assert fates.count("ran") >= 4


@pytest.mark.parametrize("kind", range(len(elements.KINDS)), ids=elements.KINDS)
def test_every_element_type_moves_whole(device, tmp_path, kind):
    for round_ in range(3):
        elements.move(round_ * len(elements.KINDS) + kind, tmp_path, device)


def test_float64_formulas_agree_with_python(device, tmp_path):
    for seed in range(24):
        formulas.evaluate(seed, tmp_path, device)


@pytest.mark.parametrize("seeds", [range(1, 9), range(1000, 1004)], ids=["powers of two", "any sizes"])
def test_generated_products_agree(real_device, tmp_path, seeds):
    names = ["cuda"] if real_device == "cuda" else ["sm_90a", "sm_80"]
    assert [products.multiply(seed, tmp_path, *names) for seed in seeds].count("ran") > len(seeds) / 2


def test_generated_split_loops_agree(real_device, tmp_path):
    names = ["cuda"] if real_device == "cuda" else ["sm_90a", "sm_80"]
    with mock.patch.object(split, "split_loop", wraps=split.split_loop) as split_loop:
        assert [products.split(seed, tmp_path, *names) for seed in range(1, 5)].count("ran") >= 3
    assert split_loop.call_count >= 3


def test_generated_guards_and_sizes_let_no_race_through(cpu, tmp_path):
    fates = {races.attempt(seed, tmp_path) for seed in range(9, 15)}
    assert {"accepted for all arguments", "accepted for its own integers", "refused, naming a real collision"} <= fates


def test_generated_irregular_loops_agree(real_device, tmp_path):
    name, count = ("cuda", 8) if real_device == "cuda" else ("sm_90a", 1)
    assert "sometimes faulted" in [
        irregular.compare(seed, tmp_path, name) for seed in range(1000 - count, 1000 + count)
    ]


@pytest.mark.parametrize("fault", planted.FAULTS.values(), ids=list(planted.FAULTS))
def test_a_planted_fault_is_exposed(cpu, tmp_path, fault):
    if (fault.trial, fault.seed) not in _PASSED_UNHARMED:
        fault.trial(fault.seed, tmp_path, *planted.TARGETS)
        _PASSED_UNHARMED.add((fault.trial, fault.seed))
    assert planted.is_exposed(fault, fault.seed, tmp_path)


def test_a_damaged_program_compiles_or_is_refused(nvrtc, tmp_path):
    assert {mutants.fate(seed, tmp_path) for seed in range(30)} == {"compiled", "refused"}
