"""Products with 4-bit and 8-bit weights in GPTQ's packing."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, require, require_shape, wide
from tilewright.ops.kernels.matmul import matmul
from tilewright.ops.memo import remembered

_WORD_BITS = 32
_LEAST_GROUP = 16  # the K of a tensor core's instruction
_FEW_ROWS = 32
_STEP = 2.0**-9  # integers convert fastest when they are scaled down this far
_BUSY = 0.7  # the share of multiprocessors that must have a piece
_WORTH_SPLITTING = 8192  # of K, among blocks
_FEWEST_STAGES, _RING_SHARE = 3, 0.8  # of shared memory, whose rest is for scales and sums
_DEQUANTIZED_PIECE = 64, 128


class _Tiles(NamedTuple):
    """A piece, and for each trip so many `slices` of K, of one `depth`."""

    rows: int
    columns: int
    depth: int
    slices: int = 1
    warps: int | None = None
    stages: int | None = None


# For few rows, by how many columns there are. Wide pieces read x less often, and narrow ones need not split K.
_WIDEST, _MANY_COLUMNS = _Tiles(_FEW_ROWS, 128, 128, 2, 8, 8), _Tiles(8, 64, 128, 2, 4, 5)
_SOME_COLUMNS, _FEW_COLUMNS = _Tiles(8, 64, 128, 4, 8, 4), _Tiles(8, 32, 128, 4, 4, 4)
_FOR_MANY_ROWS = [_Tiles(256, 128, 64), _Tiles(128, 128, 64), _Tiles(64, 64, 128, stages=4)]


def _unpack(words: Any, bits: int, axis: int) -> Any:
    """The fields of a matrix of words along an axis, lowest bits first."""
    (rows, columns), count = words.shape, _WORD_BITS // bits
    shifts, mask = tw.arange(count, dtype=tw.int32) * bits, 2**bits - 1
    if axis == 0:
        return ((words[:, None] >> shifts[:, None]) & mask).reshape(rows * count, columns)
    return ((words[:, :, None] >> shifts) & mask).reshape(rows, columns * count)


def _zero_points(words: Any, bits: int, format: str) -> Any:
    """The format gptq takes a one off each field by a subtraction from the whole word, in which a 0 borrows."""
    ones = (2**_WORD_BITS - 1) // (2**bits - 1)
    return _unpack(words + ones if format == "gptq" else words, bits, axis=1)


@tw.kernel
def _multiply(
    y: tw.Out, x: tw.In, qweight: tw.In, scales: tw.In, qzeros: tw.In,
    BITS: tw.Const, FORMAT: tw.Const, GROUP: tw.Const, DEPTH: tw.Const, SLICES: tw.Const,
) -> None:  # fmt: skip
    """With few rows each slice has its own warps and sums, so one scale for all of it can multiply its sums."""
    (BM, BN), (top, left), BK, FIELDS = y.shape, y.offset, SLICES * DEPTH, _WORD_BITS // BITS
    GROUPS = 1 if GROUP is None else tw.cdiv(BK, GROUP)  # in a trip
    SCALES_SUMS = BM <= _FEW_ROWS and GROUPS <= SLICES
    total = tw.zeros((SLICES, BM, BN))
    for step in range(tw.cdiv(x.shape[1], BK)):
        group = 0 if GROUP is None else step * BK // GROUP
        rows = x.load((top, step * BK), (BM, BK)).reshape(BM, SLICES, DEPTH).permute(1, 0, 2)
        codes = _unpack(qweight.load((step * (BK // FIELDS), left), (BK // FIELDS, BN)), BITS, axis=0)
        zeros = _zero_points(qzeros.load((group, y.index[1] * (BN // FIELDS)), (GROUPS, BN // FIELDS)), BITS, FORMAT)
        scale = scales.load((group, left), (GROUPS, BN))[:, None]
        levels = codes.reshape(GROUPS, -1, BN) - zeros[:, None]
        if SCALES_SUMS:
            scale = scale.astype(tw.float32).broadcast_to((GROUPS, SLICES // GROUPS, BN)).reshape(SLICES, 1, BN)
            total += (rows @ (levels * _STEP).astype(x.dtype).reshape(SLICES, DEPTH, BN)) * scale
        else:
            total += rows @ (levels.astype(x.dtype) * scale.astype(x.dtype)).reshape(SLICES, DEPTH, BN)
    y.store(total.sum(axis=0) * (1 / _STEP if SCALES_SUMS else 1))


@tw.kernel
def _dequantize(
    w: tw.Out, qweight: tw.In, scales: tw.In, qzeros: tw.In, g_idx: tw.In, size: int, BITS: tw.Const, FORMAT: tw.Const
) -> None:
    (BK, BN), (i, j), FIELDS = w.shape, w.index, _WORD_BITS // BITS
    rows, columns, words = i * BK + tw.arange(BK), j * BN + tw.arange(BN), j * (BN // FIELDS) + tw.arange(BN // FIELDS)
    groups = (rows // size if g_idx is None else g_idx.tiles(BK)[i])[:, None]
    is_row = (rows < w.whole_shape[0])[:, None]
    scale = scales.gather((groups, columns), mask=is_row & (columns < scales.shape[1]))
    zeros = _zero_points(qzeros.gather((groups, words), mask=is_row & (words < qzeros.shape[1])), BITS, FORMAT)
    codes = _unpack(qweight.tiles((BK // FIELDS, BN))[i, j], BITS, axis=0)
    w.store((codes - zeros).astype(wide(w.dtype)) * scale)


def _group_size(depth: int, groups: int, given: int | None) -> int:
    """As given, or the one that the shapes allow: an even share, or a power of two with a shorter group at the end."""
    if given is not None:
        size = max(depth, 1) if given == -1 else int(given)
        require(size > 0, f"`group_size` must be positive, or -1 for one group, not {given}")
        require(not depth or tw.cdiv(depth, size) == groups, f"{depth} rows are not {groups} groups of {size}")
        return size
    if groups == 1 or not depth:
        return max(depth, 1)
    require(groups, "`scales` must have a row for each group, but has none")
    share = (depth + groups - 1) // groups
    power = 1 << (int(share) - 1).bit_length()
    is_even, is_power = share * groups == depth, (groups - 1) * power < depth
    require(is_even or is_power, f"the size of {groups} groups in {depth} rows is not clear, so give `group_size`")
    if is_even and is_power and share != power:
        raise ValueError(f"{groups} groups in {depth} rows may have {share} or {power} each, so give `group_size`")
    return share if is_even else power


def check_quantized_matmul(
    x: Array,
    qweight: Array,
    scales: Array,
    qzeros: Array,
    g_idx: Array | None,
    bits: int,
    size: int | None,
    format: str,
) -> None:
    require(type(bits) is int and bits in (4, 8), f"`bits` must be 4 or 8, not {bits!r}")
    require(format in ("gptq", "gptq_v2"), f'`format` must be "gptq" or "gptq_v2", not {format!r}')
    if size is not None and not isinstance(size, Integral):
        raise TypeError(f"`group_size` must be an integer, not {size!r}")
    for name, floats in (("x", x), ("scales", scales)):
        if not dtype_of(floats).is_float or dtype_of(floats).size < 2:
            raise TypeError(f"`{name}` must hold floats of 16 bits or more, not {dtype_of(floats)}")
    for name, words in (("qweight", qweight), ("qzeros", qzeros)):
        if words is None:
            raise TypeError(f"`{name}` must be a tensor, not None")
        if dtype_of(words) is not tw.int32:
            raise TypeError(f"`{name}` must be packed in int32, not {dtype_of(words)}")
    fields = _WORD_BITS // bits
    if not x.ndim or qweight.ndim != 2 or x.shape[-1] != qweight.shape[0] * fields:
        shapes = f"{tuple(x.shape)} and {tuple(qweight.shape)}"
        raise ValueError(f"with {bits} bits, `x` must be (..., K) and `qweight` (K / {fields}, N), not {shapes}")
    depth, columns = x.shape[-1], qweight.shape[1]
    if scales.ndim != 2 or scales.shape[1] != columns:
        raise ValueError(f"`scales` must be (groups, {columns}), not {tuple(scales.shape)}")
    require_shape("qzeros", qzeros, (scales.shape[0], (columns + fields - 1) // fields))
    if g_idx is None:
        _group_size(depth, scales.shape[0], size)
    else:
        arrays.require_integers("g_idx", g_idx)
        require_shape("g_idx", g_idx, (depth,))


def _as_floats(like: Array, *given: Any) -> Array:
    """The (K, N) weights, in the type of `like`."""
    qweight, scales, qzeros, g_idx, bits, size, format = given
    weights = empty(like, (qweight.shape[0] * _WORD_BITS // bits, qweight.shape[1]))
    size = _group_size(weights.shape[0], scales.shape[0], size) if g_idx is None else 0
    _dequantize(tw.partition(weights, _DEQUANTIZED_PIECE), qweight, scales, qzeros, g_idx, size, bits, format)
    return weights


def _choose_tiles(rows: int, depth: int, columns: int, bits: int, device: str) -> _Tiles:
    info = tw.target_info(device)
    if rows > _FEW_ROWS:
        tiles = next(each for each in _FOR_MANY_ROWS if each.rows < 2 * rows)
    else:
        widest = columns / (_BUSY * info["multiprocessors"])
        if widest >= _WIDEST.columns:
            tiles = _WIDEST if 2 * rows > _FEW_ROWS else _MANY_COLUMNS
        elif widest >= _SOME_COLUMNS.columns or (rows > _FEW_COLUMNS.rows and depth >= _WORTH_SPLITTING):
            tiles = _SOME_COLUMNS
        else:
            tiles = _FEW_COLUMNS
        tiles = tiles._replace(rows=tw.next_power_of_2(max(rows, tiles.rows)))
    bytes_of_each_k = tiles.slices * (2 * tiles.rows + tiles.columns * bits // 8)
    while _FEWEST_STAGES * tiles.depth * bytes_of_each_k > _RING_SHARE * info["shared_bytes"]:
        tiles = tiles._replace(depth=tiles.depth // 2)
    return tiles


def _circumstances(*args: Any) -> tuple[Any, ...]:
    tensors = (each if each is None else (each.shape, each.dtype, each.device) for each in args[:5])
    return *tensors, *map(repr, args[5:])


@remembered(_circumstances)
def _route(*args: Any) -> Callable[..., Array]:
    """Check the arguments, and return the function that multiplies any like them."""
    check_quantized_matmul(*args)
    x, qweight, scales, _, g_idx, bits, size, format = args
    if g_idx is not None or dtype_of(x).size > 2:
        return _through_floats
    group = None if scales.shape[0] == 1 else _group_size(x.shape[-1], scales.shape[0], size)
    if group and (group < _LEAST_GROUP or group.bit_count() > 1):
        return _through_floats
    shape, rows = (*x.shape[:-1], qweight.shape[1]), math.prod(x.shape[:-1])
    tiles = _choose_tiles(rows, x.shape[-1], shape[-1], bits, str(x.device))
    kernel = _multiply.using(warps=tiles.warps, stages=tiles.stages, cluster=1 if rows <= _FEW_ROWS else None)

    def multiply(x: Array, *weights: Any) -> Array:
        y = empty(x, (rows, shape[-1]))
        kernel(tw.partition(y, tiles[:2]), as_rows(x), *weights[:3], bits, format, group, tiles.depth, tiles.slices)
        return y if len(shape) == 2 else y.reshape(shape)

    return multiply


def _through_floats(x: Array, *weights: Any) -> Array:
    return matmul(x, _as_floats(x, *weights))


def quantized_matmul(*args: Any) -> Array:
    return _route(*args)(*args)


def quantized_matmul_backward(grad: Array, *weights: Any) -> Array:
    return matmul(grad, _as_floats(grad, *weights).T)
