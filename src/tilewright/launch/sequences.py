"""Allocations and launches that are planned once, and then run by one generated function. Each microsecond shows.

A sequence is planned on example tensors, and serves any others of the same geometries. Its launches may take views of
them that start where they start, so it makes no view and no partition when it runs. Ownership, overlap and streams are
checked in each launch, as usual.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.frontend.guards import Guard
from tilewright.launch.generated import define, listed
from tilewright.launch.kernel import Kernel
from tilewright.launch.runner import testing
from tilewright.launch.specialisation import Plan
from tilewright.tensors.geometry import Geometry, Shape
from tilewright.tensors.tensor import Tensor, allocate_as


class Variable(NamedTuple):
    """A tensor or a scalar of a sequence. `example` is like it in all but its address or its value."""

    name: str
    example: Any


class Viewed(NamedTuple):
    """A tensor as one launch takes it. An output has a `piece`."""

    tensor: Variable
    shape: Shape
    strides: Shape
    piece: Shape | None = None


class _Launch(NamedTuple):
    kernel: Kernel
    arguments: Sequence[Any]

    def examples(self) -> list[Any]:
        return [_example(argument) for argument in self.arguments]


class LaunchSequence:
    """The function that it builds allocates all its tensors first, so it runs out of memory before it writes any."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        self.parameters = [Variable(f"a{i}", example) for i, example in enumerate(parameters)]
        self._statements: list[str] = []
        self._launches: list[_Launch] = []
        self._allocated: set[str] = set()
        self._closure: list[Any] = []

    def computed(self, function: Callable[[Any], Any], variable: Variable, example: Any) -> Variable:
        """Add `function(variable)`, which comes before all launches, and gives something like `example`."""
        return self._assign(f"{self._enclose(function)}({variable.name})", example)

    def check(self, function: Callable[..., None], variables: Sequence[Variable]) -> None:
        """Add a call that may raise, before all launches."""
        self._statements.append(f"{self._enclose(function)}({listed(variable.name for variable in variables)})")

    def allocated(self, dense: Geometry) -> Variable:
        """Add a new tensor."""
        variable = self._assign(f"allocate_as({self._enclose(dense)})", allocate_as(dense))
        self._allocated.add(variable.name)
        return variable

    def launch(self, kernel: Kernel, *arguments: Any) -> None:
        """Add a launch. A tensor is a `Viewed`, a scalar a `Variable` or a fixed value, and constants come last."""
        self._launches.append(_Launch(kernel, arguments))

    def explained(self, target: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each launch's `explain`, and its arguments by the names of their parameters."""
        for launch in self._launches:
            names = (parameter.name for parameter in launch.kernel._definition.parameters)
            text = launch.kernel.explain(*launch.examples(), target=target)
            yield text, dict(zip(names, launch.arguments, strict=True))

    def build(self, results: Variable | Sequence[Variable], guards: Sequence[Guard] = ()) -> Callable[..., Any]:
        """Plan the launches, and return a function from the parameters to the results.

        It tests `guards` in place of the kernels' own, and unless it `is_new`, returns None at once if one fails.
        """
        launching = [line for launch in self._launches for line in self._planned(launch)]
        names = results.name if isinstance(results, Variable) else f"({listed(result.name for result in results)})"
        namespace: dict[str, Any] = {}
        guarding = [*testing(guards, namespace), "if not (same or is_new): return None"] if guards else []
        body = [*guarding, *self._statements, *launching, f"return {names}"]
        enclosed = [*(f"c{i}" for i in range(len(self._closure))), *namespace]
        lines = (
            f"def make({listed(enclosed)}):",
            f"    def run({listed(parameter.name for parameter in self.parameters)}is_new=False):",
            *(f"        {line}" for line in body),
            "    return run",
        )
        return _maker(lines)(*self._closure, *namespace.values())

    def _planned(self, launch: _Launch) -> list[str]:
        sent, fixed = [], set()
        for parameter, argument in zip(launch.kernel._definition.parameters, launch.arguments, strict=True):
            if isinstance(argument, Viewed | Variable):
                sent.append(argument.tensor.name if isinstance(argument, Viewed) else argument.name)
            elif parameter.kind != "const":
                sent.append(self._enclose(argument))
                fixed.add(parameter.name)
        plan, run = launch.kernel._dispatcher.plan_ahead(launch.examples(), fixed)
        tensors = [argument.tensor for argument in launch.arguments if isinstance(argument, Viewed)]
        fresh = [x.name for i, x in enumerate(tensors) if x.name in self._allocated and _fills(plan, i, x.example)]
        firing = f"{self._enclose(run)}({self._enclose(plan)}, {listed(sent)})"
        return [*(f"{name}._storage.expect_overwriting()" for name in fresh), firing]

    def _enclose(self, value: Any) -> str:
        self._closure.append(value)
        return f"c{len(self._closure) - 1}"

    def _assign(self, expression: str, example: Any) -> Variable:
        name = f"v{len(self._statements)}"
        self._statements.append(f"{name} = {expression}")
        return Variable(name, example)


def _example(argument: Any) -> Any:
    if not isinstance(argument, Viewed):
        return argument.example if isinstance(argument, Variable) else argument
    view = argument.tensor.example._borrow(argument.shape, argument.strides)
    return view if argument.piece is None else view.partition(argument.piece)


def _fills(plan: Plan, argument: int, tensor: Tensor) -> bool:
    return plan.as_work().replaces_all(argument, tensor._storage)


@functools.lru_cache(maxsize=1024)
def _maker(lines: tuple[str, ...]) -> Callable[..., Any]:
    return define("a sequence", lines, {"allocate_as": allocate_as})
