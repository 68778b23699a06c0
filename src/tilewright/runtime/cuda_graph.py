"""Builds a CUDA graph node by node.

Capturing a stream would be shorter, but then any thread's wait for the whole device would fail, and spoil the capture.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.runtime.device import Step
from tilewright.runtime.driver import check


class KernelNode(NamedTuple):
    function: int
    sizes: Sequence[int]  # the grid's three, and the block's
    shared_bytes: int
    parameters: Sequence[Any]  # a ctypes buffer for each
    starts_early: bool = False  # whether it allows programmatic dependent launch


class FillNode(NamedTuple):
    address: int
    nbytes: int


class CopyNode(NamedTuple):
    target: int
    source: int
    nbytes: int


def instantiate(api: Any, context: Any, steps: Sequence[Step]) -> Any:
    """Build an executable graph. The context must be current."""
    graph = check(api.cuGraphCreate(0))
    try:
        handles: list[Any] = []
        kernels = set()
        for number, step in enumerate(steps):
            node = step.node()
            earlier = [handles[before] for before in step.after]
            if not isinstance(node, KernelNode):
                handles.append(_add_transfer(api, context, graph, earlier, node))
                continue
            kernels.add(number)
            if node.starts_early and len(earlier) == 1 and step.after[0] in kernels:
                handles.append(_add_kernel(api, graph, [], node))
                _add_programmatic_edge(api, graph, earlier[0], handles[-1])
            else:
                handles.append(_add_kernel(api, graph, earlier, node))
        return check(api.cuGraphInstantiate(graph, 0))
    finally:
        api.cuGraphDestroy(graph)


def _add_kernel(api: Any, graph: Any, earlier: list[Any], node: KernelNode) -> Any:
    given = api.CUDA_KERNEL_NODE_PARAMS()
    addresses = (ctypes.c_void_p * len(node.parameters))(*map(ctypes.addressof, node.parameters))
    given.func = node.function
    given.sharedMemBytes = node.shared_bytes
    given.kernelParams = ctypes.addressof(addresses)
    given.gridDimX, given.gridDimY, given.gridDimZ, given.blockDimX, given.blockDimY, given.blockDimZ = node.sizes
    return check(api.cuGraphAddKernelNode(graph, earlier, len(earlier), given))


def _add_programmatic_edge(api: Any, graph: Any, earlier: Any, later: Any) -> None:
    edge = api.CUgraphEdgeData()
    edge.type = int(api.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    edge.from_port = api.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    add = api.cuGraphAddDependencies_v2 if api.CUDA_VERSION < 13000 else api.cuGraphAddDependencies
    check(add(graph, [earlier], [later], [edge], 1))


def _add_transfer(api: Any, context: Any, graph: Any, earlier: list[Any], node: FillNode | CopyNode | None) -> Any:
    if node is None:  # a launch of no blocks
        return check(api.cuGraphAddEmptyNode(graph, earlier, len(earlier)))
    if isinstance(node, FillNode):
        given = api.CUDA_MEMSET_NODE_PARAMS()
        given.dst = node.address
        given.width = node.nbytes
        given.elementSize = given.height = 1
        return check(api.cuGraphAddMemsetNode(graph, earlier, len(earlier), given, context))
    given = api.CUDA_MEMCPY3D()
    given.dstMemoryType = given.srcMemoryType = api.CUmemorytype.CU_MEMORYTYPE_UNIFIED
    given.dstDevice = node.target
    given.srcDevice = node.source
    given.WidthInBytes = node.nbytes
    given.Height = given.Depth = 1
    return check(api.cuGraphAddMemcpyNode(graph, earlier, len(earlier), given, context))
