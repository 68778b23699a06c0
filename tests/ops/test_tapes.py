"""Calls that replay a recording give what the library's host code does."""

from unittest import mock

import numpy as np
import pytest
from support import forget_choices, lookup

import tilewright as tw
from tilewright import ops
from tilewright.launch import tapes
from tilewright.ops.arrays import empty
from tilewright.tensors.taping import noted

torch = pytest.importorskip("torch")
CALLS = 7  # enough to learn the launches, to record them, and to replay


@pytest.fixture
def replays():
    """Whether each attempt at a replay ran."""
    outcomes, replay = [], tapes._Tape.replay

    def noting(*args):
        outcomes.append((result := replay(*args)) is not None)
        return result

    with mock.patch.object(tapes._Tape, "replay", noting):
        yield outcomes


def normal(device, *shapes):
    return [torch.randn(shape, device=device) for shape in shapes]


OPERATIONS = {
    "attention": (lambda *qkv: ops.attention(*qkv, causal=True), [(1, 2, 9, 8)] * 3),
    "attention_backward": (ops.attention_backward, [(1, 2, 9, 8)] * 4),
    "cross_entropy": (lambda x: ops.cross_entropy(x, x.argmin(-1)), [(5, 9)]),
    "layer_norm_backward": (ops.layer_norm_backward, [(2, 3, 8), (2, 3, 8), (8,)]),
    "matmul": (ops.matmul, [(2, 5, 8), (8, 4)]),
    "rms_norm": (ops.rms_norm, [(2, 3, 8), (8,)]),
    "rope": (lambda x, *tables: ops.rope(x.transpose(1, 2), *tables), [(2, 5, 3, 8), (5, 4), (5, 4)]),
    "softmax": (lambda x: ops.softmax(x, 0), [(9, 16)]),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_replay_gives_the_same_bits_and_strides(real_device, replays, name):
    operation, shapes = OPERATIONS[name]
    for _ in range(CALLS):
        replayed = operation(*(inputs := normal(real_device, *shapes)))
    assert replays and all(replays)
    forget_choices()
    torch.testing.assert_close(replayed, operation(*inputs), rtol=0, atol=0, check_stride=True)


def test_a_new_shape_is_recorded_at_once_only_while_tapes_are_replayed(real_device, replays):
    def replays_in(calls, length):
        before, (x,) = len(replays), normal(real_device, (length, 16))
        for _ in range(calls):
            ops.softmax(x)
        return len(replays) - before

    for length in (300, 301, 302):
        replays_in(CALLS + 3, length)
    assert replays_in(2, 303) == 1
    for length in range(304, 320):
        replays_in(1, length)
    assert replays_in(2, 320) == 0


def test_inputs_that_shared_memory_in_the_recording_need_not_later(real_device, replays):
    a, b = normal(real_device, (8, 8), (8, 8))
    for _ in range(CALLS):
        ops.matmul(a, a)
    torch.testing.assert_close(ops.matmul(a, b), a @ b)
    assert replays[-2:] == [True, False]


def test_an_option_that_may_change_or_is_only_equal_is_not_replayed(real_device):
    x, k = torch.arange(4.0, device=real_device)[None], torch.tensor(2)
    for _ in range(CALLS):
        ops.topk(x, k), ops.dropout(x, 0.5, 7)
    k += 1
    assert ops.topk(x, k)[0].tolist() == [[3, 2, 1]]
    with pytest.raises(TypeError, match="seed"):
        ops.dropout(x, 0.5, 7.0)


def test_a_narrow_scale_does_not_stand_in_for_an_equal_one(real_device):
    q = torch.randn(1, 1, 9, 8, dtype=torch.float64, device=real_device)
    ops.attention(q, q, q, scale=np.float32(0.5))
    torch.testing.assert_close(
        ops.attention(q, q, q, scale=0.5), (q @ q.mT / 2).softmax(-1) @ q, rtol=1e-12, atol=1e-12
    )


def test_a_copy_that_pytorch_makes_is_never_left_out(real_device, replays):
    for _ in range(CALLS):
        (x,) = normal(real_device, (3, 2, 8))
        x = x.transpose(0, 1)
        torch.testing.assert_close(ops.rms_norm(x), torch.rms_norm(x, (8,), None, 1e-6))
    assert not replays


def test_a_copy_whose_memory_is_then_reused_is_not_taken_for_the_new_tensor(real_device, replays):
    @tw.kernel
    def copy(y: tw.Out, x: tw.In):
        y.store(x.load_like(y))

    def flattened(x):
        y, unnoted = empty(x, (6,)), x.reshape(6)
        copy(tw.partition(y, 8), unnoted)
        noted(unnoted)  # as a later allocation at its address would be
        return y

    run = tapes.taped(flattened, 1, {})
    for _ in range(CALLS):
        x = torch.randn(2, 3, device=real_device).T
        assert run(x).tolist() == x.reshape(6).tolist()
    assert not replays


def test_a_replay_still_checks_storages_and_raises_faults(real_device, replays):
    def gathered(table, ids):
        lookup(tw.partition(y := empty(table, ids.shape), 4), table, ids)
        return y

    run, table = tapes.taped(gathered, 2, {}), torch.arange(4.0, device=real_device)
    for _ in range(CALLS):
        assert run(table, torch.tensor([3, 1], device=real_device)).tolist() == [3, 1]
    assert replays[-1]
    with pytest.raises(tw.BoundsError):
        run(table, torch.tensor([4, 1], device=real_device))
        tw.synchronize()
    table.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="does not cover"):
        run(table, torch.tensor([3, 1], device=real_device))


def test_a_replay_runs_on_the_current_stream_and_in_a_graph(gpu, replays):
    x, w = normal("cuda", (64, 256), (256,))
    for _ in range(CALLS):
        ops.rms_norm(x, w)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ops.rms_norm(x, w)
    assert replays[-2:] == [True, True]
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, torch.rms_norm(x, (256,), w, 1e-6))
