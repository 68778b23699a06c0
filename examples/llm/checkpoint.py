"""A saved model: its configuration, weights and settings for generation."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

import tilewright as tw

from .config import Config
from .files import Fields, Files, ModelError
from .gptq_settings import Quantization
from .gptq_weights import Packed
from .matrices import Dense, Loader, Matrix
from .packed_matrices import Quantized, Stack
from .weights import Reader, Weights

# With these, `transformers` may choose another token than the likeliest, even when it does not sample.
_NEUTRAL = {
    "repetition_penalty": 1, "no_repeat_ngram_size": 0, "num_beams": 1, "min_length": 0, "min_new_tokens": 0,
    "guidance_scale": 1, "bad_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": [], "sequence_bias": [],
    "forced_bos_token_id": None, "forced_eos_token_id": None, "exponential_decay_length_penalty": None,
    "stop_strings": [],
}  # fmt: skip


class Checkpoint(Files):
    """The weights are fetched only when they are needed, so that other mistakes show before a long download."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        if self.find("adapter_config.json"):
            raise ModelError(f"{name} holds an adapter (adapter_config.json); merge it, and save to another folder")
        self._fields = self.fields("config.json")
        self.declared = Config.parse(self._fields.given)
        self._quantization = Quantization.find(self, self._fields)

    @functools.cached_property
    def config(self) -> Config:
        """As declared, but not tied if the weights say otherwise."""
        return dataclasses.replace(self.declared, tied=self.declared.tied and self._weights.tie())

    def reader(self) -> Reader:
        """Gives quantised weights as floats."""
        return self._read

    def loader(self, dtype: tw.DType) -> Loader:
        """Keeps quantised weights packed."""
        return functools.partial(self._matrix, dtype)

    def end_tokens(self) -> set[int]:
        given = self._generation.given.get("eos_token_id")
        ends = given if isinstance(given, list) else [] if given is None else [given]
        if not all(type(end) is int for end in ends):
            raise self._generation.wrong("eos_token_id", "an integer or a list of them")
        return set(ends)

    def ignored(self) -> Iterator[str]:
        """Once the model is loaded, says what in the files has no effect."""
        for key, neutral in _NEUTRAL.items():
            if self._generation.given.get(key) not in (None, neutral):
                yield f"`{key}` in {self._generation.file} is not applied"
        if unused := self._weights.unused():
            more = f" and {len(unused) - 1} more" if unused[1:] else ""
            yield f"config.json has no place for the weight {unused[0]}{more}"

    def _read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        module = name.removesuffix(".weight")
        if self._is_quantized(module):
            return Packed.read(self._weights, self._quantization, module, *shape).dense()
        return self._weights.read(name, shape)

    def _matrix(self, dtype: tw.DType, parts: dict[str, int], depth: int) -> Matrix:
        if not any(map(self._is_quantized, parts)):
            return Dense.load(self._read, dtype, parts, depth)
        if all(map(self._is_quantized, parts)):
            packed = [Packed.read(self._weights, self._quantization, *part, depth) for part in parts.items()]
            if stacked := Packed.stack(packed):
                return Quantized.upload(stacked)
        return Stack([self._matrix(dtype, {name: outputs}, depth) for name, outputs in parts.items()])

    def _is_quantized(self, module: str) -> bool:
        return f"{module}.qweight" in self._weights

    @functools.cached_property
    def _weights(self) -> Weights:
        base_name = self._quantization.base_name if self._quantization else None
        return Weights(self, self._fields.get("transformers_weights", str), base_name)

    @functools.cached_property
    def _generation(self) -> Fields:
        return self.fields("generation_config.json") if self.find("generation_config.json") else self._fields
