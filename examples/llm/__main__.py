"""Text generation with a Llama or Qwen3 model. Without --chat, a prompt is continued as it is."""

import argparse
import functools
import itertools
import math
import sys
import time
from collections.abc import Iterator

import numpy as np

import tilewright as tw

from .chat import ChatTemplate
from .checkpoint import Checkpoint
from .config import Config
from .files import ModelError
from .model import Model, greedy
from .sampling import sampler
from .tokenizer import Tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPT = "The three primary colours are"
SAMPLING = ("temperature", "top_k", "top_p")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m examples.llm", description=__doc__)
    parser.add_argument("prompts", nargs="*", default=[DEFAULT_PROMPT], metavar="prompt", help="several are one batch")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--tokens", type=int, default=16, help="the most to generate for each prompt")
    parser.add_argument("--t", "--to", dest="tokens", type=int, help=argparse.SUPPRESS)  # or these would be ambiguous
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="bfloat16 on a GPU, else float32")
    parser.add_argument("--chat", action="store_true", help="apply the model's chat template, and print only the reply")
    sampling = parser.add_argument_group("sampling", "Without one of the first three, the likeliest token is chosen.")
    sampling.add_argument("--temperature", type=float, help="divides the logits; 1 by default, and 0 is greedy")
    sampling.add_argument("--top-k", type=int, help="draw among so many of the likeliest tokens")
    sampling.add_argument("--top-p", type=float, help="draw among the fewest tokens that hold this probability")
    sampling.add_argument("--seed", type=int, default=0, help="the same seed gives the same text; 0 by default")
    options = parser.parse_args(arguments)
    if not 0 < options.tokens < 2**31:
        parser.error("--tokens must be positive, and less than 2**31")
    if not 0 <= (options.temperature or 0) < math.inf:
        parser.error("--temperature must be finite, and at least 0")
    if options.top_k is not None and options.top_k < 1:
        parser.error("--top-k must be at least 1")
    if not 0 <= (options.top_p or 0) <= 1:
        parser.error("--top-p must be from 0 to 1")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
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
    texts = map(ChatTemplate(checkpoint).render, options.prompts) if options.chat else options.prompts
    prompts = [tokenizer.encode(text, as_it_is=options.chat) for text in texts]
    for number, prompt in enumerate(prompts, 1):
        check_prompt(prompt, f"prompt {number}" if prompts[1:] else "the prompt", options.tokens, checkpoint.declared)
    sampling = {name: value for name in SAMPLING if (value := getattr(options, name)) is not None}
    choose = sampler(prompts, options.seed, **sampling) if sampling else greedy

    dtype = options.dtype or ("float32" if device == "cpu" else "bfloat16")
    progress = functools.partial(tqdm, desc="loading", unit="layer", leave=False)
    capacities = [len(prompt) + options.tokens for prompt in prompts]
    read, load = checkpoint.reader(), checkpoint.loader(getattr(tw, dtype))
    model = Model(checkpoint.config, read, getattr(tw, dtype), capacities, progress, choose=choose, load=load)
    for note in checkpoint.ignored():
        print(f"warning: {note}", file=sys.stderr)

    replies = Replies(model.generate_batch(prompts, options.tokens), len(prompts), ends)
    for place, prompt in enumerate(prompts):
        if prompts[1:]:
            print(f"--- {place + 1} of {len(prompts)} ---", file=sys.stderr)
        for piece in tokenizer.pieces(itertools.chain([] if options.chat else prompt, replies.of(place))):
            print(piece, end="", flush=True)
        print(flush=True)
    if (wrong := np.flatnonzero(~np.isfinite(model.logits.numpy()).all(axis=1)) + 1).size:
        text = f"text {', '.join(map(str, wrong))}" if prompts[1:] else "the text"
        raise ModelError(f"the logits are not finite, so {text} is wrong: a weight is damaged, or {dtype} overflowed")
    rate = f", {replies.rate():.1f} tokens a second after the first" if replies.times[2:] else ""
    print(f"{sum(replies.counts)} tokens on {device}{rate}", file=sys.stderr)


class Replies:
    """Parts a batch's steps into the tokens of each sequence. No step is taken before some sequence needs it."""

    def __init__(self, steps: Iterator[list[int]], size: int, ends: set[int]) -> None:
        self.times: list[float] = []  # of each step
        self.counts = [0] * size  # of each sequence's tokens, with the one that ends it
        self._steps, self._ends = itertools.tee(self._timed(steps), size), ends

    def of(self, place: int) -> Iterator[int]:
        for tokens in self._steps[place]:
            self.counts[place] += 1
            if tokens[place] in self._ends:
                break
            yield tokens[place]

    def rate(self) -> float:
        """The last step is not timed: the simulator has computed it before it gives the one before."""
        return sum(min(count, len(self.times) - 1) - 1 for count in self.counts) / (self.times[-2] - self.times[0])

    def _timed(self, steps: Iterator[list[int]]) -> Iterator[list[int]]:
        for tokens in steps:
            self.times.append(time.perf_counter())
            yield tokens


def check_prompt(prompt: list[int], name: str, count: int, config: Config) -> None:
    if not prompt:
        raise ModelError(f"{name} has no tokens")
    if max(prompt) >= config.vocabulary:
        raise ModelError(f"the tokenizer gives the token {max(prompt)}, but the model embeds only {config.vocabulary}")
    if config.window and len(prompt) + count > config.window:
        raise ModelError(f"{name} and --tokens must fit in the `sliding_window` of {config.window} tokens")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
    main()
