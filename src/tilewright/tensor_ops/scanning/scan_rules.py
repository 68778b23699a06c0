"""What a scan computes, and in which types."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.dtypes.composites import array
from tilewright.language import reductions as on_tiles

# Floats get twice their bits where there is such a type, since each result inherits all earlier errors.
_TWICE_AS_WIDE = {dtypes.float32: dtypes.float64, dtypes.complex64: dtypes.complex128}


class Scan(NamedTuple):
    combine: Callable[[Any, Any], Any]
    reduce: Callable[..., Any]
    running: Callable[..., Any]
    identity: int
    result: DType
    working: DType
    words: Any  # the array of uint32 that has the size of `working`


@functools.cache
def sums(result: DType) -> Scan:
    working = _TWICE_AS_WIDE.get(result) or dtypes.accumulator(result)
    return Scan(
        operator.add, on_tiles.sum, on_tiles.cumsum, 0, result, working, array(dtypes.uint32, working.size // 4)
    )


def products(result: DType) -> Scan:
    return sums(result)._replace(combine=operator.mul, reduce=on_tiles.prod, running=on_tiles.cumprod, identity=1)


def terms(tile: Any, scan: Scan) -> Any:
    return tile.astype(scan.result).astype(scan.working)
