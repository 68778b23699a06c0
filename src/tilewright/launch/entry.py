"""Generates the function that users call, which looks up a plan. Each microsecond shows.

A plan's key has the `grid` option, and then what is quick to get of each parameter:

- a tensor of ours: its geometry, or a partition's cut
- a tensor of PyTorch's: its shape, its strides or True if it is contiguous, and then the rest of its description
- a constant, and a scalar that decides a check: its value

A call that keeps coming on PyTorch's tensors gets a *repeat*, which compares their descriptions in one call of C++.

A key's *family* leaves out the sizes and the scalars. Our names start with `_tw_`, to keep clear of the parameters'.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from tilewright.dtypes import DType
from tilewright.frontend.constants import constant_key
from tilewright.launch.generated import define, listed
from tilewright.launch.signature import Parameter
from tilewright.tensors import pytorch
from tilewright.tensors.foreign import ForeignPartition
from tilewright.tensors.partitions import Partition
from tilewright.tensors.tensor import Tensor

# What computing a key raises for an argument that is missing, unusual or wrong.
MISSES = (KeyError, AttributeError, RuntimeError, TypeError)
_STREAK = 8  # calls in a row with one plan. Making a repeat takes about as long as it saves in a few.


class Entries:
    """`make(plans, derived, slow, grid)` gives an entry function for one table of plans.

    A key that is not in `plans` goes to `derived`, and a call that is still without a plan to `slow`.
    """

    def __init__(self, name: str, parameters: Sequence[Parameter]) -> None:
        self._parameters = parameters
        self._namespace: dict[str, Any] = {
            "_tw_misses": MISSES,
            "_tw_plain": pytorch.PLAIN_CLASSES,
            "_tw_matcher": pytorch.matcher,
            "_tw_constant_key": constant_key,
            "_tw_own_keys": {int, str, DType, type(None)},
            **{f"_tw_{kind.__name__}": kind for kind in (int, float, bool, tuple, Tensor, Partition, ForeignPartition)},
        }
        for i, parameter in enumerate(parameters):
            self._namespace |= {f"_tw_default{i}": parameter.default, f"_tw_convert{i}": parameter.convert}
            self._namespace[f"_tw_decides{i}"] = False
        self.make: Callable[..., Any] = define(name, _source(parameters), self._namespace)
        self.key_of: Callable[..., tuple[Any, ...]] = self._namespace["key_of"]
        self.family_of: Callable[[Any], tuple[Any, ...]] = self._namespace["family_of"]

    def add_to_keys(self, scalars: Collection[str]) -> None:
        for i, parameter in enumerate(self._parameters):
            if parameter.name in scalars:
                self._namespace[f"_tw_decides{i}"] = True


def _source(parameters: Sequence[Parameter]) -> list[str]:
    declared = [(f"{parameter.name}=_tw_default{i}", parameter.keyword_only) for i, parameter in enumerate(parameters)]
    positional = listed(text for text, keyword_only in declared if not keyword_only)
    keywords = listed(text for text, keyword_only in declared if keyword_only)
    values = listed(parameter.name for parameter in parameters)
    pointers = listed(f"_tw_pointer{i}" for i, parameter in enumerate(parameters) if parameter.is_tensor)
    conversions = [
        f"if {_needs_conversion(parameter)}: {parameter.name} = _tw_convert{i}({parameter.name})"
        for i, parameter in enumerate(parameters)
        if parameter.scalar
    ]
    describing = [line for i, parameter in enumerate(parameters) for line in _describe(i, parameter)]
    key = f"(_tw_grid, {listed(_key_part(i, parameter) for i, parameter in enumerate(parameters))})"
    parts = [f"part{i}" for i in range(len(parameters))]
    family = [_family_part(part, p) for part, p in zip(parts, parameters, strict=True) if not p.scalar]
    outputs = [f"{p.name}.__class__ is _tw_ForeignPartition" for p in parameters if p.kind == "out"]
    tensors = [(i, f"{p.name}._array" if p.kind == "out" else p.name) for i, p in enumerate(parameters) if p.is_tensor]
    arrays = listed(array for _, array in tensors)
    unmatched = listed(
        [f"(_tw_pointer{i} := {array}.data_ptr()) & 15" for i, array in tensors]
        + [f"{p.name}.shape" for p in parameters if p.kind == "out"]
        + [_key_part(i, p) for i, p in enumerate(parameters) if not p.is_tensor]
    )
    is_repeat = " and ".join([*outputs, f"_tw_known[0]({arrays})", f"_tw_known[1] == ({unmatched})"])
    can_repeat = " and ".join([f"_tw_streak == {_STREAK}", *outputs, f"(_tw_matches := _tw_matcher({arrays}))"])
    return [
        "def make(_tw_plans, _tw_derived, _tw_slow, _tw_grid):",
        "    _tw_repeat = _tw_previous = _tw_streak = None",
        f"    def launch({positional}*_tw_extra, {keywords}**_tw_unknown):",
        "        nonlocal _tw_repeat, _tw_previous, _tw_streak",
        "        try:",
        *(f"            {line}" for line in conversions),
        f"            if (_tw_known := _tw_repeat) and {is_repeat}:",
        "                _tw_plan = _tw_known[2]",
        "            else:",
        *(f"                {line}" for line in describing),
        f"                _tw_key = {key}",
        "                _tw_plan = _tw_plans.get(_tw_key) or _tw_derived(_tw_key)",
        "                if _tw_plan is not _tw_previous or _tw_plan is None:",
        "                    _tw_repeat, _tw_previous, _tw_streak = None, _tw_plan, 0",
        "                else:",
        "                    _tw_streak += 1",
        f"                    if {can_repeat}: _tw_repeat = _tw_matches, ({unmatched}), _tw_plan",
        "        except _tw_misses:",
        "            _tw_plan = None",
        f"        if _tw_plan is None or _tw_extra or _tw_unknown or _tw_plan.run(_tw_plan, {values}{pointers}):",
        "            _tw_repeat = _tw_previous = None",
        f"            _tw_slow(_tw_grid, [{values}], _tw_extra, _tw_unknown)",
        "    return launch",
        f"def key_of(_tw_grid, {values}):",
        *(f"    {line}" for line in describing),
        f"    return {key}",
        "def family_of(key):",
        f"    grid, {listed(parts)} = key",
        f"    return (grid is None, {listed(family)})",
    ]


def _needs_conversion(parameter: Parameter) -> str:
    """The condition under which a scalar cannot be sent as it is."""
    x = parameter.name
    if parameter.kind == "typed":
        return "True"
    if parameter.kind == "int":
        return f"{x}.__class__ is not _tw_int or not {-(2**63)} <= {x} < {2**63}"
    return f"{x}.__class__ is not _tw_{parameter.kind}"


def _describe(i: int, parameter: Parameter) -> list[str]:
    """The statements that find a tensor's part of the key, and its pointer if it is PyTorch's."""
    x, part, pointer = parameter.name, f"_tw_part{i}", f"_tw_pointer{i}"

    def of_pytorch(tensor: str) -> str:
        sizes = f"_tw_plain[{tensor}.__class__] and {tensor}.shape, {tensor}.is_contiguous() or {tensor}.stride()"
        address = f"{tensor}.get_device(), ({pointer} := {tensor}.data_ptr()) & 15"
        return f"{sizes}, {tensor}.dtype, {address}, {tensor}.is_neg()"

    if parameter.kind == "out":
        return [
            f"if {x}.__class__ is _tw_Partition: {part} = {x}._cut; {pointer} = 0",
            f"elif {x}.__class__ is _tw_ForeignPartition:",
            f"    _tw_x = {x}._array; {part} = {of_pytorch('_tw_x')}, {x}.shape",
            f"elif {x} is None: {part} = {pointer} = None",
            "else: raise _tw_misses[0]",
        ]
    if parameter.is_tensor:
        return [
            f"if {x}.__class__ is _tw_Tensor: {part} = {x}._geometry; {pointer} = 0",
            f"elif {x} is None: {part} = {pointer} = None",
            f"else: {part} = {of_pytorch(x)}",
        ]
    return []


def _key_part(i: int, parameter: Parameter) -> str:
    x = parameter.name
    if parameter.scalar:
        return f"{x} if _tw_decides{i} else None"
    if parameter.is_tensor:
        return f"_tw_part{i}"
    other = f"({x},) if {x}.__class__ is _tw_bool else _tw_constant_key({x})"  # True must differ from 1
    return f"{x} if {x}.__class__ in _tw_own_keys else {other}"


def _family_part(part: str, parameter: Parameter) -> str:
    return f"{part}[2:] if {part}.__class__ is _tw_tuple else {part} and {part}.family" if parameter.is_tensor else part
