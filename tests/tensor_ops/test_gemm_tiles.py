"""How `@` and `ops.matmul` choose their tiles."""

import math

import numpy as np
import pytest
from support import whole_numbers

import tilewright as tw
from tilewright import ops
from tilewright.launch import simulated
from tilewright.runtime import devices
from tilewright.runtime.host import HostDevice
from tilewright.tensor_ops.products import gemm, gemm_costs, gemm_tiles
from tilewright.tensor_ops.products.gemm_costs import Operand, Workload

H100 = gemm_tiles.Gpu(132, 227 * 1024, wgmma=True)


def choice(m, n, k, dtype=tw.bfloat16, gpu=H100, **options):
    size = dtype.size
    a, b = Operand(True, math.gcd(size * k, 128), size * m * k), Operand(False, math.gcd(size * n, 128), size * n * k)
    return gemm_tiles.choose(Workload(1, m, n, k, size, a, b), dtype, gpu, **options)


def test_the_choice_follows_the_shape():
    large, thin, deep = choice(4096, 4096, 4096), choice(3, 8192, 4096), choice(256, 256, 32768)
    assert (large.tile[:2], large.parts) == ((128, 256), 1)
    assert thin.tile.m == 8
    assert deep.parts > 4 and choice(256, 256, 32768, parts=2).parts == 2
    assert choice(300, 16384, 8192).tile.m == 160  # two rows of pieces, with little to spare


@pytest.mark.parametrize("dtype", [tw.float32, tw.float64], ids=str)
def test_large_exact_products_get_large_tiles_and_leave_splitting_to_the_compiler(dtype):
    found = choice(4096, 4096, 4096, dtype)
    assert (found.tile[:2], found.parts) == ((128, 128), None)
    assert math.prod(choice(4096, 4096, 4096, dtype, sums=2).tile[:2]) * dtype.size <= 64 * 1024


def test_a_misaligned_operand_is_copied_only_if_it_is_reused():
    assert choice(4096, 4097, 4096).copies == (False, True)
    assert choice(4096, 4096, 4097).copies == (True, False)
    assert choice(8, 16385, 8192).copies == (False, False)


def test_rows_that_straddle_lines_are_shared_by_a_square_cluster():
    assert (choice(4267, 488, 3208).cluster, choice(4267, 512, 3200).cluster) == (4, None)
    assert choice(16384, 4104, 3208).cluster is None  # it would leave some multiprocessors idle


def test_new_shapes_soon_stop_compiling(monkeypatch):
    monkeypatch.setitem(devices.OPEN, "cpu", HostDevice(emulates="sm_90a"))
    variants = []
    monkeypatch.setattr(
        simulated, "on_emulator", lambda variant, call: variants.append(variant) or (lambda *sent: None)
    )
    a, b = tw.zeros((1024, 1024), tw.bfloat16, "cpu"), tw.zeros((1024, 4096), tw.bfloat16, "cpu")
    for m in np.random.default_rng(0).permutation(1024)[:200] + 1:
        a[:m] @ b
    assert len(set(variants[:100])) < 25 and len(set(variants[100:]) - set(variants[:100])) < 6


@pytest.mark.parametrize("multiply", [ops.matmul, tw.Tensor.__matmul__])
def test_copied_operands(device, monkeypatch, multiply):
    monkeypatch.setattr(gemm_costs, "copy_time", lambda operand: -1)
    monkeypatch.setattr(gemm, "choose", gemm_tiles.choose.__wrapped__)
    copies, copy = [], gemm._copy
    monkeypatch.setattr(gemm, "_copy", lambda *args: copies.append(args) or copy(*args))
    (a, x), (b, y) = whole_numbers(2, 19, 35), whole_numbers(21, 35)
    np.testing.assert_array_equal(multiply(a, b.T).numpy(), x @ y.T)
    np.testing.assert_array_equal(multiply(a[0].T[::2], b[:19]).numpy(), x[0].T[::2] @ y[:19])
    assert len(copies) == 4


@pytest.mark.parametrize("tile", gemm_tiles._WGMMA_TILES, ids=lambda tile: "x".join(map(str, tile[:3])))
def test_every_tile(gpu, monkeypatch, tile):
    m, n, k = 2 * tile.m + 8, 2 * tile.n - 8, 1000
    (a, x), (b, y), (transposed, z) = whole_numbers(m, k), whole_numbers(k, n), whole_numbers(n, k)
    for right, expected, parts in ((b, x @ y, 3), (transposed.T, x @ z.T, 1)):
        chosen = gemm_tiles.Choice(tile, parts, tile.stages, None, (False, False))
        monkeypatch.setattr(gemm, "choose", lambda *args, chosen=chosen: chosen)
        np.testing.assert_array_equal((a @ right).numpy(), expected)


@pytest.mark.parametrize("dtype", [tw.bfloat16, tw.float32], ids=str)
def test_split_k_is_the_compiler_s_split(nvrtc, monkeypatch, dtype):
    texts, hinted = [], gemm._hinted
    monkeypatch.setattr(gemm, "_hinted", lambda *hints: lambda *args: texts.append(hinted(*hints).explain(*args)))
    ops.matmul(tw.zeros((2, 16, 4096), dtype), tw.zeros((4096, 16), dtype), split_k=5)
    assert "is split among 5 blocks" in texts[0]
