"""A tiny model with seeded weights, to be changed and then saved. It needs only the `llm` extra."""

import json

import ml_dtypes
import numpy as np
import pytest
from llm.__main__ import main
from llm.checkpoint import Checkpoint
from llm.model import Model

import tilewright as tw

PROMPT = "the cat<tool> é"
OMITTED = object()
TABLE, HEAD, QUERIES = "model.embed_tokens.weight", "lm_head.weight", "model.layers.0.self_attn.q_proj.weight"
INDEX = "model.safetensors.index.json"
TRUNCATION = {"truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}}
PADDING = {
    "padding": {
        "strategy": {"Fixed": 32}, "direction": "Left", "pad_to_multiple_of": None, "pad_id": 0, "pad_type_id": 0,
        "pad_token": "<unk>",
    }
}  # fmt: skip


def added(number, content, special=True):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": content, "special": special, **flags}


def _tokenizer(letters, merges, **parts):
    tokens = ["<unk>", "<s>", "</s>", *letters, *map("".join, merges)]
    model = {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}, "merges": merges}
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "version": "1.0", "normalizer": None, "pre_tokenizer": None, "model": model | parts.pop("model", {}),
        "added_tokens": [added(*pair) for pair in enumerate(tokens[:3])],
        "post_processor": {
            "type": "TemplateProcessing", "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        **parts,
    }  # fmt: skip


def byte_level_tokenizer():
    """Of the kind of Llama 3 and Qwen3, with 263 tokens."""
    letters = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return _tokenizer(letters, [["t", "h"], ["th", "e"], ["Ġ", "c"], ["a", "t"]], pre_tokenizer=level, decoder=level)


def sentence_piece_tokenizer():
    """Of the kind of Llama 2, which drops the first space and spells rare characters in bytes."""
    space = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return _tokenizer(
        [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁aceht"],
        [["▁", "t"], ["▁", "c"]],
        model={"byte_fallback": True, "unk_token": "<unk>"},
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        decoder={"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]},
    )


class Saved:
    """`files` holds what goes beside the weights: JSON values, or bytes."""

    def __init__(self, folder, family="Llama", heads=4, kv_heads=2, size=8, vocabulary=272):
        pytest.importorskip("tokenizers")
        self.save_file = pytest.importorskip("safetensors.numpy").save_file
        self.folder, width, inner = folder, 32, 48
        self.config = {
            "architectures": [f"{family}ForCausalLM"], "model_type": family.lower(), "num_hidden_layers": 1,
            "hidden_size": width, "intermediate_size": inner, "vocab_size": vocabulary, "head_dim": size,
            "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        }  # fmt: skip
        self.files = {"config.json": self.config, "tokenizer.json": byte_level_tokenizer()}
        self.files["tokenizer_config.json"] = {"tokenizer_class": "PreTrainedTokenizerFast"}
        layer = {
            "input_layernorm": (width,), "post_attention_layernorm": (width,), "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner), "self_attn.o_proj": (width, heads * size),
            "self_attn.q_proj": (heads * size, width), "self_attn.k_proj": (kv_heads * size, width),
            "self_attn.v_proj": (kv_heads * size, width),
        }  # fmt: skip
        if family == "Qwen3":
            layer |= {"self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
        shapes = {f"model.layers.0.{name}.weight": shape for name, shape in layer.items()}
        shapes |= {TABLE: (vocabulary, width), HEAD: (vocabulary, width), "model.norm.weight": (width,)}
        generator = np.random.default_rng(0)
        # Sixty-fourths up to 1.5 are exact in every type of weight.
        self.weights = {
            name: (generator.integers(-32, 33, shape) / 64 + (len(shape) == 1)).astype(ml_dtypes.bfloat16)
            for name, shape in shapes.items()
        }
        self.shards = {"model.safetensors": self.weights}

    def configure(self, **fields):
        self.config.update(fields)
        for key in [key for key, value in fields.items() if value is OMITTED]:
            del self.config[key]

    def rename(self, change):
        self.shards = {"model.safetensors": {change(name): weight for name, weight in self.weights.items()}}

    def shard(self):
        names = list(self.weights)
        self.shards = {f"{part}.safetensors": {name: self.weights[name] for name in names[part::2]} for part in (0, 1)}
        homes = {name: file for file, weights in self.shards.items() for name in weights}
        self.files[INDEX] = {"metadata": {}, "weight_map": homes}

    def write(self):
        self.folder.mkdir(exist_ok=True)
        for file, weights in self.shards.items():
            self.save_file(weights, str(self.folder / file), metadata={"format": "pt"})
        for file, content in self.files.items():
            (self.folder / file).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return str(self.folder)


def run(folder, *arguments):
    main(["--model", folder, "--tokens", "4", *(arguments or [PROMPT])])


def logits(folder, tokens):
    checkpoint = Checkpoint(folder)
    model = Model(checkpoint.config, checkpoint.reader(), tw.float32, len(tokens))
    model.prefill(tokens)
    return model.logits.numpy()
