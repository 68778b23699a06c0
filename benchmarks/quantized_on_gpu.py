"""`ops.quantized_matmul` beside cuBLAS in bfloat16 and memory's limit, and the language model with 4-bit weights."""

import functools
import itertools
from collections.abc import Iterator

import torch
from decoding_on_gpu import QWEN3_4B, bandwidth, random_reader, rate
from harness import Figure, device_seconds, rehearsed, require_close
from kernels_on_gpu import random
from llm.matrices import Loader
from llm.model import Model
from llm.packed_matrices import Quantized

import tilewright as tw
from tilewright import ops

K, N, GROUP = 4096, 14336, 128
COPIES = 5  # of the weights, which take turns so that L2 does not hold them
Weights = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def random_words(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device="cuda")


def random_weights(bits: int) -> Weights:
    scales = random(K // GROUP, N, dtype=torch.float16) / 2**bits
    return random_words(K * bits // 32, N), scales, random_words(K // GROUP, N * bits // 32)


def dense(weights: Weights, bits: int) -> torch.Tensor:
    (qweight, scales, qzeros), shifts = weights, torch.arange(0, 32, bits, dtype=torch.int32, device="cuda")
    codes, zeros = (words >> shifts & 2**bits - 1 for words in (qweight.T[..., None], qzeros[..., None]))
    return (
        ((codes.reshape(N, -1, GROUP) - zeros.reshape(-1, N).T[..., None]) * scales.T[..., None].float()).view(N, K).T
    )


def _measure(rows: int, bits: int) -> Iterator[Figure]:
    x, copies = random(rows, K), [random_weights(bits) for _ in range(COPIES)]
    multiply, exact = functools.partial(ops.quantized_matmul, x, bits=bits, format="gptq_v2"), dense(copies[0], bits)
    name, turns, floats = (
        f"quantized_matmul, {bits} bits, {rows} × {K} × {N}",
        itertools.cycle(copies),
        exact.bfloat16(),
    )
    require_close(name, multiply(*copies[0]).float(), x.float() @ exact, 0.005)
    ours, theirs = device_seconds([lambda: multiply(*next(turns)), lambda: x @ floats], 3, pause=0.3)
    yield Figure(name, "us", ours * 1e6, "cuBLAS, bfloat16", theirs * 1e6, 0.9 if rows > 1000 else None)
    if rows <= 32:
        nbytes = sum(each.nbytes for each in copies[0]) + 2 * rows * (K + N)
        yield Figure(name, "us", ours * 1e6, "the limit", nbytes / bandwidth() * 1e6, None)


CASES = [(1, 4), (16, 4), (32, 4), (128, 4), (4096, 4), (16, 8)]


@rehearsed(*(functools.partial(_measure, *case) for case in CASES))
def products() -> Iterator[Figure]:
    return itertools.chain.from_iterable(itertools.starmap(_measure, CASES))


def random_loader() -> Loader:
    """Makes 4-bit matrices on the device, with symmetric zero points."""

    def load(parts: dict[str, int], depth: int) -> Quantized:
        outputs, groups = sum(parts.values()), depth // GROUP
        qweight, scales = random_words(depth // 8, outputs), random(groups, outputs, dtype=torch.float16) * 0.004
        qzeros = torch.full((groups, outputs // 8), 0x8888_8888 - 2**32, dtype=torch.int32, device="cuda")
        return Quantized(*(tw.from_dlpack(each).copy() for each in (qweight, scales, qzeros)), 4, GROUP, None)

    return load


def _decoding_rate(load: Loader | None) -> float:
    return rate(Model(QWEN3_4B, random_reader(), tw.bfloat16, 256, load=load), 128, 128)


def _rehearse_decoding() -> None:
    _decoding_rate(random_loader())


@rehearsed(_rehearse_decoding)
def decoding() -> Iterator[Figure]:
    """The tied head stays in bfloat16."""
    ours, floats = _decoding_rate(random_loader()), _decoding_rate(None)
    yield Figure("decoding, the shape of Qwen3-4B in 4 bits", "token/s", ours, "our bfloat16", floats, 2.0)


BENCHMARKS = [products, decoding]
