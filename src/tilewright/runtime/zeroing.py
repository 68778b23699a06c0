"""The kernel with which a graph zeroes many fresh tensors at once. Unlike a memset, it can start early.

The runtime has no compiler, so the driver assembles it.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from tilewright.errors import DeviceError
from tilewright.runtime.cuda_graph import KernelNode

MAX_SPANS = 255  # that a kernel's 4 KiB of parameters hold
_THREADS, _VECTOR_BYTES, _MAX_BLOCKS = 256, 16, 64  # for each span

# Row y of the grid zeroes span y, whose address is a multiple of 16. The first threads take the bytes left over.
_PTX = """
.version {version}
.target {target}
.address_size 64
.entry tw_zero(.param .align 16 .b8 spans[{table_bytes}]) {{
  .reg .pred p;
  .reg .u32 row, block, blocks, thread;
  .reg .u64 entry, start, nbytes, whole, first, offset, step, address;
  {start_next}
  {wait}
  mov.u32 row, %ctaid.y; mov.u32 block, %ctaid.x; mov.u32 blocks, %nctaid.x; mov.u32 thread, %tid.x;
  mov.u64 entry, spans;
  mad.wide.u32 entry, row, 16, entry;
  ld.param.v2.u64 {{start, nbytes}}, [entry];
  and.b64 whole, nbytes, -16;
  mad.lo.u32 thread, block, {threads}, thread;
  cvt.u64.u32 first, thread;
  add.u64 offset, whole, first;
  add.u64 address, start, offset;
  setp.lt.u64 p, offset, nbytes;
  @p st.global.u8 [address], 0;
  mul.lo.u64 offset, first, 16;
  mul.wide.u32 step, blocks, {threads} * 16;
again:
  setp.ge.u64 p, offset, whole;
  @p ret;
  add.u64 address, start, offset;
  st.global.v2.u64 [address], {{0, 0}};
  add.u64 offset, offset, step;
  bra again;
}}
"""


def _ptx(*, starts_early: bool) -> bytes:
    text = _PTX.format(
        version="7.8" if starts_early else "7.0",
        target="sm_90" if starts_early else "sm_80",
        start_next="griddepcontrol.launch_dependents;" * starts_early,
        wait="griddepcontrol.wait;" * starts_early,
        table_bytes=16 * MAX_SPANS,
        threads=_THREADS,
    )
    return text.encode() + b"\0"


def _function(device: Any) -> int:
    return device.load(_ptx(starts_early=device.overlaps_launches), "tw_zero", _THREADS, 0)[0]


def can_zero_together(device: Any) -> bool:
    """The driver's assembler may be missing or disabled. A device with no driver zeroes one span after another."""
    try:
        return not hasattr(device, "load") or bool(_function(device))
    except DeviceError:
        return False


def zeroing_node(device: Any, addresses: Sequence[int], sizes: Sequence[int]) -> KernelNode:
    table = b"".join(struct.pack("<2Q", *span) for span in zip(addresses, sizes, strict=True))
    blocks = min(-(-max(sizes) // (_THREADS * _VECTOR_BYTES)), _MAX_BLOCKS)
    parameters = [ctypes.create_string_buffer(table, 16 * MAX_SPANS)]
    shape = blocks, len(sizes), 1, _THREADS, 1, 1
    return KernelNode(_function(device), shape, 0, parameters, device.overlaps_launches)
