"""What each architecture can do. Passes ask for a capability, never for an architecture's name."""

from __future__ import annotations

import re
from typing import NamedTuple

from tilewright.dtypes import DType, bfloat16, float16, float32

VECTOR_BYTES = 16  # the widest access that a thread can make
REGISTER_FILE_BYTES = 256 * 1024
TMA_MAX_LENGTH = 1 << 30


class Target(NamedTuple):
    name: str
    shared_kib: int  # the most shared memory that one block may have
    tma: bool = False  # with it come `stmatrix` and launches that start early
    max_cluster: int = 1  # blocks
    multicast: bool = False  # TMA can fill the shared memory of a whole cluster, at full speed
    wide_atomics: bool = False  # atomic additions of bfloat16, and of whole vectors
    wgmma: bool = False
    setmaxnreg: bool = False  # warpgroups can hand registers to each other, so a kernel can afford a producer
    float64_mma_rows: int = 0  # of the largest float64 `mma.sync`, or 0 where that is no faster than FMA
    float8_mma: bool = False  # `mma.sync` takes float8
    emulates_float8: bool = False  # but ptxas spells it with float16, so it gains nothing

    @property
    def shared_bytes(self) -> int:
        return 1024 * self.shared_kib

    @property
    def tile_bytes(self) -> int:
        """The largest tile: a block's registers, or those of a few in a cluster."""
        return REGISTER_FILE_BYTES * min(self.max_cluster, 4)

    @property
    def architecture(self) -> str:
        """What NVRTC compiles for. Only an architecture's own instructions, named by an "a", include `setmaxnreg`."""
        return f"{self.name.removesuffix('a')}a" if self.setmaxnreg else self.name

    def widest_add(self, dtype: DType) -> int:
        """How many neighbouring elements one instruction can add to, each atomically."""
        if self.wide_atomics and dtype in (float16, bfloat16, float32):
            return VECTOR_BYTES // dtype.size
        return 2 if dtype is float16 else 1

    @staticmethod
    def named(name: str) -> Target:
        match = re.fullmatch(r"sm_(\d{2,3})a?", name) if isinstance(name, str) else None
        if match is None or int(match[1]) < 80:
            raise ValueError(f"{name!r} is not a target; choose sm_80, sm_86, sm_89, sm_90, sm_90a or a later one")
        # An architecture that has no row gets that of the smallest GPU of its generation, but for what is its own.
        smallest = TARGETS["sm_86" if int(match[1]) < 90 else "sm_120"]._replace(setmaxnreg=False)
        return TARGETS.get(name, TARGETS.get(name.removesuffix("a"), smallest))._replace(name=name)


_SINCE_HOPPER = Target("", shared_kib=227, tma=True, max_cluster=16, wide_atomics=True, float8_mma=True)
_HOPPER = _SINCE_HOPPER._replace(name="sm_90", multicast=True, emulates_float8=True, float64_mma_rows=16)
_BLACKWELL = _SINCE_HOPPER._replace(name="sm_103", multicast=True, emulates_float8=True, setmaxnreg=True)
_SMALL_BLACKWELL = _SINCE_HOPPER._replace(name="sm_120", shared_kib=99, max_cluster=8, setmaxnreg=True)
_ROWS = [
    Target("sm_80", shared_kib=163, float64_mma_rows=8),
    Target("sm_86", shared_kib=99),
    Target("sm_87", shared_kib=163),
    Target("sm_89", shared_kib=99, float8_mma=True),
    _HOPPER,
    _HOPPER._replace(name="sm_90a", wgmma=True, setmaxnreg=True),
    _BLACKWELL._replace(name="sm_100", float64_mma_rows=16),
    _BLACKWELL,
    _BLACKWELL._replace(name="sm_110", max_cluster=8),
    _SMALL_BLACKWELL,
    _SMALL_BLACKWELL._replace(name="sm_121"),
]
TARGETS = {row.name: row for row in _ROWS}
