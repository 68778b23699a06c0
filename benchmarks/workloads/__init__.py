"""Kernels that train and serve language models, each as a user who knows Triton would first write it.

Each subject has its `kernels`, their `triton_peers`, and the `cases` that give them data and a reference. A case's
figure is the best of at most four configurations beside its best peer. Unlike the other benchmarks, these are timed by
`triton.testing.do_bench`, which flushes L2 between runs; the median counts.
"""

import statistics

from harness import Figure

MODULES = [f"workloads.{subject}.cases" for subject in ("rows", "products", "attention", "recurrences")]


def geometric_mean(figures: list[Figure]) -> Figure:
    """A workload that has several figures counts once, against its fastest peer."""
    hardest = {figure.name: figure for figure in sorted(figures, key=lambda figure: -figure.ratio)}.values()
    ours = statistics.geometric_mean(figure.ours for figure in hardest)
    peers = statistics.geometric_mean(figure.peer for figure in hardest)
    return Figure(f"geometric mean of all {len(hardest)}", "us", ours, "best peers", peers, 1.0)
