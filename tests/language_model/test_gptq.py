"""A GPTQ checkpoint gives the result of the weights that it stands for, or an error that names the cause."""

import functools

import numpy as np
import pytest
from language_model.saved import Saved, logits, run
from llm.checkpoint import Checkpoint
from llm.files import ModelError
from llm.gptq_weights import Packed, unpack
from llm.matrices import Norm
from llm.model import Model
from llm.packed_matrices import Quantized

import tilewright as tw

PROMPT = [5, 99, 31, 260]
LAYER = "model.layers.0"
QUERIES, GATE = f"{LAYER}.self_attn.q_proj", f"{LAYER}.mlp.gate_proj"


def pack(fields, bits):
    count = 32 // bits
    return sum(fields[:, i::count].astype(np.uint32) << np.uint32(i * bits) for i in range(count)).view(np.int32)


def quantize(weight, bits=4, group_size=16, sym=True, desc_act=False, checkpoint_format="gptq", seed=0, **unused):
    """Rounds to the nearest level. Gives a module's tensors as GPTQModel saves them, and the weight that they mean."""
    weight, most = weight.astype(np.float32), 2**bits - 1
    g_idx = np.arange(weight.shape[1]) // (weight.shape[1] if group_size == -1 else group_size)
    g_idx = np.random.default_rng(seed).permutation(g_idx) if desc_act else g_idx
    groups = [weight[:, g_idx == group] for group in range(g_idx.max() + 1)]
    low, high = (np.stack([bound(group, axis=1, initial=0) for group in groups]) for bound in (np.min, np.max))
    scales = ((2 * np.maximum(high, -low) if sym else high - low) / most).astype(np.float16)
    zeros = np.full(scales.shape, 2 ** (bits - 1)) if sym else np.round(-low / scales).clip(0, most)
    codes = (np.round(weight / scales[g_idx].T) + zeros[g_idx].T).clip(0, most)
    qzeros = pack(zeros, bits) - pack(np.full(zeros.shape, checkpoint_format == "gptq"), bits)
    tensors = {
        "qweight": pack(codes, bits).T.copy(),
        "scales": scales,
        "qzeros": qzeros,
        "g_idx": g_idx.astype(np.int32),
    }
    return tensors, ((codes - zeros[g_idx].T) * scales[g_idx].T).astype(np.float32, order="C")


def quantized(folder, modules=None, family="Llama", **settings):
    """A checkpoint, and the folder of its twin in floats. `modules` gives some their own settings, or None."""
    saved, twin = Saved(folder / "packed", family), Saved(folder / "floats", family)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": True} | settings
    saved.configure(quantization_config=settings)
    saved.weights[f"{QUERIES}.weight"][1] **= 2  # with no negative weight, an asymmetric zero point is 0
    names = [name.removesuffix(".weight") for name in saved.weights if name.endswith("_proj.weight")]
    for module, own in ({name: {} for name in names} | (modules or {})).items():
        twin.weights[f"{module}.weight"] = saved.weights[f"{module}.weight"]
        if own is not None:
            tensors, twin.weights[f"{module}.weight"] = quantize(
                saved.weights.pop(f"{module}.weight"), **settings | own
            )
            saved.weights.update({f"{module}.{name}": tensor for name, tensor in tensors.items()})
    return saved, twin.write()


def generate(folder, dtype=tw.float32):
    """The tokens, and the logits that a step of decoding gives for the last."""
    checkpoint = Checkpoint(folder)
    model = Model(checkpoint.config, checkpoint.reader(), dtype, 8, load=checkpoint.loader(dtype))
    tokens = list(model.generate(PROMPT, 2))
    assert not list(checkpoint.ignored())
    return tokens, model.logits.numpy()


def require_same(saved, twin, dtype=tw.float32, tolerance=1e-4):
    tokens, found = generate(saved.write(), dtype)
    expected = logits(twin, PROMPT + tokens[:1])
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


ASYMMETRIC = {"sym": False, "meta": {"quantizer": ["optimum:1.24.0", "gptqmodel:2.2.0"]}}


def test_greedy_output_matches_transformers(real_device, tmp_path, transformers):
    torch = pytest.importorskip("torch")
    saved, twin = quantized(tmp_path, family="Qwen3", desc_act=True, **ASYMMETRIC)
    tokens, found = generate(saved.write())
    theirs = transformers.AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
    expected = theirs(torch.tensor([PROMPT + tokens[:1]])).logits[0].detach().numpy()
    assert tokens == expected[-2:].argmax(axis=1).tolist()
    np.testing.assert_allclose(found, expected[-1], atol=1e-4)


