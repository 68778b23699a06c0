"""What a kernel's decorator and `using` say about a launch."""

import math
import operator
from typing import Any, NamedTuple

from tilewright.backends.cuda.setting import Hints
from tilewright.dtypes import DType, as_dtype, float32, float64
from tilewright.ir.threads import BLOCK
from tilewright.tensors.geometry import integers


class Options(NamedTuple):
    """`threads` is a thread kernel's block, and empty for a tile kernel."""

    grid: tuple[int, ...] | None = None
    hints: Hints = Hints()
    threads: tuple[int, ...] = ()
    ordered: bool = False
    floats: DType = float32
    differentiable: bool = False  # whether PyTorch's autograd records a launch
    cautious: bool = False  # a tuned kernel's: see `MayFailError`


def untyped_floats(floats: Any) -> DType:
    if (dtype := as_dtype(floats)) not in (float32, float64):
        raise ValueError(f"`floats` must be tw.float32 or tw.float64, not {dtype}")
    return dtype


def block_shape(threads: Any) -> tuple[int, ...]:
    sizes = integers(threads, "`threads`")
    if not sizes or min(sizes) < 1 or math.prod(sizes) > BLOCK:
        raise ValueError(f"`threads` must be from 1 to {BLOCK}, or a tuple whose product is, not {threads!r}")
    return sizes


def with_hints(hints: Hints, **given: Any) -> Hints:
    """Check the given hints and apply them. One that is None keeps its old value."""
    for name, value in given.items():
        if value is not None and (isinstance(value, tuple | list) or integers(value, name)[0] < 1):
            raise ValueError(f"`{name}` must be a positive integer, not {value!r}")
    return hints._replace(**{name: operator.index(value) for name, value in given.items() if value is not None})
