"""Checks the derived gradients of generated kernels: against differences in float64, and then in narrower types.

For a long campaign: PYTHONPATH=src:tests python -m generated.differentiable WRITER FIRST_SEED STOP_SEED [DEVICE ...]
"""

import contextlib
import functools
import sys
from unittest import mock

import numpy as np
import torch
from generated.comparison import campaign, kernel_in, running_on
from generated.differentiable_programs import TABLE, WRITERS

import tilewright as tw
from tilewright.launch import gradients
from tilewright.simulator.reference.memory import Memory
from tilewright.transforms.gradients import derivative

# Of the largest element of a gradient. bfloat16 rounds by up to 2**-8, at each store and each operand of a product.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 5e-2}
_LARGEST = 1e6  # of the outputs' sum. Beyond it a step is no longer small for a `sin`, so the inputs are halved.


def _store_within_piece(memory, op, active, tiles, store=Memory.store):
    """On the simulator, blocks that add to one another's pieces may well get the right sum."""
    root = op.root
    if root.piece is not None and not (root.rows or root.splits):
        places, is_inside = memory._windows(op).elements(memory.arrays(op.offsets), op.shape)
        blocks, each = (
            np.unravel_index(np.array(memory.numbers)[memory.block], memory.launch.grid),
            len(op.shape) * (1,),
        )
        for axis, (place, size) in enumerate(zip(places, root.piece, strict=True)):
            if size and (along := root.grid_axis(axis)) is not None:
                strays = is_inside & active.reshape(-1, *each) & (place // size != blocks[along].reshape(-1, *each))
                assert not strays.any(), f"a block stores outside its piece of `{root.name}`"
    store(memory, op, active, tiles)


class Trial:
    """A case with its data, which every type holds exactly."""

    def __init__(self, writer, seed, folder):
        self.case, self.folder = WRITERS[writer](seed).case(), folder
        self.random = torch.Generator().manual_seed(seed)
        shapes = {name: shape for name, (shape, _) in self.case.outputs.items()} | self.case.inputs
        self.values = {name: self.normal(shape) for name, shape in shapes.items()}
        self.grads = {name: self.normal(shapes[name]) for name in self.case.outputs}
        self.table = torch.randint(3, (TABLE,), generator=self.random)
        self.ways = set()

    def normal(self, shape):
        """Some have their axes in another order in memory."""
        is_permuted = torch.rand((), generator=self.random) < 0.2
        order = torch.randperm(len(shape), generator=self.random) if is_permuted else torch.arange(len(shape))
        stored = torch.randn([shape[axis] for axis in order], generator=self.random)
        return stored.bfloat16().double().permute(order.argsort().tolist())

    def arguments(self, tensors):
        case, device = self.case, tensors["y"].device
        listing = {key: torch.tensor(table, device=device) for key, table in case.listing.items()}
        pieces = {name: tw.partition(tensors[name], piece, **listing) for name, (_, piece) in case.outputs.items()}
        return tensors | pieces | {"t": self.table.to(device), "n": case.n}

    @contextlib.contextmanager
    def watching(self):
        """Notes how each plan sums its gradients, and puts NaN in each buffer that a plan claims to fill."""
        plan, allocate = derivative.Derivative.plan, gradients.Backward._allocate
        blocks = (lambda _: 2) if self.case.is_cramped else derivative.blocks_to_fill_an_sm

        def noted(own, sizes):
            made = plan(own, sizes._replace(multiprocessors=1) if self.case.is_cramped else sizes)
            self.ways.update(made.ways.values(), ["coarsened"] * coarsen.called)
            return made

        def poisoned(backward, buffer, like):
            made = allocate(backward, buffer, like)
            return made if buffer.is_zeroed or not buffer.dtype.is_float else made.fill_(torch.nan)

        with (
            mock.patch.object(derivative, "coarsen", wraps=derivative.coarsen) as coarsen,
            mock.patch.object(derivative, "blocks_to_fill_an_sm", blocks),
            mock.patch.object(derivative.Derivative, "plan", noted),
            mock.patch.object(gradients.Backward, "_allocate", poisoned),
            mock.patch.object(Memory, "store", _store_within_piece),
        ):
            yield

    def vjp(self, name, dtype):
        device, kernel = "cuda" if name == "cuda" else "cpu", kernel_in(self.case.source, self.folder)
        values, grads = ({key: x.to(device, dtype) for key, x in each.items()} for each in (self.values, self.grads))
        with running_on(name), self.watching():
            found = kernel.vjp(**self.arguments(values), grads=grads, wrt=self.case.wrt)
            tw.synchronize()
        assert {x.dtype for x in found.values()} == {dtype}
        return {key: x.cpu().double() for key, x in found.items()}

    def gradcheck(self):
        """By a step along one random direction in each tensor, so that a failure is as quick to report as a pass."""
        kernel, wrt = kernel_in(self.case.source, self.folder), self.case.wrt
        # A little noise parts the ties that rounding made.
        start = {name: x + 1e-3 * torch.rand(x.shape, generator=self.random) for name, x in self.values.items()}
        directions = {name: self.normal(start[name].shape) for name in wrt}

        def terms(*steps):
            tensors = {name: x.clone() for name, x in start.items()}
            tensors |= {name: start[name] + step * directions[name] for name, step in zip(wrt, steps, strict=True)}
            kernel(**self.arguments(tensors))
            return torch.cat([(tensors[name] * grad).flatten() for name, grad in self.grads.items()])

        steps = [torch.zeros((), dtype=torch.float64, requires_grad=True) for _ in wrt]
        options = {"fast_mode": True, "check_undefined_grad": False}
        check = functools.partial(torch.autograd.gradcheck, lambda *steps: terms(*steps).sum(), steps, **options)
        with running_on("cpu"), self.watching():
            # What is planned for one `n` must not be reused for another that needs more.
            kernel.vjp(**self.arguments(start) | {"n": 1}, grads=self.grads, wrt=wrt)
            for halvings_left in range(4, -1, -1):
                size = terms(*[0] * len(wrt)).abs().sum().item()
                if size < _LARGEST or not halvings_left:
                    break
                start = {name: x / 2 for name, x in start.items()}
            rounding = 2e-15 * max(size, 100)
            # A step may cross a kink, and then a shorter one most likely does not.
            if not check(eps=1e-6, rtol=1e-6, atol=rounding / 1e-6, raise_exception=False):
                check(eps=2e-8, rtol=1e-5, atol=rounding / 2e-8)

    def compare(self, *names):
        expected = self.vjp("cpu", torch.float64)
        for name in names:
            for dtype in (torch.float32, torch.bfloat16):
                for key, found in self.vjp(name, dtype).items():
                    most = TOLERANCES[dtype] * np.abs(expected[key].numpy()).max(initial=1)
                    np.testing.assert_allclose(found, expected[key], 0, most, err_msg=f"`{key}` in {dtype} on {name}")


def differentiate(writer, seed, folder, *names):
    """Give the ways in which the gradients were summed. With no device named, it checks them against differences."""
    trial = Trial(writer, seed, folder)
    try:
        trial.compare(*names) if names else trial.gradcheck()
    except Exception as error:
        error.add_note(f"in {trial.case._replace(source='')}\n{trial.case.source}")
        raise
    return tuple(sorted(trial.ways - {"zero"}))


if __name__ == "__main__":
    sys.exit(campaign(functools.partial(differentiate, sys.argv[1]), *sys.argv[2:]))
