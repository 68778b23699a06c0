import numpy as np
import pytest
from support import integers

import tilewright as tw


@pytest.mark.parametrize("trips", [0, 1, 2])
def test_a_loop_s_results_may_be_wanted_in_other_layouts_than_it_carries(device, trips):
    @tw.kernel
    def swapping(y: tw.Out, x: tw.In, trips: int):
        grid = tw.arange(256, dtype=tw.int32).reshape(y.shape)
        a, b = x.load_like(y), grid
        for _ in range(trips):
            a, b = b, a
        y.store(tw.where(grid == 3, x[trips].load(0, 16) + grid, b).T, mask=a + grid > b)

    x, y = integers(17 * 32).reshape(17, 32).astype(np.int32), tw.zeros((17, 32), tw.int32)
    swapping(y.partition((16, 16)), tw.tensor(x), trips)
    grid = np.arange(256).reshape(16, 16)
    a, b = (grid, x[:16, :16]) if trips % 2 else (x[:16, :16], grid)
    expected = np.where(a + grid > b, np.where(grid == 3, x[trips, :16] + grid, b).T, 0)
    assert np.array_equal(y.numpy()[:16, :16], expected)


def test_a_misaligned_operand_does_not_narrow_the_other_s_loads(nvrtc):
    @tw.kernel
    def shifted(c: tw.Out, a: tw.In, b: tw.In):
        c.store(a.load((0, 0), (64, 64)) @ b.load((0, 1), (64, 64)))

    x = tw.zeros((64, 128), tw.float16)
    lines = shifted.explain(tw.zeros((64, 64)).partition((64, 64)), x, x, target="sm_80").splitlines()
    a, b = (next(line for line in lines if f"load of `{name}`," in line) for name in "ab")
    assert "; 16-byte accesses" in a and "; 2-byte accesses" in b
