"""A checkpoint as people really save it gives the result of a clean one."""

import json

import numpy as np
import pytest
from language_model.saved import HEAD, INDEX, OMITTED, QUERIES, TABLE, Saved, logits, run
from llm.checkpoint import Checkpoint

pytestmark = pytest.mark.usefixtures("cpu")


def mixed_types(saved):
    types = (np.float16, saved.weights[HEAD].dtype, np.float32, np.float64)
    saved.weights.update({name: w.astype(types[i % 4]) for i, (name, w) in enumerate(saved.weights.items())})


def a_weight_in_two_shards(saved):
    saved.shard()
    for shard in saved.shards.values():
        shard[QUERIES] = saved.weights[QUERIES]


def named_in_the_config(saved):
    saved.shards = {"final.safetensors": saved.weights}
    saved.configure(transformers_weights="final.safetensors")


def edited_on_windows(encoding):
    def edit(saved):
        saved.shard()
        for file, value in saved.files.items():
            saved.files[file] = json.dumps(value, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)

    return edit


FORMS = {
    "compiled": lambda saved: saved.rename(lambda name: f"_orig_mod.{name}"),
    "distributed and compiled": lambda saved: saved.rename(lambda name: f"module._orig_mod.{name}"),
    "wrapped layers": lambda saved: saved.rename(lambda name: name.replace(".0.", ".0._checkpoint_wrapped_module.")),
    "inside another model": lambda saved: saved.rename(lambda name: f"base_model.model.{name}"),
    "no prefix": lambda saved: saved.rename(lambda name: name.removeprefix("model.")),
    "old frequencies": lambda saved: saved.weights.update({"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4)}),
    "shards": Saved.shard,
    "a weight in two shards": a_weight_in_two_shards,
    "a stale index": lambda saved: saved.files.update({INDEX: {"weight_map": {HEAD: "gone.safetensors"}}}),
    "a stale shard": lambda saved: saved.shards.update({"0.safetensors": {HEAD: saved.weights[TABLE]}}),
    "a file named in the config": named_in_the_config,
    "mixed types": mixed_types,
    "a byte order mark": edited_on_windows("utf-8-sig"),
    "UTF-16": edited_on_windows("utf-16"),
    "no model_type": lambda saved: saved.configure(model_type=OMITTED),
    "no architectures": lambda saved: saved.configure(architectures=OMITTED),
    "an old class name": lambda saved: saved.configure(architectures=["LLaMAForCausalLM"]),
    "a sharded class name": lambda saved: saved.configure(architectures=["FSDPLlamaForCausalLM"]),
    "no tokenizer_config.json": lambda saved: saved.files.pop("tokenizer_config.json"),
    "a window that is not reached": lambda saved: saved.configure(sliding_window=64),
    "types that the weights do not have": lambda saved: saved.configure(torch_dtype="float16", dtype="float32"),
    "sampling": lambda saved: saved.files.update({"generation_config.json": {"do_sample": True, "num_beams": 1}}),
    "nulls": lambda saved: saved.configure(
        head_dim=None, hidden_act=None, rms_norm_eps=None, rope_theta=None, rope_scaling=None, rope_parameters=None,
        tie_word_embeddings=None, attention_bias=None, layer_types=None, quantization_config=None, eos_token_id=None,
    ),
}  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_same_result_with_no_warning(tmp_path, capsys, form):
    clean, other = Saved(tmp_path / "clean"), Saved(tmp_path / "other")
    FORMS[form](other)
    clean, other = clean.write(), other.write()
    np.testing.assert_array_equal(logits(other, [5, 9, 200]), logits(clean, [5, 9, 200]))
    run(clean)
    expected = capsys.readouterr().out
    run(other)
    printed = capsys.readouterr()
    assert printed.out == expected and "warning" not in printed.err


@pytest.mark.parametrize("stored", [[TABLE], [HEAD], [TABLE, HEAD]], ids=["embedding", "head", "both"])
def test_tied_weights_are_held_once(tmp_path, stored):
    untied, tied = Saved(tmp_path / "untied"), Saved(tmp_path / "tied")
    untied.weights[HEAD] = untied.weights[TABLE]
    del tied.weights[TABLE], tied.weights[HEAD]
    tied.weights.update(dict.fromkeys(stored, untied.weights[TABLE]))
    tied.configure(tie_word_embeddings=True)
    folder = tied.write()
    assert Checkpoint(folder).config.tied
    np.testing.assert_array_equal(logits(folder, [5, 9]), logits(untied.write(), [5, 9]))


def test_what_has_no_effect_is_named(tmp_path, capsys):
    saved = Saved(tmp_path)
    saved.weights[QUERIES.replace("weight", "bias")] = np.ones(32)
    saved.files["generation_config.json"] = {"repetition_penalty": 1.1}
    run(saved.write())
    warnings = capsys.readouterr().err
    assert "`repetition_penalty` in generation_config.json is not applied" in warnings
    assert "no place for the weight model.layers.0.self_attn.q_proj.bias\n" in warnings
