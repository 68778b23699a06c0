import numpy as np
import pytest
from exact_products import check_product, operand, product
from kernels import attention, matmul, softmax
from support import check_tiles, integers

import tilewright as tw


@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("tile", [(128, 128, 64), (64, 32, 32), (64, 16, 16), (32, 64, 128)])
def test_every_transposition_and_swizzle(every_target, tile, transposed):
    check_product((tile[0] + 8, tile[1] + 8, 2 * tile[2] + 8), tile, tw.float16, transposed)


@pytest.mark.parametrize(
    "tile", [(256, 128, 32), (64, 512, 16), (64, 8, 64), (16, 8, 16), (16, 128, 64), (8, 8, 8), (1, 32, 64), (4, 1, 1)]
)
def test_any_tile_sizes(every_target, tile):
    check_product((tile[0] + 8, tile[1], 2 * tile[2]), tile, tw.bfloat16)


@pytest.mark.parametrize("transposed", [(False, False), (False, True)])
@pytest.mark.parametrize(
    "dtype", [tw.float32, tw.float64, tw.int8, tw.uint8, tw.int16, tw.int32, tw.float8_e4m3fn, tw.float8_e5m2], ids=str
)
def test_every_type(every_target, dtype, transposed):
    check_product((80, 64, 80), (64, 64, 32), dtype, transposed)


@pytest.mark.parametrize(("dtype", "convert"), [(tw.float32, tw.tfloat32), (tw.int8, tw.bfloat16)])
def test_operands_that_are_converted_first(every_target, dtype, convert):
    (a, x), (b, y), c = operand(70, 64, dtype, False), operand(64, 48, dtype, False, 1), tw.zeros((70, 48))
    product(c.partition((64, 64)), a, b, 32, convert)
    np.testing.assert_array_equal(c.numpy(), x @ y)


@pytest.mark.parametrize(
    "hints", [{"warps": 1}, {"warps": 8}, {"warps": 16}, {"warps": 999}, {"stages": 1}, {"stages": 99}]
)
def test_hints_never_change_the_result(every_target, hints):
    check_product((136, 136, 200), (64, 128, 32), tw.bfloat16, **hints)


@pytest.mark.parametrize("shape", [(70, 50, 37), (70, 48, 37), (70, 50, 40), (1, 64, 1), (64, 1, 64)])
def test_operands_that_tma_cannot_describe(every_target, shape):
    check_product(shape, (64, 64, 32), tw.bfloat16)


def test_many_pieces_for_each_resident_block(every_target):
    check_product((64 * 19, 48, 48), (64, 16, 16), tw.float16, stages=2)


def test_a_large_product(real_device):
    (a, x), (b, y) = operand(3000, 1000, tw.bfloat16, False), operand(1000, 4104, tw.bfloat16, False)
    c = tw.zeros((3000, 4104))
    matmul(c.partition((128, 256)), a, b)
    np.testing.assert_array_equal(c.numpy(), x.astype(np.float32) @ y.astype(np.float32))


def test_float32_stays_exact(every_target):
    x = np.full((16, 16), 1 + 2**-12, np.float32)
    check_tiles(lambda a, b: a @ b, x, np.eye(16, dtype=np.float32), expected=x)


def test_the_columns_beside_an_output_are_untouched(every_target):
    (a, x), (b, y) = operand(64, 16, tw.bfloat16, False), operand(16, 512, tw.bfloat16, False)
    c = tw.full((64, 512), 7, tw.bfloat16)
    matmul(c[:, :466].partition((128, 256)), a, b[:, :466])
    np.testing.assert_array_equal(c.numpy().astype(int), np.where(np.arange(512) < 466, x @ y, 7))


@pytest.mark.parametrize(
    ("left", "right"),
    [((32,), (32,)), ((32,), (32, 8)), ((16, 32), (32,)), ((2, 16, 16), (2, 16, 8)), ((4, 1, 8, 4), (2, 4, 8))],
)
def test_vectors_and_batches(device, left, right):
    a, b = integers(*left, dtype=np.float16), integers(*right, dtype=np.float16, seed=1)
    check_tiles(lambda x, y: x @ y, a, b, expected=a.astype(np.float32) @ b)


@tw.kernel
def gated(c: tw.Out, x: tw.In, w: tw.In, bias: tw.In, steps: tw.In):
    (BM, BN), (i, j) = c.shape, c.index
    rows, up, gate = x.tiles((BM, 32)), w[0].tiles((32, BN)), w[1].tiles((32, BN))
    u = g = tw.zeros((BM, BN))
    for k in range(steps[i] - 1, -1, -1):
        shared = rows[i, k]
        u += shared @ up[k, j]
        g = shared @ gate[k, j] + g
    c.store(u * g + bias.load_like(c) - u.max(axis=0, keepdims=True))


