"""Launches that split a loop share a workspace only where they cannot overlap."""

import contextlib
import gc
from types import SimpleNamespace
from unittest import mock

import kernels
import numpy as np
import pytest
from support import foreign_graph, hold_back, normal, whole_numbers

import tilewright as tw
from tilewright.runtime import driver, graph
from tilewright.runtime.devices import get_device
from tilewright.runtime.workspaces import Workspaces


def test_a_graph_orders_the_users_of_its_workspace_with_no_needless_edge():
    nodes = [SimpleNamespace(work=SimpleNamespace(workspace_bytes=nbytes)) for nbytes in (8, 0, 8, 0, 8, 8)]
    edges = [[], [0], [1], [0], [3], []]
    assert list(graph._in_turns(nodes, edges)) == [[], [0], [1], [0], [2, 3], [4]]


class Product:
    """Few enough blocks that several run at once."""

    def __init__(self, seed, parts=4):
        (self.a, x), (self.b, y) = whole_numbers(128, 4096, seed=seed), whole_numbers(4096, 128, seed=seed)
        self.c, self.expected, self.kernel = tw.zeros((128, 128)), x @ y, kernels.matmul.using(split=parts)

    def launch(self):
        self.kernel(self.c.partition((64, 64)), self.a, self.b)

    def check(self):
        np.testing.assert_array_equal(self.c.numpy(), self.expected)
        self.c[...] = 0


def test_streams_have_workspaces_of_their_own(gpu):
    products, streams = [Product(seed, parts=3 + 9 * seed) for seed in range(4)], [tw.Stream() for _ in range(4)]
    for _ in range(2):
        for product, stream in zip(products, streams, strict=True):
            with stream:
                hold_back(20)
                for _ in range(50):
                    product.launch()
        for product in products:
            product.check()
        tw.empty_cache()


def test_a_graph_has_one_workspace(gpu):
    products = [Product(seed) for seed in range(3)]
    before = tw.memory_stats()["allocated"]
    with tw.capture() as recorded:
        for product in products * 40:
            product.launch()
    assert tw.memory_stats()["allocated"] - before < 1 << 20
    for _ in range(2):
        recorded.replay()
        for product in products:
            product.check()


def test_another_library_s_graph_holds_one_workspace_while_it_lives(gpu):
    torch, workspaces, products = pytest.importorskip("torch"), get_device().workspaces, [Product(0), Product(1)]
    products[0].launch()
    gc.collect(), tw.empty_cache()
    before = len(workspaces._loans)
    with foreign_graph() as replay:
        for product in products * 20:
            product.launch()
    tw.empty_cache()
    assert len(workspaces._loans) == before + 1
    for _ in range(2):
        replay()
        for product in products:
            product.check()
    del replay
    for _ in range(100):  # the driver returns it from another thread
        gc.collect(), torch.cuda.synchronize(), tw.empty_cache()
        if len(workspaces._loans) <= before:
            return
    pytest.fail("the workspace was not returned")


@pytest.mark.parametrize("parts", [None, 9, 64])
def test_the_bits_are_the_same_each_time(gpu, parts):
    (a, x), (b, y) = normal(1024, 8192, dtype=tw.bfloat16), normal(8192, 1024, dtype=tw.bfloat16)
    results, streams = [tw.zeros((1024, 1024)) for _ in range(24)], [tw.Stream() for _ in range(3)]
    for i, c in enumerate(results):
        with streams[i % 3]:  # they compete for the GPU, so some owners give up waiting
            kernels.matmul.using(split=parts)(c.partition((128, 256)), a, b)
    assert len({c.numpy().tobytes() for c in results}) == 1
    np.testing.assert_allclose(results[0].numpy(), x @ y, atol=0.02)


def test_a_workspace_that_grows_while_the_gpu_is_full_is_freed_once():
    addresses, statuses, freed = iter([1, 0, 2]), iter([0, driver.OUT_OF_MEMORY, 0]), []
    api = SimpleNamespace(
        cuMemAlloc=lambda size: (next(statuses), next(addresses)), cuMemFree=lambda at: freed.append(at) or (0,)
    )
    device = mock.Mock(despite_capture=lambda: contextlib.nullcontext(api))
    workspaces = Workspaces(device)
    device.empty_cache = workspaces.release
    assert [workspaces.address(nbytes, 0) for nbytes in (1 << 20, 8 << 20, 100)] == [1, 2, 2]
    assert workspaces.stats() == {"allocated": 0, "cached": 8 << 20, "reserved": 8 << 20}
    workspaces.release()
    assert freed == [1, 2]
