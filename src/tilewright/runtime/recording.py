"""Whether work is being recorded into a graph rather than run."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from tilewright.errors import Error

RECORDING: ContextVar[Any] = ContextVar("recording", default=None)
CAPTURES: list[Any] = []  # those open on any thread; while there is one, every launch looks at `RECORDING`


class PyTorch:
    """Asked before each launch on our own tensors, since `torch.cuda.graph` must record those too.

    Until PyTorch uses a GPU, its current stream is the default one, which is never captured.
    """

    # The defaults return 0 for any device's number, and False. They are C functions, so a launch pays for no frame.
    current_stream: Callable[[int], int] = (0).__mul__
    is_capturing: Callable[[], bool] = bool


class CaptureError(Error, RuntimeError):
    """Something cannot be done while a graph is being recorded."""


def current_recording() -> Any:
    recording = RECORDING.get()
    return recording if recording in CAPTURES else None  # a task may outlive the capture that it started in


def is_recording(device: Any) -> bool:
    """Whether this thread's work on `device` goes into a graph, ours or another library's."""
    return bool(CAPTURES and current_recording()) or device.foreign_capture(device.queue.get()) is not None


def refuse_while_recording(what: str) -> None:
    if CAPTURES and current_recording() is not None:
        raise CaptureError(f"cannot {what} inside tw.capture(), which records work and runs nothing")
