"""A device that runs each stream's work as late as ordering allows, so that a missing wait changes the result.

Like a GPU, it reports faults by ticket, and lets another library record one of its streams into a graph.
"""

import contextlib
import ctypes
import threading
from collections import deque
from unittest import mock

import numpy as np

from tilewright import abi
from tilewright.runtime.allocator import Allocator
from tilewright.runtime.device import ForeignCapture, Marker, Queue
from tilewright.runtime.host import HostDevice
from tilewright.runtime.recording import PyTorch

_RUNNING = threading.RLock()


class Line:
    """One stream's pending work."""

    def __init__(self):
        self.pending, self.issued, self.done = deque(), 0, 0

    def run_until(self, count):
        with _RUNNING:
            while self.done < count:
                self.pending[0]()
                self.pending.popleft()
                self.done += 1


class Point(Marker):
    def __init__(self, line):
        self.line, self.count = line, line.issued

    def wait(self):
        self.line.run_until(self.count)

    def is_reached(self):
        return self.line.done >= self.count

    def milliseconds_until(self, later):
        return 0.0


class LateDevice(HostDevice):
    is_synchronous = False

    def __init__(self, name):
        super().__init__(name=name)
        self.lines, self.memory, self.failures, self.capture = [Line()], {}, {}, None
        self.allocator = Allocator(self._obtain, lambda address: self.memory[address].fill(0xDD))

    def _obtain(self, nbytes):
        dirty = np.full(nbytes + 256, 0xAB, np.uint8)
        self.memory[address := dirty.ctypes.data + -dirty.ctypes.data % 256] = dirty
        return address

    def allocate(self, nbytes):
        return self.allocator.allocate(nbytes, self.queue.get())

    def memory_stats(self):
        return self.allocator.stats()

    def empty_cache(self):
        self.allocator.empty()

    def new_queue(self):
        with _RUNNING:
            self.lines.append(Line())
            return Queue(self, len(self.lines) - 1)

    def submit(self, stream, work):
        with _RUNNING:
            self.lines[stream].pending.append(work)
            self.lines[stream].issued += 1

    def report(self, ticket, failure):
        address, ticket = divmod(ticket, 1 << abi.TICKET_BITS)
        if failure:
            self.failures.setdefault(ticket + (address and ctypes.c_int64.from_address(address).value), failure)

    def alarmed(self):
        return bool(self.failures)

    def read_reports(self):
        failures, self.failures = self.failures, {}
        return failures, {}

    @contextlib.contextmanager
    def foreign_graph(self):
        """As `torch.cuda.graph` does. It gives a function that replays the graph on the default stream."""
        self.capture = ForeignCapture(self.new_queue(), len(self.lines)), threading.get_ident()
        recorded = self.lines[self.capture[0].queue.handle]
        try:
            with mock.patch.multiple(PyTorch, current_stream=lambda _: 1, is_capturing=lambda: True):
                yield lambda: [self.submit(0, work) for work in steps]
        finally:
            steps, self.capture = list(recorded.pending), None
            recorded.__init__()

    def foreign_capture(self, queue):
        return self.capture[0] if self.capture and self.capture[1] == threading.get_ident() else None

    def upload(self, stream, target, source, nbytes):
        staged = ctypes.string_at(source, nbytes)
        self.submit(stream, lambda: ctypes.memmove(target, staged, nbytes))

    def record(self, queue, *, sleepy=False, timed=False):
        return Point(self.lines[queue.handle])

    def order(self, queue, marker):
        self.submit(queue.handle, marker.wait)

    def drain(self):
        for line in self.lines[::-1]:
            Point(line).wait()

    def build_graph(self, steps):
        order = []

        def visit(number):  # the last step first, after only what it depends on
            if number not in order:
                for earlier in steps[number][1][::-1]:
                    visit(earlier)
                order.append(number)

        for number in reversed(range(len(steps))):
            visit(number)
        return lambda stream: [steps[number][0](stream) for number in order]
