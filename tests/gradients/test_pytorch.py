"""In eager mode, autograd records a launch of a differentiable kernel as an in-place operation."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from support import ROOT

import tilewright as tw

torch = pytest.importorskip("torch")
import gradient_kernels  # noqa: E402
from gradient_kernels import (  # noqa: E402
    PROGRAMS,
    check,
    cut,
    first_piece,
    halved,
    in_place,
    inputs,
    launched,
    multiply,
    powers,
    product,
    tuned,
    tuned_product,
    views_of_one_base,
)
from torch.utils.checkpoint import checkpoint  # noqa: E402


def plain_double(y: tw.Out, x: tw.In):
    y.store(x.load_like(y) * 2)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_gradients_are_pytorchs(real_device, program):
    for _ in range(2):  # the second time, everything is cached
        check(program, PROGRAMS[program], *inputs(real_device))


def test_only_a_launch_that_autograd_wants_is_recorded(real_device):
    x, w = inputs(real_device)
    assert not launched(tw.kernel(plain_double), x).requires_grad
    assert not launched(product, x.detach(), w.detach()).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not launched(product, x, w).requires_grad
    ours = tw.zeros((5, 8))
    product(cut(ours), x, w)
    np.testing.assert_allclose(ours.numpy(), (x * w).detach().cpu())


def test_a_wrong_call_has_the_usual_error(cpu):
    x, w = inputs("cpu")
    y = torch.zeros_like(x)
    for args, keywords, words in [
        ((cut(y), x), {}, "is missing `w`"),
        ((cut(y), x, w, None, 1), {}, "1 argument too many"),
        ((cut(y), x, w), {"z": 1}, "no parameter `z`"),
        ((cut(y), x, w), {"by": "1"}, "`by` takes float"),
        ((cut(y), x, w), {"by": w.sum()}, "`by` takes float, not a tensor; to pass one, make it a tw.In"),
        ((y, x, w), {}, "is a tw.Out"),
    ]:
        with pytest.raises(TypeError, match=words):
            product(*args, **keywords)
    assert not y.requires_grad


def test_an_output_that_autograd_protects_is_not_written(real_device):
    x, w = inputs(real_device)
    leaf = torch.zeros_like(x, requires_grad=True)
    with torch.inference_mode():
        inference = torch.zeros_like(x)
    for y, words in [
        (leaf, "a leaf Variable that requires grad"),
        (leaf[:], "a view of a leaf Variable"),
        (x.new_zeros(10, 8).chunk(2)[0], "multiple views"),
        (inference, "[iI]nference"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            product(cut(y), x, w)
        assert not y.any()


def test_a_launch_that_raises_leaves_the_history(real_device):
    x, w = inputs(real_device)
    y = x * 2
    history = y.grad_fn
    with pytest.raises(tw.OwnershipError):
        product(cut(y), y, w)
    with pytest.raises(tw.CompileError, match="`while` loop"):
        halved(cut(y), w)
    with pytest.raises(tw.CompileError, match="complex"):
        product(cut(torch.zeros_like(x, dtype=torch.complex64)), x, w)
    assert y.grad_fn is history
    assert torch.equal(y, x * 2)


def test_only_what_the_backward_pass_reads_must_not_change(real_device):
    x, w = inputs(real_device)
    read, unread = x * 1, w * 1
    y = launched(product, read, w, unread)
    unread.zero_()
    y.mul_(2).sum().backward(retain_graph=True)
    torch.testing.assert_close(w.grad, 2 * x + 2)
    read.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_input_with_no_version_is_copied(real_device):
    x, _ = inputs(real_device)
    ours = tw.full((5, 8), 3.0)
    with torch.inference_mode():
        inference = torch.full_like(x, 4)
    y = launched(product, x, ours) + launched(product, x, inference)
    ours[...] = 0
    y.sum().backward()
    assert (x.grad == 7).all()


def test_a_graph_is_freed_unless_it_is_retained(real_device):
    x, w = inputs(real_device)
    y = launched(product, x, w)
    y.backward(x, retain_graph=True)
    y.backward(x)
    torch.testing.assert_close(w.grad, 2 * x * x)
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward(x)


def test_unusual_gradients(cpu):
    def program(y):
        rows = torch.nn.functional.embedding(torch.tensor([1, 1, 4]), y(), sparse=True)
        return torch.cat([rows, y().sgn(), torch.complex(y(), y()).conj().imag])

    check(lambda x, w: program(lambda: launched(product, x, w)), lambda x, w: program(lambda: x * w), *inputs("cpu"))


@pytest.mark.parametrize("program", [lambda x, w: launched(product, x, w), in_place], ids=["input", "old contents"])
def test_a_second_derivative_is_refused(real_device, program):
    x, w = inputs(real_device)
    (first,) = torch.autograd.grad(program(x, w).sum(), w, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(first.sum(), x, allow_unused=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_other_transforms_are_refused(real_device):
    x, w = inputs(real_device)
    y = launched(product, x, w)
    with pytest.raises(TypeError, match="batch of gradients"):
        torch.autograd.grad(y, x, torch.stack([y, y]), is_grads_batched=True)
    with pytest.raises(TypeError, match=r"torch\.vmap"):
        torch.vmap(lambda x: launched(product, x, w))(x[None])
    with pytest.raises(TypeError, match=r"torch\.func"):
        torch.func.grad(lambda x: launched(product, x, w).sum())(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(TypeError, match="tangent"):
        launched(product, torch.autograd.forward_ad.make_dual(x, w), w)


@pytest.mark.parametrize("program", [in_place, views_of_one_base, tuned])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(real_device, program, reentrant):
    x, w = inputs(real_device)
    checkpoint(program, x, w, use_reentrant=reentrant).sum().backward()
    expected = torch.autograd.grad(PROGRAMS[program](x, w).sum(), (x, w))
    torch.testing.assert_close((x.grad, w.grad), expected)


def test_hooks_see_what_is_saved(real_device):
    x, w = inputs(real_device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.clone()) or saved[-1], lambda x: x):
        first_piece(cut(torch.zeros_like(x)), x)
        assert not saved
        y = launched(product, x, w.detach())
    assert len(saved) == 1
    saved[0].fill_(3)
    y.sum().backward()
    assert (x.grad == 3).all()


def test_no_cycle_keeps_a_tensor(real_device):
    def references():
        x, w = (each * 1 for each in inputs(real_device))
        y, base = x * 1, torch.cat([x, x])
        multiply(cut(y), w)
        powers(cut(base[:5]), cut(base[5:]), y)
        return [weakref.ref(each) for each in (x, w, y, base)]

    references()  # compiling may make cycles
    gc.disable()
    try:
        assert not any(reference() is not None for reference in references())
    finally:
        gc.enable()


def test_the_backward_pass_has_the_globals_of_the_forward_pass(real_device, monkeypatch):
    x, _ = inputs(real_device)
    squares, cubes = torch.empty_like(x), torch.empty_like(x)
    powers(cut(squares), cut(torch.empty_like(x)), x)
    monkeypatch.setattr(gradient_kernels, "POWER", 3)
    powers(cut(cubes), cut(torch.empty_like(x)), x)
    (squares + cubes).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x + 3 * x * x)


def test_a_tuned_kernel_has_a_vjp(real_device):
    x, w = inputs(real_device)
    grads = tuned_product.vjp(torch.empty_like(x), x, w, grads={"y": x}, wrt="w", by=2.0)
    torch.testing.assert_close(grads, {"w": 2 * x * x})


def test_copies_of_a_kernel_are_differentiable(cpu):
    x, _ = inputs("cpu")
    kernel = tw.kernel(plain_double, differentiable=True).using(warps=2)
    for same in (copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel))):
        assert launched(same, x).requires_grad
    assert b"differentiable" not in pickle.dumps(tw.kernel(plain_double))


def test_a_pickle_that_an_earlier_version_saved_is_still_differentiable(cpu):
    kernel = pickle.loads((ROOT / "tests/gradients/differentiable.pickle").read_bytes())
    x, _ = inputs(cpu)
    launched(kernel, x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach())
