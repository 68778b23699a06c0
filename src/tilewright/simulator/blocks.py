"""Runs a tile program, for a chunk of blocks at a time. This is the "cpu" device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import convert
from tilewright.ir.core import Op, Value
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.evaluate import EVALUATORS, first_failure
from tilewright.ir.program import Argument, Program
from tilewright.simulator.interpreter import Interpreter, Mask, from_bits
from tilewright.simulator.windows import View

_CHUNK_BYTES = 16 << 20
_MAX_CHUNK_BLOCKS = 1 << 16
_UFUNC_COMBINERS = ("add", "mul", "minimum", "maximum", "and", "or", "xor")


class Failure(NamedTuple):
    """A failed check, as a device reports it."""

    site: int
    block: int
    first: int
    second: int


class _StopError(Exception):
    pass


def run_blocks(
    program: Program, tensors: dict[str, Any], argument: Callable[[Argument], Any], grid: Sequence[int]
) -> Failure | None:
    """Run every block on `tensors`, NumPy arrays of raw unsigned bits. The first failed check ends the run."""
    each = sum(value.size * value.dtype.size for op in program.body.walk() for value in op.results)
    chunk, total = min(max(_CHUNK_BYTES // max(each, 1), 1), _MAX_CHUNK_BLOCKS), math.prod(grid)
    values: dict[Value, Any] = {}  # kept between chunks: freeing it all at once makes the system take the pages back
    for start in range(0, total, chunk):
        numbers = np.arange(start, min(start + chunk, total))
        blocks = _Blocks(program, tensors, argument, np.unravel_index(numbers, grid) if grid else ())
        blocks.values = values
        try:
            with np.errstate(all="ignore"):
                list(blocks.run(program.body, np.ones(len(numbers), bool)))
        except _StopError as stop:
            site, block, first, second = stop.args
            return Failure(site, start + block, first, second)
        finally:
            if blocks.printed:
                print("".join(text for _, text in sorted(blocks.printed, key=lambda line: line[0])), end="")
    return None


class _Blocks(Interpreter):
    def __init__(
        self, program: Program, tensors: dict[str, Any], argument: Callable[[Argument], Any], index: Any
    ) -> None:
        super().__init__(argument)
        self.program, self.tensors, self.index = program, tensors, index
        self.printed: list[tuple[int, str]] = []

    def on_block_index(self, op: Op, active: Mask) -> Any:
        return self.index[op.attrs["axis"]]

    def on_view(self, op: Op, active: Mask, enabled: Any, *numbers: Any) -> View:
        root = op.attrs["root"]
        starts, extents = numbers[: root.ndim], numbers[root.ndim :]
        return View(self.tensors[root.name][None], op.attrs["axes"], op.attrs["steps"], enabled, starts, extents)

    def on_load(self, op: Op, active: Mask, view: View, fill: Any, *offsets: Any) -> Any:
        return from_bits(view.load(active, offsets, op.result.shape, fill.view(view.tensor.dtype)), op.result.dtype)

    def on_gather(self, op: Op, active: Mask, view: View, mask: Any, fill: Any, *indices: Any) -> Any:
        return from_bits(
            view.gather(active, indices, op.result.shape, mask, fill.view(view.tensor.dtype)), op.result.dtype
        )

    def on_store(self, op: Op, active: Mask, view: View, tiles: Any, mask: Any, *offsets: Any) -> None:
        view.store(active, offsets, tiles.view(view.tensor.dtype), mask)

    def on_check(self, op: Op, active: Mask, *args: Any) -> Any:
        failure = first_failure(op, list(args), active)
        if failure is not None:
            raise _StopError(op.attrs["site"], *failure)
        return np.ones((1, *op.result.shape), bool) if op.results else None

    on_require = on_check

    def on_faulted(self, op: Op, active: Mask) -> Any:
        return np.zeros(1, bool)

    def on_print(self, op: Op, active: Mask, *arrays: Any) -> None:
        message = self.program.messages[op.attrs["message"]]
        for block in np.flatnonzero(active).tolist():
            self.printed.append((block, message.render([array[block % len(array), ...] for array in arrays])))

    def on_dot(self, op: Op, active: Mask, left: Any, right: Any, addend: Any) -> Any:
        dtype = op.result.dtype
        if dtype.is_integer and left.itemsize == 1:  # exact in float64, where NumPy has a fast product
            return addend + (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64).astype(dtype.numpy)
        product = convert(left, dtype) @ convert(right, dtype)
        return product if _is_zero(op) else addend + product

    def on_reduce(self, op: Op, active: Mask, *tiles: Any) -> list[Any]:
        axes = [axis + 1 for axis in op.attrs["axes"]]
        if ufunc := _ufunc(op):
            return [ufunc.reduce(tiles[0], tuple(axes), tiles[0].dtype, keepdims=True)]
        kept = [axis for axis in range(tiles[0].ndim) if axis not in axes]
        rows = [tile.transpose(*kept, *axes).reshape(len(tile), op.result.size, -1) for tile in tiles]
        while rows[0].shape[-1] > 1:
            rows = self._combine(op, [row[..., ::2] for row in rows], [row[..., 1::2] for row in rows])
        return [row.reshape(len(row), *op.result.shape) for row in rows]

    def on_scan(self, op: Op, active: Mask, *tiles: Any) -> list[Any]:
        axis = op.attrs["axis"] + 1
        if ufunc := _ufunc(op):
            return [ufunc.accumulate(tiles[0], axis, tiles[0].dtype)]
        rows, gap = [np.moveaxis(np.broadcast_to(tile, (len(active), *tile.shape[1:])), axis, -1) for tile in tiles], 1
        while gap < rows[0].shape[-1]:
            tails = self._combine(op, [row[..., :-gap] for row in rows], [row[..., gap:] for row in rows])
            rows, gap = [np.concatenate([r[..., :gap], t], -1) for r, t in zip(rows, tails, strict=True)], 2 * gap
        return [np.moveaxis(row, -1, axis) for row in rows]

    def _combine(self, op: Op, earlier: list[Any], later: list[Any]) -> list[Any]:
        region, ndim = op.regions[0], earlier[0].ndim
        local = dict(zip(region.params, [*earlier, *later], strict=True))

        def get(value: Any) -> Any:
            return local[value] if value in local else self.values[value].reshape((-1,) + (1,) * (ndim - 1))

        for inner in region.ops[:-1]:
            if inner.kind in EVALUATORS and inner.args:
                local[inner.result] = EVALUATORS[inner.kind](inner, *map(get, inner.args))
            else:
                run = EVALUATORS.get(inner.kind) or (lambda each: getattr(self, "on_" + each.kind)(each, None))
                self.values[inner.result] = run(inner)
        return list(np.broadcast_arrays(*map(get, region.ops[-1].args), *earlier)[: len(earlier)])


def _is_zero(dot: Op) -> bool:
    addend = dot.args[2].op
    return addend.kind == "broadcast" and addend.args[0].constant == 0


def _ufunc(op: Op) -> Any:
    """NumPy's own function for a combiner, if it has one."""
    region = op.regions[0]
    only = region.ops[0]
    plain = only.kind in _UFUNC_COMBINERS and only.args == region.params and region.ops[1].args == only.results
    return ELEMENTWISE[only.kind].numpy if plain and region.ops[1].kind == "exit" else None
