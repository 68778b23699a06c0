"""`explain` accounts for every load in a loop and every product, and begins with what costs most."""

import kernels
import pytest

import tilewright as tw

pytestmark = pytest.mark.usefixtures("nvrtc")


@tw.kernel
def looped(c: tw.Out, a: tw.In, b: tw.In, trip: tw.Const):
    acc = tw.zeros(c.shape)
    for k in range(a.shape[1] // 64):
        acc = trip(acc, a, b.tiles((64, c.shape[1]))[k, c.index[1]], c.offset[0], k * 64)
    c.store(acc)


def plain(acc, a, right, top, left):
    return acc + a.load((top, left), (acc.shape[0], 64)) @ right


def gathered(acc, a, right, top, left):
    return acc + a.gather((top + tw.arange(128)[:, None], left + tw.arange(64))) @ right


def shuffled(acc, a, right, top, left):
    return acc + a.gather((top + tw.arange(128)[:, None], left + (tw.arange(64) ^ 1))) @ right


def sliced(acc, a, right, top, left):
    return acc + a[:, 2:].load((top, left), (128, 64)) @ right


def misaligned(acc, a, right, top, left):
    return acc + a[:, 1:].load((top, left), (128, 64)) @ right


def filled(acc, a, right, top, left):
    return acc + a.load((top, left), (128, 64), fill=1) @ right


def in_a_branch(acc, a, right, top, left):
    if a[top, left] > 0:
        acc += a.load((top, left), (128, 64)) @ right
    return acc


def scaled(acc, a, right, top, left):
    return acc * 0.5 + a.load((top, left), (128, 64)) @ right


def in_float32(acc, a, right, top, left):
    return acc + a.load((top, left), (128, 64)).astype(tw.float32) @ right.astype(tw.float32)


def explain(trip, piece=(128, 128), target="sm_90a"):
    a, c = (tw.zeros((2048, 2048), tw.bfloat16, device="cpu") for _ in range(2))
    return looped.explain(c.partition(piece), a, a, trip, target=target)


@pytest.mark.parametrize(
    ("trip", "limit", "source", "of_a"),
    [
        (plain, "the tensor cores' own rate", "a.load(", "128x64 bfloat16: fetched ahead by TMA"),
        (gathered, "the tensor cores' own rate", "a.gather(", "by cp.async, 16 bytes at a time (TMA cannot gather)"),
        (shuffled, "each trip waits for `a`", "a.gather(", "is not fetched ahead: its index along the contiguous"),
        (sliced, "`a` is copied 4 bytes at a time", "a[:, 2:]", "(its offset is not known to be a multiple of 16"),
        (filled, "the tensor cores' own rate", "fill=1", "16 bytes at a time (TMA fills only with zero)"),
        (
            misaligned,
            "`a` is copied through registers",
            "a[:, 1:]",
            "(its rows are not known to start at multiples of 4",
        ),
        (in_a_branch, "in a branch that lacks another", "for k in", "fetched ahead by TMA"),
        (scaled, "a trip does more with a result than add to it", "for k in", "fetched ahead by TMA"),
        (in_float32, "does not use tensor cores", "astype(tw.float32) @", "fetched ahead by TMA"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_departure_is_named_first_with_its_line(trip, limit, source, of_a):
    heading, first, *lines = explain(trip).splitlines()
    assert heading == "what most limits its speed" and limit in first and source in first.rsplit(": `", 1)[1]
    assert any("`a`" in line and of_a in line for line in lines)
    assert any("`b`" in line and "fetched ahead" in line for line in lines)
    assert sum("128x128x64" in line and "product through" in line for line in lines) == 1


def test_loads_that_wait_for_one_reason_share_a_line():
    @tw.kernel
    def strided(c: tw.Out, a: tw.In, b: tw.In):
        acc = tw.zeros(c.shape)
        for k in range(a.shape[1] // 64):
            acc += a.tiles((128, 64))[0, k] @ b.tiles((64, 128))[k, 0]
        c.store(acc)

    a, c = (tw.zeros((2048, 2048), tw.bfloat16, device="cpu") for _ in range(2))
    first, second = strided.explain(c.partition((128, 128)), a[:, ::2], a[:, ::2]).splitlines()[1:3]
    assert "waits for `a` and `b`, not fetched ahead: its elements lie apart" in first and "fetched" not in second


def test_small_tiles_are_limited_by_memory():
    assert "only 32 multiply-adds for each element" in explain(plain, piece=(64, 64)).splitlines()[1]


def test_a_helper_in_another_file_is_quoted():
    @tw.kernel
    def delegating(z: tw.Out, x: tw.In):
        kernels.add.__wrapped__(z, x, x)

    z, x = (tw.zeros(1 << 20, device="cpu") for _ in range(2))
    assert "load_like(z)" in delegating.explain(z.partition(1024), x).splitlines()[1]


@pytest.mark.parametrize("transposed", [False, True])
def test_threads_that_each_walk_a_row_are_told(transposed):
    @tw.thread_kernel(threads=128)
    def row_sums(y: tw.Out, a: tw.In):
        t, total = tw.this_block().rank, tw.float32(0)
        for k in range(a.shape[1]):
            total += a[y.offset[0] + t, k]
        y[t] = total

    a = tw.zeros((1 << 15, 8), device="cpu") if not transposed else tw.zeros((8, 1 << 15), device="cpu").T
    text = row_sums.explain(tw.zeros(1 << 15, device="cpu").partition(128), a)
    assert ("do not coalesce: `total += a[" in text.splitlines()[1]) != transposed
    assert "load of `a`, 4-byte accesses; not fetched ahead" in text
