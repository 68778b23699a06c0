"""`torch.ops.tilewright.differentiable_launch`, which stands for a differentiable kernel's launch, and `vjp`.

On real tensors it is the eager launch, which autograd records. While a compiler traces autograd, it becomes a launch
into temporaries, with `vjp` as its backward pass, and a `copy_` into each output. A function that wrote the outputs
itself would do so with gradients off, and the compiler would take it for a write that autograd must not see.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tilewright.launch.autograd import is_recorded, only_once
from tilewright.tensors import pytorch
from tilewright.tracing import operators
from tilewright.tracing.aliasing import storage_of
from tilewright.tracing.references import resolve
from tilewright.tracing.replay import count_read, launcher_for, tensor_operands


class _Launch(NamedTuple):
    """`wrt` has the place of each tensor that requires grad, among the outputs and then the saved inputs."""

    kernel: str
    call: str
    written: Sequence[Any]
    read: list[Any]
    integers: list[Any]
    floats: Any
    wrt: list[int]
    is_blank: list[bool]  # for each output, whether nothing has written it yet


def _launch(call: str, read: list[Any], integers: list[Any], floats: Any, *written: Any) -> None:
    is_real = all(type(x) in pytorch.PLAIN_CLASSES and not x.is_meta for x in (*written, *read))
    if is_real and not pytorch.interceptor():
        return launcher_for(call)(written, read, integers, floats)
    fields = json.loads(call)
    kernel, saved_count = resolve(fields["kernel"])._definition.name, count_read([*fields["arguments"].values()])
    places = {name: i if kind == "written" else len(written) + i for name, (kind, i) in tensor_operands(fields).items()}
    tensors = {name: (*written, *read)[place] for name, place in places.items()}
    if not is_recorded(kernel, tensors, {name: x for name, x in tensors.items() if places[name] < len(written)}):
        return operators.LAUNCHES[len(written)](call, read, integers, floats, *written)
    from tilewright.tracing.functionalisation import is_uninitialised, lasting_copy  # late, since it imports SymPy

    wrt = [name for name, x in tensors.items() if x.requires_grad]
    call = json.dumps(fields | {"gradients": {"wrt": wrt, "saved": saved_count}})
    blanks = [is_uninitialised(x) for x in written]
    launch = _Launch(kernel, call, written, read, integers, floats, [places[name] for name in wrt], blanks)
    # The kernel is compiled only when the graph runs, so we cannot know what its backward pass will leave unread.
    old = [x if is_blank else lasting_copy(x) for x, is_blank in zip(written, blanks, strict=True)]
    storages = set(map(storage_of, written))
    inputs = [lasting_copy(x) if storage_of(x) in storages else x for x in read[:saved_count]]
    for output, result in zip(written, TilewrightTracedLaunch.apply(launch, *old, *inputs), strict=True):
        output.copy_(result)
    return None


class TilewrightTracedLaunch(torch.autograd.Function):
    """From the outputs' old contents and the inputs, to the outputs' new contents."""

    @staticmethod
    def forward(ctx: Any, launch: _Launch, *tensors: Any) -> tuple[Any, ...]:
        outputs = zip(launch.written, launch.is_blank, strict=True)
        results = [torch.empty_like(x) if is_blank else x.clone() for x, is_blank in outputs]
        stamp = results[0].new_empty(1, dtype=torch.int64)
        operators.LAUNCHES[len(results) + 1](launch.call, launch.read, launch.integers, launch.floats, *results, stamp)
        ctx.launch, ctx.types = launch._replace(written=(), read=[]), [(x.shape, x.dtype) for x in results]
        old = (None if is_blank else x for x, is_blank in zip(tensors, launch.is_blank, strict=False))
        ctx.save_for_backward(stamp, *old, *tensors[len(results) :])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        launch, (stamp, *saved) = ctx.launch, ctx.saved_tensors
        given = {i: grad for i, grad in enumerate(grads) if grad is not None}
        if not given:
            return (None,) * (1 + len(saved))
        old, read = saved[: len(grads)], saved[len(grads) :]
        for i, (shape, dtype) in enumerate(ctx.types):
            if old[i] is None:  # then any tensor of its shape will do
                old[i] = given[i] if i in given else stamp.new_empty(shape, dtype=dtype)
        operands = launch.call, read, launch.integers, launch.floats, old, [*given], [*given.values()], stamp
        results = only_once(launch.kernel, lambda: tuple(VJP(*operands)), (*old, *read, *given.values()))
        return None, *map(dict(zip(launch.wrt, results, strict=True)).get, range(len(saved)))


def _vjp(
    call: str, read: Any, integers: Any, floats: Any, old: Any, given: Sequence[int], grads: Any, stamp: Any
) -> list[Any]:
    return launcher_for(call).backward(old, read, integers, floats, dict(zip(given, grads, strict=True)), stamp)


def _vjp_shapes(call: str, read: Any, integers: Any, floats: Any, old: Any, *unused: Any) -> list[Any]:
    launch = launcher_for(call)
    tensors = [(old if kind == "written" else read)[i] for kind, i in map(launch.operands.__getitem__, launch.wrt)]
    return [x.new_empty(x.shape) for x in tensors]


def _define_vjp() -> Any:
    others = "Tensor[] old, int[] given, Tensor[] grads, Tensor stamp"
    operators.LIBRARY.define(f"vjp({operators.OPERANDS}, {others}) -> Tensor[]", tags=operators.TAGS)
    overload = torch.ops.tilewright.vjp.default
    operators.LIBRARY.impl(overload, _vjp, "CompositeExplicitAutograd")
    operators.LIBRARY.impl(overload, _vjp_shapes, "Meta")
    return overload


def _define_launch(count: int) -> Any:
    overload = operators.declare("differentiable_launch", count)
    operators.LIBRARY.impl(overload, _launch, "CompositeImplicitAutograd")
    return overload


VJP = _define_vjp()
DIFFERENTIABLE_LAUNCHES = {count: _define_launch(count) for count in range(1, operators.MAX_OUTPUTS + 1)}
