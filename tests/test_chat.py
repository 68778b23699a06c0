"""The language model's chats and batches beside `transformers`."""

import pytest
from language_model.saved import Saved, added, run
from llm.chat import ChatTemplate
from llm.files import Files
from llm.tokenizer import Tokenizer

torch = pytest.importorskip("torch")
TEMPLATE = """\
{{ bos_token }}
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% generation %}[{{ message["role"] | upper }}]{% endgeneration %}
 {{ {"text": message.content.strip(), "at": "<é>"} | tojson(indent=1) }}{{ eos_token }}{{ pad_token }}{{ tool_token }}
{% endfor %}
{% if tools is not none or documents is not none %}tools{% endif %}
{% if add_generation_prompt %}{{ state.turns }}:{% endif %}
"""
ROLES = {"bos_token": "<s>", "eos_token": "</s>"}
OBJECTS = {role: {"__type": "AddedToken", "content": text, "lstrip": False} for role, text in ROLES.items()}
NAMED = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": TEMPLATE}]


def chats(transformers, folder, prompt):
    tokenizer, turns = transformers.AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": prompt}]
    return tokenizer, tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("settings", "files"),
    [
        (ROLES | {"chat_template": TEMPLATE, "pad_token": None, "add_bos_token": True}, {}),
        (OBJECTS | {"chat_template": NAMED}, {}),
        (ROLES | {"chat_template": "older"}, {"chat_template.jinja": TEMPLATE.replace("\n", "\r\n").encode()}),
        (ROLES | {"chat_template": TEMPLATE, "extra_special_tokens": {"tool_token": "<unk>"}}, {}),
        ({"chat_template": TEMPLATE, "bos_token": "<unk>"}, {"special_tokens_map.json": ROLES}),
        (
            {"chat_template": TEMPLATE, "added_tokens_decoder": {"1": added(1, "<s>")}},
            {"special_tokens_map.json": ROLES},
        ),
    ],
)
def test_a_template_gives_the_same_tokens(transformers, tmp_path, settings, files):
    saved, prompt = Saved(tmp_path), " the {{ cat }} 猫\n"
    saved.files["tokenizer_config.json"] |= settings
    saved.files |= files
    ours = Files(saved.write())
    tokens = Tokenizer(ours).encode(ChatTemplate(ours).render(prompt), as_it_is=True)
    assert tokens == chats(transformers, tmp_path, prompt)[1]


def test_a_batch_of_chats_gets_the_same_replies(real_device, transformers, tmp_path, capsys):
    saved, prompts = Saved(tmp_path, "Qwen3"), ["the cat", "", "at" * 40]
    saved.files["tokenizer_config.json"] |= ROLES | {"chat_template": "{{ bos_token }}{{ messages[0].content }}:"}
    run(folder := saved.write(), "--chat", "--dtype", "float32", *prompts)
    ours, expected = capsys.readouterr().out, ""
    exact = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt in prompts:
        tokenizer, tokens = chats(transformers, folder, prompt)
        reply = exact.generate(torch.tensor([tokens]), max_new_tokens=4, do_sample=False)[0, len(tokens) :]
        expected += tokenizer.decode(reply, skip_special_tokens=True) + "\n"
    assert ours == expected
