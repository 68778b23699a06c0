"""What cannot run ends with a message that names the cause."""

import sys

import ml_dtypes
import numpy as np
import pytest
from language_model.saved import HEAD, INDEX, OMITTED, QUERIES, Saved, byte_level_tokenizer, run

pytestmark = pytest.mark.usefixtures("cpu")
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
NO_START = {"post_processor": byte_level_tokenizer()["post_processor"] | {"special_tokens": {}}}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 1}


def refusal(folder, *arguments):
    with pytest.raises(SystemExit, match="^error: ") as stopped:
        run(str(folder), *arguments)
    return str(stopped.value)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "architecture GPT2LMHeadModel is not supported"),
        ({"architectures": "LlamaForCausalLM"}, "`architectures` in config.json must be a list"),
        ({"architectures": OMITTED, "model_type": "gemma"}, 'must be llama or qwen3, not "gemma"'),
        ({"model_type": "qwen3"}, "LlamaForCausalLM, but the `model_type` qwen3"),
        ({"attention_bias": True}, "`attention_bias`"),
        ({"mlp_bias": True}, "`mlp_bias`"),
        ({"quantization_config": {"quant_method": "fp8"}}, "`quantization_config`"),
        ({"use_sliding_window": True}, "`use_sliding_window`"),
        ({"sliding_window": 8}, "`sliding_window` of 8"),
        ({"layer_types": ["sliding_attention"]}, "sliding_attention"),
        ({"is_causal": False}, "`is_causal`"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn"),
        ({"rope_scaling": "linear"}, "`rope_scaling` in config.json must be an object"),
        ({"rope_scaling": {"type": "linear"}}, "`rope_scaling` of config.json lacks `factor`"),
        ({"rope_scaling": LLAMA3}, "`high_freq_factor`"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "each type of layer"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "`partial_rotary_factor`"),
        ({"partial_rotary_factor": 0.5}, "`partial_rotary_factor`"),
        ({"rope_theta": float("nan")}, "`rope_theta` in config.json must be a positive number, not NaN"),
        ({"rms_norm_eps": "1e-5"}, '`rms_norm_eps` in config.json must be a positive number, not "1e-5"'),
        ({"tie_word_embeddings": "false"}, "`tie_word_embeddings` in config.json must be true or false"),
        ({"num_attention_heads": 0}, "`num_attention_heads` in config.json must be a positive integer"),
        ({"num_hidden_layers": True}, "`num_hidden_layers`"),
        ({"num_key_value_heads": 3}, "does not divide 4"),
        ({"head_dim": 7}, "`head_dim` of 7"),
        ({"head_dim": 512}, "`head_dim` of 512"),
        ({"eos_token_id": ["</s>"]}, "`eos_token_id` in config.json"),
        ({"intermediate_size": 100}, "gate_proj.weight has the shape (48, 32), but config.json implies (100, 32)"),
        ({"vocab_size": 300}, "embed_tokens.weight has the shape (272, 32)"),
        ({"vocab_size": 200}, "but the model embeds only 200"),
        ({"num_hidden_layers": 2}, "lacks the weight model.layers.1."),
    ],
)
def test_a_configuration(tmp_path, fields, cause):
    saved = Saved(tmp_path)
    saved.configure(**fields)
    assert cause in refusal(saved.write())


