"""Gives the stages of a fused function their tensors and scalars, for operands of given geometries."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.errors import OwnershipError
from tilewright.frontend.build import Scalar
from tilewright.frontend.constants import MISSING
from tilewright.launch.sequences import LaunchSequence, Variable
from tilewright.launch.signature import Parameter
from tilewright.runtime.device import Device
from tilewright.tensor_ops.fusing import explaining, numbers, passes
from tilewright.tensor_ops.fusing.grouping import Grouping, Stage
from tilewright.tensor_ops.fusing.inlining import Source, Wiring
from tilewright.tensor_ops.fusing.survey import Operand, Survey
from tilewright.tensors.geometry import Shape, dense_like
from tilewright.tensors.tensor import Tensor, allocate

# For an operand and an `out` that overlap, by their numbers: whether they are the same elements in the same places.
Overlaps = Mapping[tuple[int, int], bool]


class Staging:
    """Plans one call. The function that `build` gives takes the operands, and then the `outs` if there are any."""

    def __init__(
        self, survey: Survey, operands: Sequence[Any], device: Device, outs: Sequence[Tensor] = (), *,
        overlaps: Overlaps | None = None,
    ) -> None:  # fmt: skip
        self._survey, self._device, self._overlaps = survey, device, dict(overlaps or {})
        self.sequence = LaunchSequence([*operands, *outs])
        given = self.sequence.parameters
        self._terms = {i: self._sent(survey.operands[i], x) for i, x in enumerate(given[: len(operands)])}
        self._results = dict(enumerate(given[len(operands) :]))
        self._grouping = Grouping(survey, {i: x.shape for i, x in enumerate(operands) if isinstance(x, Tensor)})
        for result, out in zip(survey.results, outs, strict=False):
            _require_fit(out, self._grouping.shape_of(result), result.dtype)
        integers = [i for i, operand in enumerate(survey.operands) if operand.kind == "int"]
        for formula, dtype in survey.narrowed:
            self.sequence.check(numbers.range_check(formula, dtype, integers), [given[i] for i in integers])
        self._copy_what_would_be_lost()
        for stage in self._grouping.stages:
            self._add(stage)

    def build(self) -> Callable[..., Any]:
        results = [self._results[i] for i in range(len(self._survey.results))]
        return self.sequence.build(results if self._survey.returns_tuple else results[0], self._survey.guards)

    def explain(self, names: Sequence[str], target: str | None) -> str:
        """`names` are the operands'."""
        labels = {self._terms[i].name: f"`{name}`" for i, name in enumerate(names)}
        labels |= {result.name: f"result {i}" for i, result in self._results.items()}
        return explaining.explain(self.sequence, labels, target)

    def _sent(self, operand: Operand, variable: Variable) -> Variable:
        """Convert a scalar to the form that a launch sends."""
        kind, dtype, _ = operand
        if kind not in ("scalar", "complex") or dtype is None:
            return variable
        convert: Callable[[Any], Any] = functools.partial(dtypes.literal, dtype=dtype)
        if not dtype.is_real:
            convert = Parameter("operand", "typed", Scalar(dtype), MISSING, keyword_only=False).convert
        return self.sequence.computed(convert, variable, convert(variable.example))

    def _copy_what_would_be_lost(self) -> None:
        """Copy each operand that an `out` would overwrite before it has been read."""
        stages, lost = self._grouping.stages, set()
        for (term, out), is_same in self._overlaps.items():
            writer = self._grouping.writer_of(out)
            is_in_place = is_same and out in stages[writer].results
            if any(term in stage.reads for stage in stages[writer + 1 if is_in_place else writer :]):
                lost.add(term)
        for term in sorted(lost):
            x = self._terms[term]
            copy = allocate(x.example.shape, x.example.dtype, self._device)
            self._terms[term] = self.sequence.computed(Tensor.copy, x, copy)
        self._overlaps = {pair: is_same for pair, is_same in self._overlaps.items() if pair[0] not in lost}

    def _add(self, stage: Stage) -> None:
        work = self._work(stage)
        if not stage.reductions:
            passes.add_map(self.sequence, work)
            return
        totals = [self._result(i) for i in stage.endings] or [self._total(term) for term in stage.reductions]
        if totals[0].example.size:
            reducers = tuple(self._survey.reductions[term].reducer for term in stage.reductions)
            ending = self._wiring(stage.reductions, stage.endings, ()) if stage.endings else None
            strides = [_spread_strides(total.example, stage) for total in totals]
            passes.add_folds(self.sequence, work, passes.Folding(stage.axes, reducers, totals, strides, ending))

    def _result(self, number: int) -> Variable:
        """Allocate a result that has no `out`. It follows its operands' order in memory."""
        if number not in self._results:
            result = self._survey.results[number]
            shape = self._grouping.shape_of(result)
            tensors = (self._terms[term].example for term in result.reads if term in self._terms)
            model = next((x.strides for x in tensors if x.shape == shape and 0 not in x.strides), None)
            self._results[number] = self.sequence.allocated(dense_like(self._device, result.dtype, shape, model))
        return self._results[number]

    def _total(self, term: int) -> Variable:
        if term in self._grouping.direct:
            self._terms[term] = self._result(self._grouping.direct[term])
        else:
            dtype, shape = self._survey.reductions[term].reducer.final, self._grouping.shapes[term]
            self._terms[term] = self.sequence.allocated(dense_like(self._device, dtype, shape, None))
        return self._terms[term]

    def _work(self, stage: Stage) -> passes.Elementwise:
        """A kernel's tiles are its inputs', and then the old contents of its stores, where an operand may lie too."""
        survey = self._survey
        in_place = {term: out for term, out in self._overlaps if term in stage.reads and out in stage.results}
        loaded = sorted(stage.reads - in_place.keys())
        old = {term: len(loaded) + stage.results.index(out) for term, out in in_place.items()}
        return passes.Elementwise(
            _name_of(survey),
            stage.shape,
            stores=[self._result(i) for i in stage.results],
            inputs=[self._terms[term] for term in loaded],
            scalars=[
                (int if kind == "int" else dtype or float, self._terms[term])
                for term, (kind, dtype, _) in enumerate(survey.operands)
                if kind not in ("tile", "constant")
            ],
            function=survey.function,
            constants=survey.constants,
            wiring=self._wiring(loaded, stage.results, stage.reductions, old),
        )

    def _wiring(
        self, loaded: Sequence[int], results: Sequence[int], reductions: Sequence[int], old: Mapping[int, int] = {}
    ) -> Wiring:
        survey, first = self._survey, len(self._survey.operands)
        tiles = {term: i for i, term in enumerate(loaded)} | dict(old)
        terms = [*survey.operands, *(Operand("tile", each.reducer.final) for each in survey.reductions.values())]
        constants, scalars = itertools.count(), itertools.count()
        sources = []
        for term, (kind, dtype, _) in enumerate(terms):
            if kind == "tile":
                sources.append(Source(kind, tiles[term]) if term in tiles else Source("unread", dtype=dtype))
            else:
                sources.append(Source(kind, next(constants if kind == "constant" else scalars)))
        wanted = tuple(term - first for term in reductions)
        return Wiring(tuple(sources[:first]), survey.keywords, tuple(sources[first:]), tuple(results), wanted)


def _spread_strides(total: Tensor, stage: Stage) -> Shape:
    """Give a reduction's result a stride for each axis of the stage, which is 0 along just the reduced ones."""
    keeps_axes = total.ndim == len(stage.shape)
    kept = (step or 1 for axis, step in enumerate(total.strides) if not keeps_axes or axis not in stage.axes)
    return tuple(0 if axis in stage.axes else next(kept) for axis in range(len(stage.shape)))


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


def _name_of(survey: Survey) -> str:
    """Name the kernels, as a profile shows them."""
    name = getattr(survey.function, "__name__", "").strip("_") if survey.function else survey.reductions[1].reducer.name
    return name if name.isidentifier() else "fused"
