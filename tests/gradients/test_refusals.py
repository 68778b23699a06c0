"""What cannot be differentiated, and calls of `vjp` that are wrong."""

import numpy as np
import pytest
from layers import swiglu

import tilewright as tw


@tw.kernel
def with_while(y: tw.Out, x: tw.In):
    v = x.load_like(y)
    while v.max() > 1:  # here
        v = v / 2
    y.store(v)


@tw.kernel
def with_atomic(y: tw.Out, x: tw.In, total: tw.Atomic):
    y.store(x.load_like(y))
    total.add(0, x.load_like(y).sum())  # here


@tw.kernel
def with_bits(y: tw.Out, x: tw.In):
    bits = x.load_like(y).reinterpret(tw.int32) & 0x7FFFFFFF
    y.store(bits.reinterpret(tw.float32))  # here


@tw.thread_kernel(threads=4)
def by_threads(y: tw.Out, x: tw.In):  # here
    y[tw.thread_index()[0]] = x[tw.thread_index()[0]]


@pytest.mark.parametrize(
    ("kernel", "words"),
    [(with_while, "`while` loop"), (with_atomic, "operation"), (with_bits, "bits"), (by_threads, "thread kernel")],
)
def test_what_has_no_reverse_is_refused_at_its_line(cpu, kernel, words):
    extra = [tw.zeros(1)] if kernel is with_atomic else []
    with pytest.raises(tw.CompileError, match=f"{words} cannot be differentiated") as caught:
        kernel.vjp(tw.zeros(4).partition(4), tw.ones(4), *extra, grads={"y": tw.ones(4)})
    assert caught.value.location.text.endswith("# here")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"grads": [np.ones(4)]}, TypeError, "maps each output's name"),
        ({"grads": {"gate": np.ones(4)}}, ValueError, "names 'gate', but this call's outputs are: y"),
        ({"grads": {"y": 1.0}}, TypeError, "must be a tensor"),
        ({"grads": {"y": np.ones(4, int)}}, TypeError, "must hold real floats"),
        ({"grads": {"y": np.ones(5)}}, ValueError, r"must have its shape, \(4,\), not \(5,\)"),
        ({"grads": {}, "wrt": ["z"]}, ValueError, "names 'z', but this call's tensors are: y, gate, up"),
        ({"grads": {}, "wrt": [np.ones(3)]}, TypeError, "takes the names of parameters.*not ndarray"),
        ({"grads": {}, "wrt": "up"}, TypeError, "`up`, which holds int32"),
    ],
)
def test_a_wrong_call(cpu, options, error, words):
    with pytest.raises(error, match=words):
        swiglu.vjp(tw.zeros(4).partition(4), tw.ones(4), tw.ones(4, tw.int32), **options)


def test_the_kernel_s_own_faults_are_still_found(device):
    @tw.kernel
    def lookup(y: tw.Out, table: tw.In, ids: tw.In):
        y.store(table[ids.load_like(y)])

    def gradient(ids):
        return lookup.vjp(tw.zeros(2).partition(2), tw.ones(3), tw.tensor(ids), grads={"y": tw.ones(2)})["table"]

    with pytest.raises(ValueError, match="does not broadcast"):
        gradient([0, 1, 2])
    with pytest.raises(tw.BoundsError, match="index 3 is out of range"):
        gradient([0, 3]).tolist()
    assert gradient([2, 2]).tolist() == [0, 0, 2]


def test_numpy_s_arrays_and_a_changed_global(cpu):
    settings = {"power": 2}

    @tw.kernel
    def power(y: tw.Out, x: tw.In):
        y.store(x.load_like(y) ** settings["power"])

    x, y = np.full(3, 2.0), np.zeros(3)
    for settings["power"], slope in (2, 4), (3, 12):
        for convert in np.asarray, tw.tensor:
            assert power.vjp(tw.partition(convert(y), 4), convert(x), grads={"y": x / 2})["x"].tolist() == [slope] * 3


def test_an_input_whose_data_is_replaced_before_the_backward_pass(real_device):
    torch = pytest.importorskip("torch")
    gate, y = torch.ones(8, device=real_device, requires_grad=True), torch.empty(8, device=real_device)
    swiglu(tw.partition(y, 4), gate, gate.detach())
    gate.data = torch.ones(800, device=real_device)
    with pytest.raises(ValueError, match=r"`gate` was \(8,\) of float32 at the launch, and is now \(800,\)"):
        y.sum().backward()


def test_pytorch_s_flag_for_determinism(cpu):
    torch = pytest.importorskip("torch")
    x = torch.ones(4, 8)
    args = tw.partition(torch.empty_like(x), (1, 8)), x, x[0]
    try:
        torch.use_deterministic_algorithms(True)
        assert swiglu.vjp(*args, grads={"y": x}, wrt="gate")["gate"].all()
        with pytest.raises(RuntimeError, match="adds atomically to the gradient of `up`"):
            swiglu.vjp(*args, grads={"y": x})
        torch.use_deterministic_algorithms(True, warn_only=True)
        with pytest.warns(UserWarning, match="adds atomically"):
            assert swiglu.vjp(*args, grads={"y": x})["up"].all()
    finally:
        torch.use_deterministic_algorithms(False)
