import asyncio
import contextlib
import gc
import threading
import time
import weakref

import numpy as np
import pytest
from element_types import Nothing, Page
from support import hold_back, twice

import tilewright as tw


def test_zeros_in_reused_memory_are_complete_on_every_stream_and_never_block(queued):
    @twice
    def scenario(warm):
        a, b = tw.Stream(), tw.Stream()
        with a:
            hold_back()
            address = tw.full(3000, 2.0).data_ptr
            fresh = tw.zeros(3000)
            assert fresh.data_ptr == address
        with b:
            result = fresh + 0
            assert not (warm and a.ready())
            assert not result.numpy().any()


def test_freed_memory_is_reused_only_after_its_last_use(queued):
    @twice
    def scenario(warm):
        ones = tw.ones(3000).sync()
        with tw.Stream():
            hold_back()
            read = [ones[1000:].copy(), *(tw.full(3000, 3.0)[1:].copy() for _ in range(20))]
        del ones
        with tw.Stream():
            nines = [tw.full(3000, 9.0) for _ in range(30)]
            assert all((tensor.numpy() == 9).all() for tensor in nines)
        assert [set(tensor.tolist()) for tensor in read] == [{1}] + [{3}] * 20


def test_only_conflicting_work_waits(queued):
    @twice
    def scenario(warm):
        tensor, shared, held = tw.zeros(4096), tw.ones(2048).sync(), tw.Stream()
        with held:
            hold_back()
            tensor[:2048] = shared
        with tw.Stream():
            tensor[2048:] = shared
            assert tensor[2048:].numpy().all()
            assert not warm or not (held.ready() or tensor.ready())
            shared += 1
        assert set(tensor.tolist()) == {1} and tensor.ready()


def test_the_current_stream_is_per_thread_and_per_task(queued):
    queue, stream, seen = tw.zeros(1)._geometry.device.queue, tw.Stream(), []

    async def enter():
        with stream:
            await asyncio.sleep(0.01)
            seen.append(queue.get().handle)

    async def look():
        seen.append(queue.get().handle)

    async def both():
        await asyncio.gather(enter(), enter(), look())

    asyncio.run(both())
    with stream, stream:
        thread = threading.Thread(target=lambda: seen.append(queue.get().handle))
        thread.start()
        thread.join()
    assert seen == [0, stream.handle, stream.handle, 0] and queue.get().handle == 0


def test_events(any_device):
    with pytest.raises(ValueError, match="record"):
        tw.Event().sync()
    first, second = tw.Stream(), tw.Stream()
    with first:
        start = tw.Event().record()
        hold_back(50)
        tensor = tw.ones(4)
    second.wait(tw.Event().record(first))
    end = tw.Event().record(second)
    assert start.elapsed_time(end) >= (20 if any_device == "cuda" else 0) and tensor.ready() and end.ready()


def test_await_leaves_the_loop_and_the_core_free(gpu):
    async def main():
        tensor, ticks = tw.ones(4) + 1, 0
        hold_back(600)
        waiting, spent = asyncio.ensure_future(tensor + 1), time.process_time()
        while not waiting.done():
            ticks += 1
            await asyncio.sleep(0.01)
        assert ticks > 5 and time.process_time() - spent < 0.3
        return await waiting

    assert asyncio.run(main()).tolist() == [3] * 4


def test_a_deferred_operation_runs_once_and_holds_its_tensors_until_then(any_device):
    x, calls = tw.ones(4), []
    operation = tw.defer(x.copy).then(lambda c: calls.append(1) or c * 2)
    assert x.try_partition(4) is None and not calls
    assert operation.sync() is operation.sync() is asyncio.run(asyncio.wait_for(operation, 10))
    assert operation.sync().tolist() == [2] * 4 and calls == [1] and x.try_partition(4)
    dropped = tw.defer(lambda pair, scale: 0, (x[1:], 1), scale=2)
    assert x.try_partition(4) is None
    del dropped
    assert x.try_partition(4)


def test_join_and_errors(any_device):
    x = tw.ones(4)
    total = tw.defer(x.sum)
    first, second, third = tw.join(tw.defer(x.__iadd__, 1), total.then(lambda s: tw.defer(s.copy)), total).sync()
    assert first is x and second.item() == third.item() == 8
    failing = tw.defer(x.reshape, 3).then(pytest.fail)
    for _ in range(2):
        with pytest.raises(ValueError, match="reshape"):
            failing.sync()
    chain = tw.defer(int)
    for _ in range(1500):
        chain = chain.then(lambda n: n + 1)
    assert chain.sync() == 1500


def test_a_cancelled_operation_keeps_its_memory_and_can_be_awaited_again(queued):
    async def main():
        def slow(x):
            hold_back()
            return x + 1

        operation = tw.join(tw.defer(slow, tw.ones(3000)))
        task = asyncio.ensure_future(operation)
        await asyncio.sleep(0)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        nines = [tw.full(3000, 9.0) for _ in range(4)]
        (result,) = await operation
        return set(result.tolist()), set(nines[0].tolist())

    assert asyncio.run(main()) == ({2}, {9})


def test_host_access_to_pinned_memory_waits_for_copies_in_flight(queued):
    @twice
    def scenario(warm):
        host, back, target, stream = tw.pinned(1 << 16), tw.pinned(1 << 16), tw.zeros(1 << 16), tw.Stream()
        host[...] = 1
        with stream:
            hold_back()
            target[...] = host
            back[...] = target
        assert not warm or not (stream.ready() or back.ready())
        host[...] = 2
        assert set(back.tolist()) == set(target.tolist()) == {1}


