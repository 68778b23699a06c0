"""Finds what a fused function gives, and what each result and each reduction is made from, whatever the sizes.

The function is traced on small tiles. Operands of one shape form a *family*, whose tiles are two long on an axis of
their own, so a result's tile shows which shapes broadcast into it. A reduction's result has a family too.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType, float32
from tilewright.errors import CompileError
from tilewright.frontend.build import Request, build_program
from tilewright.frontend.guards import Guard
from tilewright.ir.core import Op, Value
from tilewright.ir.ops.faults import Print
from tilewright.ir.ops.memory import Load
from tilewright.ir.ops.tiles import Arange, BlockIndex, Combining, Dot, Permute, Slice, Take
from tilewright.ir.ops.values import Bitcast
from tilewright.ir.rewrite import needed
from tilewright.language import composite, conversions, operands, trace
from tilewright.language.tile import Tile
from tilewright.tensor_ops.fusing.inlining import ADVICE, Kind, Watcher, as_python_number, called_natively, inline
from tilewright.tensor_ops.fusing.reducers import Reducer

_NOT_ELEMENTWISE = (Arange, BlockIndex, Combining, Dot, Load, Permute, Slice, Take)
_REDUCE_IT = ", or reduce it with .any() or .all()"  # advice for a condition, which here would still be a tensor


class Operand(NamedTuple):
    """A tensor has a `dtype` and a `family`, and a scalar the `dtype` that is sent, or none if it is a Python float."""

    kind: Kind
    dtype: DType | None = None
    family: int = 0


class Expression(NamedTuple):
    """Element-wise work. Its *terms* are numbered: first the operands, and then the reductions' results."""

    dtype: DType
    reads: tuple[int, ...]  # the terms that are tensors, and whose values it needs
    spans: tuple[int, ...]  # terms whose shapes broadcast to its own
    term: int | None = None  # the term that it is, if it does nothing


class Reduction(NamedTuple):
    reducer: Reducer
    operand: Expression
    axis: Any
    keepdims: bool


class Survey(NamedTuple):
    """With no `function`, this is one reduction of one tensor."""

    function: Any
    operands: tuple[Operand, ...]
    results: tuple[Expression, ...]
    reductions: Mapping[int, Reduction] = {}  # by their terms
    constants: tuple[Any, ...] = ()
    keywords: tuple[str, ...] = ()
    returns_tuple: bool = False
    narrowed: tuple[tuple[Any, DType], ...] = ()  # the formula of each Python int, with a type that must hold it
    guards: Sequence[Guard] = ()

    def is_current(self) -> bool:
        return all(guard.holds() for guard in self.guards)


def survey(function: Any, given: Sequence[Operand], constants: tuple[Any, ...], keywords: tuple[str, ...]) -> Survey:
    surveyor = _Surveyor(Survey(function, tuple(given), (), constants=constants, keywords=keywords))
    parameters = {"surveyor": surveyor, "constants": constants}
    try:
        built = build_program(Request(_surveying, parameters, rank=1, threads=(), ordered=False, floats=float32))
    except CompileError as error:
        _reword(error)
        raise
    return surveyor.found._replace(guards=[guard for guard in built.guards if not _is_ours(guard)])


def _reword(error: CompileError) -> None:
    """Keep the small tiles, and the kernel that traces them, out of an error."""
    if error.location and error.location.function == _surveying.__name__:
        error.location = None
    error.message = re.sub(r"tile of shape \([\d, ]*\)", "tensor", error.message)
    error.advice = error.advice.replace("a tw.In parameter", "an argument").replace(_REDUCE_IT, "")


def _surveying(surveyor: _Surveyor, constants: tuple[Any, ...]) -> None:
    _run(surveyor, constants)


def _is_ours(guard: Guard) -> bool:
    return guard.holder is _surveying or guard.holder is globals()


@called_natively
def _run(surveyor: _Surveyor, constants: tuple[Any, ...]) -> None:
    surveyor.run(constants)


