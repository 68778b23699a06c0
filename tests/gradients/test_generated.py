"""The gradients of generated kernels. Each test also requires that its seeds reach the optimisation that it is for."""

import pytest

pytest.importorskip("torch")

from generated.differentiable import differentiate  # noqa: E402

AGAINST_DIFFERENCES = [
    ("mixed", range(10), {"owned", "summed", "coarsened"}),
    ("windows", range(40), {"owned", "summed", "coarsened"}),
    ("products", range(30), {"owned", "summed", "interchanged"}),
    ("crowds", range(1), {"coarsened"}),
]
LOWERED = [("mixed", 7, "summed"), ("mixed", 9, "coarsened"), ("windows", 1, "owned"), ("products", 5, "interchanged")]


@pytest.mark.parametrize(("writer", "seeds", "ways"), AGAINST_DIFFERENCES, ids=[row[0] for row in AGAINST_DIFFERENCES])
def test_gradients_agree_with_differences(cpu, tmp_path, writer, seeds, ways):
    assert ways <= {way for seed in seeds for way in differentiate(writer, seed, tmp_path)}


@pytest.mark.parametrize(("writer", "seed", "way"), LOWERED)
def test_lowered_gradients_agree_with_float64(cpu, tmp_path, writer, seed, way):
    assert way in differentiate(writer, seed, tmp_path, "sm_90a")


@pytest.mark.parametrize("first", range(0, 12, 3))
@pytest.mark.parametrize("writer", ["mixed", "windows", "products"])
def test_gradients_on_the_gpu_agree_with_float64(gpu, tmp_path, writer, first):
    assert {way for seed in range(first, first + 3) for way in differentiate(writer, seed, tmp_path, "cuda")}
