"""Interrupts, forks and pickles."""

import copy
import pickle
import pickletools
from pathlib import Path

import kernels
import pytest
from fused import tuned_matmul
from support import interrupted_at_each_line, output_of

import tilewright as tw
from tilewright.runtime.recording import CAPTURES

SAMPLE = Path(__file__).with_name("kernels.pickle")  # of `SAVED` below; every later release must open it


def test_an_interrupted_operation_gives_its_result_or_raises(cpu):
    operations = []

    def wait():
        operations.append(tw.defer(lambda: 3).then(lambda n: tw.defer(lambda: n + 1)))
        operations[-1].sync()

    outcomes = set()
    for _ in interrupted_at_each_line(wait, ("deferred.py", "test_processes.py")):
        try:
            outcomes.add(operations[-1].sync() if operations else 4)
        except tw.Error as error:
            outcomes.add(str(error))
    assert outcomes == {4, "this operation was interrupted, and cannot run twice"}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # an interrupt inside a finaliser
def test_an_interrupt_leaves_no_capture_open(cpu):
    def record():
        with tw.capture():
            pass

    stops = 0
    for stops in interrupted_at_each_line(record, ("graph.py", "recording.py")):  # noqa: B007
        assert not CAPTURES and (tw.ones(1) + 1).item() == 2
    assert stops > 10


FORK = """
import os, signal, threading, tilewright as tw
inside, go_on = threading.Event(), threading.Event()

class Slow:
    @property
    def value(self):
        if threading.current_thread() is not threading.main_thread():
            inside.set(), go_on.wait()
        return 3

slow = Slow()

@tw.autotune(y=[4])
@tw.thread_kernel(threads=4)
def put(y: tw.Out):
    y[tw.this_block().rank] = slow.value

thread = threading.Thread(target=put, args=[tw.zeros(4, device="cpu")])
thread.start(), inside.wait()
if not (child := os.fork()):
    signal.alarm(60)
    put(y := tw.zeros(4, device="cpu"))
    os._exit(int(y.sum().item()))
go_on.set()
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_child_that_was_forked_while_another_thread_compiled_can_launch():
    assert output_of("-c", FORK, TILEWRIGHT_DEVICE="cpu") == "12"


def plain(z: tw.Out, x: tw.In, y: tw.In):
    z[0] = x[0] + y[0]


ADDERS = {
    "named": lambda: kernels.add,
    "with options": lambda: kernels.add.using(warps=1, grid=1),
    "of a plain function": lambda: tw.thread_kernel(plain, threads=1, floats=tw.float64),
    "of a kernel's function": lambda: tw.kernel(kernels.add.__wrapped__, ordered=True),
    "tuned": lambda: tw.autotune(warps=[1, 2])(kernels.add).using(grid=1),
}
SAVED = [
    *(ADDERS[name]() for name in ADDERS if name != "of a plain function"),
    tw.thread_kernel(kernels.add.__wrapped__, threads=2, floats=tw.float64),
    tuned_matmul,
    tuned_matmul.kernel,
    tw.unsafe.load_cuda("source", "name").using(grid=2, threads=3),
    tw.bfloat16,
]


def adds(kernel):
    kernel((z := tw.zeros(1)).partition(1), tw.ones(1), tw.ones(1))
    return z.item() == 2


@pytest.mark.parametrize("name", ADDERS)
def test_a_copy_of_a_kernel_runs(real_device, name):
    kernel = ADDERS[name]()
    assert adds(kernel) and adds(copy.deepcopy([kernel])[0]) and adds(copy.copy(kernel))
    if name != "of a plain function":  # pytest imports this module under a name that pickle cannot
        assert adds(pickle.loads(pickle.dumps(kernel)))


def test_a_saved_pickle_opens(cpu):
    *adders, in_threads, tuned, untuned, external, dtype = pickle.loads(SAMPLE.read_bytes())
    assert all(map(adds, adders)) and adders[0] is kernels.add and adders[2]._options.ordered
    assert (in_threads._options.threads, in_threads._options.floats) == ((2,), tw.float64)
    assert tuned._configurations == tuned_matmul._configurations and dtype == tw.bfloat16
    assert tuned._definition is untuned._definition is tuned_matmul._definition
    assert (external._code, external._sizes) == ("source", (2, 1, 1, 3, 1, 1))


def test_a_kernels_pickle_names_nothing_internal():
    words = [word for _, word, _ in pickletools.genops(pickle.dumps(SAVED[:-1])) if isinstance(word, str)]
    assert "tilewright:autotune" in words and not [word for word in words if word.startswith("tilewright.")]


def test_a_local_kernel_cannot_be_pickled():
    @tw.kernel
    def local(z: tw.Out):
        pass

    with pytest.raises((pickle.PicklingError, AttributeError), match="local"):
        pickle.dumps(local)
