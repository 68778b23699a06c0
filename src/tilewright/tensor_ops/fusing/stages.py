"""Groups a surveyed function's work into stages, for operands of given geometries.

A stage passes over memory once. It has the reductions of one shape along the same axes, or the element-wise results of
one shape, or both. What needs a reduction's result comes in a later stage, which computes afresh from the operands.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.errors import OwnershipError
from tilewright.frontend.build import Scalar
from tilewright.frontend.constants import MISSING
from tilewright.launch.sequences import LaunchSequence, Variable
from tilewright.launch.signature import Parameter
from tilewright.runtime.device import Device
from tilewright.tensor_ops.fusing import passes
from tilewright.tensor_ops.fusing.inlining import Source, Wiring
from tilewright.tensor_ops.fusing.survey import Expression, Operand, Survey
from tilewright.tensors.geometry import Shape, dense_like
from tilewright.tensors.tensor import Tensor, allocate

# For an operand and an `out` that overlap, by their numbers: whether they are the same elements in the same places.
Overlaps = Mapping[tuple[int, int], bool]


@dataclass
class _Stage:
    shape: Shape
    axes: Shape = ()
    depth: int = 0  # of its reductions: one more than that of the reductions that they read
    reductions: list[int] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    reads: set[int] = field(default_factory=set)


class Staging:
    """Plans one call. The function that `build` gives takes the operands, and then the `outs` if there are any."""

    def __init__(
        self, survey: Survey, operands: Sequence[Any], device: Device, outs: Sequence[Tensor] = (), *,
        overlaps: Overlaps | None = None,
    ) -> None:  # fmt: skip
        self._survey, self._device, self._overlaps = survey, device, dict(overlaps or {})
        self.sequence = LaunchSequence([*operands, *outs])
        self._terms = {i: self._sent(i, x) for i, x in enumerate(self.sequence.parameters[: len(operands)])}
        self._shapes = {i: x.shape for i, x in enumerate(operands) if isinstance(x, Tensor)}
        self._axes: list[Shape] = []
        self._find_reduced_shapes()
        self._results = dict(enumerate(self.sequence.parameters[len(operands) :]))
        for result, out in zip(survey.results, outs, strict=False):
            _require_fit(out, self._shape_of(result), result.dtype)
        # A result that is a reduction's is written by that reduction, unless an earlier result is the same one.
        direct = {result.term: i for i, result in reversed(list(enumerate(survey.results)))}
        self._direct = {term: i for term, i in direct.items() if term is not None and term >= len(operands)}
        stages = self._stages()
        self._copy_what_would_be_lost(stages)
        for stage in stages:
            self._add(stage)

    def build(self) -> Callable[..., Any]:
        results = [self._results[i] for i in range(len(self._survey.results))]
        return self.sequence.build(results if self._survey.returns_tuple else results[0], self._survey.guards)

    def _sent(self, i: int, operand: Variable) -> Variable:
        """Convert a scalar to the form that a launch sends."""
        kind, dtype, _ = self._survey.operands[i]
        if kind in ("tile", "constant") or dtype is None:
            return operand
        if kind == "int":
            convert = _fitting([dtype, *(each for j, each in self._survey.conversions if j == i)])
        elif dtype.is_real:
            convert = functools.partial(dtypes.literal, dtype=dtype)
        else:
            convert = Parameter("operand", "typed", Scalar(dtype), MISSING, keyword_only=False).convert
        return self.sequence.computed(convert, operand, convert(operand.example))

    def _find_reduced_shapes(self) -> None:
        for term, (reducer, operand, axis, keepdims) in enumerate(self._survey.reductions, len(self._terms)):
            shape = self._shape_of(operand)
            self._axes.append(axes := reducer.axes(shape, axis))
            self._shapes[term] = tuple(1 if a in axes else n for a, n in enumerate(shape) if keepdims or a not in axes)

    def _shape_of(self, expression: Expression) -> Shape:
        return broadcast_shape([self._shapes[term] for term in expression.spans])

    def _stages(self) -> list[_Stage]:
        survey, first = self._survey, len(self._survey.operands)
        wanted = {term for result in survey.results for term in result.reads}
        for term, reduction in reversed(list(enumerate(survey.reductions, first))):
            wanted.update(reduction.operand.reads if term in wanted else ())
        depths = dict.fromkeys(range(first), 0)
        folding: dict[Any, _Stage] = {}
        for i, (_, operand, _, _) in enumerate(survey.reductions):
            if first + i in wanted:
                depths[first + i] = 1 + max((depths[term] for term in operand.reads), default=0)
                key = self._shape_of(operand), self._axes[i], depths[first + i]
                stage = folding.setdefault(key, _Stage(*key))
                stage.reductions.append(i)
                stage.reads.update(operand.reads)
        mapping: dict[Shape, _Stage] = {}
        for i, result in enumerate(survey.results):
            if i not in self._direct.values():
                stage = mapping.setdefault(shape := self._shape_of(result), _Stage(shape))
                stage.results.append(i)
                stage.reads.update(result.reads)
        stages = sorted(folding.values(), key=lambda stage: stage.depth)
        for stage in mapping.values():
            needs = max((depths[term] for term in stage.reads), default=0)
            hosts = [host for host in stages if host.shape == stage.shape and host.depth > needs]
            if hosts and 0 not in stage.shape:
                hosts[-1].results = stage.results
                hosts[-1].reads |= stage.reads
            else:
                stages.append(stage)
        return stages

    def _copy_what_would_be_lost(self, stages: Sequence[_Stage]) -> None:
        """Copy each operand that an `out` would overwrite before it has been read."""
        first = len(self._survey.operands)
        writers = {i: n for n, stage in enumerate(stages) for i in stage.results}
        writers |= {self._direct.get(first + i, -1): n for n, stage in enumerate(stages) for i in stage.reductions}
        lost = set()
        for (term, out), is_same in self._overlaps.items():
            is_in_place = is_same and out in stages[writers[out]].results
            if any(term in stage.reads for stage in stages[writers[out] + is_in_place :]):
                lost.add(term)
        for term in sorted(lost):
            x = self._terms[term]
            copy = allocate(x.example.shape, x.example.dtype, self._device)
            self._terms[term] = self.sequence.computed(Tensor.copy, x, copy)
        self._overlaps = {pair: is_same for pair, is_same in self._overlaps.items() if pair[0] not in lost}

    def _add(self, stage: _Stage) -> None:
        for i in stage.results:
            if i not in self._results:
                self._results[i] = self._new_result(self._survey.results[i], stage.shape)
        totals = [self._total(i, stage) for i in stage.reductions]
        if not totals:
            passes.add_map(self.sequence, self._work(stage))
        elif totals[0].tensor.example.size:
            passes.add_folds(self.sequence, self._work(stage), stage.axes, totals)

    def _new_result(self, result: Expression, shape: Shape) -> Variable:
        """Allocate a result, which follows its operands' order in memory."""
        tensors = (self._terms[term].example for term in result.reads)
        model = next((x.strides for x in tensors if x.shape == shape and 0 not in x.strides), None)
        return self.sequence.allocated(dense_like(self._device, result.dtype, shape, model))

    def _total(self, number: int, stage: _Stage) -> passes.Total:
        reducer, _, _, keepdims = self._survey.reductions[number]
        term = len(self._survey.operands) + number
        tensor = self._results.get(self._direct.get(term, -1))
        if tensor is None:
            tensor = self.sequence.allocated(dense_like(self._device, reducer.final, self._shapes[term], None))
        self._terms[term] = tensor
        if term in self._direct:
            self._results[self._direct[term]] = tensor
        kept = iter(step or 1 for a, step in enumerate(tensor.example.strides) if not keepdims or a not in stage.axes)
        return passes.Total(
            reducer, tensor, tuple(0 if a in stage.axes else next(kept) for a in range(len(stage.shape)))
        )

    def _work(self, stage: _Stage) -> passes.Elementwise:
        survey = self._survey
        in_place = {term: out for term, out in self._overlaps if term in stage.reads and out in stage.results}
        loaded = sorted(stage.reads - in_place.keys())
        tiles = {term: i for i, term in enumerate(loaded)}
        tiles |= {term: len(loaded) + stage.results.index(out) for term, out in in_place.items()}
        sources: list[Source] = []
        scalars: list[tuple[Any, Variable]] = []
        terms = [*survey.operands, *(Operand("tile", reduction.reducer.final) for reduction in survey.reductions)]
        for term, (kind, dtype, _) in enumerate(terms):
            if kind == "tile":
                sources.append(Source(kind, tiles[term]) if term in tiles else Source("unread", dtype=dtype))
            elif kind == "constant":
                sources.append(Source(kind, sum(source.kind == kind for source in sources)))
            else:
                sources.append(Source(kind, len(scalars)))
                scalars.append((int if kind == "int" else dtype or float, self._terms[term]))
        first = len(survey.operands)
        wiring = Wiring(
            tuple(sources[:first]), survey.keywords, tuple(sources[first:]), (*stage.results,), (*stage.reductions,)
        )
        stores, inputs = [self._results[i] for i in stage.results], [self._terms[term] for term in loaded]
        name = survey.reductions[0].reducer.name if survey.function is None else _name_of(survey.function)
        return passes.Elementwise(name, stage.shape, stores, inputs, scalars, survey.function, survey.constants, wiring)


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    try:
        return tuple(np.broadcast_shapes(*shapes))
    except ValueError:
        raise ValueError(f"tensors of shapes {' and '.join(map(str, shapes))} do not broadcast together") from None


def _require_fit(out: Tensor, shape: Shape, dtype: DType) -> None:
    if out.shape != shape:
        raise ValueError(f"`out` has the shape {out.shape}, and its result has {shape}")
    if out.dtype is not dtype:
        raise TypeError(f"`out` holds {out.dtype}, and its result is {dtype}; convert the result with astype")
    if out._geometry.readonly:
        out._storage.refuse_if_shared()
        raise OwnershipError("this tensor is read-only, so it cannot be written; write a copy")
    if out._region.overlaps_itself():
        raise OwnershipError("this tensor overlaps itself, as a broadcast view does, so it cannot be written")


def _fitting(types: Sequence[DType]) -> Callable[[int], int]:
    """Make a function that passes a Python int on, unless one of these types cannot hold it."""
    least, greatest = max(dtype.limits[0] for dtype in types), min(dtype.limits[1] for dtype in types)

    def check(number: int) -> int:
        if not least <= number <= greatest:
            for dtype in types:
                dtypes.literal(number, dtype)
        return number

    return check


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "").strip("_")
    return name if name.isidentifier() else "fused"
