"""Reads the subscripts of `einsum`, and checks them against the operands' shapes.

A label is a letter, an integer of the sublist form, or for an axis that `...` covers, its negative place from the end.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.tensor_ops.products.factors import Label
from tilewright.tensors.geometry import Shape

_DOTS = "..."
Term = tuple[Label, ...]


class Equation(NamedTuple):
    inputs: tuple[Term, ...]
    output: Term | None  # None if it is implicit


def parse(text: str) -> Equation:
    inputs, arrow, output = "".join(text.split()).partition("->")
    return Equation(
        tuple(_letters(term, text) for term in inputs.split(",")), _letters(output, text) if arrow else None
    )


def _letters(term: str, text: str) -> Term:
    before, dots, after = term.partition(_DOTS)
    for letter in before + after:
        if not letter.isalpha():
            rule = "each operand takes letters and at most one '...', and the result follows one '->'"
            raise ValueError(f"einsum cannot read {letter!r} in {text!r}: {rule}")
    return (*before, dots, *after) if dots else tuple(term)


def from_sublists(inputs: Sequence[Any], output: Any) -> Equation:
    return Equation(tuple(map(_numbers, inputs)), None if output is None else _numbers(output))


def _numbers(sublist: Any) -> Term:
    try:
        term = tuple(_DOTS if label is ... else operator.index(label) for label in sublist)
    except TypeError:
        forms = "a string and then the operands, or each operand and then a list of integers"
        raise TypeError(f"einsum takes {forms}, but a {type(sublist).__name__} is no such list") from None
    if term.count(_DOTS) > 1 or any(isinstance(label, int) and label < 0 for label in term):
        raise ValueError(f"einsum's sublists hold integers from 0 up and at most one `...`, unlike {list(sublist)}")
    return term


def bind(equation: Equation, shapes: Sequence[Shape]) -> tuple[list[Term], Term, dict[Label, int]]:
    """Give a label for each axis of each operand, the same for the result, and the length of each label."""
    if len(equation.inputs) != len(shapes):
        raise ValueError(f"einsum has subscripts for {len(equation.inputs)} operands, but was given {len(shapes)}")
    inputs, lengths = [], dict[Label, int]()
    for number, (term, shape) in enumerate(zip(equation.inputs, shapes, strict=True)):
        labels = _expanded(term, len(shape) - len(term) + 1)
        if len(labels) != len(shape):
            raise ValueError(f"einsum's operand {number} has the shape {shape}, which does not fit {_spelled(term)}")
        inputs.append(labels)
        own: dict[Label, int] = {}
        for label, length in zip(labels, shape, strict=True):
            if own.setdefault(label, length) != length:
                raise ValueError(f"einsum takes a diagonal along {label!r}, but operand {number} has the shape {shape}")
            known = lengths.get(label, 1)
            if 1 not in (known, length) and known != length:
                name = "an axis of '...'" if _is_dotted(label) else f"the label {label!r}"
                raise ValueError(f"in einsum, {name} has the length {length} in operand {number}, but {known} before")
            lengths[label] = known if length == 1 else length
    return inputs, _output(equation, sum(map(_is_dotted, lengths))), lengths


def _output(equation: Equation, dotted: int) -> Term:
    counts = Counter(label for term in equation.inputs for label in term if label != _DOTS)
    if equation.output is None:
        return _expanded((_DOTS, *sorted(label for label, count in counts.items() if count == 1)), dotted)
    for label, count in Counter(equation.output).items():
        if count > 1:
            raise ValueError(f"einsum's result names the label {label!r} twice")
        if label not in counts and label != _DOTS:
            raise ValueError(f"einsum's result has the label {label!r}, which no operand has")
    if dotted and _DOTS not in equation.output:
        raise ValueError("einsum's operands have axes under '...', so the result needs a '...' too")
    return _expanded(equation.output, dotted)


def _expanded(term: Term, dotted: int) -> Term:
    if _DOTS not in term:
        return term
    at = term.index(_DOTS)
    return (*term[:at], *range(-dotted, 0), *term[at + 1 :])


def _is_dotted(label: Label) -> bool:
    return isinstance(label, int) and label < 0


def _spelled(term: Term) -> str:
    letters = [label for label in term if isinstance(label, str)]
    return repr("".join(letters)) if len(letters) == len(term) else f"[{', '.join(map(str, term))}]"
