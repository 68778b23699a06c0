"""Generates what users call of a `differentiable` kernel: a quick test for autograd, and then the plain entry."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.frontend.constants import MISSING
from tilewright.launch.definition import Definition
from tilewright.launch.generated import define, listed
from tilewright.launch.options import Options
from tilewright.launch.signature import Parameter
from tilewright.tensors import pytorch
from tilewright.tensors.foreign import ForeignPartition
from tilewright.tensors.partitions import Partition
from tilewright.tensors.tensor import Tensor


def recording_entry(definition: Definition, options: Options, entry: Callable[..., None]) -> Callable[..., None]:
    if definition.make_recording_entry is None:
        namespace = {f"_tw_{kind.__name__}": kind for kind in (Tensor, Partition, ForeignPartition)}
        defaults = {f"_tw_default{i}": parameter.default for i, parameter in enumerate(definition.parameters)}
        functions = {"_tw_getattr": getattr, "_tw_record": _record, "_tw_is_grad_enabled": _is_grad_enabled}
        source = _source(definition.parameters)
        definition.make_recording_entry = define(definition.name, source, {**namespace, **defaults, **functions})
    return definition.make_recording_entry(definition, options, entry)


def _source(parameters: Sequence[Parameter]) -> list[str]:
    declared = [(f"{p.name}=_tw_default{i}", p.keyword_only) for i, p in enumerate(parameters)]
    positional = listed(text for text, keyword_only in declared if not keyword_only)
    keywords = listed(text for text, keyword_only in declared if keyword_only)
    values = listed(p.name for p in parameters)
    by_position = listed(p.name for p in parameters if not p.keyword_only)
    by_name = listed(f"{p.name}={p.name}" for p in parameters if p.keyword_only)
    may_require_grad = " or ".join(_may_require_grad(p) for p in parameters if p.is_tensor) or "False"
    return [
        "def make(_tw_definition, _tw_options, _tw_entry):",
        f"    def _tw_plain({values}): _tw_entry({by_position}{by_name})",
        f"    def launch({positional}*_tw_extra, {keywords}**_tw_unknown):",
        "        if _tw_extra or _tw_unknown:",
        f"            return _tw_entry({by_position}*_tw_extra, {by_name}**_tw_unknown)",
        f"        if ({may_require_grad}) and _tw_is_grad_enabled():",
        f"            return _tw_record(_tw_definition, _tw_options, _tw_plain, [{values}])",
        f"        _tw_entry({by_position}{by_name})",
        "    return launch",
    ]


def _may_require_grad(parameter: Parameter) -> str:
    """It is true of any unusual value, since an adapter may make a tensor of it."""
    x = parameter.name
    if parameter.kind != "out":
        return f"({x}.__class__ is not _tw_Tensor and {x} is not None and _tw_getattr({x}, 'requires_grad', True))"
    foreign = f"_tw_getattr({x}._array, 'requires_grad', False) if {x}.__class__ is _tw_ForeignPartition"
    return f"({foreign} else {x}.__class__ is not _tw_Partition and {x} is not None)"


def _is_grad_enabled() -> bool:
    return bool(pytorch.PLAIN_CLASSES) and sys.modules["torch"].is_grad_enabled()


def _record(definition: Definition, options: Options, plain: Callable[..., None], values: list[Any]) -> None:
    if id(MISSING) in map(id, values) or pytorch.TRACING.get() or pytorch.interceptor():
        return plain(*values)  # whose slow path serves all of these
    return _autograd().record(definition, options, plain, values)


@functools.cache
def _autograd() -> Any:
    from tilewright.launch import autograd  # only now, since it imports PyTorch

    return autograd
