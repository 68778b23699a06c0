"""Text to tokens and back, under tokenizers 0.x and 1.x."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

from .files import Fields, Files, ModelError

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    def __init__(self, files: Files) -> None:
        import tokenizers

        saved, settings = files.fields("tokenizer.json"), files.fields("tokenizer_config.json", optional=True)
        listed, named = _listed_tokens(settings), _named_tokens(settings)
        # These are left over from training, and would cut, pad or scramble the prompt.
        model = saved.part("model").given | {"dropout": None}
        description = saved.given | {"truncation": None, "padding": None, "model": model}
        self._files, self._version = files, tokenizers.__version__
        with self._blaming_the_file():
            loaded = tokenizers.Tokenizer.from_str(json.dumps(description))
            known = {token["content"] for token in [*(description.get("added_tokens") or []), *listed]}
            loaded.add_tokens([tokenizers.AddedToken(**token) for token in listed])
            loaded.add_special_tokens([token for token in named if token not in known])
            self._loaded = loaded.compile() if hasattr(loaded, "compile") else loaded  # 1.x has this step

    def encode(self, text: str, *, as_it_is: bool = False) -> list[int]:
        """The tokenizer may put a start token first, unless it must take the text `as_it_is`."""
        if any("\ud800" <= character <= "\udfff" for character in text):  # how Python keeps an argument's stray bytes
            raise ModelError("the prompt is not valid text in this locale's encoding")
        with self._blaming_the_file():
            return list(self._loaded.encode(text, add_special_tokens=not as_it_is).ids)

    def decode(self, tokens: list[int]) -> str:
        with self._blaming_the_file():
            return self._loaded.decode(tokens)

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text as the tokens arrive, without special tokens."""
        # A token's text depends on the one before it, and a character may take several tokens.
        shown, waiting, text = [], [], ""
        for token in tokens:
            waiting.append(token)
            before, whole = self.decode(shown), self.decode(shown + waiting)
            # A stray byte can spoil the bytes before it, which have been shown already.
            text = whole[len(before) :] if whole.startswith(before) else self.decode(waiting)
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                shown, waiting, text = waiting, [], ""
        yield text

    @contextlib.contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException as cause:  # a panic in Rust is no Exception, and its class cannot be imported
            raise self._files.damaged("tokenizer.json", f"tokenizers {self._version} says: {cause}") from None


def _listed_tokens(settings: Fields) -> list[dict[str, Any]]:
    """The added tokens by their ids. Some published models list more here than in tokenizer.json."""
    table = settings.part("added_tokens_decoder")
    if not all(key.isdecimal() for key in table.given):
        raise settings.wrong("added_tokens_decoder", "an object whose keys are token ids")
    tokens = []
    for key in sorted(table.given, key=int):
        token = table.part(key)
        flags = {flag: value for flag in _FLAGS if (value := token.get(flag, bool)) is not None}
        tokens.append({"content": token.get("content", str, ""), **flags})
    return tokens


def tokens_by_role(files: Files) -> dict[str, str]:
    """`bos_token` and its like, as a chat template knows them."""
    given = files.fields("tokenizer_config.json", optional=True).given
    if "added_tokens_decoder" not in given:  # an older layout
        given = given | files.fields("special_tokens_map.json", optional=True).given
    if isinstance(extra := given.get("extra_special_tokens"), dict):
        given = given | extra
    return {role: text for role, token in given.items() if role.endswith("_token") and (text := _text_of(token))}


def _text_of(token: Any) -> str | None:
    """A token is saved as a string, or as an object."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _named_tokens(settings: Fields) -> list[str]:
    named = [settings.given.get(f"{role}_token") for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    extra = settings.given.get("extra_special_tokens") or settings.get("additional_special_tokens", list)
    named += extra.values() if isinstance(extra, dict) else extra if isinstance(extra, list) else []
    return [text for text in map(_text_of, named) if text is not None]
