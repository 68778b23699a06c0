"""Operations that run only when they are waited for."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from tilewright.errors import Error
from tilewright.runtime import streams
from tilewright.runtime.device import Marker
from tilewright.runtime.devices import OPEN
from tilewright.runtime.locks import new_lock
from tilewright.runtime.recording import refuse_while_recording
from tilewright.tensors import ownership
from tilewright.tensors.base import TensorBase
from tilewright.tensors.partitions import Partition


class Operation:
    """Work that has not started. It runs once, when it or something made from it is first waited for."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Operation] = (), *, apart: bool = False) -> None:
        self._function: Any = function
        self._inputs = inputs
        self._apart = apart  # whether each input runs on a stream of its own
        self._holds: list[Any] = []
        self._lock = new_lock()
        self._result: Any = None
        self._error: Exception | None = None
        self._markers: list[Marker] = []

    def then(self, function: Callable[[Any], Any]) -> Operation:
        """An operation that runs this one, and then `function` on its result."""
        return Operation(_callable(function), [self])

    def sync(self) -> Any:
        """Run this operation if it has not run, wait for its work, and give its result."""
        refuse_while_recording("wait")
        result = self._start()
        streams.wait(self._markers)
        return self._checked(result)

    def __await__(self) -> Generator[Any, None, Any]:
        refuse_while_recording("wait")
        result = self._start()
        yield from streams.wait_asynchronously(self._markers).__await__()
        return self._checked(result)

    def _checked(self, result: Any) -> Any:
        for tensor in _tensors_in(result):
            tensor._raise_if_damaged()
        return result

    def _start(self) -> Any:
        pending = self._unfinished()
        for operation, _ in pending:  # all first, because one may write what another only holds
            operation._holds = []
        for operation, stream in pending:
            with stream or contextlib.nullcontext():
                operation._run()
        if self._error is not None:
            raise self._error
        return self._result

    def _unfinished(self) -> list[tuple[Operation, streams.Stream | None]]:
        """List what has to run, inputs first, each with its stream. It does not recurse, since chains may be long."""
        found: list[tuple[Operation, streams.Stream | None]] = []
        stack: list[tuple[Operation, streams.Stream | None, bool]] = [(self, None, False)]
        seen = set()
        while stack:
            operation, stream, expanded = stack.pop()
            if expanded:
                found.append((operation, stream))
            elif operation not in seen:
                seen.add(operation)
                stack.append((operation, stream, True))
                for each in reversed(operation._inputs):
                    stack.append((each, streams.Stream() if operation._apart else stream, False))
        return found

    def _run(self) -> None:
        with self._lock:
            function, inputs = self._function, self._inputs
            if function is None:
                return
            # Until the last line, an interrupt leaves this error: the function may have done part of its work.
            self._error = Error("this operation was interrupted, and cannot run twice")
            self._function = None
            failure = next((each._error for each in inputs if each._error is not None), None)
            try:
                result = None if failure else function(*(each._result for each in inputs))
                if isinstance(result, Operation):
                    inputs = [*inputs, result]
                    result = result._start()
                self._result = result
            except Exception as error:
                failure = error
            queues = {device.queue.get() for device in list(OPEN.values())}
            queues.update(*(tensor._writers() for tensor in _tensors_in(self._result)))
            earlier = [marker for each in inputs for marker in each._markers if not marker.is_reached()]
            self._markers = earlier + streams.positions(queues, sleepy=True)
            self._inputs = ()
            self._error = failure


def defer(fn: Callable[..., Any], *args: Any, **options: Any) -> Operation:
    """An operation that will call `fn(*args)`. Until it runs or is dropped, the tensors that it was given are shared.

    Those are its arguments, and a method's own tensor.
    """
    operation = Operation(functools.partial(_callable(fn), *args, **options))
    for tensor in _tensors_in((getattr(fn, "__self__", None), args, options)):
        operation._holds.append(ownership.share(tensor._storage, tensor._handle))
    return operation


def join(*operations: Operation) -> Operation:
    """An operation that runs these, each on a stream of its own, and gives a tuple of their results."""
    if not all(isinstance(operation, Operation) for operation in operations):
        raise TypeError("tw.join takes operations, which tw.defer makes")
    return Operation(lambda *results: results, operations, apart=True)


def _callable(function: Any) -> Any:
    if not callable(function):
        raise TypeError(f"expected a function to call later, not {type(function).__name__}")
    return function


def _tensors_in(value: Any) -> Iterator[TensorBase]:
    if isinstance(value, TensorBase):
        yield value
    elif isinstance(value, Partition):
        yield value._tensor
    elif isinstance(value, dict):
        yield from _tensors_in(list(value.values()))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors_in(item)
