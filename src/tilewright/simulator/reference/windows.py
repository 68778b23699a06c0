"""Moves tiles between tensors and a chunk of blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.ir.core import Shape
from tilewright.ir.evaluate import expand


class View(NamedTuple):
    """A `view` for each block. `tensor` holds raw unsigned bits, behind a leading axis of length 1."""

    tensor: Any
    axes: tuple[int | None, ...]
    steps: tuple[int, ...]
    enabled: Any
    starts: Sequence[Any]
    extents: Sequence[Any]

    def coordinates(self, indices: Sequence[Any], ndim: int) -> list[Any]:
        places = [expand(start, ndim) for start in self.starts]
        for axis, step, index in zip(self.axes, self.steps, indices, strict=True):
            if axis is not None:
                places[axis] = places[axis] + expand(index, ndim) * step
        return [np.zeros((1,) * (ndim + 1), np.int64), *places]

    def load(self, active: Any, offsets: Sequence[Any], shape: Shape, fill: Any) -> Any:
        result = None
        for blocks, part, windows, where in self._clipped(active, offsets, shape):
            loaded = windows[where]
            if loaded.shape == (len(active), *shape):
                return loaded
            result = self._filled(len(active), shape, fill) if result is None else result
            result[blocks, *part] = loaded
        return self._filled(len(fill), shape, fill) if result is None else result

    def store(self, active: Any, offsets: Sequence[Any], tiles: Any, mask: Any) -> None:
        shape = tiles.shape[1:]
        tiles = np.broadcast_to(tiles, (len(active), *shape))
        for blocks, part, windows, where in self._clipped(active & mask if mask.ndim == 1 else active, offsets, shape):
            stored = tiles[blocks, *part]
            if mask.ndim > 1:
                stored = np.where(np.broadcast_to(mask, tiles.shape)[blocks, *part], stored, windows[where])
            windows[where] = stored

    def gather(self, active: Any, indices: Sequence[Any], shape: Shape, mask: Any, fill: Any) -> Any:
        chosen = np.broadcast_to(
            expand(active & self.enabled, len(shape)) & expand(mask, len(shape)), (len(active), *shape)
        )
        places = [np.broadcast_to(place, chosen.shape)[chosen] for place in self.coordinates(indices, len(shape))]
        result = self._filled(len(active), shape, fill)
        result[chosen] = self.tensor[tuple(places)]
        return result

    def elements(self, offsets: Sequence[Any], shape: Shape) -> tuple[list[Any], Any]:
        """The coordinates of a tile's elements, and which of them are inside the view."""
        ndim, inside = len(shape), expand(self.enabled, len(shape))
        indices = [
            expand(offset, ndim) + own for offset, own in zip(offsets, np.indices(shape, sparse=True), strict=True)
        ]
        for index, extent in zip(indices, self.extents, strict=True):
            inside = inside & (index >= 0) & (index < expand(extent, ndim))
        return self.coordinates(indices, ndim)[1:], inside

    def _filled(self, count: int, shape: Shape, fill: Any) -> Any:
        return np.broadcast_to(expand(fill, len(shape)), (count, *shape)).copy()

    def _clipped(
        self, active: Any, offsets: Sequence[Any], shape: Shape
    ) -> Iterator[tuple[Any, list[slice], Any, Any]]:
        """Blocks whose tiles are clipped alike are copied together, through a sliding window over the tensor.

        For each such group: its blocks, the part of the tile that is inside, the windows, and its index into them.
        """
        active, clips, signature = active & self.enabled, [], np.zeros(len(active), np.int64)
        for offset, extent, size in zip(offsets, self.extents, shape, strict=True):
            near = np.maximum(offset, -size)
            low, high = np.maximum(-near, 0), np.clip(extent - near, 0, size)
            active, signature = active & (low < high), (signature * size + low) * size + high - 1
            clips.append(np.broadcast_arrays(low, high, active)[:2])
        places = [np.broadcast_to(place, active.shape) for place in self.coordinates(
            [offset + low for offset, (low, _) in zip(offsets, clips, strict=True)], 0
        )]  # fmt: skip
        strides = [
            0 if a is None else self.tensor.strides[a + 1] * s for a, s in zip(self.axes, self.steps, strict=True)
        ]
        while active.any():
            first = active.argmax()
            group = active & (signature == signature[first])
            active, blocks = active & ~group, slice(None) if group.all() else np.flatnonzero(group)
            part = [slice(int(low[first]), int(high[first])) for low, high in clips]
            sizes = [span.stop - span.start for span in part]
            windows = as_strided(self.tensor, (*self.tensor.shape, *sizes), (*self.tensor.strides, *strides))
            yield blocks, part, windows, tuple(place[blocks] for place in places)
