"""The language model beside `transformers`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from language_model.saved import OMITTED, PADDING, PROMPT, TRUNCATION, Saved, added, logits, run
from llm.__main__ import DEFAULT_MODEL
from llm.checkpoint import Checkpoint, ModelError
from llm.model import Model

import tilewright as tw

torch = pytest.importorskip("torch")
LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip


def saved_model(transformers, folder, family, **fields):
    """Random weights, the gains included, in several files."""
    sizes = {"hidden_size": 96, "intermediate_size": 200, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(num_hidden_layers=2, vocab_size=300, **sizes, **fields)
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.copy_(torch.randn_like(weight).mul(0.1).add(weight.ndim == 1).bfloat16())
    model.save_pretrained(folder, max_shard_size="400KB")
    return model


@pytest.mark.parametrize(
    ("family", "fields", "dtype", "tolerance"),
    [
        ("Llama", {"rope_parameters": LLAMA3}, tw.float32, 1e-4),
        ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True}, tw.float32, 1e-4),
        ("Qwen3", {"head_dim": 128}, tw.bfloat16, 0.1),
    ],
    ids=["llama", "qwen3", "qwen3-bfloat16"],
)
def test_logits_with_random_weights(real_device, transformers, tmp_path, family, fields, dtype, tolerance):
    exact, checkpoint = saved_model(transformers, tmp_path, family, **fields), Checkpoint(str(tmp_path))
    model = Model(checkpoint.config, checkpoint.reader(), dtype, 70)
    for length in (62, 1):  # the first crosses into a second page, and leaves its keys behind for the second
        tokens = np.random.default_rng(length).integers(300, size=length).tolist()
        generated = list(model.generate(tokens, 4))
        for number, token in enumerate(generated):
            model.step.replay() if number else model.prefill(tokens)
            expected = exact(torch.tensor([tokens])).logits[0, -1].numpy()
            np.testing.assert_allclose(model.logits.numpy(), expected, rtol=0, atol=tolerance)
            assert token == model.logits.numpy().argmax()
            tokens.append(token)
    with pytest.raises(ValueError, match="from 1 to 66 tokens, not 67"):
        next(model.generate([0] * 67, 4))


def test_the_default_model_gives_the_same_tokens_without_pytorch(cpu, transformers):
    try:
        Checkpoint(DEFAULT_MODEL).path("model.safetensors")
    except ModelError:
        pytest.skip("needs the Hugging Face hub")
    prompt, root = "Once upon a time", Path(__file__).parent.parent
    program = (
        f"from examples.llm.__main__ import main; main([{prompt!r}, '--tokens=4']); assert 'torch' not in sys.modules"
    )
    path = f"import sys; sys.path.insert(0, {str(root / 'src')!r}); "
    ours = subprocess.run([sys.executable, "-c", path + program], cwd=root, capture_output=True, text=True, check=True)

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    exact = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    tokens = exact.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=4, do_sample=False)[0]
    assert ours.stdout == tokenizer.decode(tokens) + "\n"
    assert "loading" in ours.stderr and "4 tokens on cpu" in ours.stderr and "tokens a second" in ours.stderr


SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN3 = {"family": "Qwen3"}


@pytest.mark.parametrize(
    ("sizes", "fields"),
    [
        ({}, {"head_dim": OMITTED}),
        ({"kv_heads": 4}, {"num_key_value_heads": OMITTED}),
        ({"heads": 32, "size": 2}, {"num_attention_heads": OMITTED}),
        ({"vocabulary": 32000}, {"vocab_size": OMITTED}),
        (QWEN3 | {"size": 128}, {"head_dim": OMITTED}),
        (QWEN3 | {"heads": 64, "kv_heads": 32}, {"num_key_value_heads": OMITTED}),
        (QWEN3 | {"kv_heads": 4}, {"num_key_value_heads": None}),
        (QWEN3, {"sliding_window": 2, "max_window_layers": 0, "use_sliding_window": False}),
        (QWEN3, {"tie_word_embeddings": True}),  # with a head that differs
        ({}, {"tie_word_embeddings": True}),
        ({}, {"hidden_act": "swish", "rms_norm_eps": 0.1}),
        ({}, {"rope_theta": 50, "rope_scaling": None}),
        ({}, {"rope_theta": 50, "rope_parameters": {"rope_type": "default"}}),
        ({}, {"rope_theta": 50, "rope_parameters": {"rope_theta": 7}}),
        ({}, {"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ({}, {"rope_parameters": {"rope_theta": 7}, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ({}, {"rope_scaling": SCALING}),
        (QWEN3, {"rope_scaling": SCALING}),
        ({}, {"rope_scaling": SCALING, "max_position_embeddings": 100}),
        ({}, {"rope_scaling": LLAMA3, "original_max_position_embeddings": 16}),
    ],
)
def test_a_configuration_means_what_it_does_to_transformers(cpu, transformers, tmp_path, sizes, fields):
    saved, tokens = Saved(tmp_path, **sizes), list(range(3, 33))
    saved.configure(**fields)
    exact = transformers.AutoModelForCausalLM.from_pretrained(saved.write(), dtype=torch.float32)
    expected = exact(torch.tensor([tokens])).logits[0, -1].detach().numpy()
    np.testing.assert_allclose(logits(str(tmp_path), tokens), expected, rtol=0, atol=1e-4)


EVERY_TOKEN = list(range(272))


@pytest.mark.parametrize(
    "changes",
    [
        *({"tokenizer.json": leftover} for leftover in (TRUNCATION, PADDING, {"post_processor": None})),
        {"tokenizer_config.json": {"add_bos_token": False, "add_eos_token": True, "eos_token": "</s>"}},
        {"tokenizer_config.json": {"added_tokens_decoder": {"263": added(263, "<tool>", special=False)}}},
        {"tokenizer_config.json": {"additional_special_tokens": ["<tool>"], "pad_token": "<pad>"}},
        {"config.json": {"eos_token_id": EVERY_TOKEN}},
        {"config.json": {"eos_token_id": EVERY_TOKEN}, "generation_config.json": {}},
        {"config.json": {"eos_token_id": 2}, "generation_config.json": {"eos_token_id": EVERY_TOKEN}},
    ],
)
def test_the_text_starts_and_ends_as_with_transformers(cpu, transformers, tmp_path, capsys, changes):
    saved = Saved(tmp_path)
    for file, fields in changes.items():
        saved.files.setdefault(file, {}).update(fields)
    run(folder := saved.write())
    ours = capsys.readouterr()

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    exact = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    tokens = exact.generate(**prompt, max_new_tokens=4, do_sample=False)[0].tolist()
    count = len(tokens) - prompt.input_ids.shape[1]
    assert f"{count} tokens on cpu" in ours.err
    assert ours.out == tokenizer.decode(tokens if count == 4 else tokens[:-1], skip_special_tokens=True) + "\n"
