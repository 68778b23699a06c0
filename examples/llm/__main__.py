"""Greedy text generation with a Llama or Qwen3 model. The prompt is taken as it is, with no chat template."""

import argparse
import functools
import itertools
import sys
import time
from collections.abc import Iterator

import numpy as np

import tilewright as tw

from .checkpoint import Checkpoint
from .config import Config
from .files import ModelError
from .model import Model
from .tokenizer import Tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.llm", description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The three primary colours are")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--tokens", type=int, default=16, help="the most to generate")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="bfloat16 on a GPU, else float32")
    options = parser.parse_args(arguments)
    if not 0 < options.tokens < 2**31:
        parser.error("--tokens must be positive, and less than 2**31")
    try:
        device = tw.zeros(0).device
    except (tw.DeviceError, ValueError) as problem:
        sys.exit(f"error: {problem}")
    try:
        run(options, device)
    except ModuleNotFoundError as missing:
        sys.exit(f'error: {missing.name} is missing; install the extra: pip install -e ".[llm]"')
    except MemoryError as problem:
        sys.exit(f"error: the model and {options.tokens} tokens do not fit in memory: {problem}")
    except (ModelError, OSError) as problem:
        sys.exit(f"error: {problem}")


def run(options: argparse.Namespace, device: str) -> None:
    from tqdm import tqdm

    checkpoint = Checkpoint(options.model)
    tokenizer, ends = Tokenizer(checkpoint), checkpoint.end_tokens()
    prompt = tokenizer.encode(options.prompt)
    check_prompt(prompt, options.tokens, checkpoint.declared)
    dtype = options.dtype or ("float32" if device == "cpu" else "bfloat16")
    progress = functools.partial(tqdm, desc="loading", unit="layer", leave=False)
    model = Model(checkpoint.config, checkpoint.reader(), getattr(tw, dtype), len(prompt) + options.tokens, progress)
    for note in checkpoint.ignored():
        print(f"warning: {note}", file=sys.stderr)

    times = []

    def generated() -> Iterator[int]:
        for token in model.generate(prompt, options.tokens):
            times.append(time.perf_counter())
            if token in ends:
                break
            yield token

    for piece in tokenizer.pieces(itertools.chain(prompt, generated())):
        print(piece, end="", flush=True)
    print()
    if not np.isfinite(model.logits.numpy()).all():
        raise ModelError(f"the logits are not finite, so the text is wrong: a weight is damaged, or {dtype} overflowed")
    # The last token is not timed: the simulator has computed it before it gives the one before.
    rate = f", {(len(times) - 2) / (times[-2] - times[0]):.1f} tokens a second after the first" if times[2:] else ""
    print(f"{len(times)} tokens on {device}{rate}", file=sys.stderr)


def check_prompt(prompt: list[int], count: int, config: Config) -> None:
    if not prompt:
        raise ModelError("the prompt has no tokens")
    if max(prompt) >= config.vocabulary:
        raise ModelError(f"the tokenizer gives the token {max(prompt)}, but the model embeds only {config.vocabulary}")
    if config.window and len(prompt) + count > config.window:
        raise ModelError(f"the prompt and --tokens must fit in the `sliding_window` of {config.window} tokens")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
    main()