class _Surveyor:
    def __init__(self, asked: Survey) -> None:
        self.found = asked
        self._terms: list[Any] = []
        self._founders: dict[Any, int] = {}  # the first term of each family, in the order of their axes
        self._reductions: list[tuple[Reducer, Tile, Any, bool, Op]] = []

    def run(self, constants: tuple[Any, ...]) -> None:
        builder, asked, unused = trace.current().builder, self.found, iter(constants)
        for operand in asked.operands:
            self._terms.append(next(unused) if operand.kind == "constant" else self._stand_in(operand))
        builder.location = None  # so that no error shows this file as the caller
        returned = inline(asked.function, self._terms.copy(), asked.keywords, Watcher(self._on_reduction))
        results = [_as_result(x) for x in (returned if isinstance(returned, tuple) and returned else (returned,))]
        self._refuse_what_cannot_be_fused()
        reductions = (Reduction(r, self._describe(x), axis, keepdims) for r, x, axis, keepdims, _ in self._reductions)
        self.found = asked._replace(
            results=tuple(map(self._describe, results)),
            reductions=dict(enumerate(reductions, len(asked.operands))),
            returns_tuple=isinstance(returned, tuple),
            narrowed=tuple(trace.current().narrowed),
        )
        builder.region.ops.clear()  # nothing defines the stand-ins

    def _stand_in(self, operand: Operand, family: Any = None) -> Tile:
        if operand.dtype is None:
            return operands.weak_scalar(Value(dtypes.float64))
        shape: tuple[int, ...] = ()
        if operand.kind == "tile":
            family = operand.family if family is None else family
            self._founders.setdefault(family, len(self._terms))
            shape = (2, *[1] * list(self._founders).index(family))
        leaves = (Value(leaf, shape) for leaf, _ in composite.leaf_layout(operand.dtype))
        return as_python_number(operand.kind, composite.from_values(operand.dtype, shape, leaves), len(self._terms))

    def _on_reduction(self, name: str, x: Tile, axis: Any, keepdims: Any) -> Tile:
        reducer = Reducer.of(name, x.dtype)
        self._reductions.append((reducer, x, axis, bool(keepdims), _marks(x)[0]))
        self._terms.append(self._stand_in(Operand("tile", reducer.final), (x.shape, axis, bool(keepdims))))
        return self._terms[-1]

    def _refuse_what_cannot_be_fused(self) -> None:
        body = trace.current().builder.region
        for op in body.walk():
            if isinstance(op, _NOT_ELEMENTWISE):
                message = "this is neither element-wise nor one of the reductions that can be fused"
                raise CompileError(message, ADVICE, op.location)
            if isinstance(op, Print):
                raise CompileError("a fused function cannot print", "Return the value, and print that.", op.location)
        for *_, mark in self._reductions:
            if mark not in body.ops:
                message = "a fused function cannot reduce under a condition that is known only at run time"
                raise CompileError(message, "Reduce first, or annotate the parameter with tw.Const.", mark.location)

    def _describe(self, x: Tile) -> Expression:
        spans = (term for term, size in zip(self._founders.values(), reversed(x.shape), strict=False) if size > 1)
        same = (i for i, term in self._tensors() if composite.values_of(term) == composite.values_of(x))
        _, values = needed(trace.current().builder.region, _marks(x).__contains__)
        reads = (i for i, term in self._tensors() if values.intersection(composite.values_of(term)))
        return Expression(dtypes.storable(x.dtype), tuple(reads), tuple(spans), next(same, None))

    def _tensors(self) -> list[tuple[int, Tile]]:
        return [(i, term) for i, term in enumerate(self._terms) if operands.shape_of(term)]


def _marks(x: Tile) -> list[Op]:
    """Append operations that stand for a use of `x` here."""
    return [trace.current().builder.insert(Bitcast(value), [value.type]) for value in composite.values_of(x)]


def _as_result(x: Any) -> Tile:
    if not operands.is_number(x):
        message = f"a fused function must return a tensor or a tuple of them, not {operands.name_of(x)}"
        raise CompileError(message)
    return conversions.to_tile(x)
