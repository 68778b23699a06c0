"""A model's own chat template, rendered as `transformers` renders it."""

from __future__ import annotations

import json
from datetime import datetime
from typing import Any, NoReturn

from .files import Files, ModelError
from .tokenizer import tokens_by_role


class ChatTemplate:
    def __init__(self, files: Files) -> None:
        self._environment, self._tokens = _environment(), tokens_by_role(files)
        self._file, self._source = _find(files)

    def render(self, prompt: str) -> str:
        """The user's turn, and the start of the model's. It has its special tokens, so a tokenizer must add none."""
        messages = [{"role": "user", "content": prompt}]
        try:
            template = self._environment.from_string(self._source)
            return template.render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True, **self._tokens
            )
        except Exception as cause:  # a template is a program, and may fail in any way
            raise ModelError(f"the chat template in {self._file} failed: {cause}") from None


def _find(files: Files) -> tuple[str, str]:
    """The file that has the template, and the template."""
    if path := files.find(file := "chat_template.jinja"):
        try:
            return file, path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as cause:
            raise files.damaged(file, cause) from None
    for file in ("tokenizer_config.json", "chat_template.json"):
        fields = files.fields(file, optional=True)
        if (given := fields.given.get("chat_template")) is None:
            continue
        if isinstance(given, list) and all(isinstance(each, dict) for each in given):
            given = {str(each.get("name")): each.get("template") for each in given}
        if isinstance(given, dict):
            if "default" not in given:
                raise ModelError(f"no chat template in {file} is named `default`; it has {list(given)}")
            given = given["default"]
        if not isinstance(given, str):
            raise fields.wrong("chat_template", "a string or a list of named templates")
        return file, given
    raise ModelError(
        f"{files.name} has no chat template; run it without --chat, or take a model that was tuned to chat"
    )


def _environment() -> Any:
    """Templates come from strangers, so they run in Jinja's sandbox."""
    import jinja2.ext
    import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        """`{% generation %}` marks the model's turns for training, and changes no text."""

        tags = {"generation"}

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def refuse(reason: str) -> NoReturn:
        raise jinja2.TemplateError(reason)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
    # Jinja's own sorts the keys, and escapes for HTML.
    environment.filters["tojson"] = lambda x, ensure_ascii=False, **options: json.dumps(
        x, ensure_ascii=ensure_ascii, **options
    )
    return environment
