"""Batches, chat templates and sampling, from the command line."""

from datetime import date

import pytest
from language_model.saved import Saved, run
from llm.__main__ import parse
from llm.chat import ChatTemplate
from llm.files import Files, ModelError

PROMPTS = "the cat", "é", "at the cat at"


def printed(capsys, folder, *arguments):
    run(folder, "--dtype", "float32", *arguments)
    return capsys.readouterr()


def test_a_batch_prints_what_its_prompts_do_alone_though_they_end_apart(real_device, tmp_path, capsys):
    saved = Saved(tmp_path)
    saved.configure(eos_token_id=list(range(0, 272, 3)))
    alone = [printed(capsys, saved.write(), prompt) for prompt in PROMPTS]
    counts = [int(each.err.partition(" tokens on")[0].split()[-1]) for each in alone]
    together = printed(capsys, saved.write(), *PROMPTS)
    assert len(set(counts)) > 1 and f"{sum(counts)} tokens on" in together.err
    assert together.out == "".join(each.out for each in alone)


def test_sampling_follows_the_seed_and_the_prompt(real_device, tmp_path, capsys):
    folder, (first, second, _) = Saved(tmp_path).write(), PROMPTS

    def text(*arguments):
        return printed(capsys, folder, *arguments).out

    greedy, drawn = text(first), text("--temperature", "2", first)
    assert len({greedy, drawn, text("--temperature", "2", "--seed", "-1", first)}) == 3
    batch = text("--temperature", "2", second, first, first).removeprefix(text("--temperature", "2", second))
    assert batch.startswith(drawn) and batch != 2 * drawn
    for flags in (["--temperature", "0"], ["--top-k", "1"], ["--temperature", "2", "--top-p", "0"]):
        assert text(*flags, first) == greedy


def test_each_step_draws_anew(real_device, tmp_path, capsys):
    saved = Saved(tmp_path)
    saved.weights["lm_head.weight"][:] = 0
    assert len(set(printed(capsys, saved.write(), "--temperature", "1", "--tokens", "8", "").out.strip())) > 2


@pytest.mark.parametrize("flag", ["--temperature=-1", "--temperature=nan", "--top-k=0", "--top-p=1.1", "--seed=0.5"])
def test_a_bad_flag_is_named(capsys, flag):
    with pytest.raises(SystemExit):
        parse([flag])
    assert flag.partition("=")[0] in capsys.readouterr().err.partition("error: ")[2]


def test_abbreviations_keep_their_meaning():
    assert [parse([flag, "3"]).tokens for flag in ("--t", "--to", "--tok")] == [3, 3, 3]
    assert parse([]).tokens == 16 and parse(["--tokens", "2", "--", "-x"]).prompts == ["-x"]


def rendered(folder, files):
    pytest.importorskip("jinja2")
    saved = Saved(folder)
    saved.files |= files
    return ChatTemplate(Files(saved.write())).render("hi")


def in_settings(template):
    return {"tokenizer_config.json": {"chat_template": template}}


def test_the_date_and_a_template_that_only_a_processor_saved(tmp_path):
    files = {"chat_template.json": {"chat_template": "{{ strftime_now('%Y') }} {{ messages[0].content }}"}}
    assert rendered(tmp_path, files) == f"{date.today().year} hi"
    assert rendered(tmp_path, files | in_settings("first")) == "first"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "has no chat template; run it without --chat"),
        (in_settings([{"name": "tool_use", "template": ""}]), r"named `default`; it has \['tool_use'\]"),
        (in_settings(5), "`chat_template` in tokenizer_config.json must be a string or a list"),
        (in_settings("{{ raise_exception('a system turn comes first') }}"), "failed: a system turn comes first"),
        (in_settings("{% for message in messages %}"), "in tokenizer_config.json failed: Unexpected end"),
        (in_settings("{{ messages[0].content + 1 }}"), "failed: can only concatenate"),
        (in_settings("{{ messages.__class__.__name__ }}"), "failed: access to attribute '__class__'"),
        ({"chat_template.jinja": b"\xff"}, "chat_template.jinja in .* is damaged"),
    ],
)
def test_a_template_that_is_missing_or_fails(tmp_path, files, cause):
    with pytest.raises(ModelError, match=cause):
        rendered(tmp_path, files)
