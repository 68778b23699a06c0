"""A kernel's function and parameters, with the compiled forms that all its `using` versions share."""

from __future__ import annotations

import inspect
from typing import Any

from tilewright.frontend.constants import MISSING
from tilewright.ir.roots import LISTING_PREFIX
from tilewright.launch.call import Call
from tilewright.launch.entry import Entries
from tilewright.launch.forms import Form
from tilewright.launch.memo import remember
from tilewright.launch.options import Options
from tilewright.launch.signature import ADAPTERS, Parameter, adapted
from tilewright.runtime.locks import new_lock
from tilewright.tensors import foreign
from tilewright.tensors.tensor import Tensor

_MAX_FORMS = 256
# For each output that is given: where its tables of splits and of rows are passed, or 0, and if it has spare blocks.
_Layout = tuple[tuple[int, int, bool] | None, ...]


class Definition:
    """A decorated function. Its methods take a call's values as a list, with one for each parameter."""

    def __init__(self, function: Any, parameters: list[Parameter]) -> None:
        self.function = function
        self.name = function.__name__
        self.parameters = parameters
        self.lock = new_lock()
        self.entries = Entries(self.name, parameters)
        self.dispatchers: dict[Options, Any] = {}
        self.versions: dict[Options, Any] = {}  # the kernels that `using` has made
        self.backwards: dict[Any, Any] = {}  # the backward passes of recent calls
        self.make_recording_entry: Any = None  # generated for a differentiable kernel
        self._forms: dict[Any, Form] = {}
        self._outputs = [i for i, parameter in enumerate(parameters) if parameter.kind == "out"]
        self._with_tables: dict[_Layout, Definition] = {}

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

    def with_tables(self, values: list[Any]) -> tuple[Definition, list[Any]]:
        """Return the definition that serves these values, and the values to pass it.

        The tables of partitions with splits or rows become further inputs, one for each distinct table.
        """
        passed = values.copy()
        layout: list[tuple[int, int, bool] | None] = []
        places = {id(None): 0}  # of the tables, among the values
        for i in self._outputs:
            value = values[i]
            if type(value) not in foreign.LISTED:
                layout.append(None if value is None else (0, 0, False))
                continue
            passed[i], listing = value._parts()
            for table in (listing.splits, listing.rows):
                if id(table) not in places:
                    places[id(table)] = len(passed)
                    passed.append(table)
            layout.append((places[id(listing.splits)], places[id(listing.rows)], listing.has_spare_blocks))
        if len(places) == 1:
            return self, values
        key = tuple(layout)
        return self._with_tables.get(key) or self._with_tables.setdefault(key, self._extended(key)), passed

    def _extended(self, layout: _Layout) -> Definition:
        """Make the same kernel with hidden parameters for the tables. It takes everything by position."""
        outputs = {i: tables for i, tables in zip(self._outputs, layout, strict=True) if tables}
        if any(spare for *_, spare in outputs.values()) and not all(splits for splits, *_ in outputs.values()):
            advice = "Only splits with a size of None on axis 0, which give one piece for each segment, go with others."
            raise ValueError(f"one output of `{self.name}` has splits, so all of them need splits. {advice}")
        parameters = [parameter._replace(keyword_only=False) for parameter in self.parameters]
        names = {0: ""}
        for i, (splits, rows, _) in outputs.items():
            names.setdefault(splits, f"{LISTING_PREFIX}splits_of_{parameters[i].name}")
            names.setdefault(rows, f"{LISTING_PREFIX}rows_of_{parameters[i].name}")
            parameters[i] = parameters[i]._replace(splits=names[splits], rows=names[rows])
        tables = [Parameter(name, "in", None, MISSING, keyword_only=False) for name in names.values() if name]
        return Definition(self.function, [*parameters, *tables])
