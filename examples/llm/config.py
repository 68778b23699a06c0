"""What config.json says, with the defaults and precedence of `transformers`."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from .files import Fields, ModelError

_UNSUPPORTED = ("attention_bias", "mlp_bias", "use_sliding_window", "per_layer_config")
_LARGEST_HEAD = 256  # that `ops.attention` takes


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
    window: int | None = None  # the tokens after which attention would start to slide

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Config:
        """From the fields of a config.json."""
        fields = Fields("config.json", given)
        qwen = _family(fields) == "qwen3"
        _refuse_other_layers(fields)
        width, heads = fields.count("hidden_size", 4096), fields.count("num_attention_heads", 32)
        # For Qwen3, a null here is not the same as leaving it out.
        kv_heads = fields.count("num_key_value_heads", 32 if qwen and "num_key_value_heads" not in given else heads)
        if heads % kv_heads:
            raise ModelError(f"`num_key_value_heads` is {kv_heads}, which does not divide {heads} attention heads")
        size = fields.count("head_dim", 128 if qwen else width // heads)
        if size % 2 or not 0 < size <= _LARGEST_HEAD:
            raise ModelError(f"a `head_dim` of {size} is not supported, only an even one up to {_LARGEST_HEAD}")
        return cls(
            layers=fields.count("num_hidden_layers", 32),
            width=width,
            inner=fields.count("intermediate_size", 22016 if qwen else 11008),
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            vocabulary=fields.count("vocab_size", 151936 if qwen else 32000),
            eps=fields.number("rms_norm_eps", 1e-6),
            tied=fields.get("tie_word_embeddings", bool, False),
            normalises_heads=qwen,
            frequencies=tuple(_frequencies(fields, size, 32768 if qwen else 2048)),
            window=None if qwen else fields.count("sliding_window", 0) or None,
        )


def _family(fields: Fields) -> str:
    family = fields.get("model_type", str)
    for name in fields.get("architectures", list, []):
        # Sharded training renames the class, and a model may be saved without its head.
        known = re.fullmatch("(?:fsdp)?(llama|qwen3)(?:forcausallm|model)", str(name).lower())
        if not known:
            raise ModelError(f"the architecture {name} is not supported, only LlamaForCausalLM and Qwen3ForCausalLM")
        family = family or known[1]
        if family != known[1]:
            raise ModelError(f"config.json gives the architecture {name}, but the `model_type` {family}")
    if family not in ("llama", "qwen3"):
        raise fields.wrong("model_type", "llama or qwen3")
    return family


def _refuse_other_layers(fields: Fields) -> None:
    for feature in _UNSUPPORTED:
        if fields.given.get(feature):
            raise ModelError(f"a model with `{feature}` is not supported")
    if not fields.get("is_causal", bool, True):
        raise ModelError("a model whose `is_causal` is false is not supported")
    if (activation := fields.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise ModelError(f"the activation {activation} is not supported, only silu")
    for kind in fields.get("layer_types", list, []):
        if kind != "full_attention":
            raise ModelError(f"`layer_types` with {kind} is not supported, only full_attention")


def _frequencies(fields: Fields, size: int, usual_positions: int) -> np.ndarray:
    rope = fields.part("rope_scaling" if fields.given.get("rope_scaling") else "rope_parameters")
    if any(isinstance(value, dict) for value in rope.given.values()):
        raise ModelError(f"{rope.file} has settings for each type of layer, which are not supported")
    if rope.number("partial_rotary_factor", fields.number("partial_rotary_factor", 1)) != 1:
        raise ModelError("a `partial_rotary_factor` other than 1 is not supported")
    plain = rope.number("rope_theta", fields.number("rope_theta", 1e4)) ** (-np.arange(0, size, 2) / size)
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    if kind == "default":
        return plain
    if kind == "linear":
        return plain / rope.number("factor")
    if kind != "llama3":
        raise ModelError(f"rotary positions of the kind {kind} are not supported")
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise rope.wrong("high_freq_factor", "at least `low_freq_factor`")
    positions = fields.number("max_position_embeddings", usual_positions)
    for source in (rope, fields):  # the later one wins
        positions = source.number("original_max_position_embeddings", positions)
    kept = np.interp(positions * plain / (2 * math.pi), (low, high), (0, 1))
    return plain * (kept + (1 - kept) / rope.number("factor"))
