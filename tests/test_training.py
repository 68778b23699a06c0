"""`examples/train`: a swapped Llama gives the original's loss and gradients, or refuses."""

import copy
import importlib
import pickle
import sys
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
LENGTH = 12


@pytest.fixture
def train(transformers):
    modules = (importlib.import_module(f"examples.train.{name}") for name in ("training", "llama", "__main__"))
    return SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})


@pytest.fixture
def pair(train):
    """Makes a swapped model and its original."""

    def make(device="cpu", dtype=torch.float32, **changes):
        # With the usual small weights, attention is uniform and positions do not matter.
        shape = train.TINY | {"num_hidden_layers": 1, "initializer_range": 0.2} | changes
        original = train.random_llama(shape, dtype, device)
        for name, parameter in original.named_parameters():
            if "norm" in name or "bias" in name:
                torch.nn.init.uniform_(parameter, 0.5, 1.5)
        return train.swap_in(copy.deepcopy(original)), original

    return make


def tokens(length=LENGTH):
    return torch.randint(256, (2, length), generator=torch.Generator().manual_seed(length))


def mask_of(*lengths):
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()


def padded(length=LENGTH):
    mask = mask_of(length, 5)
    return {"input_ids": tokens(length), "attention_mask": mask, "labels": tokens(length).where(mask == 1, -100)}


def require_the_same(swapped, original, options, tolerance=1e-4, autocast=False):
    device = original.device
    options = {"input_ids": tokens(), "labels": tokens()} | options
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    results = []
    for model in (swapped, original):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = model.train()(**options).loss
        model.zero_grad()
        loss.backward()
        results.append([loss, *(parameter.grad for parameter in model.parameters())])
    for name, ours, theirs in zip(["loss", *dict(original.named_parameters())], *results, strict=True):
        assert ours.dtype == theirs.dtype and (ours - theirs).norm() <= tolerance * theirs.norm(), name


INPUTS = {
    "a batch": {},
    "one sequence": {"input_ids": tokens()[:1], "labels": tokens()[:1]},
    "ignored labels": {"labels": tokens().where(tokens() % 3 > 0, -100)},
    "padding": padded(),
    "a count of items": {"num_items_in_batch": torch.tensor(50)},
    "shifted labels": {"shift_labels": tokens().flip(0), "num_items_in_batch": 7},
    "positions for each row": {"position_ids": torch.arange(LENGTH) + torch.tensor([[3], [40]])},
    "positions with padding": padded() | {"position_ids": torch.arange(LENGTH) * mask_of(LENGTH, 5)},
}


@pytest.mark.parametrize("name", INPUTS)
def test_the_loss_and_gradients_are_the_original_s(real_device, pair, name):
    require_the_same(*pair(real_device), INPUTS[name])


def test_so_they_are_with_other_heads_biases_and_rotations(real_device, pair):
    rotation = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 512}
    changes = {"num_key_value_heads": 4, "head_dim": 32, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}
    require_the_same(*pair(real_device, rope_parameters=rotation, tie_word_embeddings=True, **changes), {})


def test_so_they_are_with_checkpointing(real_device, pair):
    swapped, original = pair(real_device)
    swapped.gradient_checkpointing_enable()
    calls = []
    swapped.model.layers[0].self_attn.register_forward_hook(lambda *unused: calls.append(1))
    require_the_same(swapped, original, padded())
    assert len(calls) == 2


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
def test_so_they_are_in_bfloat16(real_device, pair, autocast):
    models = pair(real_device, torch.float32 if autocast else torch.bfloat16)
    require_the_same(*models, {}, tolerance=0.1, autocast=autocast)


