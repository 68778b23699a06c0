"""The frontend's entry point."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.dtypes import DType, float64, uint64
from tilewright.errors import CompileError, compiling
from tilewright.frontend import calls, pitfalls
from tilewright.frontend.constants import admit
from tilewright.frontend.frames import Compilation, Frame
from tilewright.frontend.guards import Guard
from tilewright.frontend.source import find_source, locate
from tilewright.frontend.statements import Statements, run_function
from tilewright.ir.core import Level, Value
from tilewright.ir.program import Program
from tilewright.ir.rewrite import simplify
from tilewright.ir.roots import Argument, Root
from tilewright.ir.untyped import UntypedBuilder, widen
from tilewright.ir.verify import verify
from tilewright.language import checks, composite, operands, packing, trace
from tilewright.language.methods import TILE_SEMANTICS
from tilewright.language.tile import Tile
from tilewright.language.views import whole


@dataclass(frozen=True)
class Scalar:
    """A parameter that is sent by value."""

    dtype: DType
    weak: bool = False


class Request(NamedTuple):
    """A kernel to compile. Each parameter is a `Root`, a `Scalar`, or a constant; `rank` is the grid's."""

    function: Any
    parameters: dict[str, Any]
    rank: int
    threads: tuple[int, ...]
    ordered: bool
    floats: DType
    messages_read: bool = True


class Built(NamedTuple):
    """`precisions` has the type that each `float` parameter is used in."""

    program: Program
    guards: list[Guard]
    precisions: dict[str, DType]


def build_program(request: Request, wide_collectives: frozenset[int] = frozenset()) -> Built:
    """Trace the kernel. If an untyped float turns out to cross threads as a float64, trace it again knowing that."""
    function, parameters, rank, threads, ordered, floats, messages_read = request
    roots = {name: root for name, root in parameters.items() if isinstance(root, Root)}
    program = Program(function.__name__, roots, rank, threads=threads, ordered=ordered)
    builder = UntypedBuilder(program.body)
    source = find_source(function)
    compilation = Compilation(program, builder)
    program.location = builder.location = locate(source.node, source, None)
    outermost = Statements(compilation, Frame(source, function, {}, frozenset()))
    tracing = trace.Trace(
        program,
        builder,
        TILE_SEMANTICS,
        call=outermost.call,
        surroundings=compilation.surroundings,
        floats=floats,
        wide_collectives=wide_collectives,
        messages_read=messages_read,
    )
    _trace(compilation, request, tracing)
    with compiling(program.location):
        widening = widen(program.body, builder)
    if widening.collectives:
        return build_program(request, wide_collectives | widening.collectives)
    pitfalls.check_literals(program.body, builder.exact)
    names = (name for name, kind in parameters.items() if isinstance(kind, Scalar) and kind.weak)
    precisions = {name: float64 if name in widening.parameters else floats for name in names}
    with compiling(program.location):
        verify(program, Level.TILE)
        return Built(simplify(program), compilation.surroundings.guards, precisions)


def _trace(compilation: Compilation, request: Request, tracing: trace.Trace) -> None:
    """Run the kernel's syntax tree, which fills the program."""
    location = tracing.program.location
    token = trace.ACTIVE.set(tracing)
    try:
        variables = {name: _parameter(name, kind, tracing.builder) for name, kind in request.parameters.items()}
        closure = calls.closure_of(request.function, compilation.surroundings)
        with compiling(location):
            try:
                run_function(compilation, closure, variables)
            except checks.CertainFaultError as fault:
                certain = fault.error
            else:
                return
    except TypeError as error:  # of a parameter; those in the body have their line already
        raise CompileError(str(error), location=location) from None
    finally:
        trace.ACTIVE.reset(token)
    raise certain  # outside the handlers, which would make it a CompileError


def _parameter(name: str, kind: Any, builder: UntypedBuilder) -> Any:
    if isinstance(kind, Root):
        return whole(kind)
    if isinstance(kind, Scalar) and not kind.dtype.is_real:
        return packing.decode(
            kind.dtype, (), lambda i: Tile(builder.argument(Argument("words", name, i), uint64)), uint64
        )
    if isinstance(kind, Scalar):
        value = builder.argument(Argument("scalar", name), kind.dtype)
        return operands.weak_scalar(value) if kind.weak else Tile(value)
    return admit(kind, name)


@functools.cache
def result_type(function: Callable[..., Any], operands: tuple[DType, ...]) -> DType:
    """Find the type that a function of the language gives for scalars of these types. It may raise TypeError."""
    program = Program("", {}, 0)
    token = trace.ACTIVE.set(trace.Trace(program, UntypedBuilder(program.body), TILE_SEMANTICS, function))
    try:
        unknown = (
            composite.from_values(dtype, (), (Value(leaf) for leaf, _ in composite.leaf_layout(dtype)))
            for dtype in operands
        )
        return function(*unknown).dtype
    finally:
        trace.ACTIVE.reset(token)
