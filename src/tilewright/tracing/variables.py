"""Teaches Dynamo, the tracer of `torch.compile`, what a kernel, a partition and an element type are.

This is the one module that builds on Dynamo's private classes. Its public ways all need `Kernel.__call__` to be a
Python method, which would slow every launch. Dynamo holds each value as a variable. We turn those of a call into plain
values, with fake tensors and symbolic numbers, and record the launch as under any other tracer.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch._dynamo import variables
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, NumpyTensorSource
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols, statically_known_true

from tilewright.dtypes import DType
from tilewright.dtypes.host_data import bind
from tilewright.frontend.constants import constant_key
from tilewright.launch.kernel import Kernel
from tilewright.launch.signature import adapted
from tilewright.launch.targets import target_info
from tilewright.launch.tuning import TunedKernel
from tilewright.tensors import foreign, listings
from tilewright.tracing.aliasing import storage_of
from tilewright.tracing.recording import by_name, is_listing, made_outside, not_traceable, record, traced_partition
from tilewright.tracing.stand_ins import TracedGrids, TracedIndices, TracedValue
from tilewright.tracing.tracer import Tracer


def install() -> None:
    def wrapper(kind: type, guard: Any) -> Callable[..., Any]:
        def wrap(builder: Any, value: Any) -> Any:
            builder.install_guards(guard)
            return kind(value, source=builder.source)

        return wrap

    for traces_numpy in (False, True):
        by_type = VariableBuilder._type_dispatch_impl(traces_numpy)
        by_type[Kernel] = by_type[TunedKernel] = wrapper(KernelVariable, GuardBuilder.TYPE_MATCH)
        by_type[DType] = wrapper(DTypeVariable, GuardBuilder.ID_MATCH)
    by_identity = VariableBuilder._id_dispatch()
    by_identity[id(foreign.partition)] = wrapper(PartitionFunctionVariable, GuardBuilder.ID_MATCH)
    for function in (listings.distinct, listings.segments):
        by_identity[id(function)] = wrapper(IndicesFunctionVariable, GuardBuilder.ID_MATCH)
    by_identity[id(target_info)] = wrapper(TargetInfoVariable, GuardBuilder.ID_MATCH)


def _break_graph(why: str) -> NoReturn:
    """Leave the call to Python, which runs it or raises. Under `fullgraph=True` the user reads `why` instead."""
    unimplemented(gb_type="Call of tilewright that a graph cannot hold", context="", explanation=why, hints=[])
    raise AssertionError("unreachable")


@contextlib.contextmanager
def _breaking_on_errors() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        _break_graph(str(error))


class KernelVariable(variables.UserDefinedObjectVariable):
    def var_getattr(self, tx: Any, name: str) -> Any:
        return variables.GetAttrVariable(self, name) if name == "using" else super().var_getattr(tx, name)

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name in ("using", "__call__"):
            return UsingVariable(self, {}).call_method(tx, name, args, kwargs)
        return super().call_method(tx, name, args, kwargs)

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        return self.call_method(tx, "__call__", args, kwargs)

    def guard_all_but_grid(self) -> None:
        """`using(grid=...)` may give a new kernel each time, so guard on what those kernels share."""
        shared = "_kernels" if isinstance(self.value, TunedKernel) else "_dispatcher"
        install_guard(AttrSource(self.source, shared).make_guard(GuardBuilder.ID_MATCH))

    def field(self, tx: Any, *path: str) -> Any:
        value, source = functools.reduce(getattr, path, self.value), functools.reduce(AttrSource, path, self.source)
        return VariableTracker.build(tx, value, source)


class DTypeVariable(variables.UserDefinedObjectVariable):
    """A type is guarded by identity and never changes, so it is compared and hashed while tracing."""

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        return TypedValueVariable(self, list(args), dict(kwargs))

    def richcompare_impl(self, tx: Any, other: Any, op: str) -> Any:
        theirs = other.as_python_constant() if other.is_python_constant() else getattr(other, "value", None)
        return variables.ConstantVariable.create(getattr(self.value, op)(theirs))

    def hash_impl(self, tx: Any) -> tuple[int, bool]:
        return hash(self.value), False

    # Before PyTorch 2.13, these three are asked instead.
    def var_getattr(self, tx: Any, name: str) -> Any:
        return variables.GetAttrVariable(self, name) if name == "__eq__" else super().var_getattr(tx, name)

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "__eq__":
            return self.richcompare_impl(tx, args[0], name)
        return super().call_method(tx, name, args, kwargs)

    def is_python_hashable(self) -> bool:
        return True


class PartitionFunctionVariable(variables.SkipFunctionVariable):
    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        with _breaking_on_errors():
            given = inspect.signature(foreign.partition).bind(*args, **kwargs).arguments
        array, shape = given.pop("x"), given.pop("shape")
        listing = {name: value for name, value in given.items() if not value.is_constant_none()}
        for kind in (value.python_type() for value in listing.values() if not isinstance(value, IndicesVariable)):
            if kind in (listings.Distinct, listings.Segments):
                _break_graph(made_outside(kind))
        if not _is_tensor(array) or not all(_is_tensor(x) or isinstance(x, IndicesVariable) for x in listing.values()):
            _break_graph("tw.partition is traced only for PyTorch's tensors")
        if isinstance(shape, variables.ListVariable):  # which may change before the launch
            shape = variables.TupleVariable(list(shape.items))
        options = {name: x.call_method(tx, "clone", [], {}) if _is_tensor(x) else x for name, x in listing.items()}
        return PartitionVariable(self, [array, shape], options)


class IndicesFunctionVariable(variables.SkipFunctionVariable):
    """`tw.distinct` or `tw.segments`."""

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        with _breaking_on_errors():
            array, *option = inspect.signature(self.value).bind(*args, **kwargs).args
        if not _is_tensor(array):
            _break_graph(f"tw.{self.value.__name__} is traced only for PyTorch's tensors")
        option = option or [variables.ConstantVariable.create(False)]
        return IndicesVariable(self, [array.call_method(tx, "clone", [], {}), *option], {})


class TargetInfoVariable(variables.SkipFunctionVariable):
    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        plain = _DynamoTracer(tx).plain
        with _breaking_on_errors():
            info = target_info(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})
        return VariableTracker.build(tx, info)


class _CallVariable(VariableTracker):
    """The result of a call that is put off. If the result outlives the graph, the call is made after it."""

    def __init__(self, function: Any, args: list[Any], kwargs: dict[str, Any], **options: Any) -> None:
        super().__init__(**options)
        self.function, self.args, self.kwargs = function, args, kwargs

    def reconstruct(self, codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen(self.function))
        codegen.foreach([*self.args, *self.kwargs.values()])
        count = len(self.args) + len(self.kwargs)
        if self.kwargs:
            codegen.extend_output(codegen.create_call_function_kw(count, tuple(self.kwargs), False))
        else:
            codegen.extend_output(create_call_function(count, False))


class TypedValueVariable(_CallVariable):
    def python_type(self) -> type:
        return type(self.function.value())

    def call_method(self, tx: Any, name: str, *unused: Any) -> Any:
        self.bool_impl(tx)

    def bool_impl(self, tx: Any) -> Any:
        """By default, Dynamo would take this number for true, and for unequal to every other."""
        _break_graph(f"a value that tw.{self.function.value} makes while tracing can only be passed to a kernel")


class PartitionVariable(_CallVariable):
    def python_type(self) -> type:
        return foreign.ForeignPartition

    def var_getattr(self, tx: Any, name: str) -> Any:
        if name != "shape":
            return super().var_getattr(tx, name)
        shape = self.args[1]
        return variables.TupleVariable(list(shape.items) if isinstance(shape, variables.BaseListVariable) else [shape])


class IndicesVariable(_CallVariable):
    def python_type(self) -> type:
        return listings.Distinct if self.function.value is listings.distinct else listings.Segments


class UsingVariable(_CallVariable):
    """The result of `kernel.using(**kwargs)`."""

    def __init__(self, kernel: KernelVariable, kwargs: dict[str, Any], **options: Any) -> None:
        super().__init__(variables.GetAttrVariable(kernel, "using"), [], kwargs, **options)
        self.kernel = kernel

    def python_type(self) -> type:
        return type(self.kernel.value)

    def var_getattr(self, tx: Any, name: str) -> Any:
        return variables.GetAttrVariable(self, name) if name == "using" else super().var_getattr(tx, name)

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "using":
            return self._using(args, kwargs)
        if name == "__call__":
            return self.call_function(tx, args, kwargs)
        return super().call_method(tx, name, args, kwargs)

    def _using(self, args: Any, kwargs: Any) -> Any:
        with _breaking_on_errors():
            inspect.signature(self.kernel.value.using).bind(*args, **kwargs)
        is_tuned = isinstance(self.kernel.value, TunedKernel)  # for which None removes an option
        given = {name: value for name, value in kwargs.items() if is_tuned or not value.is_constant_none()}
        return UsingVariable(self.kernel, self.kwargs | given)

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        kernel, tracer = self.kernel.value, _DynamoTracer(tx)
        with _breaking_on_errors():
            arguments = {name: tracer.argument(kernel, name, x) for name, x in by_name(kernel, args, kwargs).items()}
            options = {name: tracer.plain(value) for name, value in self.kwargs.items() if name != "grid"}
            if (grid := self._grid(tx, tracer)) is not None or "grid" in self.kwargs:
                options["grid"] = grid
            record(tracer, kernel, options, arguments)
        self.kernel.guard_all_but_grid()
        return variables.ConstantVariable.create(None)

    def _grid(self, tx: Any, tracer: _DynamoTracer) -> Any:
        is_tuned = isinstance(self.kernel.value, TunedKernel)
        own = ("_grid",) if is_tuned else ("_options", "grid")
        grid = self.kwargs["grid"] if "grid" in self.kwargs else self.kernel.field(tx, *own)
        if not is_tuned or not issubclass(grid.python_type(), Callable):  # type: ignore[arg-type]
            return tracer.plain(grid)
        configurations = self.kernel.field(tx, "_configurations").items
        return TracedGrids(tuple(tracer.plain(grid.call_function(tx, [each], {})) for each in configurations))


def _is_tensor(variable: Any) -> bool:
    return isinstance(variable, variables.TensorVariable) and not isinstance(variable, variables.NumpyNdarrayVariable)


class _DynamoTracer(Tracer):
    """Converts between Dynamo's variables and plain values, for one call."""

    def __init__(self, tx: Any) -> None:
        self.may_be_saved = tx.output.export or torch.compiler.is_exporting()
        self._tx = tx
        self._variables: dict[int, Any] = {}  # by the identity of their fake tensors and symbolic numbers

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        in_graph = variables.TorchInGraphFunctionVariable(function)
        return self.plain(in_graph.call_function(self._tx, [self._variable(value) for value in args], {}))

    def is_input(self, tensor: Any) -> bool:
        return not self.may_be_saved and storage_of(tensor) in self._inputs

    def note_output(self, tensor: Any) -> None:
        """PyTorch places a view by its offset in its storage, but would not trace again for an input at another."""
        for given in self._inputs.get(storage_of(tensor), ()):
            if given.fake is not tensor and statically_known_true(given.fake.storage_offset() == 0):
                _guard(given.source, lambda other: not other.storage_offset(), "begins its storage")

    def note_histories(self) -> None:
        """A variable remembers that it requires no grad, and Dynamo would then skip a function's own `backward`."""

        def refresh(variable: Any) -> None:
            if type.__instancecheck__(variables.TensorVariable, variable):  # `isinstance` would read a lazy one
                fake = variable.as_proxy().node.meta.get("example_value")
                if not variable.requires_grad and getattr(fake, "requires_grad", False):
                    variable.requires_grad = variable.has_grad_fn = True

        frame, held = self._tx, [self._variables, self._tx.output.side_effects.store_attr_mutations]
        while frame is not None:
            held += [frame.symbolic_locals, frame.stack]
            frame = frame.parent
        VariableTracker.visit(refresh, held)

    @functools.cached_property
    def _inputs(self) -> dict[Any, list[Any]]:
        """The graph's tensor inputs, by their storage."""
        found: dict[Any, list[Any]] = {}
        for given in self._tx.output.tracked_fakes:
            if isinstance(given.fake, torch.Tensor):
                with contextlib.suppress(NotImplementedError):  # a sparse tensor has none
                    found.setdefault(storage_of(given.fake), []).append(given)
        return found

    def _variable(self, value: Any) -> Any:
        if isinstance(value, list):
            return variables.ListVariable([self._variable(item) for item in value])
        return self._variables[id(value)] if id(value) in self._variables else variables.ConstantVariable.create(value)

    def argument(self, kernel: Any, name: str, variable: Any) -> Any:
        """Like `plain`, but a graph must not keep an array that is not PyTorch's, nor skip an adapter."""
        if is_listing(kernel, name) and variable.python_type() is dict:
            return {self.constant(key.vt): self.argument(kernel, name, x) for key, x in variable.items.items()}
        is_tensor = is_listing(kernel, name) or any(
            p.name == name and p.is_tensor for p in kernel._definition.parameters
        )
        if not is_tensor or _is_tensor(variable) or isinstance(variable, PartitionVariable | IndicesVariable):
            return self.plain(variable)
        if variable.python_type() is foreign.ForeignPartition:
            array, shape = (variable.var_getattr(self._tx, part) for part in ("_array", "shape"))
            return traced_partition(self.argument(kernel, name, array), self.plain(shape))
        if not variable.is_python_constant() and not isinstance(variable, variables.SymNodeVariable):
            raise TypeError(not_traceable(kernel, name, variable.python_type()))
        return self.plain(variable)

    def plain(self, variable: Any) -> Any:
        """Return a variable's value. Its tensors are fake, and its numbers may be symbolic."""
        is_unread = isinstance(variable, variables.LazyVariableTracker) and not variable.is_realized()
        if is_unread and isinstance(value := variable.peek_value(), np.generic | np.ndarray):
            return self._guarded(value, variable.source)  # before Dynamo makes a tensor of it
        variable = variable.realize()
        if isinstance(variable, variables.NumpyNdarrayVariable):
            return self._numpy_scalar(variable)
        if isinstance(variable, variables.TensorVariable):
            return self._noted(variable.as_proxy().node.meta["example_value"], variable)
        if isinstance(variable, variables.SymNodeVariable):
            return self._number(variable)
        if isinstance(variable, PartitionVariable):
            listing = {name: self.plain(value) for name, value in variable.kwargs.items()}
            return traced_partition(*map(self.plain, variable.args), **listing)
        if isinstance(variable, IndicesVariable):
            return TracedIndices(variable.function.value.__name__, *map(self.plain, variable.args))
        if isinstance(variable, TypedValueVariable):
            dtype, parts = variable.function.value, tuple(map(self.plain, variable.args))
            named = {name: self.plain(value) for name, value in variable.kwargs.items()}
            return TracedValue(dtype, bind(dtype, parts, named) if named else parts)
        if variable.python_type() in (tuple, list, torch.Size) and isinstance(variable, variables.BaseListVariable):
            return tuple(map(self.plain, variable.items))
        value = self.constant(variable)
        if adapted(value) is not value:
            raise TypeError(f"a graph cannot hold a {type(value).__name__}, which is an argument only by its adapter")
        return value

    def _number(self, variable: Any) -> Any:
        number = variable.sym_num
        is_from_a_float = any(not symbol.is_integer for symbol in free_symbols(number))
        if is_from_a_float and not has_free_unbacked_symbols(number):
            return self.constant(variable)  # as for any operator, but PyTorch would trace twice to find that out
        return self._noted(number, variable)

    def _noted(self, value: Any, variable: Any) -> Any:
        self._variables[id(value)] = variable
        return value

    def constant(self, variable: Any) -> Any:
        """Return a variable's real value, for which alone the graph then holds."""
        variable = variable.realize()
        if isinstance(variable, variables.SymNodeVariable):
            return variable.evaluate_expr(self._tx.output)
        if isinstance(variable, variables.ConstantVariable | DTypeVariable):
            return variable.value
        if isinstance(variable, variables.NumpyNdarrayVariable):
            return self._numpy_scalar(variable)
        if isinstance(variable, variables.TensorVariable):
            raise TypeError("a tensor reaches a kernel only as an argument, and not inside a constant")
        if variable.source is not None:
            return self._at(variable.source)
        if isinstance(variable, variables.NestedUserFunctionVariable):
            return self._function(variable)
        if isinstance(variable, variables.FunctoolsPartialVariable):
            return self._call(functools.partial, [variable.func, *variable.args], variable.keywords)
        if isinstance(variable, TypedValueVariable):
            return self._call(variable.function.value, variable.args, variable.kwargs)
        if isinstance(variable, variables.TupleVariable | variables.ListVariable):
            return variable.python_type()(map(self.constant, variable.items))
        if isinstance(variable, variables.ConstDictVariable):
            return {self.constant(key.vt): self.constant(value) for key, value in variable.items.items()}
        if not variable.is_python_constant():
            kind = variable.python_type_name()
            raise TypeError(f"a graph cannot hold a {kind} that is made while tracing; make it beforehand")
        return variable.as_python_constant()

    def _call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return function(*map(self.constant, args), **{name: self.constant(value) for name, value in kwargs.items()})

    def _function(self, variable: Any) -> types.FunctionType:
        """Make the function that a `lambda` or a `def` in the traced code stands for."""
        cells = variable.closure.items if variable.closure is not None else ()
        contents = [self.constant(self._tx.output.side_effects.load_cell(cell)) for cell in cells]
        defaults, keyword_defaults = (
            None if given is None else self.constant(given) for given in (variable.defaults, variable.kwdefaults)
        )
        closure = tuple(map(types.CellType, contents))
        function = types.FunctionType(variable.get_code(), variable.f_globals, None, defaults, closure)
        function.__kwdefaults__ = keyword_defaults
        return function

    def _numpy_scalar(self, variable: Any) -> Any:
        if isinstance(variable.source, NumpyTensorSource):
            return self._at(variable.source.base)
        known = variable.as_proxy().node.meta["example_value"].constant
        if known is None or known.ndim:
            raise TypeError("a graph cannot hold a NumPy value that is computed while tracing; pass a Python number")
        return known.numpy()[()]

    def _at(self, source: Any) -> Any:
        scope = {"L": self._tx.output.local_scope, "G": self._tx.output.global_scope}
        return self._guarded(source.get_value(scope, {}, {}), source)

    def _guarded(self, value: Any, source: Any) -> Any:
        """Have Dynamo trace again if `source` later gives another constant. It would compare only a function's code."""

        def is_same(other: Any) -> bool:
            return other is value or constant_key(other) == constant_key(value)

        _guard(source, is_same, "is the same constant of a kernel")
        return value


def _guard(source: Any, holds: Callable[[Any], bool], claim: str) -> None:
    def tilewright_guard(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(holds, [f"{source.name} {claim}"], guard.user_stack)

    install_guard(source.make_guard(tilewright_guard))
