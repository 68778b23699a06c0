"""Whole training steps of the Llama in `examples/train`, swapped and as it is, by the wall clock."""

import contextlib
import copy
import functools
import importlib
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from harness import Figure, rehearsed, require_close
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewright.compiler.toolchain import SOURCE_DIGEST

ROOT = Path(__file__).resolve().parent.parent
DEVICE, SHORTEST, LONGEST, ROUNDS, STEPS = "cuda", 1000, 4096, 8, 6
# torch.compile tunes for the first length, and the second takes the most memory. The others bring each variant of our
# kernels, which depends on what divides the length, and on how much of a last tile it fills.
WARM_UP = [2549, 4096, 1000, *(1024 + 448 * i + rest for rest in (1, 2, 4, 8, 16, 0) for i in range(7))]
_KERNEL_REHEARSALS = 6
NAME = "training step, 1,000 to 4,096 tokens"


@functools.cache
def _example() -> tuple[Any, Any]:
    """It is imported late, since that takes seconds. `transformers` must not take examples/kernels.py for a package."""
    others = [folder for folder in sys.path if Path(folder).name != "examples"]
    ours = {name: sys.modules.pop(name) for name in ["kernels"] if name in sys.modules}
    with mock.patch.object(sys, "path", [str(ROOT), *others]):
        modules = importlib.import_module("examples.train.training"), importlib.import_module("examples.train.llama")
    sys.modules.update(ours)
    return modules


def _models(**changes: int) -> list[Any]:
    """Ours and the peer, with the same weights."""
    training, llama = _example()
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    original = training.random_llama(training.LARGE | changes, torch.bfloat16, DEVICE)
    swapped = llama.swap_in(copy.deepcopy(original))
    # While it is compiled, "sdpa" builds a causal mask, which rules out FlashAttention. By another name it builds none.
    AttentionInterface.register("unmasked", sdpa_attention_forward)
    original.config._attn_implementation = "unmasked"
    return [swapped, original]


def _batches(lengths: list[int]) -> list[torch.Tensor]:
    training, _ = _example()
    return training.excerpts(torch.tensor(list(training.TEXT.encode()), device=DEVICE), lengths)


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    """Rehearsals share their graphs and kernels with the timed run, but not what they chose by timing a busy GPU."""
    from torch import _dynamo
    from torch._inductor import config

    folder = os.path.join(tempfile.gettempdir(), f"tilewright-training-{os.getuid()}-{SOURCE_DIGEST[:16]}")
    with (
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder),
        config.patch(autotune_local_cache=False, compile_threads=min(os.cpu_count() or 1, 6)),
        _dynamo.config.patch(specialize_float=True),  # or it comes to the same, after tracing everything twice
    ):
        torch.compiler.reset()
        yield


def _compiled(model: Any) -> Any:
    return torch.compile(model, fullgraph=True, dynamic=True)


def _gradient(model: Any, batch: torch.Tensor) -> torch.Tensor:
    """That of the first layer, which has passed through every operator."""
    model.train()(input_ids=batch, labels=batch, use_cache=False).loss.backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.model.layers[0].parameters()]).float()
    model.zero_grad()
    return gradient


def _rehearse_kernels(part: int) -> None:
    swapped, _ = _models(num_hidden_layers=1)
    size = -(-len(WARM_UP) // _KERNEL_REHEARSALS)
    for batch in _batches(WARM_UP[part * size :][:size]):
        _gradient(swapped, batch)


def _rehearse_graph(side: int) -> None:
    model = _compiled(_models()[side])
    with _compiling(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for batch in _batches(WARM_UP[:3]):
            _gradient(model, batch)


def _unseen_lengths(count: int) -> list[list[int]]:
    """Rounds of lengths that never repeat. They come in pairs of one sum, so each round has as many tokens."""
    middle = (SHORTEST + LONGEST) // 2
    unseen = [n for n in range(SHORTEST, middle) if not {n, SHORTEST + LONGEST - n} & set(WARM_UP)]
    shorter = iter(random.Random(0).sample(unseen, count * STEPS // 2))
    pairs = ([next(shorter) for _ in range(STEPS // 2)] for _ in range(count))
    return [[length for n in each for length in (n, SHORTEST + LONGEST - n)] for each in pairs]


def _milliseconds(name: str, models: list[Any], warm_up: list[int], rounds: list[list[int]]) -> list[float]:
    """Each model's time for a step in its median round. A round ends when the GPU has."""
    batches = _batches([*warm_up, *(length for lengths in rounds for length in lengths)])
    require_close(f"the gradient of a {name}", *(_gradient(model, batches[0]) for model in models), 0.1)
    runs = [_example()[0].losses(model, batches, 1e-5) for model in models]
    losses, times = [[], []], [[], []]
    for number, lengths in enumerate([warm_up, *rounds]):
        for side in (0, 1) if number % 2 else (1, 0):  # whoever meets a length first pays for cuBLAS's choices
            torch.cuda.synchronize()
            start = time.perf_counter()
            losses[side] += [next(runs[side]) for _ in lengths]
            torch.cuda.synchronize()
            times[side].append(1e3 * (time.perf_counter() - start) / len(lengths))
    for side, each in zip(("ours", "peer"), times, strict=True):
        print(f"{name}, {side}, ms a step from the warm-up on:", *(f"{ms:.1f}" for ms in each), file=sys.stderr)
    require_close(f"the loss of a {name}", *map(torch.stack, losses), 0.03)
    return [statistics.median(each[1:]) for each in times]


@rehearsed(
    *(functools.partial(_rehearse_graph, side) for side in (1, 0)),
    *(functools.partial(_rehearse_kernels, part) for part in range(_KERNEL_REHEARSALS)),
)
def training() -> Iterator[Figure]:
    """cuDNN plans anew for each length, so its row repeats a few. Flash needs no plan, so its rows repeat none."""
    rounds = _unseen_lengths(2 * ROUNDS)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        ours, peer = _milliseconds(NAME, _models(), WARM_UP, rounds[:ROUNDS])
    yield Figure(NAME, "ms", ours, "eager", peer, 1.15)

    name = f"{NAME}, compiled"
    with _compiling(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        ours, peer = _milliseconds(name, [_compiled(model) for model in _models()], WARM_UP, rounds[ROUNDS:])
    yield Figure(name, "ms", ours, "compile", peer, 0.97)

    name, lengths = "training step, 4 lengths that repeat", rounds[0][:4]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        ours, peer = _milliseconds(name, _models(), lengths, [lengths] * 3)
    yield Figure(name, "ms", ours, "cuDNN", peer, None)


BENCHMARKS = [training]
