"""Records an eager launch in PyTorch's autograd, as an in-place operation. Importing this imports PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._autograd import CreationMeta, _get_creation_meta

from tilewright.errors import CompileError
from tilewright.launch.definition import Definition
from tilewright.launch.gradients import Backward
from tilewright.launch.options import Options
from tilewright.tensors import foreign, pytorch


def record(definition: Definition, options: Options, plain: Callable[..., None], values: list[Any]) -> None:
    """Call `plain(*values)`, and give its outputs a history if any tensor requires grad."""
    values = definition.adapted(values)
    tensors, written = {}, {}
    for parameter, value in zip(definition.parameters, values, strict=True):
        if parameter.is_tensor and isinstance(tensor := foreign.whole(value), torch.Tensor):
            tensors[parameter.name] = tensor
            if parameter.kind != "in":
                written[parameter.name] = tensor
    if not is_recorded(definition.name, tensors, written):
        return plain(*values)
    outputs = {name: x for name, x in written.items() if x.is_floating_point()}
    for output in outputs.values():
        _require_writable(output)
    wrt = tuple(name for name, x in tensors.items() if x.requires_grad)
    backward, passed = Backward.of(definition, options, definition.converted(values), wrt, outputs)
    operands = outputs | {name: tensors[name] for name in wrt}  # autograd takes the first for the view that changes
    launch = _SavedLaunch(definition.name, backward, list(operands), len(outputs))
    saved = launch.keep(definition, passed, list(written.values()))
    # A function that changes a view may have no other result, so then each output gets a function of its own.
    is_direct = len(outputs) == 1 or not any(output._is_view() for output in outputs.values())
    results = _apply_launch(*operands.values(), (launch, saved, is_direct, plain, values))
    if not is_direct:
        for output, token in zip(outputs.values(), results, strict=True):
            TilewrightWrite.apply(output, token)
    return None


def is_recorded(kernel: str, tensors: dict[str, Any], written: dict[str, Any]) -> bool:
    """Whether a launch on these tensors of PyTorch's matters to autograd. Raise if it does, and cannot be recorded."""
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    if not any(x.requires_grad for x in tensors.values()):
        return False
    for name, x in tensors.items():
        if x.is_complex() and (x.requires_grad or name in written):
            advice = "Pass torch.view_as_real of it, or launch under torch.no_grad()."
            raise CompileError(f"`{name}` of `{kernel}` is complex, and only real floats can be differentiated", advice)
    if not any(x.is_floating_point() for x in written.values()):
        return False
    if torch._C._are_functorch_transforms_active():
        raise TypeError(f"`{kernel}` cannot be differentiated inside torch.vmap or another torch.func transform")
    if torch._C._is_tracing():
        pytorch.refuse_while_tracing()
    if pytorch.forward_mode()._current_level >= 0:  # a function's `forward` would not see the tangents
        for x in tensors.values():
            pytorch.refuse_transformed(x)
    return True


def _require_writable(output: Any) -> None:
    """`mark_dirty` objects only after the launch. So provoke PyTorch's error, by an operation that changes nothing."""
    is_view = output._is_view()
    is_leaf = output.requires_grad and (output._base if is_view else output).is_leaf
    is_special_view = is_view and _get_creation_meta(output) != CreationMeta.DEFAULT
    if is_special_view or is_leaf or (is_view and output.requires_grad and output.is_leaf) or output.is_inference():
        output.mul_(output.new_ones((), requires_grad=True))


