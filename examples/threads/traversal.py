"""Finds the first sphere that each ray hits. A thread walks a bounding-volume hierarchy with a stack of its own."""

import math

import numpy as np

import tilewright as tw

Vector = tw.types.vector(tw.float32, 4)  # a point or a direction, and for a sphere its radius
DEPTH = 32


@tw.types.struct
class Node:
    """A box, and the numbers of its children. In a leaf, `left` is -1 and `right` is a sphere's number."""

    low: tw.types.vector(tw.float32, 3)
    left: tw.int32
    high: tw.types.vector(tw.float32, 3)
    right: tw.int32


def enters(node, origin, inverse, limit):
    """Whether the ray meets the box before `limit`."""
    near, far = 0.0, limit
    for axis in (0, 1, 2):
        a, b = (node.low[axis] - origin[axis]) * inverse[axis], (node.high[axis] - origin[axis]) * inverse[axis]
        near, far = max(near, min(a, b)), min(far, max(a, b))
    return near <= far


def distance_to(sphere, origin, direction):
    x, y, z = sphere.x - origin.x, sphere.y - origin.y, sphere.z - origin.z
    along = x * direction.x + y * direction.y + z * direction.z
    x, y, z = x - along * direction.x, y - along * direction.y, z - along * direction.z
    inside = sphere.w * sphere.w - (x * x + y * y + z * z)
    return along - tw.sqrt(inside) if inside >= 0 else math.inf


@tw.thread_kernel(threads=128)
def first_hits(distances: tw.Out, nodes: tw.In, spheres: tw.In, origins: tw.In, directions: tw.In):
    t = tw.this_block().rank
    if t >= distances.extent[0]:
        return
    origin, direction = origins[distances.offset[0] + t], directions[distances.offset[0] + t]
    inverse = (1 / direction.x, 1 / direction.y, 1 / direction.z)
    stack, top, nearest = tw.local(DEPTH, tw.int32), 1, math.inf
    stack[0] = 0
    while top > 0:
        top -= 1
        node = nodes[stack[top]]
        if not enters(node, origin, inverse, nearest):
            continue
        if node.left < 0:
            distance = distance_to(spheres[node.right], origin, direction)
            if 0 <= distance < nearest:
                nearest = distance
        else:
            stack[top], stack[top + 1] = node.right, node.left
            top += 2
    distances[t] = nearest


def build(spheres: np.ndarray) -> np.ndarray:
    """Give the nodes of a balanced tree, as eight words each. The number of spheres is a power of two."""
    n = len(spheres)
    order = np.arange(n)
    for level in range(n.bit_length() - 1):
        groups = order.reshape(2**level, -1)
        order = np.take_along_axis(groups, spheres[groups, level % 3].argsort(axis=1), axis=1).ravel()
    nodes = np.zeros((2 * n - 1, 8), np.float32)
    links = nodes.view(np.int32)[:, 3::4]
    links[: n - 1], links[n - 1 :, 0], links[n - 1 :, 1] = np.arange(1, 2 * n - 1).reshape(-1, 2), -1, order
    centres, radii = spheres[order, :3], spheres[order, 3:]
    for level in range(n.bit_length()):
        boxes = nodes[2**level - 1 : 2 ** (level + 1) - 1]
        boxes[:, :3] = (centres - radii).reshape(2**level, -1, 3).min(axis=1)
        boxes[:, 4:7] = (centres + radii).reshape(2**level, -1, 3).max(axis=1)
    return nodes


def scene(spheres: int, rays: int) -> tuple[np.ndarray, ...]:
    """Spheres in the unit cube, and rays that cross it from below."""
    random = np.random.default_rng(0)
    balls = random.random((spheres, 4), np.float32) * np.float32([1, 1, 1, spheres**-0.5])
    origins = random.random((rays, 4), np.float32) * np.float32([1, 1, 0, 0]) - np.float32([0, 0, 0.5, 0])
    directions = random.normal([0, 0, 1, 0], [0.1, 0.1, 0, 0], (rays, 4))
    return build(balls), balls, origins, np.float32(directions / np.linalg.norm(directions, axis=1, keepdims=True))


def check(n: int = 5000) -> None:
    nodes, spheres, origins, directions = scene(2 ** (n.bit_length() - 2), n)
    found, tree = tw.empty(n), tw.tensor(nodes).reinterpret(Node).reshape(-1)
    first_hits(found.partition(128), tree, *(tw.tensor(x, Vector) for x in (spheres, origins, directions)))
    apart = spheres[None, :, :3].astype(np.float64) - origins[:, None, :3]
    along = np.einsum("rsk,rk->rs", apart, directions[:, :3])
    inside = spheres[:, 3] ** 2 - ((apart - along[:, :, None] * directions[:, None, :3]) ** 2).sum(axis=2)
    expected = np.where(inside >= 0, along - np.sqrt(abs(inside)), np.inf).min(axis=1)
    is_clear = abs(inside).min(axis=1) > 1e-7  # rounding decides whether a ray that grazes a sphere hits it
    assert np.isfinite(expected).any() and np.allclose(found.numpy()[is_clear], expected[is_clear], atol=1e-4)


if __name__ == "__main__":
    check()
    print("every ray found its first sphere")
