"""`einsum` and `tensordot`, as a sequence of contractions of two operands each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.axes import axis_number
from tilewright.dtypes import DType
from tilewright.runtime.devices import get_device
from tilewright.tensor_ops.arrays import empty
from tilewright.tensor_ops.mapping import as_operand, common_device, common_type
from tilewright.tensor_ops.products import labels
from tilewright.tensor_ops.products.factors import Factor, Label, Space
from tilewright.tensor_ops.products.labels import Equation
from tilewright.tensor_ops.products.pairwise import Pair, Step, plan_dots, plan_pair, plan_sum, product_type
from tilewright.tensors import foreign
from tilewright.tensors.geometry import Geometry, Shape, integers
from tilewright.tensors.tensor import Tensor, allocate
from tilewright.tensors.transfer import tensor_of

_MAX_PLANS = 512


def einsum(subscripts: Any, /, *operands: Any, optimize: Any = True) -> Tensor:
    """Multiply the operands along equal labels, and sum over those that the result lacks, as `np.einsum` does.

    The result may be a permuted view, and with one operand and no sum it is a view of that operand.
    `optimize` is taken for NumPy's sake, and changes nothing: three operands or more always get `opt_einsum`'s order.
    """
    if isinstance(subscripts, str):
        return _contract(_parse(subscripts), operands)
    if not operands:
        raise TypeError("einsum takes a string and then the operands, or each operand and then a list of integers")
    arrays, sublists = (subscripts, *operands[1::2]), operands[::2]
    output = arrays[-1] if len(arrays) > len(sublists) else None
    return _contract(labels.from_sublists(sublists, output), arrays[: len(sublists)])


def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    """Sum the products over the last `axes` axes of `a` and the first of `b`, or over a pair of lists of axes."""
    a, b = _as_tensors((a, b), "tensordot")
    paired = dict(zip(*_paired_axes(axes, a.ndim, b.ndim), strict=True))
    for i, j in paired.items():
        if a.shape[i] != b.shape[j]:
            raise ValueError(f"tensordot cannot pair axis {i} of shape {a.shape} with axis {j} of shape {b.shape}")
    right = list(range(a.ndim, a.ndim + b.ndim))
    for i, j in paired.items():
        right[j] = i
    return _contract(Equation((tuple(range(a.ndim)), tuple(right)), None), (a, b))


def _paired_axes(axes: Any, left: int, right: int) -> tuple[Shape, Shape]:
    if not isinstance(axes, tuple | list):
        (count,) = integers(axes, "`axes` of tensordot, unless it is a pair of lists,")
        if not 0 <= count <= min(left, right):
            raise ValueError(f"tensordot cannot sum over {count} axes of tensors that have {left} and {right}")
        return tuple(range(left - count, left)), tuple(range(count))
    if len(axes) != 2:
        raise ValueError(f"`axes` of tensordot must be an integer or a pair, not {axes}")
    of_a, of_b = (
        tuple(axis_number(axis, rank) for axis in integers(tuple(side) if np.iterable(side) else side, "an axis"))
        for side, rank in zip(axes, (left, right), strict=True)
    )
    if not len(of_a) == len(of_b) == len(set(of_a)) == len(set(of_b)):
        raise ValueError(f"tensordot needs as many axes of each tensor, with none named twice, not {axes}")
    return of_a, of_b


_parse = functools.lru_cache(_MAX_PLANS)(labels.parse)


def _contract(equation: Equation, operands: Sequence[Any]) -> Tensor:
    tensors = _as_tensors(operands, "einsum")
    if len(tensors) > 1:
        common_device(tensors)
    plan = _plan(equation, *(x._geometry for x in tensors))
    for places, function in plan.steps:
        tensors.append(function(*[tensors.pop(place) for place in places]))
    return tensors[0]._view(plan.shape, plan.strides)


def _as_tensors(operands: Sequence[Any], name: str) -> list[Tensor]:
    """Host data goes to the device of the others. A Python number takes their type within its kind."""
    if all(x.__class__ is Tensor for x in operands):
        return list(operands)
    given = [foreign.from_dlpack(x) if _is_foreign(x) else x for x in operands]
    tensors = [x for x in given if isinstance(x, Tensor)]
    device = tensors[0]._geometry.device if tensors else get_device()
    types = [dtypes.as_dtype(x.dtype) for x in given if isinstance(x, Tensor | np.ndarray | np.generic)]
    converted = [as_operand(x, device, dtypes.promote_all(types, ()) if types else None) for x in given]
    for x, old in zip(converted, given, strict=True):
        if x is NotImplemented:
            raise TypeError(f"{name} takes tensors, arrays and numbers, not {type(old).__name__}")
    return [x if isinstance(x, Tensor) else tensor_of(x, common_type(converted), device) for x in converted]


def _is_foreign(x: Any) -> bool:
    return foreign.is_array(x) and not isinstance(x, Tensor | np.ndarray)


class _Plan(NamedTuple):
    """Each step takes tensors out of a list, from these places in turn, and puts its result at the end."""

    steps: list[tuple[Sequence[int], Callable[..., Tensor]]]
    shape: Shape  # of the view of the last one that is the result
    strides: Shape


@functools.lru_cache(_MAX_PLANS)
def _plan(equation: Equation, *operands: Geometry) -> _Plan:
    inputs, output, lengths = labels.bind(equation, [x.shape for x in operands])
    space, shape = Space(lengths, operands[0].device), tuple(lengths[label] for label in output)
    factors = [Factor.of(x, term) for x, term in zip(operands, inputs, strict=True)]
    dtype, has_sum = dtypes.promote_all([x.dtype for x in operands], ()), len(output) < len(lengths)
    planner = _Planner(space, factors, tuple(label for label in output if lengths[label] != 1))
    if has_sum or len(operands) > 1:
        dtypes.require_numeric(dtype)
        dtype = product_type(dtype) if has_sum else dtype
        if 0 in lengths.values():
            planner.make_zeros(dtype)
        else:
            planner.contract_all(dtype)
    return _Plan(planner.steps, shape, tuple(planner.factors[0].stride((label,)) for label in output))


class _Planner:
    """Follows the list of tensors with a list of their descriptions."""

    def __init__(self, space: Space, factors: list[Factor], output: tuple[Label, ...]) -> None:
        self.space, self.factors, self.output = space, factors, output
        self.steps: list[tuple[Sequence[int], Callable[..., Tensor]]] = []

    def make_zeros(self, dtype: DType) -> None:
        size, device = self.space.length(self.output), self.space.device
        zeros = self.space.dense(dtype, self.output)
        self._add([0] * len(self.factors), zeros, lambda *unused: allocate((size,), dtype, device))

    def contract_all(self, dtype: DType) -> None:
        for _ in range(len(self.factors)):  # each moves to the end, so they keep their order
            if len(self.factors) == 1 or not self._needed(0).issuperset(self.factors[0].strides):
                self._sum_alone(0, dtype)
            else:
                self._add([0], self.factors[0], _unchanged)
        for places in self._order():
            last, *others = sorted(places, reverse=True)
            for place in others:
                self._multiply(place, last, dtype)
                last = len(self.factors) - 1

    def _order(self) -> list[tuple[int, ...]]:
        if len(self.factors) <= 2:
            return [tuple(range(len(self.factors)))]
        import opt_einsum  # only now, since it takes a while

        symbols = {label: opt_einsum.get_symbol(i) for i, label in enumerate(self.space.lengths)}
        *terms, output = ("".join(symbols[label] for label in term) for term in self._terms())
        shapes = [tuple(self.space.lengths[label] for label in x.strides) for x in self.factors]
        return opt_einsum.contract_path(f"{','.join(terms)}->{output}", *shapes, shapes=True)[0]

    def _terms(self) -> list[Iterable[Label]]:
        return [*(x.strides for x in self.factors), self.output]

    def _needed(self, *places: int) -> set[Label]:
        """The labels of the result, and of the factors that are not at these places."""
        return {label for place, term in enumerate(self._terms()) if place not in places for label in term}

    def _sum_alone(self, place: int, dtype: DType) -> None:
        """Sum a factor in `dtype` over the labels that nothing else has. If there are none, that only converts it."""
        x, space, needed = self.factors[place], self.space, self._needed(place)
        result = space.dense(dtype, x.slowest_first(label for label in x.strides if label in needed))
        self._add_step([place], plan_sum(space, x, result, [label for label in x.strides if label not in needed]))

    def _multiply(self, i: int, j: int, dtype: DType) -> None:
        """Contract the factors at two places, of which `i` is the lower."""
        a, b, space, needed = self.factors[i], self.factors[j], self.space, self._needed(i, j)
        both = dict.fromkeys([*a.slowest_first(a.strides), *b.slowest_first(b.strides)])
        kept = self.output if len(self.factors) == 2 else tuple(label for label in both if label in needed)
        summed = tuple(label for label in both if label not in needed)
        pair = Pair(a, b, space, kept, summed, dtypes.promote(a.dtype, b.dtype))
        if not summed:
            self._add_step([i, j - 1], plan_dots(pair, dtype))
        elif product_type(pair.dtype) is dtype:
            self._add_step([i, j - 1], plan_pair(pair))
        else:  # a third operand has a wider type
            smaller, larger = (i, j - 1) if space.nbytes(a) <= space.nbytes(b) else (j, i)
            self._sum_alone(smaller, dtype)
            self._multiply(larger, len(self.factors) - 1, dtype)

    def _add_step(self, places: list[int], step: Step) -> None:
        self._add(places, step.result, functools.partial(step.run, empty))

    def _add(self, places: list[int], result: Factor, function: Callable[..., Tensor]) -> None:
        for place in places:
            del self.factors[place]
        self.factors.append(result)
        self.steps.append((places, function))


def _unchanged(x: Tensor) -> Tensor:
    return x
