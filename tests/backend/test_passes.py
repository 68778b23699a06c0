"""Each pass of the back end, judged by the IR that it leaves."""

import re

import kernels
import pytest

import tilewright as tw
from tilewright.launch.dump import printed_ir

_OPERATION = re.compile(r"^ +(?:%.*? = )?(\w+)(.*)", re.MULTILINE)
_KEPT = re.compile(r"@[\w+]+|name=\w+|pending=\d+|threads=\d+|mma=[\w. ]+|subtracts|of_global")


def outline(ir, kinds):
    """The operations of these kinds in order, each with its ring and its telling attributes."""
    found = _OPERATION.findall(ir)
    return [" ".join([kind, *_KEPT.findall(rest)]) for kind, rest in found if kind in kinds.split()]


def rings(ir):
    return re.findall(r"ring (@\S+): (\d+) stages of (\d+) bytes", ir)


def matrix(*shape):
    return tw.zeros(shape or (512, 512), tw.bfloat16, device="cpu")


def product_ir(kernel, *extra, piece=(128, 256), target="sm_90a"):
    return printed_ir(kernel, matrix().partition(piece), matrix(), matrix(), *extra, target=target)


def attention_ir(target="sm_90a"):
    o, q = matrix(1, 2, 512, 128), matrix(1, 2, 512, 128)
    return printed_ir(kernels.attention, o.partition((1, 1, 128, 128)), q, q, q, 0.1, target=target)


def step(c, a, b, k, depth=64):
    return a.tiles((c.shape[0], depth))[c.index[0], k] @ b.tiles((depth, c.shape[1]))[k, c.index[1]]