SETTINGS = {
    "gptq_v2": {"sym": False, "checkpoint_format": "gptq_v2"},
    "one group": {"group_size": -1, "desc_act": True},
    "8 bits and a short last group": {"bits": 8, "group_size": 32, **ASYMMETRIC},
    "some modules in floats": {"modules": {QUERIES: None, f"{LAYER}.mlp.up_proj": None}},
    "modules with settings of their own": {"modules": {QUERIES: {"desc_act": True}, GATE: {"bits": 8}}},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(real_device, tmp_path, name):
    require_same(*quantized(tmp_path, **SETTINGS[name]))


@pytest.mark.parametrize("dtype", [tw.bfloat16, tw.float16], ids=str)
@pytest.mark.parametrize("desc_act", [False, True])
def test_narrow_types(gpu, tmp_path, dtype, desc_act):
    require_same(*quantized(tmp_path, desc_act=desc_act, **ASYMMETRIC), dtype, 0.05)


@pytest.mark.parametrize(("bits", "dtype"), [(4, tw.bfloat16), (8, tw.float16)], ids=str)
def test_one_token_s_fused_products(device, bits, dtype):
    generator, packed = np.random.default_rng(0), []
    for weight in generator.normal(size=(2, 48, 640)) / 25:
        parts, _ = quantize(weight, bits, 256, sym=False, checkpoint_format="gptq_v2")
        packed.append(Packed(parts["qweight"], parts["scales"], parts["qzeros"], bits, 256, None))
    x, gain, residual = (tw.tensor(generator.normal(size=size), dtype) for size in ((1, 640), 640, (1, 48)))
    up, gate = map(Quantized.upload, packed)
    found = up.project(x, norm=Norm(gain, 1e-6), gate=gate) if bits == 4 else up.project(x, residual=residual)

    x, gain, residual = (each.numpy().astype(np.float64) for each in (x, gain, residual))
    h = x / np.sqrt((x * x).mean()) * gain if bits == 4 else x
    y, level = (h @ each.dense().T for each in packed)
    expected = y * level / (1 + np.exp(-level)) if bits == 4 else y + residual
    assert np.linalg.norm(found.numpy().astype(np.float64) - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("device", ["sm_89"], indirect=True)
def test_one_token_in_float32_fits_in_a_small_gpu(device):
    parts, weight = quantize(np.random.default_rng(0).normal(size=(32, 128)), 4, 128, checkpoint_format="gptq_v2")
    matrix, x = Quantized.upload(Packed(*list(parts.values())[:3], 4, 128, None)), tw.ones((1, 128))
    np.testing.assert_allclose(matrix.project(x, norm=Norm(x[0], 0.0)).numpy()[0], weight.sum(axis=1), atol=1e-4)


def drop(saved, ending):
    for name in [name for name in saved.weights if name.endswith(ending)]:
        del saved.weights[name]


def by_old_autogptq(saved):
    for name, scales in [(name, weight) for name, weight in saved.weights.items() if name.endswith(".scales")]:
        saved.weights[name.replace("scales", "bias")] = np.zeros_like(scales[0])
    drop(saved, ".g_idx")
    del saved.config["quantization_config"]
    saved.files["quantize_config.json"] = {"bits": 4, "group_size": 16, "model_file_base_name": None}
    saved.shards = {"gptq_model-4bit-16g.safetensors": saved.weights}


def the_format_in_the_other_file(saved):
    settings = saved.config["quantization_config"]
    saved.files["quantize_config.json"] = settings | {"format": settings.pop("checkpoint_format")}


FORMS = {
    "by old AutoGPTQ": ({}, by_old_autogptq),
    "shards": ({}, Saved.shard),
    "a quantised head, said to be tied": (
        {"modules": {"lm_head": {}}},
        lambda s: s.configure(tie_word_embeddings=True),
    ),
    "the format in the other file": (SETTINGS["gptq_v2"], the_format_in_the_other_file),
    "symmetric, with the wrong format": (
        {"checkpoint_format": "gptq_v2"},
        lambda saved: saved.config["quantization_config"].update(checkpoint_format="gptq"),
    ),
    "reordered": ({"desc_act": True, **ASYMMETRIC}, lambda saved: None),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_holds_the_same_weights(cpu, tmp_path, form):
    settings, change = FORMS[form]
    saved, twin = quantized(tmp_path, **settings)
    change(saved)
    checkpoint = Checkpoint(saved.write())
    assert not checkpoint.config.tied
    for name, weight in Saved(tmp_path).weights.items():
        np.testing.assert_array_equal(*(each.reader()(name, weight.shape) for each in (checkpoint, Checkpoint(twin))))
    assert not list(checkpoint.ignored())


def by_word(zeros):
    return pack(zeros, 4) - 0x1111_1111


def by_field(zeros):
    return pack((zeros - 1) % 16, 4)


def unmasked(zeros):
    fields = (zeros - 1).astype(np.uint32).reshape(len(zeros), -1, 8)
    return np.bitwise_or.reduce(fields << np.arange(0, 32, 4, dtype=np.uint32), axis=2).view(np.int32)


@pytest.mark.parametrize("column", [1, 7])
@pytest.mark.parametrize(
    ("tool", "store", "refusal"),
    [
        ("gptqmodel:7.7.0", by_word, None),
        ("gptqmodel:7.10.0.dev0", by_field, "in doubt with GPTQModel 7.10.0"),
        ("autogptq:0.7.1", unmasked, "makes AutoGPTQ overwrite its neighbours"),
    ],
)
def test_a_zero_point_of_0_as_each_tool_saves_it(tmp_path, tool, store, refusal, column):
    """The last field of a word has no neighbour to harm."""
    saved, _ = quantized(tmp_path, {QUERIES: {"checkpoint_format": "gptq_v2"}}, sym=False, meta={"quantizer": [tool]})
    zeros = unpack(saved.weights[f"{QUERIES}.qzeros"], 4).astype(int).clip(1)
    zeros[:, column] = 0
    saved.weights[f"{QUERIES}.qzeros"] = store(zeros)
    codes, scales = unpack(saved.weights[f"{QUERIES}.qweight"].T, 4), saved.weights[f"{QUERIES}.scales"]
    read = functools.partial(Checkpoint(saved.write()).reader(), f"{QUERIES}.weight", codes.shape)
    if refusal and column < 7:
        with pytest.raises(ModelError, match=refusal):
            read()
    else:
        np.testing.assert_array_equal(read(), (codes - zeros.repeat(16, axis=0).T) * scales.repeat(16, axis=0).T)


def setting(**fields):
    return lambda saved: saved.config["quantization_config"].update(fields)


def tensor(name, change):
    return lambda saved: saved.weights.update({f"{QUERIES}.{name}": change(saved.weights.get(f"{QUERIES}.{name}"))})


REFUSALS = {
    "the method awq": setting(quant_method="awq"),
    "the method bitsandbytes": setting(quant_method=None, load_in_4bit=True),
    "the format marlin": setting(is_marlin_format=True),
    "the format bitblas": setting(checkpoint_format="bitblas"),
    "both gptq and gptq_v2": setting(checkpoint_format="gptq", format="gptq_v2"),
    "GPTQ with 3 bits": setting(bits=3),
    "lacks `bits`": setting(bits=None),
    "`group_size` in": setting(group_size=0),
    "`pack_dtype` in": setting(pack_dtype="int16"),
    "has `adapter`": setting(adapter={"name": "lora"}),
    "makes AutoGPTQ overwrite its neighbours": setting(meta=None),
    "neither a `quantization_config`": lambda saved: saved.config.pop("quantization_config"),
    "lacks the weight model.layers.0.self_attn.q_proj.g_idx": lambda saved: drop(saved, ".g_idx"),
    "lacks the weight model.layers.0.self_attn.q_proj.qzeros": lambda saved: drop(saved, ".qzeros"),
    "has 2 bits for each weight": tensor("qweight", lambda words: words[:2]),
    "AWQ and Marlin are not read": tensor("qweight", lambda words: words.T.copy()),
    "qweight is stored as F32": tensor("qweight", lambda words: words.astype(np.float32)),
    "scales has the shape (1, 32)": tensor("scales", lambda scales: scales[:1]),
    "does not number groups of one size": tensor("g_idx", lambda groups: groups * 2),
    "a bias that is not zero": tensor("bias", lambda absent: np.ones(32, np.float16)),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_its_cause(cpu, tmp_path, cause):
    saved, _ = quantized(tmp_path, desc_act=True, **ASYMMETRIC)
    REFUSALS[cause](saved)
    with pytest.raises(SystemExit) as ended:
        run(saved.write())
    assert cause in str(ended.value)
