import pytest
from generated.comparison import compare


@pytest.mark.parametrize("first", [0, 12])
def test_generated_programs_agree(real_device, tmp_path, first):
    names = ["cuda"] if real_device == "cuda" else ["sm_80" if first else "sm_90a", "all-checks"]
    fates = [compare(seed, names, tmp_path) for seed in range(first, first + 12)]
    assert fates.count("ran") >= 6 and "CompileError" not in fates
