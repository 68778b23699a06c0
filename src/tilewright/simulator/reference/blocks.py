"""Runs a kernel as it was written, for a chunk of blocks at a time. This is the "cpu" device."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.abi import Failure
from tilewright.dtypes import convert, float64
from tilewright.ir.core import Op, Value
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.evaluate import EVALUATORS, expand, first_failure
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.program import Program, Window, root_of
from tilewright.ir.roots import Argument, Array, Root
from tilewright.ir.threads import WARP
from tilewright.simulator import atomics
from tilewright.simulator.groups import Groups
from tilewright.simulator.interpreter import Mask, from_bits
from tilewright.simulator.reference.windows import View
from tilewright.simulator.stretches import Flattened

_CHUNK_BYTES = 16 << 20
_MAX_CHUNK_LANES = 1 << 16
_MAX_WAITING_BLOCKS = 64  # each link of a chain of waits costs a pass over all of them
_UFUNC_COMBINERS = ("add", "mul", "minimum", "maximum", "and", "or", "xor")


class _StopError(Exception):
    pass


def run_blocks(
    program: Program,
    tensors: dict[str, Any],
    argument: Callable[[Argument], Any],
    grid: Sequence[int],
    make: Callable[..., Blocks] | None = None,
) -> Failure | None:
    """Run every block on `tensors`, NumPy arrays of raw unsigned bits. The first failed check ends the run."""
    code, chunk = _prepare(program)
    total = math.prod(grid)
    values: dict[Value, Any] = {}  # kept between chunks: freeing it all at once makes the system take the pages back
    for start in range(0, total, chunk):
        numbers = np.arange(start, min(start + chunk, total))
        blocks = (make or Blocks)(
            program, code, tensors, argument, np.unravel_index(numbers, grid) if grid else (), len(numbers)
        )
        blocks.values = {} if code.waits else values
        try:
            with np.errstate(all="ignore"):
                collections.deque(blocks.run(), 0)
        except _StopError as stop:
            site, lane, numbers = stop.args
            block, thread = divmod(lane, blocks.block_lanes)
            return Failure(site, (start + block) * program.block_size + thread, numbers)
        finally:
            if blocks.printed:
                print("".join(text for _, text in sorted(blocks.printed, key=lambda line: line[0])), end="")
    return None


def _prepare(program: Program) -> tuple[Flattened, int]:
    """The code, and how many blocks run at once."""
    ops, code, lanes = list(program.body.walk()), Flattened(program.body), _lanes_in_block(program)
    each = lanes * sum(value.size * value.dtype.size for op in ops for value in op.results)
    for root in {op.attrs["root"] for op in ops if "root" in op.attrs}:
        each += (
            math.prod(root.array.sizes) * root.dtype.size * (lanes if root.space == "local" else 1) if root.array else 0
        )
    most = _MAX_WAITING_BLOCKS if code.waits else _MAX_CHUNK_LANES // lanes
    return code, min(max(_CHUNK_BYTES // max(each, 1), 1), most)


def _lanes_in_block(program: Program) -> int:
    """A tile kernel's block is one lane. A thread kernel's is whole warps, whose last lanes may be idle."""
    return -(-program.block_size // WARP) * WARP if program.threads else 1


class Blocks(Groups):
    def __init__(
        self,
        program: Program,
        code: Flattened,
        tensors: dict[str, Any],
        argument: Callable[[Argument], Any],
        index: Any,
        count: int,
    ) -> None:
        block_lanes = _lanes_in_block(program)
        self.block, self.rank = np.divmod(np.arange(count * block_lanes), block_lanes)
        super().__init__(code, argument, self.rank < program.block_size, block_lanes)
        self.program, self.tensors, self.index = program, tensors, index
        self.arrays: dict[Array, Any] = {}
        self.printed: list[tuple[int, str]] = []

    def on_block_index(self, op: Op, active: Mask) -> Any:
        return self.index[op.attrs["axis"]][self.block]

    def on_thread_rank(self, op: Op, active: Mask) -> Any:
        return self.rank.astype(np.int32)

    def on_view(self, op: Op, active: Mask, *numbers: Any) -> None:
        pass

    def _view(self, access: Op) -> View:
        root, axes, steps, enabled, starts, extents = Window.of(access.args[0])
        get = self.values.__getitem__
        return View(self.tensors[root.name][None], axes, steps, get(enabled), [*map(get, starts)], [*map(get, extents)])

    def on_load(self, op: Op, active: Mask, _: None, fill: Any, *offsets: Any) -> Any:
        view = self._view(op)
        return from_bits(view.load(active, offsets, op.result.shape, fill.view(view.tensor.dtype)), op.result.dtype)

    def on_gather(self, op: Op, active: Mask, _: None, mask: Any, fill: Any, *indices: Any) -> Any:
        view = self._view(op)
        return from_bits(
            view.gather(active, indices, op.result.shape, mask, fill.view(view.tensor.dtype)), op.result.dtype
        )

    def on_store(self, op: Op, active: Mask, _: None, tiles: Any, mask: Any, *offsets: Any) -> None:
        view = self._view(op)
        if root_of(op).scope:  # blocks may then meet, so it goes element by element
            places, inside = view.elements(offsets, tiles.shape[1:])
            operation = "add" if op.attrs["adds"] else "store"
            self._update(root_of(op), operation, active, inside & expand(mask, tiles.ndim - 1), [tiles, tiles, *places])
        else:
            view.store(active, offsets, tiles.view(view.tensor.dtype), mask)

    def _memory(self, root: Root) -> tuple[Any, Any]:
        """Raw bits behind a leading axis, and each lane's place along that axis."""
        if root.array is None:
            return self.tensors[root.name][None], np.zeros(1, np.int64)
        owners = self.block if root.space == "shared" else np.arange(len(self.block))
        if root.array not in self.arrays:
            self.arrays[root.array] = np.zeros((owners[-1] + 1, *root.array.sizes), f"u{root.dtype.size}")
        return self.arrays[root.array], owners

    def on_allocate(self, op: Op, active: Mask) -> None:
        """Outside a loop, a shared array is new, and threads that come late must not clear it again."""
        root = op.attrs["root"]
        if root.space == "local" or op in self.code.looped:
            memory, owners = self._memory(root)
            memory[owners[active]] = 0

    def _update(self, root: Root, operation: str, active: Mask, mask: Any, arrays: Sequence[Any]) -> Any:
        """`arrays` are the values, the expected values and the coordinates."""
        (memory, owners), ndim = self._memory(root), max(array.ndim for array in (mask, *arrays)) - 1
        chosen, *rest = np.broadcast_arrays(
            expand(active, ndim) & expand(mask, ndim), *(expand(x, ndim) for x in (owners, *arrays))
        )
        everywhere = chosen.all()
        owners, values, expected, *index = (x.reshape(-1) if everywhere else x[chosen] for x in rest)
        old = np.zeros(chosen.shape, memory.dtype)
        old[chosen] = atomics.update(
            memory, [owners, *index], operation, root.dtype, values.view(memory.dtype), expected.view(memory.dtype)
        )
        return from_bits(old, root.dtype)

    def on_atomic(self, op: Op, active: Mask, mask: Any, *arrays: Any) -> Any:
        old = self._update(op.attrs["root"], op.attrs["operation"], active, mask, arrays)
        return np.broadcast_to(expand(old, len(op.result.shape)), (len(active), *op.result.shape))

    def _run(self, op: Op, chosen: Mask, coordinates: Sequence[Any], count: int) -> Iterator[tuple[Any, Any]]:
        """For each element of a run, the memory and the chosen lanes' index into it."""
        (memory, owners), axis = self._memory(op.attrs["root"]), op.attrs["axis"]
        lanes = slice(None) if chosen.all() else np.flatnonzero(chosen)
        index = [np.broadcast_to(array, chosen.shape)[lanes] for array in (owners, *coordinates)]
        for i in range(count):
            if i:
                index[1 + axis] = index[1 + axis] + op.attrs["step"]
            yield memory, tuple(index)

    def on_read(self, op: Op, active: Mask, mask: Any, *coordinates: Any) -> list[Any]:
        chosen, results = active & mask, []
        for memory, index in self._run(op, chosen, coordinates, len(op.results)):
            bits = np.zeros(len(chosen), memory.dtype)
            bits[chosen] = memory[index]
            results.append(from_bits(bits, op.result.dtype))
        return results

    def on_write(self, op: Op, active: Mask, mask: Any, *arrays: Any) -> None:
        chosen, ndim = active & mask, op.attrs["root"].ndim
        for (memory, index), values in zip(
            self._run(op, chosen, arrays[:ndim], len(arrays) - ndim), arrays[ndim:], strict=True
        ):
            memory[index] = np.broadcast_to(values, chosen.shape)[chosen].view(memory.dtype)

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

    def on_dot(self, op: Dot, active: Mask, left: Any, right: Any, addend: Any) -> Any:
        dtype = op.result.dtype
        if dtype.is_integer and left.itemsize == 1:  # exact in float64, where NumPy has a fast product
            product = (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64).astype(dtype.numpy)
            return addend - product if op.subtracts else addend + product
        # BLAS rounds by position, which no GPU does. That would show in a product whose elements are compared.
        working = dtype if op in self.code.summands or not dtype.is_float else float64
        product = convert(convert(left, working) @ convert(right, working), dtype)
        if op.subtracts:
            return addend - product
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
