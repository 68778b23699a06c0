"""Runs the two halves of a launch that a graph differentiates, and makes sure that they are of one function.

A graph saves only tensors. So the forward half writes a *stamp*, a number that names its tuned configuration and its
compiled form. Reading that back waits for the GPU, so the backward half does so only if the host cannot tell: when
launches on these shapes have had different stamps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.launch.gradients import Backward
from tilewright.launch.kernel import Kernel
from tilewright.launch.memo import remember
from tilewright.launch.tuning import MAX_CONFIGURATIONS, TunedKernel

_MAX_SHAPES = 4096
Binder = Callable[..., tuple[Any, dict[str, Any]]]  # from the operator's arguments to the kernel and its arguments


class StampedLaunch:
    """Calling it runs the forward half. `checked_call` also tests for overlap, with tensors that are not saved."""

    def __init__(
        self, gradients: dict[str, Any], operands: dict[str, tuple[str, int]], checked_call: Binder, call: Binder
    ) -> None:
        self.operands, self.wrt, self._read_count = operands, tuple(gradients["wrt"]), gradients["saved"]
        self._outputs = {index: name for name, (kind, index) in self.operands.items() if kind == "written"}
        self._checked_call, self._call = checked_call, call
        self._stamps: dict[Any, tuple[int, bool]] = {}  # by shapes: the latest, and whether there has been no other

    def __call__(self, written: Sequence[Any], read: list[Any], integers: list[int], floats: Any) -> None:
        *outputs, stamp_tensor = written
        kernel, arguments = self._checked_call(outputs, read, integers, floats)
        given = {self._outputs[i]: x for i, x in enumerate(outputs) if x.is_floating_point()}

        def launch(configuration: int, kernel: Kernel, arguments: dict[str, Any]) -> None:
            backward, _ = self._backward(kernel, arguments, given)  # which may refuse, before anything is written
            kernel(**arguments)
            stamp, key = _stamp_of(configuration, backward), self._key(outputs, read, integers)
            stamp_tensor.fill_(stamp)
            latest, is_alone = self._stamps.get(key, (stamp, True))
            remember(self._stamps, key, (stamp, is_alone and latest == stamp), _MAX_SHAPES)

        if isinstance(kernel, TunedKernel):
            kernel._launch_fitting(kernel._given((), arguments), launch)
        else:
            launch(0, kernel, arguments)

    def backward(
        self, old: list[Any], read: list[Any], integers: list[int], floats: Any, grads: dict[int, Any], saved_stamp: Any
    ) -> list[Any]:
        """`old` has the outputs as they were before the launch, and `grads` their gradients by index."""
        stamp, is_alone = self._stamps.get(self._key(old, read, integers), (None, False))
        # A CUDA graph cannot wait, and follows the forward half that was captured just before it.
        if stamp is None or not (is_alone or (saved_stamp.is_cuda and torch.cuda.is_current_stream_capturing())):
            stamp = int(saved_stamp)
        kernel, arguments = self._call(old, read, integers, floats)
        configuration = stamp % MAX_CONFIGURATIONS
        if isinstance(kernel, TunedKernel):
            kernel, arguments = kernel._bind(configuration, kernel._given((), arguments))
        given = {self._outputs[i]: grad for i, grad in grads.items()}
        backward, values = self._backward(kernel, arguments, given)
        if _stamp_of(configuration, backward) != stamp:
            raise RuntimeError(
                f"a global or another Python value that `{kernel._definition.name}` reads has changed since the "
                "forward pass, so its gradient would be another function's; change it after the backward pass"
            )
        results = backward.run(values, given)
        return [results[name] for name in self.wrt]

    def _backward(self, kernel: Kernel, arguments: dict[str, Any], given: dict[str, Any]) -> tuple[Backward, list[Any]]:
        definition = kernel._definition
        values = definition.converted([arguments.get(p.name, p.default) for p in definition.parameters])
        return Backward.of(definition, kernel._options, values, self.wrt, given)

    def _key(self, outputs: list[Any], read: list[Any], integers: list[int]) -> Any:
        return *integers, *[(x.shape, x.dtype) for x in (*outputs, *read[: self._read_count])]


def _stamp_of(configuration: int, backward: Backward) -> int:
    return hash(backward.form.identity) % 2**48 * MAX_CONFIGURATIONS + configuration
