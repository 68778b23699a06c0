"""Runs a kernel's derived backward pass: checks the arguments, allocates, and launches the plan's programs."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tilewright.backends.cuda.remarks import listed
from tilewright.compiler.driver import Generated
from tilewright.dtypes import DType, as_dtype, int64
from tilewright.frontend.build import Scalar
from tilewright.frontend.constants import MISSING
from tilewright.ir.ops.memory import MemoryAccess
from tilewright.ir.ops.values import LaunchArgument
from tilewright.ir.program import Program
from tilewright.ir.roots import Root
from tilewright.launch.call import Call
from tilewright.launch.definition import Definition
from tilewright.launch.dispatcher import Dispatcher
from tilewright.launch.entry import MISSES
from tilewright.launch.forms import Form
from tilewright.launch.memo import remember
from tilewright.launch.options import Options
from tilewright.launch.signature import Parameter
from tilewright.launch.targets import target_info
from tilewright.tensors import foreign, pytorch
from tilewright.tensors.tensor import Tensor, allocate, allocate_unfilled
from tilewright.transforms.gradients.derivative import Buffer, Derivative, Sizes
from tilewright.transforms.gradients.names import blocks_parameter

_MAX_BACKWARDS = 256  # of a kernel


def refuse_vjp_while_tracing() -> None:
    if pytorch.interceptor():
        raise TypeError("PyTorch is tracing, and its graph cannot hold `vjp`; use a kernel with differentiable=True")


def vjp(definition: Definition, options: Options, values: list[Any], grads: Any, wrt: Any) -> dict[str, Any]:
    """`values` are a call's, bound and converted."""
    if not isinstance(grads, Mapping):
        raise TypeError(
            f"`grads` maps each output's name to its gradient, as in {{'y': dy}}; not {type(grads).__name__}"
        )
    given = {name: _as_gradient(name, grad) for name, grad in grads.items() if grad is not None}
    backward, values = Backward.of(definition, options, values, None if wrt is None else _as_names(wrt), given)
    return backward.run(values, given)


def _as_names(wrt: Any) -> tuple[str, ...]:
    names = [wrt] if isinstance(wrt, str) else list(wrt)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"`wrt` takes the names of parameters, as in wrt=['x']; not {type(name).__name__}")
    return tuple(dict.fromkeys(names))


def _as_gradient(name: str, grad: Any) -> Any:
    if not foreign.is_array(grad):
        raise TypeError(f"the gradient of `{name}` must be a tensor or a DLPack array, not {type(grad).__name__}")
    grad = grad if isinstance(grad, Tensor) or pytorch.is_tensor(grad) else foreign.from_dlpack(grad)
    if not as_dtype(grad.dtype).is_float:
        raise TypeError(f"the gradient of `{name}` must hold real floats, not {as_dtype(grad.dtype)}")
    return grad


def float_inputs(program: Program) -> list[str]:
    return [name for name, root in program.roots.items() if root.element.is_float and not root.writable]


def sizes_of(call: Call) -> Sizes:
    target, shapes = target_info(call.device), {name: geometry.shape for name, geometry in call.geometries.items()}
    return Sizes(call.grid, shapes, call.argument, target["multiprocessors"], target["wgmma"])


def block_counts(grid: Sequence[int]) -> dict[str, int]:
    return {blocks_parameter(axis): count for axis, count in enumerate(grid)}