def test_one_graph_serves_every_length_and_still_refuses(real_device, pair):
    swapped, original = pair(real_device)
    backend = "inductor" if real_device == "cuda" else "aot_eager"
    compiled = torch.compile(swapped, fullgraph=True, dynamic=True, backend=backend)
    require_the_same(compiled, original, padded())
    with torch.compiler.set_stance("fail_on_recompile"):
        require_the_same(compiled, original, padded(19))
        with pytest.raises(ValueError, match="only on the right"):
            require_the_same(compiled, original, {name: x.flip(1) for name, x in padded().items()})
        holed = padded() | {"attention_mask": torch.tensor([[1, 0] + [1] * (LENGTH - 2)] * 2)}
        with pytest.raises(ValueError, match="only on the right"):
            require_the_same(compiled, original, holed | {"labels": torch.full((2, LENGTH), -100)})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"attention_mask": mask_of(LENGTH, 5).flip(1)}, "only on the right"),
        ({"attention_mask": mask_of(LENGTH, 5), "labels": tokens()}, "labels of padding must be -100"),
        ({"attention_mask": torch.ones(2, 1, LENGTH, LENGTH), "labels": tokens()}, r"shape \(batch, length\)"),
        ({"position_ids": torch.arange(LENGTH)[None] % 5}, "cannot be packed"),
        ({"use_cache": True}, "no KV cache"),
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "always causal"),
    ],
)
def test_what_would_differ_is_refused(cpu, pair, options, words):
    with pytest.raises(ValueError, match=words):
        pair()[0](tokens(), **options)


def test_the_inner_model_refuses_too_and_generates_only_without_a_cache(cpu, pair):
    (swapped, original), prompt = pair(), tokens()[:1]
    with pytest.raises(ValueError, match="only on the right"):
        swapped.model(tokens(), mask_of(LENGTH, 5).flip(1))
    with pytest.raises(ValueError, match="no KV cache"):
        swapped(prompt, past_key_values=original(prompt, use_cache=True).past_key_values)
    with pytest.raises(ValueError, match="no KV cache"):
        swapped.generate(prompt, max_new_tokens=2)
    assert torch.equal(*(model.generate(prompt, max_new_tokens=2, use_cache=False) for model in (swapped, original)))


def test_a_model_that_would_differ_is_refused(cpu, train, pair):
    for changes, words in ({"hidden_act": "gelu"}, "not gelu"), ({"attention_dropout": 0.1}, "no dropout"):
        with pytest.raises(ValueError, match=words):
            pair(**changes)
    swapped, original = pair()
    with pytest.raises(TypeError, match="not a LlamaModel"):
        train.swap_in(original.model)
    original.model.layers[0].mlp.forward = lambda x: x
    for model in (swapped, original):
        with pytest.raises(ValueError, match="replaced or wrapped already"):
            train.swap_in(model)


def operators_in(model):
    """Those that the loss's gradient passes through."""
    loss = model(tokens(), labels=tokens()).loss  # which keeps its graph alive
    nodes, names = [loss.grad_fn], set()
    for node in nodes:
        names.add(type(node).__name__.lower())
        nodes += [before for before, _ in node.next_functions if before and before not in nodes]
    return " ".join(names)


def test_only_that_model_changes_and_it_is_saved_as_a_llama(cpu, transformers, train, pair, tmp_path):
    _, original = pair()
    swapped = train.swap_in(type(original)(original.config))
    theirs = "rsqrt", "silu", "neg", "scaleddotproduct", "nllloss"
    in_original, in_swapped = operators_in(original), operators_in(pickle.loads(pickle.dumps(swapped)))
    assert [(name in in_original, name in in_swapped) for name in theirs] == [(True, False)] * 5
    assert original.config._attn_implementation == "sdpa"
    swapped.save_pretrained(tmp_path)
    require_the_same(swapped, transformers.AutoModelForCausalLM.from_pretrained(tmp_path), {})


def test_the_example_learns_and_notices_losses_that_part(real_device, train, monkeypatch, capsys):
    if torch.cuda.is_available() != (real_device == "cuda"):
        pytest.skip("the example takes the GPU if there is one")
    monkeypatch.setattr(sys, "argv", ["train", "--steps", "10"])
    train.main()
    ours = [float(line.split()[2]) for line in capsys.readouterr().out.splitlines()[1:-1]]
    assert len(ours) == 10 and ours[-1] < 0.9 * ours[0]
    monkeypatch.setattr(sys, "argv", ["train", "--steps", "1"])
    monkeypatch.setattr("examples.train.llama.causal_loss", lambda **given: 1.05 * train.causal_loss(**given))
    with pytest.raises(SystemExit, match="parted"):
        train.main()
