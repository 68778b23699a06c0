"""Checks each kernel's result, then prints its speed beside its peer's from the same run.

The GPU benchmarks run if there is a GPU, and need PyTorch, Triton, CuPy and nvcc.
"""

import argparse
import importlib
import json
import platform
import sys
from pathlib import Path

import tilewright as tw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the benchmarks to run; all by default")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()

    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    has_gpu = tw.zeros(0).device != "cpu"
    subjects = ["kernels", "products", "targets", "library", "threads", "tensors", "runtime"] * has_gpu
    modules = [
        importlib.import_module(name)
        for name in [*(f"{subject}_on_gpu" for subject in subjects), "on_cpu", "compile_time"]
    ]
    benchmarks = {benchmark.__name__: benchmark for module in modules for benchmark in module.BENCHMARKS}
    if unknown := set(options.names) - set(benchmarks):
        parser.error(f"cannot run {', '.join(unknown)} here; choose from {', '.join(benchmarks)}")
    machine = sys.modules["torch"].cuda.get_device_name() if has_gpu else f"no GPU, {platform.machine()}"

    print(f"{machine}\n{'':50}{'ours':>9} {'':8}{'peer':>9} {'':10}{'ratio':>6}{'target':>8}")
    figures = []
    for name in options.names or benchmarks:
        for figure in benchmarks[name]():
            verdict = (
                "" if figure.target is None else f"{figure.target:8.2f}{'  short' * (figure.ratio < figure.target)}"
            )
            numbers = f"{figure.ours:9.4g} {figure.unit:8}{figure.peer:9.4g} {figure.peer_name:10}{figure.ratio:6.2f}"
            print(f"{figure.name:50}{numbers}{verdict}", flush=True)
            figures.append({"subject": benchmarks[name].__module__, **figure._asdict(), "ratio": figure.ratio})
        if options.json:  # after each, so that a run that is stopped leaves what it had
            options.json.write_text(json.dumps({"machine": machine, "figures": figures}, indent=1) + "\n")


if __name__ == "__main__":
    main()
