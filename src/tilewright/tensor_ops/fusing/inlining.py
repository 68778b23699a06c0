"""Inlines a fused function, in which a tile stands for a whole tensor.

Its reductions are not applied to the tile. Their operands are handed to the kernel, and their results come from it.
Whatever else would tell a tile from a tensor is refused.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from tilewright.dtypes import DType
from tilewright.errors import CompileError
from tilewright.ir.core import Value
from tilewright.ir.ops.values import Cast
from tilewright.language import composite, conversions, operands, reductions, shapes, trace
from tilewright.language.tile import Composite, Tile
from tilewright.tensor_ops.fusing import numbers, reducers

# A tensor; a Python int, complex or other scalar; a constant; or a tensor that this kernel has no need of.
Kind = Literal["tile", "int", "complex", "scalar", "constant", "unread"]
OnReduction = Callable[[str, Tile, Any, Any], Tile]  # takes the name, the operand, `axis` and `keepdims`

ADVICE = "Do that to the tensor before the call, or write a kernel."
_REDUCTIONS = {getattr(holder, name): name for holder in (reductions, Tile) for name in reducers.NAMES}
_SIZES = ("shape", "size", "ndim")
_REARRANGING = ("T", "reshape", "permute", "transpose", "broadcast_to", "cumsum", "cumprod")
_KEEPING_INTEGERS = ("ceil", "comb", "factorial", "floor", "gcd", "isqrt", "lcm", "ldexp", "perm", "trunc")
_ON_FLOATS = {x for name, x in vars(math).items() if inspect.isbuiltin(x) and name not in _KEEPING_INTEGERS}
_ALONG_AN_AXIS = (len, sum, any, all, min, max)


class Source(NamedTuple):
    """Where a kernel finds an operand or a reduction's result: among its tiles, its scalars or its constants."""

    kind: Kind
    number: int = 0
    dtype: DType | None = None  # of one that is unread


class Wiring(NamedTuple):
    """How one kernel calls a fused function, and which of its results and its reductions' operands it wants."""

    operands: tuple[Source, ...]
    keywords: tuple[str, ...]  # the names of the last operands
    reduced: tuple[Source, ...]
    results: tuple[int, ...]
    reductions: tuple[int, ...]


def called_natively(function: trace.Function) -> trace.Function:
    """Have kernels call this function as they call the language's, and not inline it."""
    return trace.in_kernels(function)(function)


@called_natively
def evaluate(
    function: Any, constants: Sequence[Any], wiring: Wiring, valid: Tile, tiles: Sequence[Tile], scalars: Sequence[Tile]
) -> tuple[Tile, ...]:
    """Give the results that `wiring` wants, and then the reductions' operands. What they do not need is dead code.

    `valid` has the tiles' shape, and is true at the real elements.
    """
    builder = trace.current().builder

    def find(source: Source) -> Any:
        if source.dtype is not None:
            layout = composite.leaf_layout(source.dtype)
            unread.extend(leaves := [builder.result(Cast(valid._value), leaf, valid.shape) for leaf, _ in layout])
            return composite.from_values(source.dtype, valid.shape, iter(leaves))
        if source.kind in ("tile", "constant"):
            return (tiles if source.kind == "tile" else constants)[source.number]
        return as_python_number(source.kind, scalars[source.number], source.number)

    def on_reduction(name: str, x: Tile, axis: Any, keepdims: Any) -> Tile:
        inputs.append(x)
        return find(wiring.reduced[len(inputs) - 1])

    inputs: list[Tile] = []
    unread: list[Value] = []
    given = [find(source) for source in wiring.operands]
    returned = inline(function, given, wiring.keywords, Watcher(on_reduction, valid, unread))
    results = returned if isinstance(returned, tuple) else (returned,)
    return *(conversions.to_tile(results[i]) for i in wiring.results), *(inputs[i] for i in wiring.reductions)