@tw.kernel
def looped(c: tw.Out, a: tw.In, b: tw.In, trip: tw.Const, ADDS: tw.Const = False):
    acc = tw.zeros(c.shape)
    for k in range(a.shape[1] // 64):
        acc = trip(acc, c, a, b, k)
    c.store(acc + c.load() if ADDS else acc)


def add(acc, c, a, b, k):
    return acc + step(c, a, b, k)


def subtract(acc, c, a, b, k):
    return acc - step(c, a, b, k)


def take_the_larger(acc, c, a, b, k):
    return tw.maximum(acc, step(c, a, b, k))


@tw.kernel
def two_loops(c: tw.Out, a: tw.In, b: tw.In, u: tw.In, v: tw.In, DEPTH: tw.Const):
    acc = tw.zeros(c.shape)
    for k in range(a.shape[1] // 64):
        acc += step(c, a, b, k)
    for k in range(2):
        acc += step(c, u, v, k, DEPTH)
    c.store(acc)


@pytest.mark.parametrize(("trip", "operation", "fused"), [(add, "add", "dot"), (subtract, "sub", "dot subtracts")])
def test_fusion_moves_the_sum_and_its_sign_into_the_product(trip, operation, fused):
    ir = product_ir(looped, trip)
    of_tiles = rf"\] = {operation} "
    assert re.search(of_tiles, ir["safety"]) and not re.search(of_tiles, ir["fusion"])
    assert outline(ir["fusion"], "dot") == [fused]


def test_fusion_takes_the_longest_sum_that_a_loop_can_unroll():
    @tw.kernel
    def long_sum(y: tw.Out):
        total = y.load()
        for term in tuple(range(1024)):
            total = total + (term + 0.5)
        y.store(total)

    ir = printed_ir(long_sum, tw.zeros(32, device="cpu").partition(32), target="sm_90a")
    assert len(outline(ir["fusion"], "add")) == 1024


def test_rotation_peels_a_first_and_a_last_product():
    ir = attention_ir()
    assert outline(ir["fusion"], "for dot") == ["for", "dot", "dot"]
    assert outline(ir["rotation"], "for dot") == ["dot", "for", "dot", "dot", "dot"]


def test_rotation_leaves_a_matmul_alone():
    ir = product_ir(looped, add)
    assert ir["rotation"] == ir["fusion"]


def test_the_pipeline_replaces_loads_by_copies_to_one_stage():
    ir = product_ir(looped, add)["pipeline"]
    assert outline(ir, "load acquire async_copy commit async_dot release") == [
        "acquire @a+b", "async_copy", "async_copy", "commit @a+b", "async_dot mma=wgmma", "release @a+b",
    ]  # fmt: skip


MULTISTAGE = "role load for copy_tile cp_async_commit cp_async_wait barrier sync_dot"


@pytest.mark.parametrize("target", ["sm_80", "sm_89"])
def test_without_a_producer_a_trip_copies_two_ahead_after_one_barrier(target):
    ir = product_ir(looped, add, piece=(64, 64), target=target)["multistage"]
    batch, barrier = ["copy_tile", "copy_tile", "cp_async_commit"], "barrier threads=128"
    trip = ["cp_async_wait pending=1", barrier, "sync_dot mma=mma.sync", *batch]
    assert outline(ir, MULTISTAGE) == [barrier, *batch, *batch, "for", *trip, "cp_async_wait pending=0", barrier]
    assert rings(ir) == [("@a+b", "3", "16384")]


def test_without_a_producer_keys_and_values_take_turns_in_one_ring():
    ir = attention_ir("sm_89")["multistage"]
    assert rings(ir) == [("@q", "1", "32768"), ("@k+v", "2", "32768")]
    loop = ir[ir.index(" for ") :]
    assert re.findall(r"\b([kv]|sync_dot)\b(?:, axes| %)", loop) == ["v", "sync_dot", "k", "sync_dot"]


def test_the_producer_checks_gathered_rows_and_the_consumer_never_sees_them():
    @tw.kernel
    def gathered(c: tw.Out, a: tw.In, b: tw.In, rows: tw.In):
        chosen, acc = rows.tiles(128)[c.index[0]], tw.zeros(c.shape)
        for k in range(a.shape[1] // 64):
            acc += a.gather((chosen[:, None], k * 64 + tw.arange(64))) @ b.tiles((64, 256))[k, c.index[1]]
        c.store(acc)

    producer, consumer = product_ir(gathered, tw.zeros(512, tw.int32, device="cpu"))["barriers"].split("name=consumer")
    assert outline(producer, "load for check copy_rows async_copy") == [
        "load",
        "for",
        "check",
        "copy_rows",
        "async_copy",
    ]
    assert outline(consumer, "load check wait_full proxy_fence") == ["wait_full @a+b", "proxy_fence"]


def test_the_producer_gets_the_copies_and_no_tile():
    ir = product_ir(looped, add)["roles"]
    assert outline(ir, "role for acquire commit wait_full release store") == [
        "role name=producer", "for", "acquire @a+b", "commit @a+b",
        "role name=consumer", "for", "wait_full @a+b", "release @a+b", "store",
    ]  # fmt: skip
    assert not re.search(r"%\d+: \w+\[", ir[: ir.index("name=consumer")])


def test_a_whole_piece_is_stored_by_tma_and_awaited_at_the_end():
    ir = product_ir(looped, add)
    assert outline(ir["stores"], "store async_store wait_stores") == ["async_store", "wait_stores"]


def test_a_masked_store_stays_with_the_threads():
    @tw.kernel
    def positive(c: tw.Out, a: tw.In, b: tw.In):
        product = step(c, a, b, 0)
        c.store(product, mask=product > 0)

    assert outline(product_ir(positive)["stores"], "store async_store") == ["store"]


def test_layouts_are_converted_only_where_two_meet():
    @tw.kernel
    def copy(c: tw.Out, a: tw.In, b: tw.In, TRANSPOSES: tw.Const):
        tile = a.load((0, 0), c.shape)
        c.store((tile.T if TRANSPOSES else tile) + b.load_like(c))

    plain, transposing = (product_ir(copy, flag, piece=(64, 64))["layout"] for flag in (False, True))
    assert outline(plain, "convert_layout") == [] and len(re.findall("^  layout #", plain, re.M)) == 1
    assert len(re.findall(r"convert_layout %\d+, through \$0", transposing)) == 1


def test_loops_that_follow_each_other_share_a_deep_ring():
    assert rings(product_ir(two_loops, matrix(), matrix(), 32)["allocate"]) == [("@a+b+u+v", "4", "49152")]


def test_a_short_loop_with_larger_tiles_takes_no_stages_from_a_long_one():
    ir = product_ir(two_loops, matrix(), matrix(), 128, piece=(128, 128))["allocate"]
    assert rings(ir) == [("@a+b", "4", "32768"), ("@u+v", "1", "65536")]


@pytest.mark.parametrize("trip", [add, subtract])
def test_an_accumulating_loop_leaves_a_product_in_flight(trip):
    assert outline(product_ir(looped, trip)["waits"].split("consumer")[1], "for wgmma_wait release exit")[:6] == [
        "for", "wgmma_wait pending=1", "release @a+b", "exit", "wgmma_wait pending=0", "release @a+b",
    ]  # fmt: skip


def test_a_result_is_awaited_just_before_its_first_use():
    ir = product_ir(looped, take_the_larger, piece=(128, 128))["waits"]
    assert outline(ir, "async_dot advance wgmma_wait release maximum") == [
        "async_dot mma=wgmma", "advance @a+b", "wgmma_wait pending=0", "release @a+b", "maximum",
    ]  # fmt: skip


def test_attention_s_exponentials_run_beside_its_second_product():
    trip = attention_ir()["waits"].split("consumer")[1].split("= for ")[1]
    assert outline(trip, "async_dot wgmma_wait release exp2")[:8] == [
        "async_dot mma=wgmma", "async_dot mma=wgmma", "wgmma_wait pending=1", "release @k",
        "exp2", "exp2", "wgmma_wait pending=0", "release @v",
    ]  # fmt: skip


def test_barriers_surround_operands_that_threads_put_in_shared_memory():
    def shuffled(acc, c, a, b, k):
        at = tw.arange(64)[:, None], tw.arange(64) ^ 1
        return acc + a.gather(at) @ b.gather(at)

    ir = product_ir(looped, shuffled, piece=(64, 64), target="sm_80")
    kinds, barrier = "write_shared barrier sync_dot", "barrier threads=128"
    assert "barrier" not in ir["waits"]
    assert outline(ir["barriers"], kinds)[:5] == [barrier, *["write_shared"] * 2, barrier, "sync_dot mma=mma.sync"]


def test_a_stage_that_threads_have_read_is_fenced_before_its_release():
    def scale(acc, c, a, b, k):
        return acc + (a.tiles((128, 64))[0, k] * 2).astype(a.dtype) @ b.tiles((64, 128))[k, 0]

    ir = product_ir(looped, scale, piece=(128, 128))["barriers"]
    assert outline(ir, "proxy_fence barrier release") == ["proxy_fence", "barrier threads=32", "release @a+b"]


def test_an_output_that_threads_have_read_is_fenced_before_tma_stores_it():
    ir = product_ir(looped, add, True)["barriers"]
    assert outline(ir, "proxy_fence barrier async_store")[-3:] == [
        "proxy_fence of_global", "barrier threads=256", "async_store",
    ]  # fmt: skip


def test_a_turn_covers_the_start_of_a_trip_s_products():
    ir = attention_ir()
    assert "turn" not in ir["barriers"]
    assert outline(ir["ping_pong"], "first_turn take_turn async_dot pass_turn") == [
        "first_turn", "async_dot mma=wgmma",
        "take_turn", "async_dot mma=wgmma", "async_dot mma=wgmma", "pass_turn",
        "async_dot mma=wgmma",
    ]  # fmt: skip


def test_emitting_turns_a_ring_into_mbarriers():
    ir = product_ir(looped, add)["emit"]
    assert outline(ir, "role acquire wait_full async_dot") == []
    # A full barrier waits for the producer, and an empty one for eight warps in each of a cluster's two blocks.
    assert re.findall(r"mbarrier_init \d+, count=(\d+)", ir) == ["1"] * 4 + ["16"] * 4
