"""A kernel that is a few registers from fitting one more block on a multiprocessor is compiled again to fit."""

from dataclasses import replace

import pytest

import tilewright as tw
from tilewright.backends.cuda.occupancy import blocks_within_reach
from tilewright.compiler import driver


def doubled(y: tw.Out, x: tw.In):
    y.store(2 * x.load_like(y))


@pytest.mark.parametrize(
    ("registers", "shared_bytes", "blocks"),
    [(146, 0, 2), (160, 0, None), (76, 0, 4), (56, 0, None), (146, 120 * 1024, None)],
)
def test_the_step_is_taken_only_if_it_is_near_and_needed(nvrtc, monkeypatch, registers, shared_bytes, blocks):
    def pretending(lowered, _, target):
        return blocks_within_reach(replace(lowered, shared_bytes=shared_bytes), registers, target)

    monkeypatch.setattr(driver, "blocks_within_reach", pretending)
    x, kernel = tw.zeros(4096), tw.kernel(doubled)
    cuda = kernel.compile(tw.zeros(4096).partition(4096), x, target="sm_90a").cuda
    assert (f"__launch_bounds__(256, {blocks})" if blocks else "__launch_bounds__(256)") in cuda


def test_a_kernel_that_the_driver_has_seen_still_has_its_report(gpu, monkeypatch, tmp_path):
    for folder in "ab":
        monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / folder))
        assert "Used " in tw.kernel(doubled).explain(tw.zeros(4096).partition(4096), tw.zeros(4096))
