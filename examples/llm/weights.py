"""Reads weights from safetensors files, by the names that `transformers` gives them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes  # noqa: F401 (NumPy must know bfloat16 before safetensors can give it)
import numpy as np

from .files import Files, ModelError

Reader = Callable[[str, tuple[int, ...]], np.ndarray]  # gives a weight by its name and expected shape
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_FLOATS = ("BF16", "F16", "F32", "F64")
# What compiling, distributed training and activation checkpointing leave in the names.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


class Weights:
    def __init__(self, files: Files, listing: str | None = None, base_name: str | None = None) -> None:
        """`listing` names the one file of weights, or their index. `base_name` may stand for "model" in theirs."""
        from safetensors import SafetensorError, safe_open

        self.files, self.used = files, set()
        self.copies: dict[str, list[tuple[Any, str]]] = {}  # for each name, the open files and the keys that hold it
        for file in _shards(files, listing, base_name):
            try:
                opened = safe_open(files.path(file), "numpy")
            except SafetensorError as cause:
                raise files.damaged(file, cause) from None
            for key in opened.keys():  # noqa: SIM118 (it is no dict)
                self.copies.setdefault(_usual_name(key), []).append((opened, key))
        if adapted := [name for name in self.copies if ".lora_" in name]:
            raise ModelError(f"{files.name} holds an adapter, such as {adapted[0]}; merge it into the model first")

    def __contains__(self, name: str) -> bool:
        return name in self.copies

    def tie(self) -> bool:
        """Lets the embedding and the head stand in for each other, unless both are stored and they differ."""
        if "lm_head.qweight" in self.copies:
            return False
        if TABLE in self.copies and HEAD in self.copies:
            return np.array_equal(self.load(TABLE), self.load(HEAD))
        if HEAD in self.copies:
            self.copies[TABLE] = self.copies.pop(HEAD)
        return True

    def read(self, name: str, shape: tuple[int, ...], types: tuple[str, ...] = _FLOATS) -> np.ndarray:
        if (weight := self.load(name, types)).shape != shape:
            raise ModelError(f"the weight {name} has the shape {weight.shape}, but config.json implies {shape}")
        return weight

    def unused(self) -> list[str]:
        """Old files also hold the rotary frequencies, which follow from config.json."""
        return sorted(name for name in self.copies.keys() - self.used if ".rotary_emb." not in name)

    def load(self, name: str, types: tuple[str, ...] = _FLOATS) -> np.ndarray:
        if name not in self.copies:
            hint = ", and config.json does not set `tie_word_embeddings`" if name == HEAD else ""
            raise ModelError(f"{self.files.name} lacks the weight {name}{hint}")
        self.used.add(name)
        for opened, key in self.copies[name]:
            if (dtype := opened.get_slice(key).get_dtype()) not in types:
                stored = f"float8 ({dtype})" if dtype.startswith("F8") else dtype
                raise ModelError(f"the weight {key} is stored as {stored}; the supported types are {', '.join(types)}")
        first, *others = (opened.get_tensor(key) for opened, key in self.copies[name])
        if not all(np.array_equal(first, other) for other in others):
            raise ModelError(f"{self.files.name} holds the weight {name} more than once, with different values")
        return first


def _shards(files: Files, listing: str | None, base_name: str | None) -> list[str]:
    # An index beside a single file is left over from an earlier save.
    names = [f"{base}.safetensors{ending}" for base in ("model", base_name) if base for ending in ("", ".index.json")]
    listing = listing or next((file for file in names if files.find(file)), None)
    if listing is None:
        raise ModelError(f"{files.missing(names[0])}; weights in other formats are not read")
    if not listing.endswith(".json"):
        return [listing]
    index = files.fields(listing)
    shards = index.get("weight_map", dict, {}).values()
    if not shards or not all(isinstance(shard, str) for shard in shards):
        raise index.wrong("weight_map", "an object that gives each weight's file")
    return sorted(set(shards))


def _usual_name(key: str) -> str:
    name = ".".join(part for part in key.split(".") if part not in _WRAPPERS)
    while name.startswith(("model.", "base_model.")):
        name = name.partition(".")[2]
    return name if name.startswith("lm_head.") else f"model.{name}"
