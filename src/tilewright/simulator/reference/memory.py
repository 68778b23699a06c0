"""The reference interpreter's accesses to tensors and arrays. Memory holds raw unsigned bits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tilewright.ir.evaluate import expand
from tilewright.ir.ops.memory import Allocate, Atomic, Gather, Load, Read, Store, View, ViewAccess, Write
from tilewright.ir.roots import Array, Root
from tilewright.simulator import atomics
from tilewright.simulator.interpreter import Mask, from_bits
from tilewright.simulator.reference.core import BlocksCore, Launch
from tilewright.simulator.reference.windows import Windows


class Memory(BlocksCore):
    """Each handler passes the data that it stores, or fills with, to a method that a subclass may give other data."""

    def __init__(self, launch: Launch, numbers: range) -> None:
        super().__init__(launch, numbers)
        self.tensors = launch.tensors
        self._arrays: dict[Array, np.ndarray] = {}

    def on_view(self, op: View, active: Mask) -> None:
        """Each access reads its view's operands for itself."""

    def on_load(self, op: Load, active: Mask) -> np.ndarray:
        return self.load(op, active, self.values[op.fill])

    def on_gather(self, op: Gather, active: Mask) -> np.ndarray:
        return self.gather(op, active, self.values[op.fill])

    def on_store(self, op: Store, active: Mask) -> None:
        self.store(op, active, self.values[op.tile])

    def on_write(self, op: Write, active: Mask) -> None:
        self.write(op, active, self.arrays(op.values))

    def on_atomic(self, op: Atomic, active: Mask) -> np.ndarray:
        return self.atomic(op, active, self.values[op.value])

    def on_read(self, op: Read, active: Mask) -> list[np.ndarray]:
        chosen = active & self.values[op.mask]
        results = []
        for memory, index in self._locate_run(op, chosen, len(op.results)):
            bits = np.zeros(len(chosen), memory.dtype)
            bits[chosen] = memory[index]
            results.append(from_bits(bits, op.result.dtype))
        return results

    def on_allocate(self, op: Allocate, active: Mask) -> None:
        # Outside a loop, a shared array is new, and threads that come late must not clear it again.
        if op.root.space == "local" or op in self.outline.looped:
            memory, owners = self._memory(op.root)
            memory[owners[active]] = 0

    def load(self, op: Load, active: Mask, fill: np.ndarray) -> np.ndarray:
        bits = self._windows(op).load(active, self.arrays(op.offsets), op.result.shape, _bits(fill))
        return from_bits(bits, op.result.dtype)

    def gather(self, op: Gather, active: Mask, fill: np.ndarray) -> np.ndarray:
        indices = self.arrays(op.indices)
        bits = self._windows(op).gather(active, indices, op.result.shape, self.values[op.mask], _bits(fill))
        return from_bits(bits, op.result.dtype)

    def store(self, op: Store, active: Mask, tiles: np.ndarray) -> None:
        windows = self._windows(op)
        offsets = self.arrays(op.offsets)
        mask = self.values[op.mask]
        if not op.root.scope:
            windows.store(active, offsets, _bits(tiles), mask)
            return
        # Blocks may store to the same place, so it goes element by element.
        coordinates, inside = windows.elements(offsets, op.tile.shape)
        mask = inside & expand(mask, len(op.tile.shape))
        self._update(op.root, "add" if op.adds else "store", active, mask, coordinates, tiles, tiles)

    def write(self, op: Write, active: Mask, values: Sequence[np.ndarray]) -> None:
        chosen = active & self.values[op.mask]
        for (memory, index), array in zip(self._locate_run(op, chosen, len(values)), values, strict=True):
            memory[index] = _bits(np.broadcast_to(array, chosen.shape)[chosen])

    def atomic(self, op: Atomic, active: Mask, value: np.ndarray) -> np.ndarray:
        mask, expected = self.values[op.mask], self.values[op.expected]
        old = self._update(op.root, op.operation, active, mask, self.arrays(op.coordinates), value, expected)
        return np.broadcast_to(expand(old, len(op.result.shape)), (len(active), *op.result.shape))

    def _windows(self, access: ViewAccess) -> Windows:
        view = access.window
        tensor = self.tensors[view.root.name][None]
        enabled = self.values[view.enabled]
        return Windows(tensor, view.axes, view.steps, enabled, self.arrays(view.starts), self.arrays(view.extents))

    def _memory(self, root: Root) -> tuple[np.ndarray, np.ndarray]:
        """Return a root's memory, with a leading axis over its owners, and each lane's place along that axis."""
        if root.array is None:
            return self.tensors[root.name][None], np.zeros(1, np.int64)
        owners = self.block if root.space == "shared" else np.arange(len(self.block))
        if root.array not in self._arrays:
            self._arrays[root.array] = np.zeros((owners[-1] + 1, *root.array.sizes), f"u{root.dtype.size}")
        return self._arrays[root.array], owners

    def _locate_run(
        self, op: Read | Write, chosen: Mask, count: int
    ) -> Iterator[tuple[np.ndarray, tuple[np.ndarray, ...]]]:
        """For each of a run's `count` elements, yield the memory and the chosen lanes' index into it."""
        memory, owners = self._memory(op.root)
        lanes = slice(None) if chosen.all() else np.flatnonzero(chosen)
        owners, *index = (np.broadcast_to(x, chosen.shape)[lanes] for x in (owners, *self.arrays(op.coordinates)))
        yield memory, (owners, *index)
        for _ in range(count - 1):
            assert op.axis is not None
            index[op.axis] = index[op.axis] + op.step
            yield memory, (owners, *index)

    def _update(
        self,
        root: Root,
        operation: str,
        active: Mask,
        mask: np.ndarray,
        coordinates: Sequence[np.ndarray],
        values: np.ndarray,
        expected: np.ndarray,
    ) -> np.ndarray:
        """Apply an atomic operation wherever `active` and `mask` hold, and return the old values."""
        memory, owners = self._memory(root)
        operands = (values, expected, owners, *coordinates)
        ndim = max(array.ndim for array in (mask, *operands)) - 1
        chosen = expand(active, ndim) & expand(mask, ndim)
        chosen, *arrays = np.broadcast_arrays(chosen, *(expand(array, ndim) for array in operands))
        everywhere = chosen.all()
        values, expected, *index = (array.reshape(-1) if everywhere else array[chosen] for array in arrays)
        old = np.zeros(chosen.shape, memory.dtype)
        old[chosen] = atomics.update(memory, index, operation, root.dtype, _bits(values), _bits(expected))
        return from_bits(old, root.dtype)


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")
