"""Describes a launch as the operator's arguments: a JSON text, and the tensors and symbolic numbers that it refers to.

Exported programs store the text, so it is a format that we must keep reading. It is an object with:

    "kernel"     a reference (see `references`)
    "using"      the options of `using` by name, if there are any
    "arguments"  the call's arguments by name
    "apart"      lists of views that must not overlap, if there are any (see `aliasing`)
    "gradients"  only once a compiler has differentiated the launch: the names of the tensors that require grad as
                 "wrt", and as "saved" how many of the read tensors `vjp` gets. The last output is then a stamp.

Null, a bool, a number and a string stand for themselves, and a list for a tuple. Any other value has one key:

    {"written": i}, {"read": i}, {"integers": i}, {"floats": i}   one of those arguments of the operator
    {"bool": integer}
    {"partition": [tensor, shape, splits]}                        and then `rows`, if it has any
    {"distinct": [tensor, limit]}, {"segments": [tensor, padded]}
    {"outputs": {name: value}}                                    a tuned kernel's `splits` or `rows` by output
    {"dtype": name}, {"torch": name}                              our element type, or PyTorch's
    {"value": [dtype, part, ...]}                                 a call of an element type
    {"grids": [configurations as text, grid, ...]}                a tuned kernel's grid for each configuration
    {"object": reference}
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import torch

from tilewright import pickling
from tilewright.dtypes import NUMBERS, DType
from tilewright.dtypes.element import NAMED
from tilewright.launch.kernel import Kernel
from tilewright.launch.tuning import TunedKernel
from tilewright.launch.tuning_keys import stable_text
from tilewright.tracing.references import reference_to
from tilewright.tracing.stand_ins import TracedGrids, TracedIndices, TracedPartition, TracedValue
from tilewright.tracing.tracer import Tracer

_NUMBERS = {dtype.numpy: dtype for dtype in NUMBERS}


class Description:
    """One launch. `named_tensors` has each tensor argument, and whether the kernel may write it."""

    def __init__(
        self, tracer: Tracer, kernel: Kernel | TunedKernel, options: dict[str, Any], arguments: dict[str, Any]
    ) -> None:
        self.written: list[Any] = []
        self.read: list[Any] = []
        self.integers: list[Any] = []
        self.floats: list[Any] = []
        self.named_tensors: dict[str, tuple[Any, bool]] = {}
        self._tracer = tracer
        self._indices: dict[int, Any] = {}  # by the identity of their copy
        self._kernel, own_options = _as_declared(kernel)
        self._fields: dict[str, Any] = {"kernel": self._reference(self._kernel)}
        if options := own_options | options:
            self._fields["using"] = {name: self.encode(value) for name, value in options.items()}
        kinds = {parameter.name: parameter.kind for parameter in kernel._definition.parameters}
        self._fields["arguments"] = {name: self._argument(name, kinds.get(name), x) for name, x in arguments.items()}

    def keep_apart(self, views: list[Any]) -> None:
        self._fields.setdefault("apart", []).append(self.encode(views))

    def operands(self) -> tuple[Any, ...]:
        floats = self.floats or None  # PyTorch cannot save an empty list of scalars
        return json.dumps(self._fields), self.read, self.integers, floats, *self.written

    def _argument(self, name: str, kind: str | None, value: Any) -> Any:
        if kind is None and isinstance(value, dict):
            return {"outputs": {output: self.encode(each) for output, each in value.items()}}
        tensor = value.array if isinstance(value, TracedPartition) else value
        if not isinstance(tensor, torch.Tensor):
            return self.encode(value)
        is_written = kind in ("out", "atomic")
        if kind is not None:  # or else it is a tuned kernel's `splits` or `rows`, which are copied
            self.named_tensors[name] = tensor, is_written
        item = self._item("written" if is_written else "read", tensor)
        if tensor is value:
            return item
        listing = [value.splits] if value.rows is None else [value.splits, value.rows]
        return {"partition": [item, *map(self.encode, (value.shape, *listing))]}

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) in (tuple, list, torch.Size):
            return [self.encode(item) for item in value]
        if isinstance(value, torch.Tensor):
            return self._item("read", value)
        if isinstance(value, torch.SymInt):
            return self._item("integers", value)
        if isinstance(value, torch.SymFloat):
            return self._item("floats", value)
        if isinstance(value, torch.SymBool):
            return {"bool": self.encode(self._tracer.apply(torch.sym_ite, value, 1, 0))}
        if isinstance(value, DType) and NAMED.get(value.name) is value:
            return {"dtype": value.name}
        if isinstance(value, torch.dtype):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, np.generic) and value.dtype in _NUMBERS and value.dtype.kind != "c":
            return {"value": self.encode((_NUMBERS[value.dtype], value.item()))}
        if isinstance(value, TracedValue):
            return {"value": self.encode((value.dtype, *value.parts))}
        if isinstance(value, TracedIndices):  # outputs that share them name one operand, and so share one check
            if id(value.array) not in self._indices:
                self._indices[id(value.array)] = {value.function: self.encode((value.array, value.option))}
            return self._indices[id(value.array)]
        if isinstance(value, TracedGrids):
            return {"grids": self.encode((stable_text(self._kernel._configurations), *value.grids))}
        return {"object": self._reference(value)}

    def _item(self, operand: str, value: Any) -> dict[str, int]:
        items = getattr(self, operand)
        if not isinstance(value, torch.Tensor):
            for index, known in enumerate(items):
                if str(known) == str(value):  # `==` would guard on it
                    return {operand: index}
        items.append(value)
        return {operand: len(items) - 1}

    def _reference(self, value: Any) -> str:
        return reference_to(value, may_be_saved=self._tracer.may_be_saved)


def _as_declared(kernel: Kernel | TunedKernel) -> tuple[Any, dict[str, Any]]:
    """Undo `using`, if that gives a kernel with a name. Return the kernel, and the options to give it but its grid."""
    declared = pickling.named(kernel._definition.function)
    if isinstance(kernel, TunedKernel):
        named = (declared, *kernel._definition.function.__globals__.values())
        return next((x for x in named if type(x) is TunedKernel and x._kernels is kernel._kernels), kernel), {}
    declared = declared.kernel if isinstance(declared, TunedKernel) else declared
    if not isinstance(declared, Kernel) or declared._definition is not kernel._definition:
        return kernel, {}
    wanted, usual = ({"threads": each._options.threads, **each._options.hints._asdict()} for each in (kernel, declared))
    return declared, {name: value for name, value in wanted.items() if value != usual[name]}