def test_pageable_data_may_change_at_once(queued):
    data, target = np.ones(1000, np.float32), tw.zeros(1000)
    hold_back(50)
    made = tw.tensor(data)
    target[...] = tw.from_dlpack(data)
    data[:] = 2
    assert set(made.tolist()) == set(target.tolist()) == {1}


def test_pinned_types_and_limits(real_device):
    for dtype, shape in ((Page, 3), (Nothing, 5), (tw.float32, 0), (tw.int128, (2, 2))):
        host = tw.pinned(shape, dtype)
        host[...] = host.to(None)
        assert host.device == "cpu" and host.data_ptr % dtype.align == 0 and not any(host.numpy().tobytes())
    with pytest.raises(tw.OutOfMemoryError, match="limit"):
        tw.pinned(2**44)
    with pytest.raises(ValueError, match="overflows"):
        tw.pinned((2**40, 2**40))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[::2], lambda x: x[::-1, 1:]])
@pytest.mark.parametrize("make", [tw.pinned, lambda shape: tw.zeros(shape, device="cpu")])
def test_copies_between_host_and_device_take_any_views(queued, view, make):
    values = np.arange(36.0).reshape(6, 6)
    host, back = make((6, 6)), make((6, 6))
    host[...] = values
    there = tw.zeros(view(values).shape, tw.int32)
    there[...] = view(host)
    view(back)[...] = there
    np.testing.assert_array_equal(view(back.numpy()), view(values))
    np.testing.assert_array_equal(view(view(host).to(None)).to("cpu").numpy(), view(view(values)))


def test_copies_between_two_devices_are_ordered_on_both(late):
    with tw.Stream("late:0"):
        source = tw.arange(100.0) + 1
    with tw.Stream("late:1"):
        moved, target = source.to("late:1"), tw.zeros((2, 50), tw.int32, "late:1")
        target[...] = source[::2]
    source[...] = 0
    assert source.numpy().sum() == 0 and moved.device == "late:1"
    assert moved.tolist() == list(range(1, 101)) and target[1].tolist() == list(range(1, 101, 2))
    with pytest.raises(ValueError, match="one device"):
        moved + source


def test_a_fault_follows_a_copy_to_pinned_memory(gpu):
    @tw.kernel
    def look(out: tw.Out, x: tw.In):
        out.store(x[x[0]])

    out, host = tw.zeros(1, tw.int64), tw.pinned(1, tw.int64)
    look(out.partition(1), tw.tensor([5]))
    with pytest.raises(tw.BoundsError):
        host[...] = out
        tw.synchronize()
    host[...] = out
    with pytest.raises(tw.BoundsError):
        (host + 1).numpy()


class Owner:
    pass


def test_two_imports_of_one_memory_are_ordered_and_the_owner_outlives_the_work(queued):
    @twice
    def scenario(warm):
        memory, owner = tw.zeros(2048), Owner()
        address, alive = memory.data_ptr, weakref.ref(owner)
        memory.sync()
        first = tw.unsafe.from_pointer(address, 2048, tw.float32, owner=owner)
        second = tw.unsafe.from_pointer(address + 4096, 1024, tw.float32, owner=Owner())
        with tw.Stream():
            hold_back()
            first += 1
        with tw.Stream():
            second *= 5
        del first, second, owner
        gc.collect()
        assert alive() is not None
        with tw.Stream():
            assert tw.unsafe.from_pointer(address, 2048, tw.float32, owner=Owner())[1023:1025].tolist() == [1, 5]
        tw.synchronize()
        tw.synchronize()
        assert alive() is None


def test_a_second_round_of_a_pipeline_does_not_wait_for_the_slices_before_it(late):
    tensor, first, second = tw.zeros((3, 8)), tw.Stream(), tw.Stream()
    for _ in range(2):
        tw.synchronize()
        for i in range(3):
            with first:
                tensor[i] = 1
            with second:
                tensor[i] += 1
    first.sync()
    line = tensor._geometry.device.lines[second.handle]
    assert line.issued - line.done >= 3 and (tensor.numpy() == 2).all()


def test_a_dropped_operation_in_flight_keeps_its_memory(queued):
    @twice
    def scenario(warm):
        out = tw.zeros(3000)

        def slow(x):
            hold_back()
            out[...] = x

        async def start_and_drop():
            task = asyncio.ensure_future(tw.join(tw.defer(slow, tw.ones(3000))))
            await asyncio.sleep(0)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
            del task
            gc.collect()
            return [tw.full(3000, 9.0).sync() for _ in range(4)]

        nines = asyncio.run(start_and_drop())
        assert set(out.tolist()) == {1} and all(set(tensor.tolist()) == {9} for tensor in nines)


def test_a_benchmark_gives_the_median_of_a_call_and_leaves_out_the_first(cpu, monkeypatch):
    calls = []
    monkeypatch.setattr(tw.Event, "record", lambda event: setattr(event, "at", 1000 * bool(calls) + 0.5 * len(calls)))
    monkeypatch.setattr(tw.Event, "elapsed_time", lambda start, end: end.at - start.at)
    assert tw.benchmark(lambda: calls.append(None)) == 0.5


def test_a_benchmark_raises_a_kernel_s_fault(real_device):
    table = tw.ones((4, 4))
    assert tw.benchmark(lambda: table + 1) > 0
    with pytest.raises(tw.BoundsError):
        tw.benchmark(lambda: tw.ops.embedding(tw.full(1, 4, tw.int64), table))