def test_two_products_in_a_loop_whose_length_is_read_from_memory(every_target):
    x, w, bias, steps = (
        integers(192, 128, high=3, low=-2),
        integers(2, 128, 64, high=3, low=-2),
        integers(64),
        [3, 0, 4],
    )
    c = tw.zeros((192, 64))
    gated(c.partition((64, 64)), tw.tensor(x, tw.float16), tw.tensor(w, tw.float16), tw.tensor(bias), tw.tensor(steps))
    for i, count in enumerate(steps):
        u, g = x[64 * i : 64 * i + 64, : 32 * count] @ w[:, : 32 * count]
        np.testing.assert_array_equal(c.numpy()[64 * i : 64 * i + 64], u * g + bias - u.max(axis=0))


@tw.kernel
def sparse(c: tw.Out, a: tw.In, b: tw.In, blocks: tw.In):
    i, _ = c.index
    if blocks[i, 0] == -3:
        return
    acc = tw.zeros(c.shape)
    for n in range(blocks.shape[1]):
        k = blocks[i, n]
        if k == -1:
            continue
        if k == -2:
            break
        acc += a.tiles((64, 16))[i, k] @ b.tiles((16, 32))[k, 0]
    c.store(acc)


def test_a_pipeline_follows_continue_break_and_return(every_target):
    blocks = [[0, -1, 3, 3], [-3, 0, 0, 0], [2, 1, -2, 0], [-2, 0, 0, 0], [1, 1, 0, 2]]
    (a, x), (b, y), c = operand(320, 64, tw.float16, False), operand(64, 32, tw.float16, False), tw.ones((320, 32))
    sparse(c.partition((64, 32)), a, b, tw.tensor(blocks))
    for i, used in enumerate([[0, 3, 3], None, [2, 1], [], [1, 1, 0, 2]]):
        parts = (x[64 * i : 64 * i + 64, 16 * k : 16 * k + 16] @ y[16 * k : 16 * k + 16] for k in used or ())
        np.testing.assert_array_equal(c.numpy()[64 * i : 64 * i + 64], 1 if used is None else sum(parts))


def test_a_fault_in_a_pipeline_does_not_hang(every_target):
    (a, _), (b, _), c = operand(128, 64, tw.float16, False), operand(64, 32, tw.float16, False), tw.ones((128, 32))
    sparse(c.partition((64, 32)), a, b, tw.tensor([[0, 1, 2], [1, 2**40, 0]]))
    with pytest.raises(tw.BoundsError, match=str(2**40)):
        c.numpy()


def test_a_computed_right_operand_and_a_transposed_result(every_target):
    @tw.kernel
    def mixed(c: tw.Out, a: tw.In, b: tw.In):
        first = a.load((0, 0), (64, 32)) @ (b.load((0, 0), (32, 64)) * 2)
        c.store((a.load((0, 0), (64, 32)).T @ first.astype(tw.float16)).T)

    (a, x), (b, y), c = operand(64, 32, tw.float16, False), operand(32, 64, tw.float16, False), tw.zeros((64, 32))
    mixed(c.partition((64, 32)), a, b)
    np.testing.assert_array_equal(c.numpy(), (x.T @ (x @ (2 * y))).T)


def bf16(*shape):
    return tw.zeros(shape, tw.bfloat16)


def test_the_examples_use_the_fast_instructions_and_do_not_spill(nvrtc):
    args = bf16(512, 512).partition((128, 256)), bf16(512, 512), bf16(512, 512)
    hopper, ampere = matmul.compile(*args), matmul.compile(*args, target="sm_80")
    assert all(word in hopper.cuda for word in ("wgmma.mma_async", "cp.async.bulk.tensor", "wait_group.sync.aligned 1"))
    assert "mma.sync" in ampere.cuda and "ldmatrix" in ampere.cuda and "wgmma.mma" not in ampere.cuda
    q = bf16(1, 1, 512, 128)
    flash = attention.compile(bf16(1, 1, 512, 128).partition((1, 1, 128, 128)), q, q, q, 1.0, CAUSAL=True)
    rows = softmax.compile(bf16(2, 5000).partition((1, 8192)), bf16(2, 5000))
    assert "ld.global.v4" in rows.cuda and "ld.global.u16" not in rows.cuda
    for compiled in (hopper, ampere, flash, rows):
        assert compiled.spills == 0 and "C75" not in compiled.log and compiled.cubin.startswith(b"\x7fELF")
        assert {check.where for check in compiled.checks} <= {"proved", "launch"}


def test_explain_says_why_a_product_is_not_on_the_fast_path(nvrtc):
    text = matmul.explain(bf16(64, 63).partition((64, 64)), bf16(64, 63), bf16(63, 63))
    assert "through their registers" in text and "multiples of 4 bytes" in text and "layout" in text


@pytest.mark.parametrize(
    ("piece", "depth", "words"), [((256, 256), 64, "registers"), ((128, 128), 512, "shared memory")]
)
def test_tiles_that_cannot_fit_are_refused(nvrtc, piece, depth, words):
    with pytest.raises(tw.CompileError, match=words):
        matmul.compile(bf16(512, 512).partition(piece), bf16(512, 512), bf16(512, 512), depth)
