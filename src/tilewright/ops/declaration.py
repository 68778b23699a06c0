"""`Operator`: all that there is to say about one operation. Every way of calling it is made from that."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

import tilewright as tw
from tilewright.ops.arrays import is_pytorch
from tilewright.ops.host_data import beside_any_tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class Autocast(NamedTuple):
    """What autocast does to the `first` arguments, on the devices where it acts on PyTorch's operator `like`."""

    to: Literal["narrow", "float32", "widest", "second"]  # the last is the type of the second argument
    first: int
    like: str = "matmul"


@dataclass(eq=False)
class Operator:
    """The functions here take the arguments of the `schema`, by position. The tensors come first."""

    schema: str  # in PyTorch's syntax. Exported programs name it, so it may only gain arguments with defaults.
    run: Callable[..., Any]  # launches the kernels, on our tensors or PyTorch's
    allocate: Callable[..., Any]  # results with the shapes, types and strides of `run`'s. It compares no sizes.
    check: Callable[..., None] | None = None  # raises what `run` would, for a tracer that runs only `allocate`
    run_as_allocated: Callable[..., Any] | None = None  # for a `run` whose strides depend on the sizes
    wanted_if: tuple[str | None, ...] = ()  # for each result, the flag without which it is None, or in a graph empty

    # `keep(ctx, result, *arguments)` gives the tensors to save, by default those among the arguments.
    # `backward(ctx, grad, *saved, *other_arguments)` gives their gradients, from that of the first result.
    keep: Callable[..., tuple[Any, ...]] | None = None
    backward: Callable[..., Any] | None = None
    differentiable_results: int = 1  # with more, `backward` takes a gradient for each, or None for one that is unused
    is_gradient: bool = False  # it may be part of a graph, which refuses only when it is differentiated again
    is_constant: bool = False  # its results are integers
    linear_in: tuple[int, ...] = ()  # the arguments that may have a forward-mode tangent

    # `batch(operator, size, is_batched, *arguments)` serves `vmap` in one call, or gives None. See `batching`.
    batch: Callable[..., Any] | None = None
    autocast: Autocast | None = None
    takes_host_data: bool = False  # either of its two arrays may be a list or a NumPy array, if the other is a tensor
    public_name: str = ""  # for messages, where it is not the operator's
    # An earlier operator's schema, which exported programs may name, and a function that calls this one in its place.
    supersedes: tuple[str, Callable[..., Any]] | None = None

    def __post_init__(self) -> None:
        head, results = self.schema.split(" -> ")
        self.name, parameters = head.removesuffix(")").split("(")
        self.public_name = self.public_name or self.name
        self.parameters = [each.split()[1].split("=")[0] for each in parameters.split(", ")]
        self.optional = tuple(re.findall(r"Tensor\? (\w+)", parameters))
        self.tensor_count = parameters.count("Tensor")
        self._are_optional = [name in self.optional for name in self.parameters[: self.tensor_count]]
        self.result_count = results.count("Tensor")
        self.refuses_gradients = self.backward is None and not self.is_gradient and not self.is_constant
        # `routing` replaces these two once there is PyTorch.
        self.call: Callable[..., Any] = self.call_on_arrays
        self.run_on_pytorch = self.run

    def call_on_arrays(self, *args: Any) -> Any:
        """Run on arrays that are not all PyTorch's. Other libraries' are imported."""
        for x, is_optional in zip(args, self._are_optional, strict=False):
            if type(x) is not tw.Tensor and not (x is None and is_optional):
                if self.takes_host_data and (uploaded := beside_any_tensor(*args[:2])):
                    return self.call(*uploaded, *args[2:])
                tensors = map(self._admit, self.parameters, args[: self.tensor_count])
                return self.run(*tensors, *args[self.tensor_count :])
        return self.run(*args)

    def _admit(self, name: str, x: Any) -> Any:
        if (x is None and name in self.optional) or isinstance(x, tw.Tensor):
            return x
        if not is_pytorch(x):
            if not hasattr(type(x), "__dlpack__"):
                raise TypeError(f"`{name}` of ops.{self.public_name}: expected a tensor, not {type(x).__name__}")
            return tw.from_dlpack(x)
        if x.requires_grad and sys.modules["torch"].is_grad_enabled() and not self.is_constant:
            raise TypeError(
                f"an input of ops.{self.public_name} needs a gradient, so all its arrays must be PyTorch tensors"
            )
        return x

    def refuse_gradient(self, *unused: Any) -> NoReturn:
        if self.is_gradient:
            raise TypeError(f"ops.{self.public_name} has no backward pass, so there is no second derivative")
        raise TypeError(f"ops.{self.public_name} has no backward pass; detach its inputs, or use torch.no_grad()")


OPERATORS: list[Operator] = []


def declare(*args: Any, **fields: Any) -> Operator:
    OPERATORS.append(operator := Operator(*args, **fields))
    return operator


def public(function: Function) -> Function:
    function.__module__ = "tilewright.ops"  # so that pickles name nothing internal
    return function
