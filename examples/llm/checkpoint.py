"""Finds a model's files, and reads its configuration and weights."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

ARCHITECTURES = ("LlamaForCausalLM", "Qwen3ForCausalLM")
Reader = Callable[[str, tuple[int, ...]], np.ndarray]  # gives a weight by its name and expected shape


class ModelError(Exception):
    """The model cannot be found or is not supported."""


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    eps: float
    tied: bool
    normalises_heads: bool
    frequencies: tuple[float, ...]

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Config:
        """From the fields of a config.json."""
        architecture = (given.get("architectures") or [given.get("model_type")])[0]
        if architecture not in ARCHITECTURES:
            raise ModelError(f"the architecture {architecture} is not supported, only {' and '.join(ARCHITECTURES)}")
        for feature in ("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config"):
            if given.get(feature):
                raise ModelError(f"{architecture} with `{feature}` is not supported")
        if given.get("hidden_act", "silu") != "silu":
            raise ModelError(f"the activation {given['hidden_act']} is not supported, only silu")
        try:
            width, heads = given["hidden_size"], given["num_attention_heads"]
            size = given.get("head_dim") or width // heads
            return cls(
                given["num_hidden_layers"], width, given["intermediate_size"], heads,
                given.get("num_key_value_heads") or heads, size, given["vocab_size"], given.get("rms_norm_eps", 1e-6),
                given.get("tie_word_embeddings", False), architecture.startswith("Qwen3"), _frequencies(given, size),
            )  # fmt: skip
        except KeyError as missing:
            raise ModelError(f"config.json lacks {missing}") from None


def _frequencies(given: dict[str, Any], size: int) -> tuple[float, ...]:
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    plain = rope.get("rope_theta", given.get("rope_theta", 1e4)) ** (-np.arange(0, size, 2) / size)
    if kind == "default":
        return tuple(plain)
    if kind == "linear":
        return tuple(plain / rope["factor"])
    if kind != "llama3":
        raise ModelError(f"rotary positions of the kind {kind} are not supported")
    turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
    kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
    return tuple(plain * (kept + (1 - kept) / rope["factor"]))


class Checkpoint:
    """A folder, or a name on the Hugging Face hub."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.fields = self.read_json("config.json")
        self.config = Config.parse(self.fields)

    def find(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            return path if (path := Path(self.name, file)).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file))
        except errors.EntryNotFoundError:
            return None
        except (OSError, ValueError) as cause:
            raise ModelError(f"{self.name} is neither a folder nor a model that the hub will give: {cause}") from None

    def path(self, file: str) -> Path:
        if (found := self.find(file)) is None:
            raise ModelError(f"cannot find {file} in {self.name}")
        return found

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            return json.loads(self.path(file).read_text(encoding="utf-8"))
        except ValueError as cause:
            raise ModelError(f"{file} in {self.name} is damaged: {cause}") from None

    def end_tokens(self) -> set[int]:
        settings = self.read_json("generation_config.json") if self.find("generation_config.json") else {}
        ends = settings.get("eos_token_id", self.fields.get("eos_token_id"))
        return set(ends) if isinstance(ends, list) else {ends} - {None}

    def reader(self) -> Reader:
        from safetensors import SafetensorError, safe_open

        files, index = ["model.safetensors"], "model.safetensors.index.json"
        if not self.find(files[0]) and self.find(index):
            files = sorted(set(self.read_json(index)["weight_map"].values()))
        homes = {}
        for file in files:
            try:
                opened = safe_open(self.path(file), "numpy")
            except SafetensorError as cause:
                raise ModelError(f"{file} in {self.name} is damaged: {cause}") from None
            homes.update(dict.fromkeys(opened.keys(), opened))

        def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name not in homes:
                raise ModelError(f"{self.name} lacks the weight {name}")
            if (weight := homes[name].get_tensor(name)).shape != shape:
                raise ModelError(f"the weight {name} has the shape {weight.shape}, but config.json implies {shape}")
            return weight

        return read
