"""A kernel's function and parameters, with the compiled forms that all its `using` versions share."""

from __future__ import annotations

import inspect
from types import FunctionType
from typing import Any

from tilewright.frontend.constants import MISSING
from tilewright.launch.call import Call
from tilewright.launch.entry import Entries
from tilewright.launch.forms import Form
from tilewright.launch.memo import remember
from tilewright.launch.options import Options
from tilewright.launch.signature import ADAPTERS, Parameter, adapted, table_of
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
        self.positional = sum(not parameter.keyword_only for parameter in parameters)
        self.entries = Entries(self.name, parameters)
        self.dispatchers: dict[Options, Any] = {}
        self.versions: dict[Options, Any] = {}  # the kernels that `using` has made
        self._forms: dict[Any, Form] = {}

    def form_for(self, call: Call) -> Form:
        with self.lock:
            form = self._forms.get(call.key)
            if form is None or not form.is_current():
                form = remember(self._forms, call.key, Form(self.function, call), _MAX_FORMS)
                self.entries.add_to_keys(form.analysis.deciding_scalars)
        call.keep_scalars(form.analysis.deciding_scalars)
        return form

    def refuse_call(self, problem: str) -> TypeError:
        listed = ", ".join(f"{parameter.name}: {parameter.shown}" for parameter in self.parameters)
        return TypeError(f"{self.name}({listed}) {problem}")

    def refuse_arguments(self, values: list[Any], extra: tuple[Any, ...], unknown: dict[str, Any]) -> TypeError:
        """The error of a call that did not give each parameter a value, and nothing else."""
        problems = []
        if extra:
            problems.append("got 1 argument too many" if len(extra) == 1 else f"got {len(extra)} arguments too many")
        problems += [f"has no parameter `{name}`" for name in unknown]
        for parameter, value in zip(self.parameters, values, strict=True):
            if value is MISSING:
                problems.append(f"is missing `{parameter.name}`")
        return self.refuse_call(", and ".join(problems))

    def keywords(self, values: list[Any]) -> dict[str, Any]:
        """Those of the values that a call must give by name."""
        return {self.parameters[i].name: values[i] for i in range(self.positional, len(values))}

    def bound(self, args: tuple[Any, ...], options: dict[str, Any]) -> list[Any]:
        """Match arguments to parameters as Python would, and convert them."""
        try:
            given = inspect.signature(self.function, follow_wrapped=False).bind(*args, **options).arguments
        except TypeError as error:
            raise self.refuse_call(f"cannot take these arguments: {error}") from None
        return self.converted(self.adapted([given.get(p.name, p.default) for p in self.parameters]))

    def adapted(self, values: list[Any]) -> list[Any]:
        """Apply registered adapters to the tensors."""
        if not ADAPTERS:
            return values
        return [adapted(x) if p.is_tensor else x for p, x in zip(self.parameters, values, strict=True)]

    def converted(self, values: list[Any]) -> list[Any]:
        """Check and convert the scalars."""
        return [p.convert(x) if p.scalar else x for p, x in zip(self.parameters, values, strict=True)]

    def borrowed(self, values: list[Any]) -> list[Any]:
        """Wrap other libraries' arrays as tensors."""

        def borrow(parameter: Parameter, value: Any) -> Any:
            try:
                if isinstance(value, foreign.ForeignPartition):
                    return foreign.borrow(value._array).partition(value.shape)
                is_foreign = parameter.is_tensor and not isinstance(value, Tensor) and foreign.is_array(value)
                return foreign.borrow(value) if is_foreign else value
            except (TypeError, ValueError) as error:
                error.args = (f"`{parameter.name}`: {error}",)
                raise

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
        return self.with_splits, passed

    @cached_property
    def with_splits(self) -> Definition:
        """The same kernel for outputs with splits, whose tables are further inputs."""
        tables = [
            Parameter(table_of(parameter.name), "in", scalar=None, default=MISSING, keyword_only=True)
            for parameter in self.parameters
            if parameter.kind == "out"
        ]
        return Definition(self.function, [*self.parameters, *tables])
