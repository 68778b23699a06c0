"""A kernel's function and parameters, with the compiled forms that all its `using` versions share."""

from __future__ import annotations

import functools
import inspect
from types import FunctionType
from typing import Any

from tilewright.frontend.constants import MISSING
from tilewright.launch import codegen
from tilewright.launch.call import Call
from tilewright.launch.forms import Form
from tilewright.launch.memo import remember
from tilewright.launch.options import Options
from tilewright.launch.signature import Parameter, adapted, table_of
from tilewright.lazy import cached_property
from tilewright.runtime.locks import new_lock
from tilewright.tensors import foreign
from tilewright.tensors.tensor import Tensor

_MAX_FORMS = 256


class Definition:
    """Its methods take a call's values as a list, with one for each parameter."""

    def __init__(self, function: FunctionType, parameters: list[Parameter]) -> None:
        self.function, self.name = function, function.__name__
        self.parameters = parameters
        self.lock = new_lock()
        self.deciding: frozenset[str] = frozenset()
        self.versions: dict[Options, Any] = {}
        self.entry_maker = functools.cache(functools.partial(codegen.entry_maker, self.name, self.parameters))
        self._forms: dict[Any, Form] = {}

    def form_for(self, call: Call) -> Form:
        with self.lock:
            form = self._forms.get(call.key)
            if form is None or not form.is_current():
                form = remember(self._forms, call.key, Form(self.function, call), _MAX_FORMS)
                self.deciding |= form.analysis.deciding_scalars
        call.keep_scalars(form.analysis.deciding_scalars)
        return form

    def refuse_call(self, problem: str) -> TypeError:
        listed = ", ".join(f"{parameter.name}: {parameter.shown}" for parameter in self.parameters)
        return TypeError(f"{self.name}({listed}) {problem}")

    def bound(self, args: tuple[Any, ...], options: dict[str, Any]) -> list[Any]:
        try:
            given = inspect.signature(self.function, follow_wrapped=False).bind(*args, **options).arguments
        except TypeError as error:
            raise self.refuse_call(f"cannot take these arguments: {error}") from None
        return self.converted([given.get(p.name, p.default) for p in self.parameters])

    def converted(self, values: list[Any]) -> list[Any]:
        pairs = zip(self.parameters, values, strict=True)
        return [p.convert(x) if p.scalar else x if p.kind == "const" else adapted(x) for p, x in pairs]

    def borrowed(self, values: list[Any]) -> list[Any]:
        """The values, with other libraries' arrays as tensors."""

        def borrow(parameter: Parameter, value: Any) -> Any:
            if isinstance(value, foreign.ForeignPartition):
                return foreign.borrow(value._array).partition(value.shape)
            is_foreign = parameter.is_tensor and not isinstance(value, Tensor) and foreign.is_array(value)
            return foreign.borrow(value) if is_foreign else value

        return [borrow(*pair) for pair in zip(self.parameters, values, strict=True)]

    def unsplit(self, values: list[Any]) -> tuple[Definition, list[Any]]:
        """The definition that serves these values, and what it takes for them."""
        parts = {i: foreign.split_parts(values[i]) for i, p in enumerate(self.parameters) if p.kind == "out"}
        found = {i: pair for i, pair in parts.items() if pair}
        if not found:
            return self, values
        if len(found) < len(parts):
            raise ValueError(f"one output of `{self.name}` has splits, so all of them need splits")
        plain = [found[i][0] if i in found else x for i, x in enumerate(values)]
        return self._with_splits, [*plain, *(table for _, table in found.values())]

    @cached_property
    def _with_splits(self) -> Definition:
        """The same kernel for outputs with splits, whose tables are further inputs."""
        tables = [Parameter(table_of(p.name), "in", None, MISSING, True) for p in self.parameters if p.kind == "out"]
        return Definition(self.function, [*self.parameters, *tables])
