"""Moves tiles between a tensor and a chunk of blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.ir.core import Shape
from tilewright.ir.evaluate import expand
from tilewright.simulator.interpreter import Mask


class _Batch(NamedTuple):
    """Blocks whose tiles are clipped alike, so that one NumPy copy serves them all."""

    in_tiles: tuple[slice | np.ndarray, ...]  # indexes the blocks, and the part of their tiles that is in the view
    sliding: np.ndarray  # the tensor, with a window of that part's shape at each element
    corners: tuple[np.ndarray, ...]  # indexes each block's window in `sliding`


class Windows(NamedTuple):
    """One `view` operation, as each block sees it. `tensor` holds raw bits, behind a leading axis of length 1."""

    tensor: np.ndarray
    axes: tuple[int | None, ...]
    steps: tuple[int, ...]
    enabled: Mask
    starts: Sequence[np.ndarray]
    extents: Sequence[np.ndarray]

    def load(self, active: Mask, offsets: Sequence[np.ndarray], shape: Shape, fill: np.ndarray) -> np.ndarray:
        result = None
        for batch in self._batches(active, offsets, shape):
            loaded = batch.sliding[batch.corners]
            if loaded.shape == (len(active), *shape):  # nothing is clipped
                return loaded
            if result is None:
                result = _filled(len(active), shape, fill)
            result[batch.in_tiles] = loaded
        return _filled(len(fill), shape, fill) if result is None else result

    def store(self, active: Mask, offsets: Sequence[np.ndarray], tiles: np.ndarray, mask: np.ndarray) -> None:
        shape = tiles.shape[1:]
        tiles = _broadcast(tiles, (len(active), *shape))
        masks_whole_tiles = mask.ndim == 1
        if masks_whole_tiles:
            active = active & mask
        for batch in self._batches(active, offsets, shape):
            stored = tiles[batch.in_tiles]
            if not masks_whole_tiles:
                chosen = np.broadcast_to(mask, tiles.shape)[batch.in_tiles]
                stored = np.where(chosen, stored, batch.sliding[batch.corners])
            batch.sliding[batch.corners] = stored

    def gather(
        self, active: Mask, indices: Sequence[np.ndarray], shape: Shape, mask: np.ndarray, fill: np.ndarray
    ) -> np.ndarray:
        ndim = len(shape)
        chosen = np.broadcast_to(expand(active & self.enabled, ndim) & expand(mask, ndim), (len(active), *shape))
        index = tuple(np.broadcast_to(place, chosen.shape)[chosen] for place in self._tensor_index(indices, ndim))
        result = _filled(len(active), shape, fill)
        result[chosen] = self.tensor[index]
        return result

    def elements(self, offsets: Sequence[np.ndarray], shape: Shape) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the root's coordinates of a tile's elements, and which of them are inside the view."""
        ndim = len(shape)
        within_tile = np.indices(shape, sparse=True)
        indices = [expand(offset, ndim) + own for offset, own in zip(offsets, within_tile, strict=True)]
        inside = expand(self.enabled, ndim)
        for index, extent in zip(indices, self.extents, strict=True):
            inside = inside & (index >= 0) & (index < expand(extent, ndim))
        return self._coordinates(indices, ndim), inside

    def _coordinates(self, indices: Sequence[np.ndarray], ndim: int) -> list[np.ndarray]:
        """Turn indices into the view, which are tiles of rank `ndim`, into coordinates in the root."""
        coordinates = [expand(start, ndim) for start in self.starts]
        for axis, step, index in zip(self.axes, self.steps, indices, strict=True):
            if axis is not None:
                coordinates[axis] = coordinates[axis] + expand(index, ndim) * step
        return coordinates

    def _tensor_index(self, indices: Sequence[np.ndarray], ndim: int) -> list[np.ndarray]:
        leading = np.zeros((1,) * (ndim + 1), np.int64)
        return [leading, *self._coordinates(indices, ndim)]

    def _batches(self, active: Mask, offsets: Sequence[np.ndarray], shape: Shape) -> Iterator[_Batch]:
        remaining = active & self.enabled
        clips = []  # for each axis, where each block's tile enters the view, and where it leaves
        clipping = np.zeros(len(active), np.int64)  # all of a block's clips, as one number
        for offset, extent, size in zip(offsets, self.extents, shape, strict=True):
            near = np.maximum(offset, -size)  # so that the differences cannot overflow
            low = np.maximum(-near, 0)
            high = np.minimum(np.maximum(extent - near, 0), size)
            remaining = remaining & (low < high)
            clipping = (clipping * size + low) * size + high - 1
            clips.append((_broadcast(low, active.shape), _broadcast(high, active.shape)))

        firsts = [offset + low for offset, (low, _) in zip(offsets, clips, strict=True)]
        corners = [_broadcast(place, active.shape) for place in self._tensor_index(firsts, 0)]
        root_strides = self.tensor.strides[1:]
        view_strides = [
            0 if axis is None else root_strides[axis] * step for axis, step in zip(self.axes, self.steps, strict=True)
        ]
        while remaining.any():
            first = remaining.argmax()
            alike = remaining & (clipping == clipping[first])
            remaining = remaining & ~alike
            blocks = slice(None) if alike.all() else np.flatnonzero(alike)
            part = [slice(int(low[first]), int(high[first])) for low, high in clips]
            sizes = [span.stop - span.start for span in part]
            sliding = as_strided(self.tensor, (*self.tensor.shape, *sizes), (*self.tensor.strides, *view_strides))
            yield _Batch((blocks, *part), sliding, tuple(corner[blocks] for corner in corners))


def _filled(count: int, shape: Shape, fill: np.ndarray) -> np.ndarray:
    return np.full((count, *shape), expand(fill, len(shape)))


def _broadcast(array: np.ndarray, shape: Shape) -> np.ndarray:
    """NumPy's is slow even with nothing to do, as in a launch of one block."""
    return array if array.shape == shape else np.broadcast_to(array, shape)
