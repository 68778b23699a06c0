"""The pull of every body on every other. A block loads bodies into shared memory, where all its threads use them."""

import numpy as np

import tilewright as tw

Body = tw.types.vector(tw.float32, 4)  # position and mass
SOFTENING = 0.01


@tw.thread_kernel(threads=256)
def accelerate(accelerations: tw.Out, bodies: tw.In):
    block, n = tw.this_block(), bodies.shape[0]
    t, nearby = block.rank, tw.shared(block.size, Body)
    exists = t < accelerations.extent[0]
    own = bodies[accelerations.offset[0] + t] if exists else Body()
    ax = ay = az = 0.0
    for start in range(0, n, block.size):
        nearby[t] = bodies[start + t] if start + t < n else Body()
        block.sync()
        for j in range(block.size):
            other = nearby[j]
            dx, dy, dz = other.x - own.x, other.y - own.y, other.z - own.z
            inverse = tw.rsqrt(SOFTENING + dx * dx + dy * dy + dz * dz)
            pull = other.w * inverse * inverse * inverse
            ax, ay, az = ax + dx * pull, ay + dy * pull, az + dz * pull
        block.sync()
    if exists:
        accelerations[t] = Body(ax, ay, az, 0)


def check(n: int = 1000) -> None:
    bodies, result = np.random.default_rng(0).random((n, 4), np.float32), tw.empty(n, Body)
    accelerate(result.partition(256), tw.tensor(bodies, Body))
    apart = bodies[None, :, :3].astype(np.float64) - bodies[:, None, :3]
    pulls = bodies[:, 3] * (SOFTENING + (apart**2).sum(axis=2)) ** -1.5
    assert np.allclose(result.numpy()[:, :3], (apart * pulls[:, :, None]).sum(axis=1), atol=1e-5 * n)


if __name__ == "__main__":
    check()
    print("the accelerations are right")
