"""Fills the reference page from docstrings while MkDocs builds the manual."""

import importlib.util
import inspect
from collections.abc import Iterator
from typing import Any

import tilewright as tw
from tilewright.language.atomics import AtomicTiles
from tilewright.language.views import Tiles
from tilewright.launch.external import ExternalKernel
from tilewright.launch.forms import Check, Compiled

MODULES = ["", ".coop", ".types", ".random", ".array_api", ".ops", ".torch", ".unsafe"]
RETURNED = [Tiles, AtomicTiles, Compiled, Check, ExternalKernel]  # public functions give these, which have no tw. name
INTERNAL = {
    f"tw.DType.{key}" for key in ("bits", "count", "fields", "has_atomic", "is_real", "kind", "limits", "parts")
}
CONSTRUCTED = (tw.Stream, tw.Event)


def signature(item: Any) -> str:
    """Without annotations, which say less than the docstrings do."""
    if not inspect.isfunction(item) and not any(item is kind for kind in CONSTRUCTED):
        return ""
    given = inspect.signature(item)
    bare = [p.replace(annotation=p.empty) for p in given.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def members(name: str, kind: type) -> Iterator[tuple[str, Any]]:
    """Its own, and those of its bases that are not public themselves."""
    public = [getattr(tw, each) for each in tw.__all__]
    owners = [base for base in kind.__mro__ if base is kind or not any(base is each for each in public)]
    inherited = {key for base in kind.__mro__ if base not in owners for key in dir(base)}
    for key in sorted({key for base in owners if base.__module__.startswith("tilewright") for key in vars(base)}):
        if not key.startswith("_") and (key in vars(kind) or key not in inherited) and f"{name}.{key}" not in INTERNAL:
            yield f"{name}.{key}", getattr(kind, key)
    yield from ((f"{name}.{key}", None) for key in getattr(kind, "__dataclass_fields__", ()))


def public_items() -> Iterator[tuple[str, Any]]:
    """Each module, followed by what it exports."""
    for suffix in MODULES:
        if suffix == ".torch" and not importlib.util.find_spec("torch"):
            continue
        module = importlib.import_module(f"tilewright{suffix}")
        yield f"tw{suffix}", module
        named = [(f"tw{suffix}.{name}", getattr(module, name)) for name in sorted(module.__all__, key=str.lower)]
        for name, item in [*named, *((kind.__name__, kind) for kind in RETURNED if not suffix)]:
            if not inspect.ismodule(item):
                yield name, item
                yield from members(name, item) if inspect.isclass(item) else ()


def entry(name: str, item: Any) -> str:
    text = "An element type." if isinstance(item, tw.DType) else inspect.getdoc(item) or ""
    if inspect.ismodule(item) or inspect.isclass(item):
        return f"{'##' if inspect.ismodule(item) else '###'} `{name}{signature(item)}`\n\n{text}"
    is_field = not callable(item) and not isinstance(item, property)
    return f"#### `{name}{signature(item)}`\n\n{'' if is_field else text}"


def on_page_markdown(markdown: str, **context: Any) -> str:
    if "<!-- reference -->" not in markdown:
        return markdown
    return markdown.replace("<!-- reference -->", "\n\n".join(entry(*item) for item in public_items()))
