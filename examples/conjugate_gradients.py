"""One implicit step of heat flow on a grid, by conjugate gradients: our own sparse kernel, and fused vector updates."""

import sys

import numpy as np

import tilewright as tw

ROWS = 256  # for each block


@tw.kernel
def sparse_product(y: tw.Out, starts: tw.In, columns: tw.In, values: tw.In, x: tw.In):
    """y = A @ x, for A in compressed sparse rows. A bad column is a `tw.BoundsError`."""
    first, end = starts.load(y.offset[0], ROWS), starts.load(y.offset[0] + 1, ROWS)
    total = tw.zeros(ROWS, y.dtype)
    for i in range((end - first).max()):
        is_entry = first + i < end
        column = columns.gather(first + i, mask=is_entry)
        total += values.gather(first + i, mask=is_entry) * x.gather(column, mask=is_entry)
    y.store(total)


@tw.fuse
def descend(x, residual, direction, image, error, curvature):
    """Step along the direction, and measure the new residual in the same pass."""
    step = error / curvature
    residual = residual - step * image
    return x + step * direction, residual, (residual * residual).sum()


@tw.fuse
def turn(direction, residual, error, last_error):
    return residual + error / last_error * direction


def solve(matrix: list[tw.Tensor], b: tw.Tensor, tolerance: float = 1e-10) -> tuple[tw.Tensor, int]:
    """The scalars stay on the device, so the host waits only to test for convergence."""
    x, residual, direction, image = tw.zeros_like(b), b.copy(), b.copy(), tw.empty_like(b)
    error = b @ b
    enough = error.item() * tolerance**2
    for iteration in range(1, 1000):
        sparse_product(image.partition(ROWS), *matrix, direction)
        last_error, error = error, tw.empty_like(error)
        descend(x, residual, direction, image, last_error, direction @ image, out=(x, residual, error))
        turn(direction, residual, error, last_error, out=direction)
        if iteration % 5 == 0 and error.item() < enough:
            break
    return x, iteration


def heat_matrix(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The identity plus the five-point Laplacian: where each row starts, and the entries' columns and values."""
    cells = np.pad(np.arange(side * side).reshape(side, side), 1, constant_values=-1)
    stencil = [cells[:-2, 1:-1], cells[1:-1, :-2], cells[1:-1, 1:-1], cells[1:-1, 2:], cells[2:, 1:-1]]
    columns = np.stack(stencil, axis=-1).reshape(-1, 5)
    values, exists = np.broadcast_to([-1.0, -1.0, 5.0, -1.0, -1.0], columns.shape), columns >= 0
    return np.append(0, exists.sum(axis=1).cumsum()), columns[exists], values[exists]


def main() -> bool:
    side = 48 if tw.zeros(0).device == "cpu" else 1024
    starts, columns, values = matrix = heat_matrix(side)
    expected = np.random.default_rng(0).normal(size=side * side)
    b = np.add.reduceat(values * expected[columns], starts[:-1])

    x, iterations = solve([tw.tensor(array) for array in matrix], tw.tensor(b))
    error = np.linalg.norm(x.numpy() - expected) / np.linalg.norm(expected)
    verdict = "matches NumPy" if error < 1e-8 else "IS WRONG"
    print(f"{side * side:,} unknowns in {iterations} iterations: the solution {verdict} (relative error {error:.1e})")
    return bool(error < 1e-8)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