@pytest.mark.parametrize(
    "file", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", INDEX, "1.safetensors"]
)
def test_a_damaged_file(tmp_path, file):
    saved = Saved(tmp_path)
    saved.shard()
    saved.files["generation_config.json"] = {"eos_token_id": 2}
    saved.write()
    whole = (tmp_path / file).read_bytes()
    causes = {b"": "damaged: it is empty", POINTER: "only a Git LFS pointer"}
    for content in (*causes, whole[:-1], whole[: len(whole) // 2], b"[1]", b"null", b"<html>", b"\xff" * 99):
        (tmp_path / file).write_bytes(content)
        assert f"{file} in {tmp_path} is {causes.get(content, 'damaged')}" in refusal(tmp_path)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", INDEX, "1.safetensors"])
def test_a_missing_file(tmp_path, file):
    saved = Saved(tmp_path)
    saved.shard()
    saved.write()
    (tmp_path / file).unlink()
    assert f"cannot find {file.removesuffix('.index.json')} in {tmp_path}" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        (INDEX, {"metadata": {}}, f"`weight_map` in {INDEX}"),
        (INDEX, {"weight_map": {}}, f"`weight_map` in {INDEX}"),
        (INDEX, {"weight_map": ["0.safetensors"]}, f"`weight_map` in {INDEX}"),
        (INDEX, {"weight_map": {HEAD: 0}}, f"`weight_map` in {INDEX}"),
        (INDEX, {"weight_map": {HEAD: "0.safetensors"}}, "lacks the weight"),
        ("tokenizer.json", {}, "tokenizer.json in"),
        ("tokenizer.json", {"model": "BPE"}, "`model` in tokenizer.json"),
        ("tokenizer.json", byte_level_tokenizer() | {"decoder": {"type": "Unheard"}}, "tokenizer.json in"),
        ("tokenizer.json", byte_level_tokenizer() | {"added_tokens": [1]}, "tokenizer.json in"),
        ("tokenizer.json", byte_level_tokenizer() | NO_START, "tokenizer.json in"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"first": {}}}, "`added_tokens_decoder`"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"0": "<unk>"}}, "`added_tokens_decoder`"),
        ("generation_config.json", {"eos_token_id": "2"}, "`eos_token_id` in generation_config.json"),
        ("adapter_config.json", {"peft_type": "LORA"}, "holds an adapter"),
    ],
)
def test_json_with_the_wrong_content(tmp_path, file, content, cause):
    saved = Saved(tmp_path)
    saved.shard()
    saved.files[file] = content
    assert cause in refusal(saved.write())


@pytest.mark.parametrize(
    ("name", "weight", "cause"),
    [
        (QUERIES, np.ones((32, 32), ml_dtypes.float8_e4m3fn), f"{QUERIES} is stored as float8"),
        (QUERIES, np.ones((32, 32), ml_dtypes.float8_e5m2), f"{QUERIES} is stored as float8"),
        (QUERIES, np.ones((32, 32), np.int8), f"{QUERIES} is stored as I8"),
        (QUERIES, np.ones((512, 1), np.uint8), f"{QUERIES} is stored as U8"),
        (QUERIES, np.ones(0, np.float32), f"{QUERIES} has the shape (0,)"),
        (QUERIES, np.full((32, 32), np.nan), "the logits are not finite"),
        (f"module.{QUERIES}", np.ones((32, 32)), "more than once, with different values"),
        (QUERIES.replace("weight", "lora_A.weight"), np.ones((2, 32)), "holds an adapter"),
        (HEAD, OMITTED, "lacks the weight lm_head.weight, and config.json does not set `tie_word_embeddings`"),
    ],
)
def test_a_weight(tmp_path, name, weight, cause):
    saved = Saved(tmp_path)
    saved.weights[name] = weight
    if weight is OMITTED:
        del saved.weights[name]
    assert cause in refusal(saved.write())


def test_a_type_that_overflows(tmp_path):
    saved = Saved(tmp_path)
    saved.weights[QUERIES] = saved.weights[QUERIES].astype(np.float32) * 1e5
    assert "float16 overflowed" in refusal(saved.write(), "--dtype", "float16")


@pytest.mark.parametrize(("prompt", "cause"), [("", "has no tokens"), ("caf\udce9", "is not valid text")])
def test_a_prompt(tmp_path, prompt, cause):
    saved = Saved(tmp_path)
    saved.files["tokenizer.json"]["post_processor"] = None
    assert f"the prompt {cause}" in refusal(saved.write(), prompt)


def test_a_file_in_place_of_the_folder(tmp_path):
    Saved(tmp_path).write()
    assert "is a file; give the model's folder" in refusal(tmp_path / "model.safetensors")


@pytest.mark.parametrize("flags", [("--tokens", "0"), ("--tokens", "9" * 30), ("--dtype", "int8")])
def test_a_flag(tmp_path, capsys, flags):
    with pytest.raises(SystemExit):
        run(str(tmp_path), *flags)
    assert flags[0] in capsys.readouterr().err.partition("error: ")[2]


def test_a_device(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "abacus")
    assert "abacus" in refusal(tmp_path)
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "cpu")


@pytest.mark.parametrize("module", ["tokenizers", "safetensors", "tqdm"])
def test_a_missing_extra(tmp_path, monkeypatch, module):
    folder = Saved(tmp_path).write()
    monkeypatch.setitem(sys.modules, module, None)
    assert f'{module} is missing; install the extra: pip install -e ".[llm]"' in refusal(folder)
