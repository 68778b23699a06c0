"""Notices the habits of CUDA, Numba and PyTorch that mean something else here. Those that are legal get a warning."""

from __future__ import annotations

import ast
import functools
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from tilewright.dtypes import float32
from tilewright.errors import CompileError, Location
from tilewright.frontend.frames import Frame
from tilewright.ir.core import Region, Value
from tilewright.ir.rewrite import has_effect, needed
from tilewright.language import grid_indices, operands
from tilewright.language.tile import Tile
from tilewright.language.views import Out
from tilewright.language.windows import View

_GRID_STRIDE = "A grid-stride loop becomes a partition of the output: loop over range(rank, y.extent[0], threads)."
_NUMBA_NAMES = {
    "grid": "A thread's element is tw.this_block().rank in its piece `y`, and y.offset[0] plus that in an input.",
    "gridsize": _GRID_STRIDE,
    "threadIdx": "Use tw.thread_index(), or tw.this_block().rank.",
    "blockIdx": "Use tw.block_index(), or a piece's .index.",
    "blockDim": "Use tw.this_block().size.",
    "gridDim": "Use tw.grid_shape().",
    "syncthreads": "Use tw.this_block().sync().",
    "syncwarp": "Use tw.this_warp().sync().",
    "laneid": "Use tw.this_warp().rank.",
    "atomic": "Declare the parameter tw.Atomic, and use its methods, as in y.add(i, v).",
}
_PYTORCH_CASTS = ("to", "float", "half", "bfloat16", "double")
_PYTORCH_KEYWORDS = {"dim": "axis", "keepdim": "keepdims", "keep_dims": "keepdims"}
_ARITHMETIC = ("add", "sub", "mul", "div", "fma", "pow")
_WARNED: dict[Any, Any] = {}  # so that a line which is traced again warns once


def in_place_of(holder: Any, name: str) -> str:
    """Give advice for an attribute that `holder` lacks, or that a kernel cannot use."""
    if isinstance(holder, View) and name == "size":
        sizes = ".extent, or for the whole tensor of its .whole_shape" if isinstance(holder, Out) else ".shape"
        return f"Use math.prod of its {sizes}."
    if isinstance(holder, Tile) and name in _PYTORCH_CASTS:
        return "Convert a tile with `.astype(dtype)`."
    is_ours = isinstance(holder, ModuleType) and holder.__name__ == "tilewright"
    return _NUMBA_NAMES.get(name, "") if is_ours or is_numba_s(holder, name) else ""


def check_keywords(error: TypeError) -> None:
    """If a call failed for a keyword that NumPy spells otherwise, raise an error that says so."""
    for theirs, ours in _PYTORCH_KEYWORDS.items():
        if f"unexpected keyword argument '{theirs}'" in str(error):
            raise CompileError(str(error), f"Functions that take it call it `{ours}`, as NumPy does.") from None


def is_numba_s(holder: Any, name: str) -> bool:
    """Whether this names one of Numba's intrinsics, which only Numba can compile."""
    return isinstance(holder, ModuleType) and holder.__name__ == "numba.cuda" and name in _NUMBA_NAMES


def warn(message: str, advice: str, location: Location | None) -> None:
    assert location is not None
    warnings.warn_explicit(f"{message}. {advice}", UserWarning, location.file, location.line, registry=_WARNED)


def check_bound(index: Any, bound: ast.expr, frame: Frame, location: Location | None) -> None:
    """Warn of `i < y.shape[0]` with an `i` that counts through the grid, which holds only in the first piece."""
    if (
        isinstance(bound, ast.BinOp)
        and isinstance(bound.op, ast.Add | ast.Sub)
        and isinstance(bound.right, ast.Constant)
    ):
        bound = bound.left
    if (size := _piece_size(bound, frame)) and grid_indices.is_global(index):
        name, axis = size
        message = f"{name}.shape[{axis}] is the size of one piece of `{name}`, but this index counts through all pieces"
        advice = f"The tensor's size is {name}.whole_shape[{axis}]. Index the piece from 0 to {name}.extent[{axis}]."
        warn(message, f"{advice} {_GRID_STRIDE}", location)


