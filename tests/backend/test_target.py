"""The table of what each architecture can do."""

import kernels
import pytest

import tilewright as tw
from tilewright.backends.cuda.target import TARGETS, Target

ROWS = ["sm_80", "sm_86", "sm_87", "sm_89", "sm_90a", "sm_100", "sm_103", "sm_110", "sm_120", "sm_121"]


@pytest.mark.parametrize("name", ROWS)
def test_the_matmul_compiles_within_each_row_s_limits(nvrtc, name):
    a, c = (tw.zeros((512, 512), tw.bfloat16) for _ in range(2))
    text = kernels.matmul.explain(c.partition((128, 128)), a, a, target=name)
    assert f"entry function 'tw_matmul' for '{TARGETS[name].architecture}'" in text
    assert ("by TMA" in text) == TARGETS[name].tma
    assert "C75" not in text and " 0 bytes spilled" in text
    assert ("through wgmma" in text) == TARGETS[name].wgmma
    assert int(text.split(" bytes of shared memory")[0].split()[-1]) <= TARGETS[name].shared_bytes


def test_an_unknown_architecture_gets_the_least_of_its_generation():
    assert Target.named("sm_88") == TARGETS["sm_86"]._replace(name="sm_88")
    assert Target.named("sm_130") == TARGETS["sm_120"]._replace(name="sm_130", setmaxnreg=False)
    assert Target.named("sm_100a").shared_kib == TARGETS["sm_100"].shared_kib


@pytest.mark.parametrize("name", ["sm_75", "hopper", 90])
def test_anything_else_is_refused(name):
    with pytest.raises(ValueError, match="is not a target"):
        Target.named(name)
