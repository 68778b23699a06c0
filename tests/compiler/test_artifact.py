"""Launching an artifact that has been through bytes, with nothing else that the compiler made."""

import ctypes
import functools
import struct
from unittest import mock

import kernels
import numpy as np
import pytest
from support import integers

import tilewright as tw
from tilewright.abi import TICKET_BITS, Failure
from tilewright.compiler.artifact import Artifact
from tilewright.launch.launcher import Launcher
from tilewright.launch.work import KernelWork
from tilewright.runtime import driver
from tilewright.runtime.faults import Access


@tw.kernel
def lookup(out: tw.Out, table: tw.In, index: tw.In, scale: float, shift: tw.int16):
    print("shift", shift)
    out.store(table.gather(index.load_like(out)) * scale + shift)


LOOKUP_SCALARS = {"scale": "float", "shift": "typed"}


def reloaded(kernel, *args):
    _, (variant, *_), _ = kernel._choice(args, {}, None)
    return Artifact.from_bytes(variant.artifact.to_bytes())


def geometries_of(tensors):
    return {name: tensor._geometry for name, tensor in tensors.items()}


def lookup_tensors(index):
    return {"out": tw.zeros(8), "table": tw.tensor([10.0, 20.0, 30.0]), "index": tw.tensor(index)}


def lookup_artifact(tensors):
    return reloaded(lookup, tensors["out"].partition(4), tensors["table"], tensors["index"], 1.0, 0)


def matmul_tensors():
    a, b = (tw.tensor(integers(*shape, low=-2, high=3), tw.bfloat16) for shape in [(256, 64), (64, 128)])
    return {"c": tw.zeros((256, 128)), "a": a, "b": b}


def matmul_artifact(tensors):
    return reloaded(kernels.matmul, tensors["c"].partition((128, 128)), tensors["a"], tensors["b"])


@pytest.fixture
def stand_in(nvrtc, monkeypatch):
    """A GPU that runs nothing, and keeps the bytes of each launch: its configuration, then its arguments."""
    device = mock.Mock(is_synchronous=False, launches=[])
    device.load.return_value = 0xF00, 132
    device.reports.address = {"claims": 1001, "reports": 1002, "records": 1003}.get
    device.map_encoder = lambda itemsize, recipe: (
        lambda *placed: repr((itemsize, recipe.root, *placed[:1])).encode() + b"".join(placed[1:])
    )
    monkeypatch.setattr(
        driver, "launch_function", lambda: lambda config, *rest: device.launches.append(config._obj.raw)
    )
    return device


def launcher_for(artifact, device, tensors, scalars, grid):
    launcher = Launcher(artifact, device, {name: x.dtype.size for name, x in tensors.items()}, scalars)
    return launcher, launcher.bind(geometries_of(tensors), grid, None)


def work_for(device, tensors, grid, effects, fire):
    return KernelWork(
        device, [geometry.at(0) for geometry in geometries_of(tensors).values()], grid, effects, fire, None
    )


def fields_of(artifact, packed):
    """Cut the packed arguments up as the kernel's struct does."""
    fields, start = {}, 0
    for which in artifact.arguments:
        size = 128 if which.kind == "map" else 8
        fields[which] = packed[start : start + size]
        start += size
    return fields