class _SavedLaunch:
    """What the backward pass needs of a launch. It holds no tensor of PyTorch's, since autograd must save those.

    `operands` names the function's tensors, of which the first `output_count` are outputs.
    """

    def __init__(self, kernel: str, backward: Backward, operands: list[str], output_count: int) -> None:
        self.kernel, self.backward, self.operands, self.output_count = kernel, backward, operands, output_count
        self._values: list[Any] = []
        self._saved: list[int] = []  # positions among the values
        self._unread: list[tuple[int, str, Any, Any]] = []  # each position with its name, shape and dtype

    def keep(self, definition: Definition, values: list[Any], written: list[Any]) -> list[Any]:
        """Note the values before the launch, and return the tensors to save. Any tables follow the parameters."""
        self._values, saved = values.copy(), []
        for i, parameter in enumerate(definition.parameters):
            if not parameter.is_tensor or (x := foreign.whole(values[i])) is None:
                continue
            is_read = parameter.name in self.backward.reads
            if not isinstance(x, torch.Tensor):
                if is_read:  # nothing would tell us that it has changed
                    with foreign.on_their_stream(written):
                        self._values[i] = foreign.from_dlpack(x).copy()
                continue
            self._values[i] = None
            if is_read:
                self._saved.append(i)
                saved.append(x.clone() if x.is_inference() or is_aliased(x, written) else x)
            else:
                self._unread.append((i, parameter.name, x.shape, x.dtype))
        return saved

    def gradients(self, saved: Sequence[Any], given: dict[str, Any]) -> tuple[Any, ...]:
        """Return the gradient of each tensor that required grad, in the order of `backward.wrt`."""
        values, like = self._values.copy(), next(iter(given.values()))
        for i, x in zip(self._saved, saved, strict=True):
            values[i] = x
        for i, name, shape, dtype in self._unread:
            values[i] = given[name] if name in given else _blank(shape, dtype, like.device)
        backward = self.backward if len(given) == self.output_count else self.backward.given_only(tuple(given))
        return tuple(map(backward.run(values, given).get, backward.wrt))


def is_aliased(x: Any, written: Sequence[Any]) -> bool:
    """Views of one storage share a version, so a launch would spoil even a saved view that it does not overlap."""
    return any(torch._C._is_alias_of(x, output) for output in written)


def _blank(shape: Any, dtype: Any, device: Any) -> Any:
    return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)


def _plain_gradient(grad: Any) -> Any:
    """Autograd may give a gradient in a form that no kernel takes."""
    if torch._C._functorch.is_legacy_batchedtensor(grad):
        raise TypeError("a kernel's backward pass takes no batch of gradients, as torch.vmap or `vectorize` gives")
    if grad._is_zerotensor():
        return grad.new_zeros(()).expand(grad.shape)
    return grad.resolve_neg() if grad.layout is torch.strided else grad.to_dense()


class TilewrightLaunch(torch.autograd.Function):
    """Its results are the outputs if it `is_direct`, and otherwise tokens that stand for their new values."""

    @staticmethod
    def forward(ctx: Any, *operands: Any) -> tuple[Any, ...]:
        launch, saved, is_direct, plain, values = operands[-1]
        plain(*values)  # if it raises, no history has changed
        ctx.launch, outputs = launch, operands[: launch.output_count]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if not is_direct:
            return tuple(_blank(x.shape, x.dtype, x.device) for x in outputs)
        ctx.mark_dirty(*outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        launch, saved = ctx.launch, ctx.saved_tensors
        pytorch.refuse_while_tracing()
        given = {name: _plain_gradient(x) for name, x in zip(launch.operands, grads, strict=False) if x is not None}
        if not given:
            return (None,) * (len(launch.operands) + 1)
        results = only_once(launch.kernel, lambda: launch.gradients(saved, given), (*saved, *given.values()))
        return *map(dict(zip(launch.backward.wrt, results, strict=True)).get, launch.operands), None


# `Function.apply` adds only a test for torch.func, which `is_recorded` has made.
_apply_launch = super(torch.autograd.Function, TilewrightLaunch).apply


class TilewrightWrite(torch.autograd.Function):
    """Gives an output its token's history. The gradient of its old contents comes by way of the token too."""

    @staticmethod
    def forward(ctx: Any, output: Any, token: Any) -> Any:
        ctx.mark_dirty(output)
        ctx.set_materialize_grads(False)
        ctx.is_view = output._is_view()
        return output

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, Any]:
        # Given None for a view, autograd would drop the gradient of the rest of its base.
        needs_zeros = ctx.is_view and ctx.needs_input_grad[0] and grad is not None
        return grad.new_zeros(()).expand(grad.shape) if needs_zeros else None, grad


def only_once(kernel: str, gradients: Callable[[], tuple[Any, ...]], sources: Sequence[Any]) -> tuple[Any, ...]:
    """Call `gradients`, which reads `sources`. Under `create_graph`, differentiating its results will raise."""
    return TilewrightGradient.apply(kernel, gradients, *sources) if torch.is_grad_enabled() else gradients()


class TilewrightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: str, gradients: Callable[[], tuple[Any, ...]], *sources: Any) -> tuple[Any, ...]:
        ctx.kernel = kernel
        return gradients()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(f"`{ctx.kernel}` has no second derivative: its backward pass cannot be differentiated")
