import threading

import numpy as np
import pytest
from kernels import add

import tilewright as tw
from tilewright.dtypes import NUMBERS

pytestmark = pytest.mark.usefixtures("quick_collections")  # a refused write first collects dead handles
WRITES = [
    lambda t: t.partition(4),
    lambda t: t[1:].partition(4),
    lambda t: t.__setitem__(0, 5),
    lambda t: t.__setitem__(..., t),
    lambda t: t.__iadd__(1),
    lambda t: t.__imul__(t[::-1]),
    lambda t: t.reinterpret(tw.int32).__setitem__(0, 5),
    lambda t: t.into_atomic(),
]


@pytest.mark.parametrize("write", WRITES)
def test_a_shared_tensor_keeps_its_values(real_device, write):
    tensor = tw.ones(4)
    write(tw.ones(4))  # so that the quick paths are the ones tested
    alias = tensor.share()
    for _ in range(2):
        for victim in (tensor, alias):
            with pytest.raises(tw.OwnershipError, match="shared"):
                write(victim)
        assert tensor.try_partition(4) is None and alias.tolist() == (tensor + 0).tolist() == [1] * 4
        alias = alias.reshape(2, 2).reshape(4)
    del alias, victim
    write(tensor)


def test_an_old_partition_is_checked_again(real_device):
    z, x = tw.zeros(4), tw.ones(4)
    pieces = z.partition(4)
    add(pieces, x, x), add(pieces, x, x)
    alias = z.share()
    with pytest.raises(tw.OwnershipError, match="shared"):
        add(pieces, x, x)
    del alias
    add(pieces, x, x + 1)
    moved = z.into_atomic()
    with pytest.raises(tw.OwnershipError, match="moved"):
        add(pieces, x, x)
    assert moved.into_plain().tolist() == [3] * 4


def test_an_alias_that_only_a_cycle_holds_does_not_count(real_device):
    tensor = tw.ones(4)
    cycle = [tensor.share(), tensor[1:]]
    cycle.append(cycle)
    del cycle
    assert tensor.try_partition(4).grid == (1,) and tensor.into_atomic().shape == (4,)


def test_work_on_other_threads_never_changes_who_owns_a_tensor(real_device):
    tensor, other, done = tw.ones(1 << 12), tw.ones(1 << 12), threading.Event()

    def read():
        while not done.is_set():
            (tensor + other).sum()

    reader = threading.Thread(target=read)
    reader.start()
    try:
        for _ in range(200):
            assert tensor.try_partition(64) is not None
        alias = tensor.share()
        assert [tensor.try_partition(64) for _ in range(5)] == [None] * 5
    finally:
        done.set()
        reader.join()
    del alias
    assert tensor.into_atomic().dtype == tw.types.atomic(tw.float32)


@pytest.mark.parametrize("scope", ["block", "device", "system"])
@pytest.mark.parametrize("name", [dtype.name for dtype in NUMBERS if dtype.size <= 8])
def test_a_move_keeps_the_memory_and_the_order_of_work(real_device, name, scope):
    old = tw.ones((3, 500), name)
    pointer, device, dtype = old.data_ptr, old.device, old.dtype
    moved = old.into_atomic(scope)
    assert (moved.data_ptr, moved.device, moved.dtype) == (pointer, device, tw.types.atomic(dtype, scope))
    plain = moved.into_plain()
    assert plain.data_ptr == pointer and plain.dtype is dtype and (plain.numpy() == 1).all()
    for gone in (old, moved):
        for use in (lambda t: t.numpy(), lambda t: t.shape, lambda t: t[0], lambda t: t + 1, lambda t: plain + t):
            with pytest.raises(tw.OwnershipError, match="moved"):
                use(gone)


def test_a_plain_and_an_atomic_handle_never_coexist(real_device):
    tensor = tw.ones(8)
    for other in (
        lambda: tensor[2:],
        lambda: tensor.share(),
        lambda: tensor.__dlpack__(),
        lambda: tw.from_dlpack(tensor),
    ):
        held = other()
        with pytest.raises(tw.OwnershipError):
            tensor.into_atomic()
        del held
    with pytest.raises(tw.OwnershipError):
        tw.from_dlpack(np.ones(2)).into_atomic()
    atomic = tensor.into_atomic()
    view = atomic[1:]
    with pytest.raises(tw.OwnershipError):
        atomic.into_plain()
    plain = tw.ones(7)
    for misuse in (
        lambda: add(plain.partition(8), view, view),
        lambda: add(view.partition(8), plain, plain),
        lambda: view + 1,
        lambda: view.__setitem__(0, 1),
        lambda: view.reinterpret(tw.float32),
        lambda: view.astype(tw.float32),
        lambda: view.share(),
        lambda: view.into_atomic(),
        lambda: plain.into_plain(),
    ):
        with pytest.raises(TypeError):
            misuse()
    with pytest.raises(BufferError):
        view.__dlpack__()


def test_memory_that_another_library_can_write_is_never_shared(cpu):
    array = np.ones(2)
    of_foreign = tw.from_dlpack(array).share()
    tensor = tw.ones(2)
    exported = np.from_dlpack(tensor)
    of_exported = tensor.share()
    array[0] = exported[0] = 5
    assert of_foreign.tolist() == of_exported.tolist() == [1, 1] and tensor.tolist() == [5, 1]
    del exported
    alias = tensor.share()
    assert alias.data_ptr == tensor.data_ptr
    for source in (tensor, alias):
        np.from_dlpack(source)[1] = 9
    assert alias.tolist() == [5, 1]


def test_cupy_gets_a_copy_of_a_shared_tensor(gpu):
    cupy = pytest.importorskip("cupy")
    alias = tw.ones(2).share()
    cupy.asarray(alias)[0] = 5
    assert alias.tolist() == [1, 1]
