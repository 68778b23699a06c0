"""Which engine takes a product, and that each gives the right answer."""

import numpy as np
import pytest
from exact_products import check_product, operand, product
from support import check_tiles, integers

import tilewright as tw
from tilewright.backends.cuda.target import TARGETS
from tilewright.ir.ops.threads import LoadShared
from tilewright.ir.threads import WARP
from tilewright.launch.dump import printed_ir
from tilewright.simulator.machine.memory import Memory
from tilewright.tensor_ops.products import gemm

FLOAT8 = [tw.float8_e4m3fn, tw.float8_e5m2]
TRANSPOSITIONS = [(False, False), (False, True), (True, False), (True, True)]


def compiled_product(dtype, tile, target, right_transposed=False):
    """The code and the explanation of a plain product."""
    a, c = tw.zeros((256, 256), dtype), tw.zeros((256, 256), tw.float64 if dtype is tw.float64 else tw.float32)
    args = c.partition(tile[:2]), a, a.T if right_transposed else a, tile[2]
    return product.compile(*args, target=target).cuda, product.explain(*args, target=target)


@pytest.mark.parametrize(
    ("tile", "transposed"),
    [
        ((32, 32, 32), (True, True)),
        ((32, 16, 8), (False, False)),
        ((16, 16, 4), (True, False)),
        ((8, 8, 16), (False, True)),
    ],
)
def test_float64_in_each_shape_of_instruction(every_target, tile, transposed):
    check_product((tile[0] + 2, tile[1] + 6, 2 * tile[2] + 2), tile, tw.float64, transposed)


@pytest.mark.parametrize(
    ("target", "tile", "instruction", "words"),
    [
        ("sm_80", (32, 16, 8), "m8n8k4", "through mma.sync\n"),
        ("sm_90a", (32, 16, 8), "m16n8k8", "through mma.sync\n"),
        ("sm_90a", (16, 16, 4), "m16n8k4", "through mma.sync"),
        ("sm_90a", (8, 8, 16), "m8n8k4", "through mma.sync\n"),
        ("sm_90a", (4, 8, 4), None, "tensor cores need at least 8 rows, 8 columns and a K of 4"),
        ("sm_86", (16, 16, 4), None, "sm_86 has no fast tensor cores for float64"),
    ],
)
def test_float64_takes_the_largest_instruction_that_fits(nvrtc, target, tile, instruction, words):
    cuda, explanation = compiled_product(tw.float64, tile, target)
    assert words in explanation
    assert f"{instruction}.row.col.f64" in cuda if instruction else "mma.sync" not in cuda


def test_float64_keeps_its_bits_in_a_chain_that_subtracts(every_target):
    @tw.kernel
    def chain(c: tw.Out, a: tw.In, b: tw.In):
        x, y = a.load((0, 0), (32, 32)), b.load((0, 0), (32, 32))
        c.store(y - ((x @ y) @ x.T + (3 * x) @ y))

    x, y = np.random.default_rng(0).normal(size=(2, 32, 32))
    c = tw.zeros((32, 32), tw.float64)
    chain(c.partition((32, 32)), tw.tensor(x, tw.float64), tw.tensor(y, tw.float64))
    np.testing.assert_allclose(c.numpy(), y - x @ y @ x.T - 3 * x @ y, rtol=0, atol=1e-12)


