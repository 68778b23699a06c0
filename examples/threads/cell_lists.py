"""Short-range forces. Particles are sorted into cells as wide as the range, so a thread visits only 27 cells."""

import numpy as np

import tilewright as tw

Point = tw.types.vector(tw.float32, 4)  # in units of the range; the last number is padding


@tw.thread_kernel(threads=128)
def repel(forces: tw.Out, points: tw.In, starts: tw.In, side: int):
    """Cell c holds the points from `starts[c]` to `starts[c + 1]`. There are `side` cells along each axis."""
    t = tw.this_block().rank
    if t >= forces.extent[0]:
        return
    own = points[forces.offset[0] + t]
    cx, cy, cz = tw.int32(own.x), tw.int32(own.y), tw.int32(own.z)
    fx = fy = fz = 0.0
    for z in range(max(cz - 1, 0), min(cz + 2, side)):
        for y in range(max(cy - 1, 0), min(cy + 2, side)):
            for x in range(max(cx - 1, 0), min(cx + 2, side)):
                cell = (z * side + y) * side + x
                for j in range(starts[cell], starts[cell + 1]):
                    other = points[j]
                    dx, dy, dz = own.x - other.x, own.y - other.y, own.z - other.z
                    nearness = 1 - (dx * dx + dy * dy + dz * dz)
                    if nearness > 0:
                        push = nearness * nearness
                        fx, fy, fz = fx + dx * push, fy + dy * push, fz + dz * push
    forces[t] = Point(fx, fy, fz, 0)


def in_cells(n: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Random points in the order of their cells, and where each cell starts."""
    points = np.random.default_rng(0).random((n, 4), np.float32) * np.float32(side - 1e-3)
    cells = points[:, :3].astype(np.int64) @ [1, side, side**2]
    order = cells.argsort()
    return points[order], np.searchsorted(cells[order], np.arange(side**3 + 1)).astype(np.int32)


def check(n: int = 3000) -> None:
    side = round((n / 8) ** (1 / 3))
    (points, starts), forces = in_cells(n, side), tw.empty(n, Point)
    repel(forces.partition(128), tw.tensor(points, Point), tw.tensor(starts), side)
    apart = points[:, None, :3].astype(np.float64) - points[:, :3]
    pushes = np.maximum(1 - (apart**2).sum(axis=2), 0) ** 2
    assert np.allclose(forces.numpy()[:, :3], (apart * pushes[:, :, None]).sum(axis=1), atol=1e-4)


if __name__ == "__main__":
    check()
    print("the forces are right")
