"""The thread-level simulator must notice the mistakes that it is there to find."""

import pytest
from kernels import matmul, softmax

import tilewright as tw
from tilewright.backends.cuda.lower import lower
from tilewright.compiler import driver
from tilewright.ir.ops.engines import MbarrierArrive, MbarrierWait, TmaStoreWait, WgmmaWait
from tilewright.ir.ops.threads import Barrier, Get
from tilewright.runtime import devices
from tilewright.runtime.host import HostDevice
from tilewright.simulator.errors import MachineError


def run_softmax():
    tw.kernel(softmax.__wrapped__)(tw.zeros((1, 1024)).partition((1, 1024)), tw.zeros((1, 1024)))


def run_matmul():
    a, b, c = (tw.zeros(shape, tw.float16) for shape in ((64, 96), (96, 64), (64, 64)))
    tw.kernel(matmul.__wrapped__).using(stages=2)(c.partition((64, 64)), a, b, 16)


def remove(region, is_unwanted):
    region.ops = [op for op in region.ops if not is_unwanted(op)]
    for op in region.ops:
        for inner in op.regions:
            remove(inner, is_unwanted)


def drop(operation):
    return lambda body: remove(body, lambda op: isinstance(op, operation))


def wait_for_one_product_fewer(body):
    for wait in body.find(WgmmaWait):
        wait.pending += 1


def read_at_once(body):
    """The copy warp still waits for its turn, but nobody waits for a copy."""
    remove(body, lambda op: isinstance(op, MbarrierWait) and isinstance(op.parity.op, Get))


@pytest.mark.parametrize(
    ("run", "sabotage", "words"),
    [
        (run_softmax, drop(Barrier), "race"),
        (run_matmul, drop(MbarrierWait), "race|arrivals"),
        (run_matmul, drop(MbarrierArrive), "deadlock"),
        (run_matmul, wait_for_one_product_fewer, "race"),
        (run_matmul, read_at_once, "before a copy to it has landed"),
        (run_matmul, drop(TmaStoreWait), "overwritten|still reading"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, run, sabotage, words):
    def lower_badly(*args):
        lowered = lower(*args)
        sabotage(lowered.program.body)
        return lowered

    monkeypatch.setitem(devices.OPEN, "cpu", HostDevice(emulates="sm_90a"))
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "cpu")
    run()
    monkeypatch.setattr(driver, "lower", lower_badly)
    with pytest.raises(MachineError, match=words):
        run()
