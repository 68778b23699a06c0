"""Trains a Llama from `transformers` twice, as it is and on tilewright's operators, and compares the losses."""

import argparse
import copy
import random
import statistics
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .llama import swap_in
from .training import LARGE, TEXT, TINY, excerpts, losses, random_llama


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.train", description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--model", help="the name or folder of a Llama to go on training; by default a random one")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    if torch.cuda.is_available():
        device, dtype, shape, span, rate, tolerance = "cuda", torch.bfloat16, LARGE, (1000, 4096), 1e-4, 0.02
    else:
        device, dtype, shape, span, rate, tolerance = "cpu", torch.float32, TINY, (24, 48), 3e-3, 0.001
    if options.model:
        original, rate = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device), 1e-4
        tokens = AutoTokenizer.from_pretrained(options.model)(TEXT, verbose=False).input_ids
    else:
        original, tokens = random_llama(shape, dtype, device), list(TEXT.encode())
    swapped = swap_in(copy.deepcopy(original))

    generator = random.Random(0)
    batches = excerpts(torch.tensor(tokens, device=device), [generator.randint(*span) for _ in range(options.steps)])
    runs, gaps = (map(float, losses(model, batches, rate)) for model in (swapped, original)), []
    print(f"{'step':>5}{'tokens':>8}{'tilewright':>12}{'original':>12}")
    for step, (batch, ours, theirs) in enumerate(zip(batches, *runs, strict=True)):
        print(f"{step:5}{batch.numel():8}{ours:12.5f}{theirs:12.5f}", flush=True)
        gaps.append(abs(ours / theirs - 1))
    gap = statistics.fmean(gaps)
    print(f"the losses differ by {gap:.4%} on average")
    if not gap <= tolerance:
        sys.exit("the losses have parted")


if __name__ == "__main__":
    main()
