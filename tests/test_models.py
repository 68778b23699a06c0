"""The language model beside `transformers`, and the training run beside plain PyTorch."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from llm.__main__ import DEFAULT_MODEL, main
from llm.checkpoint import Checkpoint, ModelError
from llm.model import Model

import tilewright as tw

torch = pytest.importorskip("torch")
LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip


@pytest.fixture
def transformers(monkeypatch):
    # It must not take examples/kernels.py for the package of that name.
    monkeypatch.delitem(sys.modules, "kernels", raising=False)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if Path(folder).name != "examples"])
    yield pytest.importorskip("transformers")
    gc.freeze()  # or each later collection walks all that it imported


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


def test_the_default_model_gives_the_same_sixteen_tokens_without_pytorch(cpu, transformers):
    try:
        Checkpoint(DEFAULT_MODEL).path("model.safetensors")
    except ModelError:
        pytest.skip("needs the Hugging Face hub")
    prompt, root = "Once upon a time", Path(__file__).parent.parent
    program = f"from examples.llm.__main__ import main; main([{prompt!r}]); assert 'torch' not in sys.modules"
    path = f"import sys; sys.path.insert(0, {str(root / 'src')!r}); "
    ours = subprocess.run([sys.executable, "-c", path + program], cwd=root, capture_output=True, text=True, check=True)

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    exact = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    tokens = exact.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=16, do_sample=False)[0]
    assert ours.stdout == tokenizer.decode(tokens) + "\n"
    assert "loading" in ours.stderr and "16 tokens on cpu" in ours.stderr and "tokens a second" in ours.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "architecture GPT2LMHeadModel is not supported"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ({"intermediate_size": 100}, r"gate_proj.weight has the shape \(200, 96\)"),
        ({"num_hidden_layers": 3}, "lacks the weight model.layers.2"),
        ("config.json", "cannot find config.json"),
        ("model.safetensors.index.json", "cannot find model.safetensors in"),
    ],
)
def test_a_model_that_cannot_run_is_told_why(cpu, transformers, tmp_path, change, message):
    saved_model(transformers, tmp_path, "Llama")
    if isinstance(change, str):
        (tmp_path / change).unlink()
    else:
        config = tmp_path / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        checkpoint = Checkpoint(str(tmp_path))
        Model(checkpoint.config, checkpoint.reader(), tw.float32, 8)


def test_the_command_names_a_missing_tokenizer(cpu, transformers, tmp_path):
    saved_model(transformers, tmp_path, "Llama")
    with pytest.raises(SystemExit, match="error: cannot find tokenizer.json"):
        main(["--model", str(tmp_path)])


def test_training_follows_pytorch(real_device):
    from train.transformer import OURS, PLAIN, losses

    ours, plain = (list(losses(operators, 12, real_device)) for operators in (OURS, PLAIN))
    np.testing.assert_allclose(ours, plain, rtol=0, atol=1e-3)
    assert ours[-1] < 0.8 * ours[0]
