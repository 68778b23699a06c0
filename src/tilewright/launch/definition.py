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
    """A decorated function. Its methods take a call's values as a list, with one for each parameter."""

    def __init__(self, function: FunctionType, parameters: list[Parameter]) -> None:
        self.function = function
        self.name = function.__name__
        self.parameters = parameters
        self.lock = new_lock()
        self.deciding: frozenset[str] = frozenset()  # the scalars on which any form's checks depend
        self.versions: dict[Options, Any] = {}  # the kernels that `using` has made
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
        """Match arguments to parameters as Python would, and convert them."""
        try:
            given = inspect.signature(self.function, follow_wrapped=False).bind(*args, **options).arguments
        except TypeError as error:
            raise self.refuse_call(f"cannot take these arguments: {error}") from None
        return self.converted([given.get(p.name, p.default) for p in self.parameters])

    def converted(self, values: list[Any]) -> list[Any]:
        """Check and convert the scalars, and apply registered adapters to the tensors."""

        def convert(parameter: Parameter, value: Any) -> Any:
            if parameter.scalar:
                return parameter.convert(value)
            return adapted(value) if parameter.is_tensor else value

        return [convert(*pair) for pair in zip(self.parameters, values, strict=True)]

    def borrowed(self, values: list[Any]) -> list[Any]:
        """Wrap other libraries' arrays as tensors."""

        def borrow(parameter: Parameter, value: Any) -> Any:
            if isinstance(value, foreign.ForeignPartition):
                return foreign.borrow(value._array).partition(value.shape)
            is_foreign = parameter.is_tensor and not isinstance(value, Tensor) and foreign.is_array(value)
            return foreign.borrow(value) if is_foreign else value

        return [borrow(*pair) for pair in zip(self.parameters, values, strict=True)]

    def unsplit(self, values: list[Any]) -> tuple[Definition, list[Any]]:
        """Return the definition that serves these values, and the values to pass it. Splits become extra inputs."""
        parts = {i: foreign.split_parts(values[i]) for i, p in enumerate(self.parameters) if p.kind == "out"}
        found = {i: pair for i, pair in parts.items() if pair}
        if not found:
            return self, values
        if len(found) < len(parts):
            raise ValueError(f"one output of `{self.name}` has splits, so all of them need splits")
        passed = list(values)
        for i, (pieces, table) in found.items():
            passed[i] = pieces
            passed.append(table)
        return self._with_splits, passed

    @cached_property
    def _with_splits(self) -> Definition:
        """The same kernel for outputs with splits, whose tables are further inputs."""
        tables = [
            Parameter(table_of(parameter.name), "in", scalar=None, default=MISSING, keyword_only=True)
            for parameter in self.parameters
            if parameter.kind == "out"
        ]
        return Definition(self.function, [*self.parameters, *tables])