def as_python_number(kind: Kind, scalar: Tile, term: int) -> Tile:
    if kind == "complex":
        return numbers.python_complex(scalar)
    return numbers.python_int(scalar, term) if kind == "int" else scalar


def inline(function: Any, given: Sequence[Any], keywords: Sequence[str], watcher: Watcher) -> Any:
    tracing, positional = trace.current(), len(given) - len(keywords)
    usual = tracing.semantics
    tracing.fusing, tracing.semantics = watcher, dataclasses.replace(usual, elementwise=numbers.operate)
    try:
        return tracing.call(function, *given[:positional], **dict(zip(keywords, given[positional:], strict=True)))
    finally:
        tracing.fusing, tracing.semantics = None, usual


class Watcher:
    """Implements `trace.Fusing`. `unread` has the values that stand in for tensors which are not loaded."""

    def __init__(self, on_reduction: OnReduction, valid: Any = True, unread: Sequence[Value] = ()) -> None:
        self._on_reduction, self._valid, self._unread = on_reduction, valid, unread
        self._outer_loops = trace.current().loops

    def call(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not inspect.isroutine(function):
            return NotImplemented
        if inspect.ismethod(function):
            function, args = function.__func__, (function.__self__, *args)
        if name := _REDUCTIONS.get(function):
            return self._reduce(name, *args, **options)
        if function in _ON_FLOATS and numbers.are_python_numbers(args):
            return trace.current().call(function, *numbers.as_floats(args), **options)
        if function in _ALONG_AN_AXIS and len(args) == 1 and _is_tensor(args[0]) and not _has_parts(args[0]):
            advice = "Pass it as an argument." if function is len else f"Write tw.{function.__name__}."
            raise CompileError(f"a fused function cannot call Python's `{function.__name__}` on a tensor", advice)
        if trace.KERNEL_MEANINGS.get(function, function).__module__ == shapes.__name__:
            raise CompileError(f"`{function.__name__}` is not element-wise, so it cannot be fused", ADVICE)
        return NotImplemented

    def _reduce(self, name: str, /, x: Any, axis: Any = None, *, keepdims: Any = False, **others: Any) -> Tile:
        if others:
            raise CompileError(f"`{name}` takes only `axis` and `keepdims`, not `{next(iter(others))}`")
        if trace.current().loops > self._outer_loops:
            raise CompileError("a fused function cannot reduce inside a loop", "A loop of constant length unrolls.")
        if any(isinstance(option, Tile) for option in (*operands.as_tuple(axis), keepdims)):
            message = "a reduction's `axis` and `keepdims` must be constants"
            raise CompileError(message, "Annotate the parameter with tw.Const.")
        return self._on_reduction(name, conversions.to_tile(x), axis, keepdims)

    def attribute(self, holder: Any, name: str) -> None:
        if _is_tensor(holder) and name in _SIZES:
            raise CompileError(f"a fused function cannot read a tensor's `{name}`", "Pass it as an argument.")
        if _is_tensor(holder) and name in ("var", "std"):
            raise CompileError(f"`{name}` cannot be fused", f"Write it with `mean`, or call tw.{name} on the tensor.")
        if _is_tensor(holder) and name in _REARRANGING:
            raise CompileError(f"`{name}` is not element-wise, so it cannot be fused", ADVICE)

    def subscript(self, container: Any, key: Any) -> None:
        if _is_tensor(container) and not (_has_parts(container) and operands.is_number(key)):
            raise CompileError("a subscript of a tensor is not element-wise, so it cannot be fused", ADVICE)

    def real_among(self, index: Tile) -> Any:
        causes, pending = set(), [index._value]
        while pending:
            if (value := pending.pop()) not in causes:
                causes.add(value)
                pending += (operand for op in value.op.walk() for operand in op.operands)
        return causes.isdisjoint(self._unread) and self._valid


def _is_tensor(x: Any) -> bool:
    return bool(operands.shape_of(x))


def _has_parts(x: Tile) -> bool:
    return isinstance(x, Composite) and x._is_sequence