def test_arguments_are_packed_as_the_kernel_expects(stand_in):
    artifact = lookup_artifact(tensors := lookup_tensors([0] * 8))
    (launcher, bound), ticket = launcher_for(artifact, stand_in, tensors, LOOKUP_SCALARS, (2,)), 77 << TICKET_BITS | 5
    sent = 0x100, 0x200, 0x300, 2.5, np.int16(-3)
    launcher.fire(bound, 0xABC, ticket, *sent)
    (launch,) = stand_in.launches
    block = artifact.block
    sizes = (-(-2 // block.pieces_per_block), 1, 1, block.threads, 1, 1)
    assert struct.unpack_from("<7I4xQ", launch) == (*sizes, block.shared_bytes, 0xABC)
    fields = fields_of(artifact, launch[64:])
    words = {which: int.from_bytes(raw, "little") for which, raw in fields.items()}
    assert [words["pointer", name, 0] for name in tensors] == [0x100, 0x200, 0x300]
    assert (words["shape", "table", 0], words["ticket", "", 0], words["ticket", "base", 0]) == (3, 5, 77)
    assert (words["reporting", "reports", 0], words["reporting", "records", 0]) == (1002, 1003)
    assert struct.unpack("<dh6x", fields["scalar", "scale", 0] + fields["scalar", "shift", 0]) == (2.5, -3)

    node = launcher.node(bound, (), ticket, *sent)
    assert (node.function, node.sizes) == (0xF00, sizes) and len(stand_in.launches) == 1
    in_graph = fields_of(artifact, ctypes.string_at(ctypes.addressof(node.parameters[0]), len(launch) - 64))
    assert in_graph == fields | {("early", "chained", 0): struct.pack("<q", 1)}


def test_tensor_maps_are_built_from_their_recipes(stand_in):
    artifact = matmul_artifact(tensors := matmul_tensors())
    launcher, bound = launcher_for(artifact, stand_in, tensors, {}, (2, 1))
    launcher.fire(bound, 0, 0, 0x100, 0x200, 0x300)
    number = next(i for i, recipe in enumerate(artifact.maps) if recipe.root == "a")
    (descriptor,) = (
        raw
        for which, raw in fields_of(artifact, stand_in.launches[0][64:]).items()
        if (which.kind, which.axis) == ("map", number)
    )
    assert descriptor == (b"(2, 'a', 512)" + struct.pack("<3Q", 64, 256, 128)).ljust(128, b"\0")


def test_a_report_becomes_its_error_and_a_record_its_text(stand_in, capsys):
    effects = lookup_artifact(tensors := lookup_tensors([0] * 8)).effects
    assert effects.accesses == (Access(False, True, True), Access(True, False, False), Access(True, False, False))
    work = work_for(stand_in, tensors, (2,), effects, None)
    (site,) = (number for number, site in enumerate(effects.sites) if site.kind == "bounds")
    error = work.fault(Failure(site, 1, (7, 3)))()
    assert work.needs_ticket and isinstance(error, tw.BoundsError)
    assert "(block 1)" in error.message and "7" in error.message and "table.gather" in str(error)
    work.show([(0, 0, 0, 0, 0xFFFD)])
    assert capsys.readouterr().out == "shift -3\n"


def run_on_gpu(artifact, tensors, grid, kinds, *scalars):
    device = next(iter(geometries_of(tensors).values())).device
    launcher, bound = launcher_for(artifact, device, tensors, kinds, grid)
    work = work_for(device, tensors, grid, artifact.effects, functools.partial(launcher.fire, bound))
    storages, pointers = [x._storage for x in tensors.values()], [x._pointer for x in tensors.values()]
    with device.lock:
        work.run(device.queue.get(), storages, [*pointers, *scalars])
    tw.synchronize()


def test_a_gpu_runs_a_product(gpu):
    tensors = matmul_tensors()
    run_on_gpu(matmul_artifact(tensors), tensors, (2, 1), {})
    c, a, b = (tensor.numpy().astype(np.float32) for tensor in tensors.values())
    np.testing.assert_array_equal(c, a @ b)


def test_a_gpu_computes_prints_and_fails(gpu, capsys):
    artifact = lookup_artifact(tensors := lookup_tensors([0, 1, 2, 2, 1, 0, 0, 0]))
    run_on_gpu(artifact, tensors, (2,), LOOKUP_SCALARS, 0.5, np.int16(-3))
    assert tensors["out"].tolist() == [2, 7, 12, 12, 7, 2, 2, 2] and capsys.readouterr().out == "shift -3\n" * 2
    with pytest.raises(tw.BoundsError, match=r"(?s)block 1.*table\.gather"):
        run_on_gpu(artifact, lookup_tensors([0] * 7 + [3]), (2,), LOOKUP_SCALARS, 0.5, np.int16(-3))
