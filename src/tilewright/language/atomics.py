"""Views whose every access is atomic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import dtypes
from tilewright.axes import expand_key
from tilewright.dtypes import DType, bool_, int64
from tilewright.errors import CompileError
from tilewright.ir.ops import memory
from tilewright.language import conversions, operands, packing, trace
from tilewright.language.indexing import names_elements
from tilewright.language.tile import Tile
from tilewright.language.windows import Grid, View

_INTEGERS = (dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64)
_UPDATABLE = (*_INTEGERS, dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64)
_ALL_ORDERS = ("relaxed", "acquire", "release", "acq_rel", "seq_cst")
_ORDERS = {"load": ("relaxed", "acquire", "seq_cst"), "store": ("relaxed", "release", "seq_cst")}


def _update(name: str, doc: str) -> Callable[..., Tile]:
    def update(self: Atomic, index: Any, value: Any, *, mask: Any = True, order: str = "relaxed") -> Tile:
        return operate(self, name.rstrip("_"), index, value, mask=mask, order=order)

    update.__name__ = name
    update.__doc__ = doc + ", and give the old value."
    return update


class Atomic(View):
    """A tensor parameter, or a shared array, that any thread may change through atomic operations.

    An index is an integer or a tuple of them. In a tile kernel indices and values may be tiles, and an operation on
    scalars runs once for the block. Where `mask` is false nothing is checked or touched, and the result is 0.
    """

    __slots__ = ()

    def load(self, index: Any = (), *, mask: Any = True, order: str = "relaxed") -> Tile:
        """The element at `index`."""
        return operate(self, "load", index, 0, mask=mask, order=order)

    def store(self, index: Any, value: Any, *, mask: Any = True, order: str = "relaxed") -> None:
        """Write an element. Of several that meet, one wins, whole."""
        operate(self, "store", index, value, mask=mask, order=order)

    add = _update("add", "Add `value`")
    sub = _update("sub", "Subtract `value`")
    min = _update("min", "Keep the lesser, or NaN if either is")
    max = _update("max", "Keep the greater, or NaN if either is")
    and_ = _update("and_", "Clear the bits that `value` lacks")
    or_ = _update("or_", "Set the bits of `value`")
    xor = _update("xor", "Flip the bits of `value`")
    exchange = _update("exchange", "Write `value`")

    def compare_exchange(
        self, index: Any, expected: Any, desired: Any, *, mask: Any = True, order: str = "relaxed"
    ) -> Tile:
        """Write `desired` if the element has the bits of `expected`, and give the old value."""
        return operate(self, "compare_exchange", index, desired, expected, mask=mask, order=order)

    def tiles(self, shape: Any, *, fill: Any = 0) -> AtomicTiles:
        """This view cut into a grid of tiles of `shape`."""
        return AtomicTiles(self, self._tile_shape(shape), fill)

    def __getitem__(self, key: Any) -> Atomic:
        entries = expand_key(key, self.ndim)
        if names_elements(key, entries):
            raise CompileError(f"{self._name} is atomic, so a subscript cannot read it", "Use .load(index).")
        return self._view(entries)

    def __setitem__(self, key: Any, value: Any) -> None:
        advice = "Use .store(index, value), or an update such as .add(index, value)."
        raise CompileError(f"{self._name} is atomic, so a subscript cannot write it", advice)


class AtomicTiles(Grid):
    """An atomic view cut into tiles. Its operations are vectorised, relaxed, and atomic for each element."""

    __slots__ = ()

    def load(self, index: Any) -> Tile:
        """The tile at `index`."""
        view, offset = self._locate(index)
        return view._load(offset, self._shape, self._fill)

    def store(self, index: Any, tile: Any, *, mask: Any = True) -> None:
        """Write the tile at `index`."""
        self._put(index, tile, mask, adds=False)

    def add(self, index: Any, tile: Any, *, mask: Any = True) -> None:
        """Add to the tile at `index`."""
        _require_type("add", self._view.dtype)
        self._put(index, tile, mask, adds=True)

    def _put(self, index: Any, tile: Any, mask: Any, *, adds: bool) -> None:
        view, offset = self._locate(index)
        stored = conversions.to_stored(tile, view.dtype, "the value").broadcast_to(self._shape)
        view._write(stored, offset, mask, adds=adds)


def operate(
    view: View, operation: str, index: Any, value: Any, expected: Any = 0, *, mask: Any = True, order: str = "relaxed"
) -> Tile:
    """Emit one atomic operation on the elements at `index`, and return their old values."""
    root, dtype = view._root, view.dtype
    _require_type(operation, dtype)
    orders = _ORDERS.get(operation, _ALL_ORDERS)
    if not isinstance(order, str) or order not in orders:
        advice = f"Choose from {', '.join(map(repr, orders))}."
        raise CompileError(f"{order!r} is not an order for `{operation}`", advice)
    value = conversions.to_stored(value, dtype, "the value")
    expected = conversions.to_stored(expected, dtype, "the value")
    if operation == "sub":
        operation = "add"
        value = -value
    indices, allowed, shape = view._checked(index, mask, value.shape, expected.shape)
    op = memory.Atomic(
        mask=operands.to_value(allowed & view._enabled, bool_, shape),
        value=operands.to_value(view._words(value)[0], root.dtype, shape),
        expected=operands.to_value(view._words(expected)[0], root.dtype, shape),
        coordinates=[operands.to_value(coordinate, int64, shape) for coordinate in view._coordinates(indices)],
        root=root,
        operation=operation,
        order=order,
    )
    old = Tile(trace.current().builder.result(op, root.dtype, shape))
    return old if dtype.is_real else packing.decode(dtype, shape, lambda _: old, root.dtype)


def _require_type(operation: str, dtype: DType) -> None:
    if operation in ("load", "store"):
        dtypes.composites.atomic(dtype)
        return
    choices = _INTEGERS if operation in ("and", "or", "xor") else _UPDATABLE
    if dtype not in choices:
        raise TypeError(f"an atomic `{operation}` takes {', '.join(map(str, choices))}, not {dtype}")