@pytest.mark.parametrize("transposed", TRANSPOSITIONS)
@pytest.mark.parametrize(
    ("dtype", "tile"), [(tw.float64, (16, 16, 8)), (tw.float64, (16, 16, 16)), (tw.float32, (32, 64, 32))], ids=str
)
@pytest.mark.parametrize("device", ["sm_90a"], indirect=True)
def test_exact_operands_are_read_without_bank_conflicts(device, monkeypatch, dtype, tile, transposed):
    reads, load = [], Memory.on_load_shared

    def recording(warp, op: LoadShared, active):
        reads.append((op.width * op.result.dtype.size, warp.registers(op.addresses)))
        return load(warp, op, active)

    monkeypatch.setattr(Memory, "on_load_shared", recording)
    check_product(tile, tile, dtype, transposed)
    assert {nbytes for nbytes, _ in reads} == {16 if dtype is tw.float32 else 8}
    for _, addresses in reads:
        served_together = addresses.T.reshape(-1, WARP // 2)
        assert all(len(set(lanes % 128)) == len(set(lanes)) for lanes in served_together)


@tw.kernel
def regrouped(c: tw.Out, a: tw.In, b: tw.In):
    """`a` is (4, K, 8), and its first and last axes are the rows. `b` is (16, K, 2) likewise, as a matrix."""
    acc = tw.zeros((32, 32), c.dtype)
    for k in range(0, a.shape[1], 16):
        rows = a.load((0, k, 0), (4, 16, 8)).permute(0, 2, 1).reshape(32, 16)
        acc += rows @ b.load((0, 2 * k), (16, 32)).reshape(16, 16, 2).permute(1, 0, 2).reshape(16, 32)
    c.store(acc)


@pytest.mark.parametrize("dtype", [tw.float32, tw.float64], ids=str)
def test_exact_operands_are_read_in_place_in_any_arrangement(every_target, dtype):
    x, y, c = integers(4, 40, 8), integers(16, 40, 2, seed=1), tw.zeros((32, 32), dtype)
    args = c.partition((32, 32)), tw.tensor(x, dtype), tw.tensor(y.reshape(16, 80), dtype)
    regrouped(*args)
    np.testing.assert_array_equal(c.numpy(), np.einsum("akb,ckd->abcd", x, y).reshape(32, 32))
    printed = "".join(printed_ir(regrouped, *args, target="sm_90a").values())
    assert "places=" in printed and "write_shared" not in printed


def complex_integers(*shape, seed=0):
    return integers(*shape, seed=seed) + 1j * integers(*shape, seed=seed + 10)


def test_complex128_tiles_multiply_on_tensor_cores(every_target):
    x, y = complex_integers(18, 20), complex_integers(20, 9, seed=1)
    c = tw.zeros((18, 9), tw.complex128)
    product(c.partition((16, 16)), tw.tensor(x, tw.complex128), tw.tensor(y, tw.complex128), 8)
    np.testing.assert_array_equal(c.numpy(), x @ y)


def test_the_four_parts_of_a_complex_product_go_into_two_sums(nvrtc):
    a, c = (tw.zeros((64, 64), tw.complex128) for _ in range(2))
    fused = printed_ir(product, c.partition((32, 32)), a, a, 16, target="sm_90a")["fusion"]
    assert fused.count("= dot ") == 4 and "[32, 32] = add" not in fused


@pytest.mark.parametrize("dtype", [tw.complex64, tw.complex128], ids=str)
def test_a_complex_product_of_tensors_is_one_real_product(real_device, monkeypatch, dtype):
    launched, prepare = [], gemm.choose_for
    monkeypatch.setattr(gemm, "choose_for", lambda *args: launched.append(args[1].kind) or prepare(*args))
    x, y = complex_integers(2, 70, 65), complex_integers(65, 67, seed=1)
    a, b = tw.tensor(x, dtype), tw.tensor(y, dtype)
    cases = [
        (a, b, x @ y),
        (b.T, a.permute(0, 2, 1), y.T @ x.transpose(0, 2, 1)),
        (a.real, b.broadcast_to((3, 1, 65, 67)), np.broadcast_to(x.real @ y, (3, 2, 70, 67))),
        (a[::-1, 1:], b.imag[:, 1:], x[::-1, 1:] @ y.imag[:, 1:]),
        (a[:0], b, x[:0] @ y),
    ]
    for left, right, expected in cases:
        result = left @ right
        result += 1  # it is the caller's own, to write
        np.testing.assert_array_equal(result.numpy(), (expected + 1).astype(dtype.numpy), strict=True)
    assert launched[:2] == ["float"] * 2  # a small real operand is not worth converting


def test_a_complex_product_of_tensors_when_lowered(device):
    x, y = complex_integers(64, 64), complex_integers(64, 65, seed=1)
    np.testing.assert_array_equal((tw.tensor(x, tw.complex128) @ tw.tensor(y, tw.complex128)).numpy(), x @ y)


@pytest.mark.parametrize("dtype", [tw.float32, tw.float64, tw.complex128], ids=str)
def test_the_largest_tiles_of_exact_types(real_device, dtype):
    x, y = complex_integers(1500, 200), complex_integers(200, 1300, seed=1)
    x, y = (x, y) if dtype.kind == "complex" else (x.real, y.real)
    np.testing.assert_array_equal((tw.tensor(x, dtype) @ tw.tensor(y, dtype)).numpy(), x @ y)


@pytest.mark.parametrize(("dtype", "target"), [(tw.float64, "sm_80"), (tw.float64, "sm_90a"), (tw.float32, "sm_90a")])
def test_the_largest_tiles_of_exact_types_do_not_spill(nvrtc, monkeypatch, dtype, target):
    compiled, kernel = [], gemm._gemm
    monkeypatch.setattr(
        gemm, "_hinted", lambda *hints: lambda *args: compiled.append(kernel.compile(*args, target=target))
    )
    tw.zeros((2048, 64), dtype) @ tw.zeros((64, 1024), dtype)
    assert [each.spills for each in compiled] == [0]


@pytest.mark.parametrize(
    ("tile", "dtype", "transposed"),
    [
        ((64, 64, 32), tw.bfloat16, (True, False)),
        ((16, 64, 32), tw.bfloat16, (False, False)),
        ((32, 64, 16), tw.float16, (True, True)),
        ((8, 64, 32), tw.int8, (False, False)),
    ],
    ids=str,
)
def test_wgmma_takes_operands_that_pass_through_registers(device, tile, dtype, transposed):
    """Odd lengths leave the rows misaligned."""
    check_product((tile[0] + 1, tile[1] + 1, tile[2] + 1), tile, dtype, transposed)


def test_wgmma_takes_eight_rows_that_are_fetched_ahead(device):
    check_product((8, 72, 72), (8, 64, 32), tw.bfloat16)


def squared_twice(x):
    square = x.astype(tw.tfloat32) @ x.astype(tw.tfloat32)
    return x - square.astype(tw.tfloat32) @ square.astype(tw.tfloat32)


def test_wgmma_takes_the_results_of_products(device):
    x = integers(64, 64, dtype=np.float32, low=-1, high=2)
    check_tiles(squared_twice, x, expected=x - x @ x @ x @ x)


@pytest.mark.parametrize(
    ("left", "right", "dtype", "warps"),
    [
        ((2, 64, 32), (2, 32, 128), np.float16, 4),  # a warpgroup has both matrices, each in two boxes
        ((2, 64, 32), (2, 32, 8), np.int8, 8),  # each warpgroup has one
        ((2, 16, 16), (16, 64), np.float16, None),  # by its transpose
        ((2, 2, 16, 16), (2, 1, 16, 16), np.float16, 2),  # one batch axis is in warps, and one in registers
        ((4, 8, 8), (4, 8, 8), np.float64, 2),
    ],
)
def test_batches_of_tiles(every_target, left, right, dtype, warps):
    a, b = integers(*left, dtype=dtype), integers(*right, dtype=dtype, seed=1)
    total = {np.float16: np.float32, np.int8: np.int32}.get(dtype, dtype)
    check_tiles(lambda x, y: x @ y, a, b, expected=a.astype(total) @ b, warps=warps)


def test_a_chain_of_batches_keeps_its_left_operand_in_registers(every_target):
    q, k, v = (integers(2, 64, 16, dtype=np.float16, low=-2, high=3, seed=seed) for seed in range(3))
    expected = q.astype(np.float32) @ k.mT @ v
    check_tiles(lambda q, k, v: (q @ k.permute(0, 2, 1)).astype(tw.float16) @ v, q, k, v, expected=expected)


@tw.kernel
def of_computed_tiles(c: tw.Out, a: tw.In, b: tw.In, K: tw.Const, CHAINED: tw.Const):
    *batch, rows, columns = c.shape
    x, y = a.load(0, (rows * K,)).reshape((rows, K)) + 1, b.load(0, (K * columns,)).reshape((K, columns)) + 1
    total = x.broadcast_to((*batch, rows, K)) @ y
    c.store(total.astype(a.dtype) @ y if CHAINED else total)


@pytest.mark.parametrize(
    ("piece", "chained", "words"),
    [
        ((64, 8), False, "through wgmma\n"),
        ((2, 64, 8), False, "through wgmma\n"),
        ((8, 64), False, "through wgmma (as its transpose"),
        ((2, 32, 32), False, "through mma.sync (wgmma needs at least 64x8x16, or its transpose)"),
        ((16, 64), True, "through mma.sync (wgmma needs at least 64 rows where one product feeds another)"),
        ((2, 32, 4), False, "through fma (tensor cores need at least 8 columns and a K of 16)"),
    ],
)
def test_the_engine_of_computed_operands(nvrtc, piece, chained, words):
    a = tw.zeros(4096, tw.bfloat16)
    assert words in of_computed_tiles.explain(tw.zeros(piece).partition(piece), a, a, 64, chained)


def check_float8_by_mma_sync(dtype, target):
    @tw.kernel
    def both_signs(c: tw.Out, a: tw.In, b: tw.In):
        rows, columns, total = a.tiles((32, 64)), b.tiles((64, 16)), c.load()
        total += rows[0, 0] @ columns[0, 0]
        total -= rows[0, 1] @ columns[1, 0]
        c.store(total)

    (a, x), (b, y) = operand(32, 128, dtype, False), operand(128, 16, dtype, True, 1)
    start = 2**22 + 1  # which a sum of 14 bits would lose
    c = tw.full((32, 16), start, tw.float32)
    assert "m16n8k32.row.col.f32.e" in both_signs.compile(c.partition((32, 16)), a, b, target=target).cuda
    both_signs(c.partition((32, 16)), a, b)
    np.testing.assert_array_equal(c.numpy(), start + x[:, :64] @ y[:64] - x[:, 64:] @ y[64:])


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
@pytest.mark.parametrize("device", ["sm_89"], indirect=True)
def test_float8_by_mma_sync(device, dtype):
    check_float8_by_mma_sync(dtype, device)


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_float8_by_mma_sync_where_ptxas_emulates_it(device, monkeypatch, dtype):
    """So that Hopper, too, can check the instruction's fragments."""
    monkeypatch.setitem(TARGETS, "sm_90a", TARGETS["sm_90a"]._replace(emulates_float8=False))
    check_float8_by_mma_sync(dtype, "sm_90a")


@pytest.mark.parametrize(
    ("target", "depth", "words"),
    [
        ("sm_120", 32, "partial sums are added up in float32"),
        ("sm_120", 16, "as float16"),
        ("sm_80", 32, "as float16: float8 needs sm_89"),
    ],
)
def test_float8_is_widened_unless_an_instruction_takes_it(nvrtc, target, depth, words):
    cuda, explanation = compiled_product(tw.float8_e4m3fn, (16, 16, depth), target, right_transposed=True)
    assert words in explanation and ("e4m3.e4m3" in cuda) == ("float16" not in words)


@pytest.mark.parametrize(("batch", "piece", "dtype"), [((4,), (128, 128), tw.float16), ((), (128, 256), tw.float64)])
def test_a_result_too_large_for_tensor_cores_is_still_lowered(cpu, batch, piece, dtype):
    @tw.kernel
    def large(c: tw.Out, a: tw.In):
        corner, (*outer, rows, columns) = (0,) * c.ndim, c.shape
        c.store(a.load(corner, (*outer, rows, 16)) @ a.load(corner, (*outer, 16, columns)))

    c = tw.zeros((*batch, *piece), dtype)
    assert "mma=fma" in printed_ir(large, c.partition(c.shape), tw.zeros(c.shape, dtype), target="sm_80")["pipeline"]
