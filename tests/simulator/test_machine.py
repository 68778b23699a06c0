"""The thread-level simulator must notice the mistakes that it is there to find."""

import pytest
from kernels import matmul, softmax

import tilewright as tw
from tilewright.backends.cuda.lower import lower
from tilewright.compiler import driver
from tilewright.runtime import devices
from tilewright.runtime.host import HostDevice
from tilewright.simulator.errors import MachineError


def run_softmax():
    tw.kernel(softmax.__wrapped__)(tw.zeros((1, 1024)).partition((1, 1024)), tw.zeros((1, 1024)))


def run_matmul():
    a, b, c = (tw.zeros(shape, tw.float16) for shape in ((64, 96), (96, 64), (64, 64)))
    tw.kernel(matmul.__wrapped__).using(stages=2)(c.partition((64, 64)), a, b, 16)


def drop(kind):
    def sabotage(op):
        if op.kind == kind:
            op.kind, op.args, op.attrs = "await_earlier_launch", [], {}

    return sabotage


def wait_for_nothing(op):
    if op.kind == "wgmma_wait":
        op.attrs["pending"] += 1


def read_at_once(op):
    """The copy warp still waits for its turn, but nobody waits for a copy."""
    if op.kind == "mbarrier_wait" and op.args[1].op.kind == "get":
        drop(op.kind)(op)


@pytest.mark.parametrize(
    ("run", "sabotage", "words"),
    [
        (run_softmax, drop("barrier"), "race"),
        (run_matmul, drop("mbarrier_wait"), "race|arrivals"),
        (run_matmul, drop("mbarrier_arrive"), "deadlock"),
        (run_matmul, wait_for_nothing, "race"),
        (run_matmul, read_at_once, "before a copy to it has landed"),
        (run_matmul, drop("tma_store_wait"), "overwritten|still reading"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, run, sabotage, words):
    def lower_badly(*args):
        lowered = lower(*args)
        for op in lowered.program.body.walk():
            sabotage(op)
        return lowered

    monkeypatch.setitem(devices.OPEN, "cpu", HostDevice(emulates="sm_90a"))
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "cpu")
    run()
    monkeypatch.setattr(driver, "lower", lower_badly)
    with pytest.raises(MachineError, match=words):
        run()
