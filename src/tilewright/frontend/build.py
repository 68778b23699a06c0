"""The frontend's entry point."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from tilewright.dtypes import DType, uint64
from tilewright.errors import CompileError, compiling
from tilewright.frontend import calls
from tilewright.frontend.frames import Compilation, Frame
from tilewright.frontend.guards import Guard, admit
from tilewright.frontend.source import locate
from tilewright.frontend.statements import Statements, run_function
from tilewright.ir.builder import Builder
from tilewright.ir.core import Value
from tilewright.ir.program import Argument, Program, Root
from tilewright.ir.rewrite import simplify
from tilewright.ir.verify import verify
from tilewright.language import checks, composite, trace
from tilewright.language.tile import Tile
from tilewright.language.views import whole


@dataclass(frozen=True)
class Scalar:
    """A parameter that is sent by value."""

    dtype: DType
    weak: bool = False


def build_program(
    function: FunctionType, parameters: dict[str, Any], rank: int, threads: tuple[int, ...], ordered: bool
) -> tuple[Program, list[Guard]]:
    """The IR of a kernel. Each parameter is a `Root`, a `Scalar`, or a constant; `rank` is the grid's."""
    roots = {name: root for name, root in parameters.items() if isinstance(root, Root)}
    program = Program(function.__name__, roots, rank, threads=threads, ordered=ordered)
    compilation = Compilation(program, Builder(program.body, share=False))
    closure = calls.closure_of(function, compilation.surroundings)
    program.location = compilation.builder.location = locate(closure.source.node, closure.source, None)
    outermost = Statements(compilation, Frame(closure.source, function, {}, frozenset()))
    token = trace.ACTIVE.set(trace.Trace(program, compilation.builder, outermost.call))
    try:
        variables = {name: _parameter(name, kind, compilation.builder) for name, kind in parameters.items()}
        with compiling(program.location):
            try:
                run_function(compilation, closure, variables)
            except checks.CertainFaultError as fault:
                certain = fault.error
            else:
                verify(program, "tile")
                return simplify(program), compilation.surroundings.guards
    except TypeError as error:  # of a parameter; those in the body have their line already
        raise CompileError(str(error), location=program.location) from None
    finally:
        trace.ACTIVE.reset(token)
    raise certain


def _parameter(name: str, kind: Any, builder: Builder) -> Any:
    if isinstance(kind, Root):
        return whole(kind)
    if isinstance(kind, Scalar) and not kind.dtype.is_real:
        return composite.decode(
            kind.dtype, (), lambda i: Tile(builder.argument(Argument("words", name, i), uint64)), uint64
        )
    if isinstance(kind, Scalar):
        return Tile(builder.argument(Argument("scalar", name), kind.dtype), weak=kind.weak)
    return admit(kind, name)


@functools.cache
def result_type(function: Callable[..., Any], operands: tuple[DType, ...]) -> DType:
    """What one of the language's own functions gives for scalars of these types. It may raise TypeError."""
    program = Program("", {}, 0)
    token = trace.ACTIVE.set(trace.Trace(program, Builder(program.body), function))
    try:
        unknown = (
            composite.from_values(dtype, (), (Value(leaf) for leaf, _ in composite.leaf_layout(dtype)))
            for dtype in operands
        )
        return function(*unknown).dtype
    finally:
        trace.ACTIVE.reset(token)
