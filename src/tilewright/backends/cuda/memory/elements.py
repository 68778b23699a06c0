"""Reads, writes and updates of a root's elements, in any memory space. Tile and thread kernels both end here.

A place is an offset in elements, except in shared memory, where it is an address in bytes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tilewright.backends.cuda.memory import atomics
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.thread_builder import ThreadBuilder, vector
from tilewright.dtypes import DType, int32, int64
from tilewright.ir.core import Value
from tilewright.ir.ops.memory import Atomic
from tilewright.ir.ops.threads import LoadGlobal, LoadLocal, LoadShared, StoreGlobal, StoreLocal, StoreShared, Update
from tilewright.ir.roots import Argument, Array, Root


class Elements:
    """`starts` has the address of each of a thread kernel's shared arrays."""

    def __init__(self, emit: ThreadBuilder, setting: Setting, starts: Mapping[Array, int]) -> None:
        self.emit, self.setting, self._starts = emit, setting, starts

    def stride(self, root: Root, axis: int) -> Value:
        if root.array:
            unit = root.dtype.size if root.space == "shared" else 1
            return self.emit.const(math.prod(root.array.sizes[axis + 1 :]) * unit)
        memory = self.setting.memory_of(root.name)
        if memory.contiguous and memory.order[0] == axis:
            return self.emit.const(1, int64)
        if memory.words and axis == root.ndim - 2:
            return self.emit.const(memory.words, int64)
        return self.emit.argument(Argument("stride", root.name, axis))

    def offset_type(self, root: Root) -> DType:
        return int32 if root.array or self.setting.memory_of(root.name).compact else int64

    def place(self, root: Root, coordinates: Sequence[Value], alignment: int = 1) -> Value:
        """It is computed in 32 bits if every element's place fits in them.

        An axis of length 1 may have any stride. With `alignment`, that of a place beyond its end is kept all the same.
        """
        emit, dtype = self.emit, self.offset_type(root)
        if root.array is None and root.ndim == 2 and self.setting.memory_of(root.name).words:
            # Scaling the index in 64 bits costs no more, and lets NVRTC step a pointer instead.
            coordinates, dtype = [emit.cast(coordinate, dtype) for coordinate in coordinates], int64
        place = emit.const(self._starts.get(root.array, 0) if root.array else 0, dtype)
        for axis, coordinate in enumerate(coordinates):
            stride = emit.cast(self.stride(root, axis), dtype)
            if stride.constant is None:
                stride = emit.and_(stride, -alignment)
            place = emit.add(place, emit.mul(emit.cast(coordinate, dtype), stride))
        return place if root.array else emit.cast(place, int64)

    def load(self, root: Root, places: Value, mask: Value, width: int = 1, fill: Value | None = None) -> Value:
        """`width` elements at each place. Where `mask` is false they are `fill`, which for an array must be zero."""
        emit, shape = self.emit, vector(places.size * width)
        if root.array is None:
            fill = fill or emit.const(0, root.dtype)
            return emit.result(LoadGlobal(places, mask, fill, root, width), fill.dtype, shape)
        if root.scope:
            return self._each_atomically(root, "load", places, mask, emit.const(0, root.dtype))
        if root.space == "shared":
            return emit.result(LoadShared(places, mask, width), root.dtype, shape)
        return emit.join([emit.result(LoadLocal(at, mask, root), root.dtype) for at in emit.split(places, places.size)])

    def store(self, root: Root, places: Value, mask: Value, values: Value, width: int = 1) -> None:
        emit = self.emit
        if root.array is None:
            emit.insert(StoreGlobal(places, mask, values, root, width, adds=False))
        elif root.scope:
            self._each_atomically(root, "store", places, mask, values)
        elif root.space == "shared":
            emit.insert(StoreShared(places, mask, values, width))
        else:
            for at, value in zip(emit.split(places, places.size), emit.split(values, places.size), strict=True):
                emit.insert(StoreLocal(at, mask, value, root))

    def add(self, root: Root, places: Value, mask: Value, values: Value, width: int) -> None:
        """Add to a tensor's elements, each atomically."""
        if width > 1:
            self.emit.insert(StoreGlobal(places, mask, values, root, width, adds=True))
        else:
            atomics.perform(
                self.emit, self.setting.target, Update(places, mask, values, values, root, "add", "relaxed")
            )

    def update(self, op: Atomic, mask: Value, count: int = 1) -> Value:
        """Perform `op`, whose operands are a thread's own, on `count` elements. Give the old values."""
        places = self.emit.broadcast(self.place(op.root, op.coordinates), vector(count))
        update = Update(places, mask, op.value, op.expected, op.root, op.operation, op.order)
        return atomics.perform(self.emit, self.setting.target, update)

    def _each_atomically(self, root: Root, operation: str, places: Value, mask: Value, values: Value) -> Value:
        update = Update(places, mask, values, self.emit.const(0, root.dtype), root, operation, "relaxed")
        return atomics.perform(self.emit, self.setting.target, update)