class Backward:
    """The backward pass for the calls that have one key. `reads` names the tensors whose contents it needs."""

    def __init__(
        self, definition: Definition, form: Form, call: Call, wrt: Sequence[str] | None, given: dict[str, DType]
    ) -> None:
        self.form, self._definition, self._parameters, self._call = form, definition, definition.parameters, call
        roots = self.form.analysis.program.roots
        wrt = float_inputs(self.form.analysis.program) if wrt is None else wrt
        _check_names("grads", given, {name: root for name, root in roots.items() if root.writable}, "outputs")
        _check_names("wrt", wrt, roots, "tensors")
        self.wrt, self._given = tuple(wrt), given
        self._narrower: dict[tuple[str, ...], Backward] = {}
        key = self.wrt, *given.items()
        with definition.lock:
            if key not in self.form.derivatives:
                self.form.derivatives[key] = _Derived(Derivative(self.form.analysis.program, wrt, given))
            derived = self.form.derivatives[key]
            self.plan = derived.derivative.plan(sizes_of(call))
            self._steps = [(*derived.kernel(program, self._parameters), grid) for program, grid in self.plan.launches]
        self._entries = [dispatcher.entry(grid) for dispatcher, _, grid in self._steps]
        self._counts = block_counts(call.grid)
        self.reads = frozenset(name for _, touched, _ in self._steps for name in touched if name in roots)

    @staticmethod
    def of(
        definition: Definition, options: Options, values: list[Any], wrt: tuple[str, ...] | None, grads: dict[str, Any]
    ) -> tuple[Backward, list[Any]]:
        """The pass for gradients of these types, and the values to run it on, which include any tables."""
        definition, values = definition.with_tables(values)
        given = tuple((name, as_dtype(grad.dtype)) for name, grad in grads.items())
        key: Any
        try:
            key = definition.entries.key_of(options.grid, *values), options.threads, wrt, given
            known = definition.backwards.get(key)
        except MISSES:  # another library's array, or a wrong argument
            key = known = None
        if known is not None and known.form.is_current():
            return known, values
        with foreign.on_their_stream(map(foreign.whole, values)):
            call = Call(definition.name, definition.parameters, definition.borrowed(values), options)
        made = Backward(definition, definition.form_for(call), call, wrt, dict(given))
        if key is not None:
            # Compiling may have added scalars to the keys.
            key = definition.entries.key_of(options.grid, *values), *key[1:]
            remember(definition.backwards, key, made, _MAX_BACKWARDS)
        return made, values

    def given_only(self, outputs: tuple[str, ...]) -> Backward:
        """The pass for when only these outputs have gradients. It has this form, even if that is no longer current."""
        if outputs not in self._narrower:
            given = {name: self._given[name] for name in outputs}
            self._narrower[outputs] = Backward(self._definition, self.form, self._call, self.wrt, given)
        return self._narrower[outputs]

    def run(self, values: list[Any], grads: dict[str, Any]) -> dict[str, Any]:
        """The results are PyTorch's if any tensor is, and otherwise ours."""
        named = {p.name: foreign.whole(value) for p, value in zip(self._parameters, values, strict=True)}
        like = next(filter(pytorch.is_tensor, (*named.values(), *grads.values())), None)
        self._check_unchanged(named)
        for name, grad in grads.items():
            self._check_gradient(name, grad)
            named[self.plan.given[name]] = grad
            if name not in self.reads:  # only its shape is read, and its layout should not slow the gradient's loads
                named[name] = grad
        if like is not None and sys.modules["torch"].are_deterministic_algorithms_enabled():
            self._require_deterministic()
        with foreign.on_their_stream(named.values()):
            named |= {name: self._allocate(buffer, like) for name, buffer in self.plan.buffers.items()}
        named |= self._counts
        for entry, (dispatcher, _, _), (program, _) in zip(self._entries, self._steps, self.plan.launches, strict=True):
            entry(*(_passed(program, p, named[p.name]) for p in dispatcher.definition.parameters))
        return {name: named[buffer] for name, buffer in self.plan.results.items()}

    def _check_unchanged(self, named: dict[str, Any]) -> None:
        """The buffers are sized for the plan's call, and assigning to `.data` changes a saved tensor unnoticed."""
        for name, root in self.form.analysis.program.roots.items():
            if pytorch.is_tensor(x := named[name]):
                shape = self._call.geometries[name].shape[: root.visible_ndim]
                if (x.shape, as_dtype(x.dtype)) != (shape, root.element):
                    now = f"{tuple(x.shape)} of {as_dtype(x.dtype)}"
                    raise ValueError(f"`{name}` was {shape} of {root.element} at the launch, and is now {now}")

    def _require_deterministic(self) -> None:
        if summed := [f"`{name}`" for name, way in self.plan.ways.items() if way == "summed"]:
            what = f"the backward pass of `{self._definition.name}` adds atomically to the gradient of {listed(summed)}"
            message = f"{what}, but torch.use_deterministic_algorithms(True) is set"
            if not sys.modules["torch"].is_deterministic_algorithms_warn_only_enabled():
                raise RuntimeError(message)
            warnings.warn(message, stacklevel=1)

    def _check_gradient(self, name: str, grad: Any) -> None:
        shape, device = self._call.geometries[name].shape, self._call.device.name
        if grad.shape != shape:
            raise ValueError(f"the gradient of `{name}` must have its shape, {shape}, not {tuple(grad.shape)}")
        if foreign.device_name(grad) != device:
            raise ValueError(f"`{name}` is on {device}, and its gradient on {foreign.device_name(grad)}")

    def _allocate(self, buffer: Buffer, like: Any) -> Any:
        if like is None:
            return (allocate if buffer.is_zeroed else allocate_unfilled)(buffer.shape, buffer.dtype, self._call.device)
        torch = sys.modules["torch"]
        make = torch.zeros if buffer.is_zeroed else torch.empty
        return make(buffer.shape, dtype=getattr(torch, buffer.dtype.name), device=like.device)