def check_equality(a: Any, b: Any, location: Location | None) -> None:
    """Warn of `v == (0, 0, 0)`, which is a constant."""
    if any(map(operands.is_vector, (a, b))) and any(isinstance(x, tuple) for x in (a, b)):
        warn("a vector never equals a tuple", "Compare it with a vector: `all(v == v.dtype(*items))`.", location)


def advice_on_assert(test: ast.expr, frame: Frame) -> str:
    """Give advice for `assert x.shape == y.shape` and the like."""
    owners = [node.value for node in ast.walk(test) if isinstance(node, ast.Attribute) and node.attr == "shape"]
    pieces = [piece for owner in owners if (piece := _piece(owner, frame)) is not None and any(piece._root.piece or ())]
    if not pieces or len(pieces) == len(owners):
        return ""
    name = pieces[0]._root.label
    return f"{name}.shape is the shape of one piece. The tensor's is {name}.whole_shape."


def _piece(node: ast.expr, frame: Frame) -> Out | None:
    value = frame.variables.get(node.id) if isinstance(node, ast.Name) else None
    return value if isinstance(value, Out) else None


def _piece_size(node: ast.expr, frame: Frame) -> tuple[str, int] | None:
    """Name the output and the axis, if `node` is a piece's fixed size, or a variable that only ever holds one."""
    if isinstance(node, ast.Name):
        node = _sole_values(frame.source.node).get(node.id, node)
    match node:
        case ast.Subscript(ast.Attribute(owner, "shape"), ast.Constant(int(axis))):
            pass
        case ast.Call(ast.Name("len"), [owner]):
            axis = 0
        case _:
            return None
    piece = _piece(owner, frame)
    if piece is None or axis >= piece.ndim or not grid_indices.is_cut(piece._root, axis):
        return None
    return piece._root.label, axis


@functools.lru_cache(maxsize=1024)
def _sole_values(function: ast.AST) -> dict[str, ast.expr]:
    """Map each name that a function assigns just once to its value's expression."""
    nodes = list(ast.walk(function))
    stored = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    assignments = (node for node in nodes if isinstance(node, ast.Assign))
    pairs = (pair for node in assignments for target in node.targets for pair in bindings(target, node.value))
    return {name: value for name, value in pairs if stored.count(name) == 1}


def bindings(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    """Pair each name in an assignment's target with the expression that it gets."""
    if isinstance(target, ast.Name):
        yield target.id, value
    elif isinstance(target, ast.Tuple) and not any(isinstance(inner, ast.Starred) for inner in target.elts):
        items = (
            value.elts
            if isinstance(value, ast.Tuple)
            else [ast.Subscript(value, ast.Constant(i)) for i in range(len(target.elts))]
        )
        for inner, item in zip(target.elts, items, strict=False):
            yield from bindings(inner, item)


def check_literals(body: Region, exact: dict[Value, Any]) -> None:
    """Warn of arithmetic with a number that float32 has made infinite or zero. `exact` has each as it was written."""
    lost = {
        value: float(number)
        for value, number in exact.items()
        if value.dtype is float32 and value.constant in (0, np.inf, -np.inf) and float(number) != value.constant
    }
    if not lost:
        return
    live, _ = needed(body, has_effect)  # a result that nothing uses is never widened
    for op in body.walk():
        for value in op.operands if op.kind in _ARITHMETIC and op in live else ():
            if value in lost:
                number = lost.pop(value)
                message = f"floats default to float32, in which {number!r} is {value.constant}"
                advice = (
                    f"Write tw.float64({number!r}), or give the decorator floats=tw.float64 if no operand is a float32."
                )
                warn(message, advice, op.location)
