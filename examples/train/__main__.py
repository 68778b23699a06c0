"""Trains one small transformer twice, on tilewright's operators and on PyTorch's, and compares the losses."""

import argparse
import sys

import torch

from .transformer import OURS, PLAIN, losses


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.train", description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    steps, device = parser.parse_args().steps, "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{'step':>5}{'tilewright':>12}{'PyTorch':>12}")
    for step, (ours, plain) in enumerate(zip(losses(OURS, steps, device), losses(PLAIN, steps, device), strict=True)):
        print(f"{step:5}{ours:12.5f}{plain:12.5f}", flush=True)
        if not abs(ours - plain) <= 0.01:
            sys.exit("the losses have parted")


if __name__ == "__main__":
    main()