def _check_names(argument: str, names: Iterable[str], roots: dict[str, Root], kind: str) -> None:
    known = [name for name, root in roots.items() if not root.is_listing]
    for name in names:
        if name not in known:
            raise ValueError(f"`{argument}` names {name!r}, but this call's {kind} are: {', '.join(known) or 'none'}")
        if not (element := roots[name].element).is_float:
            raise TypeError(f"`{argument}` names `{name}`, which holds {element}; only real floats have gradients")


def _passed(program: Program, parameter: Parameter, value: Any) -> Any:
    return foreign.partition(value, program.roots[parameter.name].piece) if parameter.kind == "out" else value


class _Derived:
    """A derivative, with a kernel for each program that its plans have had."""

    def __init__(self, derivative: Derivative) -> None:
        self.derivative = derivative
        self._kernels: dict[int, tuple[Dispatcher, set[str]]] = {}

    def kernel(self, program: Program, own: Sequence[Parameter]) -> tuple[Dispatcher, set[str]]:
        """Its dispatcher, and the tensors that it touches. `own` are the forward kernel's parameters."""
        if id(program) not in self._kernels:
            touched = {op.root.name for op in program.body.find(MemoryAccess)}
            self._kernels[id(program)] = Dispatcher.of(definition_of(program, own), Options()), touched
        return self._kernels[id(program)]


def definition_of(program: Program, own: Sequence[Parameter]) -> Definition:
    parameters = []
    for name, root in program.roots.items():
        parameter = Parameter(name, "atomic" if root.scope else "in", None, MISSING, keyword_only=False)
        if root.piece is not None:
            axes = tuple(root.grid_axis(axis) for axis in range(root.ndim))
            parameter = parameter._replace(kind="out", splits=root.splits, rows=root.rows, grid_axes=axes)
        parameters.append(parameter)
    scalars = {p.name: p._replace(default=MISSING, keyword_only=False) for p in own}
    read = (op.which.name for op in program.body.find(LaunchArgument) if op.which.kind in ("scalar", "words"))
    count = Parameter("", "int", Scalar(int64), MISSING, keyword_only=False)
    parameters += [scalars.get(name) or count._replace(name=name) for name in dict.fromkeys(read)]
    return Definition(Generated(program), parameters)
