"""What a failed kernel wrote raises until it is wholly overwritten, by whatever means."""

import contextlib

import numpy as np
import pytest
from support import lookup

import tilewright as tw

N = 96


def damaged(dtype=tw.float32):
    out = tw.zeros(N, dtype)
    with pytest.raises(tw.BoundsError):
        lookup(out.partition(32), tw.ones(4, dtype), tw.full(N, 4, tw.int32))
        tw.synchronize()
    return out


@tw.thread_kernel(threads=32)
def by_threads(y: tw.Out, x: tw.In, last: int):
    t = tw.this_block().rank
    if y.offset[0] + t > last:
        return
    if x[y.offset[0] + t] > 0:
        y[t] = 1
    else:
        y[t] = 2 - 1


@tw.thread_kernel(threads=32)
def cooperatively(y: tw.Out, x: tw.In, last: int):
    items = tw.coop.load(tw.this_block(), x, 3, default=0)
    tw.coop.store(tw.this_block(), y, items, valid=last + 1, algorithm="transpose")


@tw.kernel
def by_tiles(y: tw.Out, x: tw.In, last: int):
    for i in range(y.tiles(16).count[0]):
        y.store(x.tiles(16)[i], offset=i * 16, mask=i * 16 + tw.arange(16) <= last)


@tw.kernel
def by_accumulating(y: tw.Out, x: tw.In, last: int):
    y.store(0, mask=y.offset[0] + tw.arange(32) <= last)
    y.store(y.load() + x.load_like(y))


@tw.kernel
def by_scattering(y: tw.Atomic, places: tw.In, last: int):
    y.store(places.load(0, 128), 1, mask=tw.arange(128) <= last)


def through_a_graph(y, last):
    with tw.capture() as graph:
        by_threads(y.partition(32), tw.randn(N, seed=0), last)
    graph.replay()


def in_parts(*keys):
    def overwrite(y, last):
        for key in keys:
            y[: last + 1][key] = 1

    return overwrite


def in_columns(y, last):
    y.reshape(8, 12)[:, :5] = 1
    y.reshape(8, 12)[: (last + 1) // 12, 5:] = 1


def in_bytes(y, last):
    for i, byte in enumerate(np.float32(1).tobytes()):
        y.reinterpret(tw.uint8)[i : 4 * last + 4 : 4] = byte


WAYS = {
    "threads": lambda y, last: by_threads(y.partition(32), tw.randn(N, seed=0), last),
    "coop": lambda y, last: cooperatively(y.partition(N), tw.ones(N), last),
    "tiles": lambda y, last: by_tiles(y.partition((None,)), tw.ones(N), last),
    "a store and a load": lambda y, last: by_accumulating(y.partition(32), tw.ones(N), last),
    "a scatter": lambda y, last: by_scattering.using(grid=1)(y, tw.arange(N), last),
    "splits": lambda y, last: by_accumulating(y.partition(32, splits=tw.tensor([0, 5, N])), tw.ones(N), last),
    "a graph": through_a_graph,
    "halves": in_parts(np.s_[:48], np.s_[48:]),
    "interleaved": in_parts(np.s_[::2], np.s_[1::2]),
    "columns": in_columns,
    "bytes": in_bytes,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_tensor_is_readable_once_it_is_wholly_overwritten(any_device, way):
    y = damaged()
    WAYS[way](y, N - 2)
    with pytest.raises(tw.BoundsError, match="wholly overwritten"):
        y.numpy()
    WAYS[way](y, N - 1)
    assert y.tolist() == [1] * N and (y + 1).sum().item() == 2 * N


def test_what_has_been_overwritten_is_readable_by_itself(any_device):
    y = damaged()
    y[10:20] = 3
    assert y[10:20].tolist() == [3] * 10 and y[10:20].sum().item() == 30
    with pytest.raises(tw.BoundsError):
        y[9:20].sum().item()


def test_an_update_or_a_damaged_input_heals_nothing(any_device):
    y, other = damaged(), damaged()
    y += 1
    by_tiles(other.partition((None,)), y, N)
    for tensor in (y, other):
        with pytest.raises(tw.BoundsError):
            tensor.numpy()


def test_a_fault_belongs_to_its_own_replay(queued):
    out, index, copies = tw.zeros(4), tw.zeros(4, tw.int64), [tw.zeros(4) for _ in range(3)]
    with tw.capture() as graph:
        lookup(out.partition(4), tw.ones(4), index)
    for copy, spoiled in zip(copies, (0, 9, 0), strict=True):
        for step in (lambda: index.__setitem__(0, spoiled), graph.replay, lambda: copy.__setitem__(..., out)):  # noqa: B023
            try:
                step()
            except tw.BoundsError:  # the fault became known, and this step did nothing
                step()
    with contextlib.suppress(tw.BoundsError):
        tw.synchronize()
    assert copies[0].tolist() == copies[2].tolist() == [1] * 4
    with pytest.raises(tw.BoundsError):
        copies[1].numpy()


def test_more_replays_than_there_are_slots(queued):
    out, index = tw.zeros(1), tw.zeros(1, tw.int64)
    with tw.capture() as graph:
        for _ in range(300):
            lookup(out.partition(1), tw.ones(1), index)
    for _ in range(15):
        graph.replay()
    good = out.copy()
    index[0] = 1
    with pytest.raises(tw.BoundsError):
        graph.replay()
        tw.synchronize()
    assert good.item() == 1


@pytest.mark.parametrize("copies", [False, True])
def test_a_replay_that_faults_into_a_numpy_array_raises_at_once(cpu, copies):
    array, index = np.zeros(4, np.float32), tw.full(4, 9, tw.int64)
    with tw.capture() as graph:
        target = tw.zeros(4) if copies else tw.from_dlpack(array)
        lookup(target.partition(4), tw.ones(4), index)
        tw.from_dlpack(array)[...] = target + 1
    with pytest.raises(tw.BoundsError):
        graph.replay()
    assert not array.any()


def test_damage_that_is_not_known_yet_passes_through_pinned_memory(queued):
    out, index, first, second = tw.zeros(4), tw.full(4, 9, tw.int64), tw.pinned(4), tw.pinned(4)
    with tw.capture() as graph:
        lookup(out.partition(4), tw.ones(4), index)
        first[...], second[...] = out, out
    graph.replay()
    computed = first + 1
    second[...] = 3
    with pytest.raises(tw.BoundsError):
        tw.synchronize()
    assert second.tolist() == [3] * 4
    with pytest.raises(tw.BoundsError, match="wholly overwritten"):
        computed.numpy()


def test_damage_never_reaches_another_librarys_array(real_device):
    other = np.ones(N, np.float32) if real_device == "cpu" else pytest.importorskip("torch").ones(N).cuda()
    with pytest.raises(tw.BoundsError, match="wholly overwritten"):
        by_tiles(tw.partition(other, (None,)), damaged(), N)
    assert other.all()
