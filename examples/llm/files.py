"""Finds a model's files, and reads the fields of those in JSON."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

_KINDS = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}


class ModelError(Exception):
    """The model cannot be found, is damaged or is not supported."""


class Fields:
    """A JSON object whose values are checked as they are read. Null counts as omitted."""

    def __init__(self, file: str, given: dict[str, Any]) -> None:
        self.file, self.given = file, given

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        if (value := self.given.get(key)) is None:
            return default
        if not isinstance(value, kind):
            raise self.wrong(key, _KINDS[kind])
        return value

    def part(self, key: str) -> Fields:
        return Fields(f"`{key}` of {self.file}", self.get(key, dict, {}))

    def count(self, key: str, default: int) -> int:
        return self._positive(key, default, (int,), "a positive integer")

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._positive(key, default, (int, float), "a positive number"))

    def wrong(self, key: str, wanted: str) -> ModelError:
        return ModelError(f"`{key}` in {self.file} must be {wanted}, not {json.dumps(self.given.get(key)):.60}")

    def _positive(self, key: str, default: Any, types: tuple[type, ...], wanted: str) -> Any:
        if (value := self.given.get(key)) is None:
            if default is None:
                raise ModelError(f"{self.file} lacks `{key}`")
            return default
        if type(value) not in types or not 0 < value < 2**63:
            raise self.wrong(key, wanted)
        return value


class Files:
    """A folder, or a name on the Hugging Face hub."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, Path(os.path.expanduser(name))
        if self.folder.is_file():
            raise ModelError(f"{name} is a file; give the model's folder")

    def find(self, file: str) -> Path | None:
        if self.folder.is_dir():
            return path if (path := self.folder / file).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file))
        except errors.EntryNotFoundError:  # also what an unreachable hub gives, for a file that is not cached
            return None
        except (OSError, ValueError) as cause:
            raise ModelError(f"{self.name} is neither a folder nor a model that the hub will give: {cause}") from None

    def path(self, file: str) -> Path:
        if (found := self.find(file)) is None:
            raise self.missing(file)
        return found

    def fields(self, file: str, *, optional: bool = False) -> Fields:
        if (path := self.find(file) if optional else self.path(file)) is None:
            return Fields(file, {})
        try:
            given = json.loads(path.read_bytes())
        except ValueError as cause:
            raise self.damaged(file, cause) from None
        if not isinstance(given, dict):
            raise self.damaged(file, "it is not a JSON object")
        return Fields(file, given)

    def missing(self, file: str) -> ModelError:
        where = "" if self.folder.is_dir() else ", which is not a folder; the hub lacks it, or cannot be reached"
        return ModelError(f"cannot find {file} in {self.name}{where}")

    def damaged(self, file: str, cause: object) -> ModelError:
        with self.path(file).open("rb") as opened:
            start = opened.read(64)
        if start.startswith(b"version https://git-lfs"):
            return ModelError(f"{file} in {self.name} is only a Git LFS pointer; run `git lfs pull` there")
        return ModelError(f"{file} in {self.name} is damaged: {cause if start else 'it is empty'}")
