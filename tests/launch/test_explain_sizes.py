"""What `explain` and the refusals say of tiles whose sizes are no powers of two."""

import pytest

import tilewright as tw
from tilewright import wording

pytestmark = pytest.mark.usefixtures("nvrtc", "cpu")


@tw.kernel
def matmul(c: tw.Out, a: tw.In, b: tw.In, BK: tw.Const):
    acc = tw.zeros(c.shape)
    for k in range(0, a.shape[1], BK):
        acc += a.load((c.offset[0], k), (c.shape[0], BK)) @ b.load((c.offset[1], k), (c.shape[1], BK)).T
    c.store(acc)


def product(rows, columns, depth=64):
    c, a, b = (tw.empty((2048, 2048), tw.bfloat16) for _ in range(3))
    return matmul.explain(c.partition((rows, columns)), a, b, depth, target="sm_90a")


@tw.kernel
def of_row(y: tw.Out, x: tw.In, j: int, FUNCTION: tw.Const):
    y.store(FUNCTION(x.load((y.offset[0], 0), y.shape).astype(tw.float32), j))


def row(length, function, target="sm_90a"):
    x, y = (tw.empty((256, length), tw.bfloat16) for _ in range(2))
    return of_row.explain(y.partition((1, length)), x, 0, function, target=target)


def centred(v, j):
    return v - v.max()


def test_products_and_stores_have_their_real_sizes():
    text = product(128, 176)
    assert "product, 128x176 float32: layout 2x44 registers, 8x4 lanes, 8x1 warps" in text
    assert "store of `c`, 128x176" in text and "x256" not in text and "computes" not in text
    assert "store of `y`, 1x5120 bfloat16: layout 1x40 registers" in row(5120, centred)


def test_only_the_warps_of_a_block_are_counted():
    text = product(192, 96)
    assert "12x1 warps" in text and "computes" not in text
    assert "1x8 warps, 1x4 blocks" in row(65536, centred)


def test_padded_rows_are_named_unless_the_transpose_has_none():
    text = product(96, 160)
    assert "computes 128 rows for its 96" in text.split("matmul for")[0] and "transpose" not in text
    text = product(176, 128)
    assert "as its transpose" in text and "computes" not in text


def test_a_masked_depth_is_named():
    assert (
        "K is 72, and not 80, so both operands pass through registers" in product(128, 128, 72).split("matmul for")[0]
    )
    assert "x128 bfloat16 operand" not in product(128, 96, 72)
    assert "K is" not in product(128, 128, 80)


def test_a_sort_and_a_top_k_are_named():
    assert "exchanged 36 times, as in a sort" in row(200, lambda v, j: tw.sort(v))
    assert "as in a top-k, reduces a 1x5120 uint32 tile" in row(5120, lambda v, j: v - tw.argsort(v)[:, 9:10])


def test_a_spill_is_not_blamed_on_a_range():
    def masked(v, j):
        return tw.where(tw.arange(v.shape[1]) == j, v.max(), v)

    x, y = (tw.empty((256, 20000)) for _ in range(2))
    _, (variant, *_), _ = of_row._choice((y.partition((1, 20000)), x, 0, masked), {}, "sm_89")
    assert "a 1x20000 float32 tile" in variant.lowered.largest_tile


def test_a_lack_of_shared_memory_points_at_the_largest_buffer():
    def picked(v, j):
        return v - tw.take_along_axis(v, v.argmax(1, keepdims=True))

    blame = r"128 KiB are for a float32 tile of shape \(1, 20000\), padded to \(1, 32768\)"
    with pytest.raises(tw.CompileError, match=blame) as caught:
        row(20000, picked, "sm_89")
    assert "take_along_axis" in caught.value.location.text


def test_a_tile_just_over_the_limit_does_not_read_as_equal_to_it():
    with pytest.raises(tw.CompileError, match="it is 1,048,580 bytes, and the limit here is 1,048,576 bytes"):
        row(2**18 + 1, centred)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda v, j: v.argsort(), "Use the function `tw.argsort`"),
        (lambda v, j: v.astype(tw.int64).sort(), "(?s)an int64 tile.*`tw.sort`"),
        (lambda v, j: v[:, j : j + 1], r"write `tile\[:, j\]`"),
    ],
)
def test_what_numpy_allows_gets_its_spelling(function, message):
    with pytest.raises(tw.CompileError, match=message):
        row(96, function)


@pytest.mark.parametrize("phrase", ["an int8", "a uint8", "an 80x4", "an 11x2", "a 112x2", "an 18000", "a 1x8"])
def test_articles(phrase):
    assert wording.a(phrase.split()[1]) == phrase
