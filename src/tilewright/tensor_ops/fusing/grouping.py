"""Groups a surveyed function's work into stages, for operands of given shapes.

A stage passes over memory once. It has the reductions of one shape along the same axes, or the element-wise results of
one shape, or both. What needs a reduction's result comes in a later stage, which computes afresh from the operands.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.tensor_ops.fusing.survey import Expression, Survey
from tilewright.tensors.geometry import Shape


@dataclass
class Stage:
    """It names reductions by their terms, and results by their places among the function's."""

    shape: Shape
    axes: Shape = ()
    depth: int = 0  # of its reductions: one more than that of the reductions that they read
    reductions: list[int] = field(default_factory=list)
    results: list[int] = field(default_factory=list)  # the element-wise ones
    endings: list[int] = field(default_factory=list)  # those that it computes from its reductions, in their place
    reads: set[int] = field(default_factory=set)


class Grouping:
    """`direct` has the result that a reduction writes itself, by that reduction's term."""

    def __init__(self, survey: Survey, shapes: dict[int, Shape]) -> None:
        self._survey, self.shapes = survey, dict(shapes)
        self._depths = dict.fromkeys(shapes, 0)
        self.direct: dict[int, int] = {}
        self.stages = self._reducing_stages()
        for stage in self.stages:
            self._finish(stage)
        taken = {*self.direct.values(), *(i for stage in self.stages for i in stage.endings)}
        by_shape: dict[Shape, list[int]] = {}
        for i, result in enumerate(survey.results):
            if i not in taken:
                by_shape.setdefault(self.shape_of(result), []).append(i)
        for shape, results in by_shape.items():
            self._place(shape, results)

    def shape_of(self, expression: Expression) -> Shape:
        return broadcast_shape([self.shapes[term] for term in expression.spans])

    def writer_of(self, result: int) -> int:
        """The number of the stage that writes a result."""
        written = ([*stage.results, *stage.endings, *map(self.direct.get, stage.reductions)] for stage in self.stages)
        return next(n for n, results in enumerate(written) if result in results)

    def _reducing_stages(self) -> list[Stage]:
        reductions = self._survey.reductions
        wanted = {term for result in self._survey.results for term in result.reads}
        for term in sorted(reductions, reverse=True):
            if term in wanted:
                wanted.update(reductions[term].operand.reads)
        stages: dict[Any, Stage] = {}
        for term, (reducer, operand, axis, keepdims) in reductions.items():
            shape = self.shape_of(operand)
            axes = reducer.axes(shape, axis)
            self.shapes[term] = tuple(1 if a in axes else n for a, n in enumerate(shape) if keepdims or a not in axes)
            self._depths[term] = depth = 1 + max(map(self._depths.__getitem__, operand.reads), default=0)
            if term in wanted:
                stage = stages.setdefault((shape, axes, depth), Stage(shape, axes, depth))
                stage.reductions.append(term)
                stage.reads.update(operand.reads)
        return sorted(stages.values(), key=lambda stage: stage.depth)

    def _finish(self, stage: Stage) -> None:
        """Let a stage compute the results that come from its reductions, if nothing else needs those."""
        own = set(stage.reductions)
        readers = {i: result for i, result in enumerate(self._survey.results) if own.intersection(result.reads)}
        are_alone = all(
            term in own and self.shapes[term] == self.shape_of(result)
            for result in readers.values()
            for term in result.reads
        )
        do_work = any(result.term is None for result in readers.values())
        if are_alone and do_work and all(own.isdisjoint(other.reads) for other in self.stages):
            stage.endings = list(readers)
            return
        for i, result in readers.items():
            if result.term is not None:
                self.direct.setdefault(result.term, i)

    def _place(self, shape: Shape, results: list[int]) -> None:
        """Have element-wise results share the last pass over their shape, if all that they need is ready by then."""
        reads = {term for i in results for term in self._survey.results[i].reads}
        needed_depth = max(map(self._depths.__getitem__, reads), default=0)
        hosts = [stage for stage in self.stages if stage.shape == shape and stage.depth > needed_depth]
        if hosts and 0 not in shape:
            hosts[-1].results = results
            hosts[-1].reads |= reads
        else:
            self.stages.append(Stage(shape, results=results, reads=reads))


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    try:
        return tuple(np.broadcast_shapes(*shapes))
    except ValueError:
        raise ValueError(f"tensors of shapes {' and '.join(map(str, shapes))} do not broadcast together") from None
