"""Turns a launch's description into a Python function that makes it, through the public interface."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any

import torch

from tilewright.dtypes.element import NAMED
from tilewright.launch.generated import define, listed
from tilewright.launch.kernel import Kernel
from tilewright.launch.tuning import TunedKernel
from tilewright.launch.tuning_keys import stable_text
from tilewright.tensors import listings
from tilewright.tensors.foreign import partition
from tilewright.tracing import aliasing
from tilewright.tracing.references import resolve
from tilewright.tracing.stamps import StampedLaunch

_OPERANDS = ("written", "read", "integers", "floats")
_FIELDS = {"kernel", "using", "arguments", "apart", "gradients"}


@functools.cache
def launcher_for(text: str) -> Any:
    """Return a function of the operator's other arguments. It is generated, since it runs at every step of a model."""
    fields = json.loads(text)
    if "gradients" not in fields:
        return _generate(fields, "{kernel}({keywords})")
    binders = (_generate(each, "return {kernel}, dict({keywords})") for each in (fields, fields | {"apart": []}))
    return StampedLaunch(fields["gradients"], tensor_operands(fields), *binders)


def tensor_operands(fields: dict[str, Any]) -> dict[str, tuple[str, int]]:
    """For each tensor parameter that is given: "read" or "written", and its index among those operands."""
    names = {parameter.name for parameter in _kernel_of(fields)._definition.parameters if parameter.is_tensor}
    tensors = {name: _tensor_in(x) for name, x in fields["arguments"].items() if name in names and isinstance(x, dict)}
    return {name: (kind, x[kind]) for name, x in tensors.items() for kind in ("read", "written") if kind in x}


def count_read(value: Any) -> int:
    """How many of the operator's "read" tensors it takes to include all that a value refers to."""
    if isinstance(value, dict) and isinstance(value.get("read"), int):
        return int(value["read"]) + 1
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return max(map(count_read, parts), default=0)


def _kernel_of(fields: dict[str, Any]) -> Kernel | TunedKernel:
    if unknown := fields.keys() - _FIELDS:
        raise _too_new(min(unknown))
    kernel = resolve(fields["kernel"])
    if not isinstance(kernel, Kernel | TunedKernel):
        raise TypeError(f"this graph launches `{fields['kernel']}`, which is now a {type(kernel).__name__}")
    return kernel


def _generate(fields: dict[str, Any], last_line: str) -> Any:
    kernel = _kernel_of(fields)
    source = _Source(kernel)
    body = [source.test_of(views, fields["arguments"]) for views in fields.get("apart", ())]
    using = source.kernel_using(fields.get("using", {}))
    body.append(last_line.format(kernel=using, keywords=source.keywords(fields["arguments"])))
    lines = ["def make():", f"    def launch({listed(_OPERANDS)}):", *(f"        {line}" for line in body)]
    return define(kernel._definition.name, [*lines, "    return launch"], source.namespace)()


class _Source:
    """Writes expressions. A description may come from a file, so only its checked names and indices become code."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self.namespace: dict[str, Any] = {}
        self._shared: dict[str, str] = {}  # the variables that hold checked indices

    def kernel_using(self, options: dict[str, Any]) -> str:
        if not options:
            return self.constant(self.kernel)
        call = f"{self.constant(self.kernel)}.using({self.keywords(options)})"
        return call if any(map(_varies, options.values())) else self.constant(eval(call, self.namespace))

    def test_of(self, views: list[Any], arguments: dict[str, Any]) -> str:
        if not isinstance(views[0][2], dict):
            return f"{self.constant(aliasing.require_places_apart)}({self.expression(views)})"
        # The launch makes the test itself, unless it has been given a copy.
        is_copy = [
            f"{self.expression(_tensor_in(arguments[name]))}.data_ptr() != {self.expression(original)}.data_ptr()"
            for name, is_written, original in views
            if is_written
        ]
        return f"if {' or '.join(is_copy)}: {self.constant(aliasing.require_tensors_apart)}({self.expression(views)})"

    def keywords(self, values: dict[str, Any]) -> str:
        if not all(name.isidentifier() for name in values):
            raise ValueError(f"this graph's launch has arguments that are not names: {list(values)}")
        return listed(f"{name}={self.expression(value)}" for name, value in values.items())

    def constant(self, value: Any) -> str:
        name = f"constant{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def expression(self, value: Any) -> str:
        if isinstance(value, list):
            return f"({listed(map(self.expression, value))})"
        if not isinstance(value, dict):
            return self.constant(value)
        ((kind, content),) = value.items()
        if kind in _OPERANDS:
            return f"{kind}[{int(content)}]"
        match kind:
            case "bool":
                return f"bool({self.expression(content)})"
            case "partition":
                tensor, shape, splits, rows = map(self.expression, content if len(content) == 4 else [*content, None])
                return f"{self.constant(partition)}({tensor}, {shape}, splits={splits}, rows={rows})"
            case "distinct" | "segments":
                return self._shared_indices(kind, content)
            case "outputs":
                return f"dict({self.keywords(content)})"
            case "dtype":
                return self.constant(NAMED[content])
            case "torch":
                return self.constant(getattr(torch, content))
            case "value":
                call = f"{self.expression(content[0])}(*{self.expression(content[1:])})"
                return call if _varies(content) else self.constant(eval(call, self.namespace))
            case "grids":
                return f"{self.constant(self._grid_functions(content[0]))}({self.expression(content[1:])})"
            case "object":
                return self.constant(resolve(content))
        raise _too_new(kind)

    def _shared_indices(self, kind: str, content: list[Any]) -> str:
        """Check them where the launch first names them."""
        key = json.dumps([kind, content])
        if key in self._shared:
            return self._shared[key]
        name = self._shared[key] = f"indices{len(self._shared)}"
        return f"({name} := {self.constant(getattr(listings, kind))}(*{self.expression(content)}))"

    def _grid_functions(self, traced_configurations: str) -> Callable[..., Any]:
        configurations = self.kernel._configurations
        if stable_text(configurations) != traced_configurations:
            raise ValueError(f"the configurations of {self.kernel!r} have changed since this graph was exported")
        return functools.lru_cache(maxsize=1024)(functools.partial(_GridTable, configurations))


class _GridTable:
    """Gives a tuned kernel the grid that was traced for each of its configurations."""

    def __init__(self, configurations: list[Any], grids: tuple[Any, ...]) -> None:
        self._configurations, self._grids = configurations, grids

    def __call__(self, configuration: Any) -> Any:
        return self._grids[self._configurations.index(configuration)]

    def __repr__(self) -> str:
        return "traced grids"  # part of the key of a tuning result, which must hold no address or size


def _varies(value: Any) -> bool:
    """Whether a value refers to the operator's arguments."""
    if isinstance(value, dict):
        return any(kind in _OPERANDS or _varies(content) for kind, content in value.items())
    return isinstance(value, list) and any(map(_varies, value))


def _tensor_in(argument: dict[str, Any]) -> Any:
    return argument["partition"][0] if "partition" in argument else argument


def _too_new(word: str) -> ValueError:
    return ValueError(f"this graph describes a launch with {word!r}, which needs a newer version of tilewright")
