"""Runs a function when a module is imported, for libraries that we must adapt to but never import ourselves."""

from __future__ import annotations

import importlib.abc
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self.waiting:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self.waiting[name])
        return spec


class _Loader:
    def __init__(self, loader: Any, callbacks: list[Callable[[ModuleType], None]]) -> None:
        self._loader, self._callbacks = loader, callbacks

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in self._callbacks:
            _adapt(module, callback)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


_FINDER = _Finder()


def _adapt(module: ModuleType, callback: Callable[[ModuleType], None]) -> None:
    try:
        callback(module)
    except (AttributeError, ImportError) as error:  # which must not fail the user's own import
        warnings.warn(f"tilewright does not know this version of {module.__name__}: {error}", stacklevel=1)


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback(module)` now if the module has been imported, and otherwise once it has."""
    if module := sys.modules.get(name):
        _adapt(module, callback)
        return
    if not _FINDER.waiting:
        sys.meta_path.insert(0, _FINDER)
    _FINDER.waiting.setdefault(name, []).append(callback)
