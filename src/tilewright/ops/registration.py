"""Registers an operator with PyTorch's dispatcher, as `tilewright::name`. Importing this imports PyTorch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled

from tilewright.ops import autocast
from tilewright.ops.autograd import differentiable, owned
from tilewright.ops.batching import each_result
from tilewright.ops.declaration import Autocast, Operator

_LIBRARY = torch.library.Library("tilewright", "FRAGMENT")  # `tw.torch.custom_op` shares the namespace
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
Kernel = Callable[..., Any]


def register(operator: Operator) -> Kernel:
    """Return a function that calls the operator through the dispatcher."""
    _LIBRARY.define(operator.schema, tags=_TAGS)
    overload = getattr(torch.ops.tilewright, operator.name).default
    defaults = tuple(parameter.default_value for parameter in overload._schema.arguments)

    def completed(kernel: Kernel) -> Kernel:
        """The dispatcher drops the last arguments where they have their defaults."""
        if not overload._schema.arguments[-1].has_default_value():
            return kernel
        return lambda *args: kernel(*args, *defaults[len(args) :])

    run = completed(operator.run_as_allocated or operator.run_on_pytorch)
    _LIBRARY.impl(overload, _unseen_by_dynamo(lambda *args: _padded(owned(run(*args)))), "CompositeExplicitAutograd")
    _LIBRARY.impl(overload, _autograd_kernel(operator, overload, run, defaults), "Autograd", with_keyset=True)
    torch.library.register_fake(overload, completed(functools.partial(_fake, operator)), lib=_LIBRARY)
    torch.library.register_vmap(overload, functools.partial(_batched, operator, defaults), lib=_LIBRARY)
    if rule := operator.autocast:
        for device in autocast.devices_of(rule):
            key = autocast.KEYS[device]
            _LIBRARY.impl(overload, _autocast_kernel(rule, overload, key), key)
    if operator.supersedes:
        _register_superseded(*operator.supersedes)
    if not operator.wanted_if:
        return overload
    flags = [None if name is None else operator.parameters.index(name) for name in operator.wanted_if]
    return lambda *args: tuple(y if i is None or args[i] else None for y, i in zip(overload(*args), flags, strict=True))


def _register_superseded(schema: str, function: Kernel) -> None:
    overload = getattr(torch.ops.tilewright, _LIBRARY.define(schema, tags=_TAGS)).default
    defaults = tuple(parameter.default_value for parameter in overload._schema.arguments)
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):  # without the second, vmap loops
        _LIBRARY.impl(overload, lambda *args: _padded(function(*args, *defaults[len(args) :])), key)


def _padded(result: Any) -> Any:
    """Put an empty tensor for each None, since some of PyTorch's fallbacks take no optional result."""
    if type(result) is not tuple:
        return result
    return tuple([result[0].new_empty(0) if x is None else x for x in result])


def _unseen_by_dynamo(kernel: Kernel) -> Kernel:
    """Dynamo would compile a kernel that a skipped frame calls. Unlike `torch.compiler.disable`, this costs no time."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


def _plain_key_sets() -> set[int]:
    """The dispatch keys of an ordinary call on ordinary tensors, in which nothing stands between autograd and us."""
    found = set()
    for backend, autograd in ((DispatchKey.CPU, DispatchKey.AutogradCPU), (DispatchKey.CUDA, DispatchKey.AutogradCUDA)):
        found.add((DispatchKeySet(backend) | DispatchKeySet(autograd)).raw_repr())
    return found


def _autograd_kernel(operator: Operator, overload: Any, run: Kernel, defaults: tuple[Any, ...]) -> Kernel:
    apply, plain = differentiable(operator, in_dispatcher=True), _plain_key_sets()
    is_grad_enabled, forward_ad = torch.is_grad_enabled, torch.autograd.forward_ad
    has_seen_duals = False  # remembered, since a graph of Dynamo's enters a dual level without telling `forward_ad`

    @_unseen_by_dynamo
    def kernel(keys: Any, *args: Any) -> Any:
        nonlocal has_seen_duals
        has_grad, has_seen_duals = is_grad_enabled(), has_seen_duals or forward_ad._current_level >= 0
        if not has_grad and not has_seen_duals and keys.raw_repr() in plain:
            return _padded(owned(run(*args)))  # the path of compiled code
        if operator.refuses_gradients and has_grad and torch._C._any_requires_grad(*args):
            operator.refuse_gradient()
        has_tangents = torch._C._is_fwd_grad_enabled()

        def below(*args: Any) -> Any:
            with contextlib.ExitStack() as stack:
                if torch._C._are_functorch_transforms_active():  # the outer levels need what a Function turns off
                    stack.enter_context(torch.set_grad_enabled(has_grad))
                    stack.enter_context(_set_fwd_grad_enabled(has_tangents))
                stack.enter_context(torch._C._AutoDispatchBelowAutograd())
                return overload.redispatch(keys & torch._C._after_autograd_keyset, *args)

        with enable_single_level_autograd_function():
            return apply(*args, *defaults[len(args) :], below)

    return kernel


def _autocast_kernel(rule: Autocast, overload: Any, key: str) -> Kernel:
    keys = DispatchKeySet(getattr(DispatchKey, key))

    @_unseen_by_dynamo
    def kernel(*args: Any) -> Any:
        cast = autocast.cast(rule, args)
        with torch._C._ExcludeDispatchKeyGuard(keys):
            return overload(*cast)

    return kernel


def _check(operator: Operator, args: Sequence[Any]) -> None:
    """Check the sizes that a tracer has seen, but add no guard: `run` checks those of each call again."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode  # only now, since it imports SymPy

    if operator.check is None:
        return
    sizes = (size for x in args for size in (x.shape if isinstance(x, torch.Tensor) else [x]))
    symbol = next((size for size in sizes if isinstance(size, torch.SymInt)), None)
    unguarded = contextlib.nullcontext() if symbol is None else symbol.node.shape_env.suppress_guards()
    with unguarded, contextlib.suppress(GuardOnDataDependentSymNode):
        operator.check(*args)


def _fake(operator: Operator, *args: Any) -> Any:
    _check(operator, args)
    return _padded(owned(operator.allocate(*args)))


def _batched(operator: Operator, defaults: tuple[Any, ...], info: Any, axes: Sequence[int | None], *args: Any) -> Any:
    """Use the operator's rule if it has one for these arguments, and otherwise make a call for each sample."""
    size, missing = info.batch_size, defaults[len(args) :]
    if operator.autocast:  # a batched tensor reaches this rule before it reaches autocast's
        args = autocast.cast(operator.autocast, args)
    args = (*(x if axis is None else x.movedim(axis, 0) for x, axis in zip(args, axes, strict=True)), *missing)
    is_batched = [axis is not None for axis in axes] + [False] * len(missing)

    def sample(pick: Callable[[Any], Any]) -> list[Any]:
        return [pick(x) if has else x for x, has in zip(args, is_batched, strict=True)]

    shaped_like_one = sample(lambda x: x.new_empty(()).expand(x.shape[1:]))
    _check(operator, shaped_like_one)  # or the batch might pass for an axis that a sample lacks
    result = operator.batch and operator.batch(operator, size, is_batched, *args)
    if result is None and size == 0:
        result = each_result(lambda y: y.new_empty((0, *y.shape)), operator.allocate(*shaped_like_one))
    elif result is None:
        results = [operator.call(*sample(lambda x, i=i: x[i])) for i in range(size)]  # type: ignore[misc]
        result = each_result(lambda *alike: torch.stack(alike), *results)
    return _padded(result), each_result(lambda _: 0, result)
