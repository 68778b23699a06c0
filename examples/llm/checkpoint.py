"""A saved model: its configuration, weights and settings for generation."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from .config import Config
from .files import Fields, Files, ModelError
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

    @functools.cached_property
    def config(self) -> Config:
        """As declared, but not tied if the weights say otherwise."""
        return dataclasses.replace(self.declared, tied=self.declared.tied and self._weights.tie())

    def reader(self) -> Reader:
        return self._weights.read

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
                yield f"`{key}` in {self._generation.file} is not applied: the likeliest token is always chosen"
        if unused := self._weights.unused():
            more = f" and {len(unused) - 1} more" if unused[1:] else ""
            yield f"config.json has no place for the weight {unused[0]}{more}"

    @functools.cached_property
    def _weights(self) -> Weights:
        return Weights(self, self._fields.get("transformers_weights", str))

    @functools.cached_property
    def _generation(self) -> Fields:
        return self.fields("generation_config.json") if self.find("generation_config.json") else self._fields
