"""The energy of a random matrix product state of a Heisenberg chain, contracted in complex128."""

import sys
from functools import partial

import numpy as np

import tilewright as tw

SITES = 20


def heisenberg() -> np.ndarray:
    """One site of the Hamiltonian as a matrix product operator: (left bond, bra's spin, ket's spin, right bond)."""
    spins = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]]) / 2
    site = np.zeros((5, 2, 2, 5), np.complex128)
    site[0, :, :, 0] = site[4, :, :, 4] = np.eye(2)
    site[0, :, :, 1:4], site[1:4, :, :, 4] = spins.transpose(1, 2, 0), spins
    return site


def random_state(bond: int) -> list[np.ndarray]:
    """A tensor (left bond, spin, right bond) for each site."""
    rng, bonds = np.random.default_rng(0), [1, *[bond] * (SITES - 1), 1]
    shapes = [(bonds[i], 2, bonds[i + 1]) for i in range(SITES)]
    return [(rng.normal(size=shape) + 1j * rng.normal(size=shape)) / np.sqrt(4 * shape[0]) for shape in shapes]


def energy(einsum, state, operator, one) -> complex:
    """<state|H|state> / <state|state>, by growing both environments a site at a time. It takes either library."""
    norm, environment = one[:, 0], one
    for i, ket in enumerate(state):
        bra, site = ket.conj(), operator[:1] if i == 0 else operator
        norm = einsum("ab,asc,bsd->cd", norm, bra, ket)
        environment = einsum("awb,asc,wstv,btd->cvd", environment, bra, site, ket)
    return (environment[0, -1, 0] / norm[0, 0]).item()


def main() -> bool:
    bond = 16 if tw.zeros(0).device == "cpu" else 256
    state, operator, one = random_state(bond), heisenberg(), np.ones((1, 1, 1), np.complex128)
    found = energy(tw.einsum, [tw.tensor(site) for site in state], tw.tensor(operator), tw.tensor(one))
    expected = energy(partial(np.einsum, optimize=("optimal", 1 << 30)), state, operator, one)

    error = abs(found - expected) / abs(expected)
    verdict = "matches NumPy" if error < 1e-10 else "IS WRONG"
    print(f"{SITES} sites, bond {bond}: the energy {found.real:.10f} {verdict} (relative error {error:.1e})")
    return error < 1e-10


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
