"""New tensors. Several of these names also make tiles, when a kernel calls them."""

import math
import numbers
import operator
import secrets
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType, float32, float64, int64
from tilewright.hints import TileOrTensor
from tilewright.language import random, shapes
from tilewright.language.arithmetic import where
from tilewright.language.trace import in_kernels
from tilewright.language.views import Out
from tilewright.launch.decorators import kernel
from tilewright.launch.signature import Const
from tilewright.runtime.devices import get_device
from tilewright.tensors import foreign
from tilewright.tensors.geometry import as_shape
from tilewright.tensors.partitions import Partition
from tilewright.tensors.tensor import Tensor, allocate

_PIECE = 1024


@in_kernels(shapes.zeros)
def zeros(shape: Any, dtype: Any = None, device: Any = None) -> TileOrTensor:
    """A tensor of zeros, or in a kernel a tile. `dtype` is float32 by default."""
    return allocate(as_shape(shape), dtypes.storable(float32 if dtype is None else dtype), get_device(device))


def empty(shape: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor to be overwritten. Until then it reads as zeros."""
    return zeros(shape, dtype, device)


@in_kernels(shapes.full)
def full(shape: Any, value: Any, dtype: Any = None, device: Any = None) -> TileOrTensor:
    """A tensor filled with `value`, or in a kernel a tile. A typed value keeps its type by default.

    A Python number gives a float32 tensor, and a tile of the number's own kind.
    """
    dtype = dtypes.storable(_default_type(value) if dtype is None else dtype)
    if dtype.kind == "atomic":
        plain = full(shape, value, dtype.fields[0].dtype, device)
        return plain._move(dtype)
    out = zeros(shape, dtype, device)
    out[...] = value
    return out


def _default_type(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.dtype
    return complex if type(value) is complex else float32


@in_kernels(shapes.ones)
def ones(shape: Any, dtype: Any = None, device: Any = None) -> TileOrTensor:
    """A tensor of ones, or in a kernel a tile. `dtype` is float32 by default."""
    return full(shape, 1, dtype, device)


def zeros_like(x: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """A row-major tensor of zeros with the shape of `x`, and by default its type and device."""
    model = foreign.borrow(x)
    return zeros(model.shape, model.dtype if dtype is None else dtype, model.device if device is None else device)


def empty_like(x: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """As `zeros_like`, for a tensor that is to be overwritten."""
    return zeros_like(x, dtype, device)


def full_like(x: Any, value: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """As `zeros_like`, filled with `value`."""
    model = foreign.borrow(x)
    return full(model.shape, value, model.dtype if dtype is None else dtype, model.device if device is None else device)


def ones_like(x: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """As `zeros_like`, filled with ones."""
    return full_like(x, 1, dtype, device)


@in_kernels(shapes.arange)
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, device: Any = None) -> TileOrTensor:
    """`start`, `start + step`, ... up to `stop`: int64 for integers, else float32. In a kernel, a tile."""
    if stop is None:
        start, stop = 0, start
    if step == 0:
        raise ValueError("the step of arange must not be zero")
    if all(isinstance(bound, numbers.Integral) for bound in (start, stop, step)):
        start, stop, step = map(operator.index, (start, stop, step))
        out = zeros(max(-((start - stop) // step), 0), int64 if dtype is None else dtype, device)
        if out.size:
            for end in (start, start + (out.size - 1) * step):
                dtypes.literal(end, out.dtype if out.dtype.is_integer else int64)  # raises unless it fits
        _count_integers(_pieces(out), _wrapped(start), _wrapped(step))
        return out
    count = (float(stop) - float(start)) / float(step)
    if not math.isfinite(count):
        raise ValueError(f"arange({start}, {stop}, {step}) has no finite length")
    out = zeros(max(math.ceil(count), 0), dtype, device)
    _count_floats(_pieces(out), start, step, 1.0, -1, 0.0)
    return out


def _wrapped(number: int) -> int:
    """The int64 with the same low bits. A uint64, or a step between two int64s, may not fit in one."""
    return (number + 2**63) % 2**64 - 2**63


def linspace(
    start: float, stop: float, num: int = 50, dtype: Any = None, device: Any = None, *, endpoint: bool = True
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`."""
    out = zeros(operator.index(num), dtype, device)
    last = num - 1 if endpoint and num > 1 else -1
    intervals = max(num - 1 if endpoint else num, 1)
    scale = 2.0 if math.isinf(float(stop) - float(start)) else 1.0  # half of the distance cannot overflow
    first = float(start) / scale
    _count_floats(_pieces(out), first, (float(stop) / scale - first) / intervals, scale, last, stop)
    return out


def eye(n: int, m: int | None = None, dtype: Any = None, device: Any = None) -> Tensor:
    """An `n` by `m` matrix with ones at (i, i)."""
    shape = as_shape((n, n if m is None else m))
    if 0 in shape:
        raise ValueError(f"eye needs at least one row and one column, not {shape}")
    out = zeros(shape, dtype, device)
    diagonal = out.reshape(-1)[:: shape[1] + 1]
    diagonal[: min(shape)] = 1
    return out


def rand(shape: Any, dtype: Any = None, device: Any = None, *, seed: int | None = None) -> Tensor:
    """Floats drawn evenly from [0, 1). One seed gives the same numbers on every device."""
    return _random(random.uniform, shape, dtype, device, seed)


def randn(shape: Any, dtype: Any = None, device: Any = None, *, seed: int | None = None) -> Tensor:
    """Floats drawn from the standard normal distribution. One seed gives the same numbers, to rounding, everywhere."""
    return _random(random.normal, shape, dtype, device, seed)


def _random(draw: Any, shape: Any, dtype: Any, device: Any, seed: int | None) -> Tensor:
    out = zeros(shape, _floating(dtype), device)
    _draw(_pieces(out), secrets.randbits(64) if seed is None else operator.index(seed) % 2**64, draw)
    return out


def _floating(dtype: Any) -> DType:
    found = dtypes.storable(float32 if dtype is None else dtype)
    if not found.is_float:
        raise TypeError(f"random tensors need a float type, not {found}")
    return found


def _pieces(out: Tensor) -> Partition:
    return out.reshape(out.size).partition(_PIECE)


def _positions(out: Out) -> Any:
    return out.offset[0] + arange(out.shape[0])


@kernel
def _count_integers(out: Out, start: int, step: int) -> None:
    out.store((start + _positions(out) * step).astype(out.dtype))


@kernel
def _count_floats(out: Out, start: float, step: float, scale: float, last: int, stop: float) -> None:
    i = _positions(out)
    out.store(where(i == last, stop, (start + i.astype(float64) * step) * scale).astype(out.dtype))


@kernel
def _draw(out: Out, seed: dtypes.uint64, draw: Const) -> None:  # type: ignore[valid-type]
    out.store(draw(seed, _positions(out), out.dtype))
