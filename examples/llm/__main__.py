"""Greedy text generation with a Llama or Qwen3 model. The prompt is taken as it is, with no chat template."""

import argparse
import functools
import sys
import time

import tilewright as tw

from .checkpoint import Checkpoint, ModelError
from .model import Model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.llm", description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The three primary colours are")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--tokens", type=int, default=16, help="the most to generate")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="bfloat16 on a GPU, else float32")
    options = parser.parse_args(arguments)
    if options.tokens < 1:
        parser.error("--tokens must be positive")
    try:
        run(options)
    except ModuleNotFoundError as missing:
        sys.exit(f"error: {missing.name} is missing; install the extra: pip install 'tilewright[llm]'")
    except (ModelError, tw.OutOfMemoryError) as problem:
        sys.exit(f"error: {problem}")


def run(options: argparse.Namespace) -> None:
    from tokenizers import Tokenizer, decoders
    from tqdm import tqdm

    checkpoint, device = Checkpoint(options.model), tw.zeros(0).device
    tokenizer, ends = Tokenizer.from_file(str(checkpoint.path("tokenizer.json"))), checkpoint.end_tokens()
    if not (prompt := tokenizer.encode(options.prompt).ids):
        raise ModelError("the prompt has no tokens")
    dtype = getattr(tw, options.dtype or ("float32" if device == "cpu" else "bfloat16"))
    progress = functools.partial(tqdm, desc="loading", unit="layer", leave=False)
    model = Model(checkpoint.config, checkpoint.reader(), dtype, len(prompt) + options.tokens, progress)

    text, times = decoders.DecodeStream(skip_special_tokens=True), []
    for token in prompt:
        print(text.step(tokenizer, token) or "", end="", flush=True)
    for token in model.generate(prompt, options.tokens):
        times.append(time.perf_counter())
        if token in ends:
            break
        print(text.step(tokenizer, token) or "", end="", flush=True)
    print()
    rate = f", {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens a second after the first" if times[1:] else ""
    print(f"{len(times)} tokens on {device}{rate}", file=sys.stderr)


if __name__ == "__main__":
    main()
