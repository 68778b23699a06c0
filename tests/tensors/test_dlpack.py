"""The rules of the DLPack specification that no consumer's results would show."""

import gc
import weakref

import numpy as np
import pytest

import tilewright as tw
from tilewright.tensors import dlpack


class Producer:
    def __init__(self, array, version):
        self.capsule = array.__dlpack__(max_version=version)

    def __dlpack__(self, **options):
        return self.capsule

    def __dlpack_device__(self):
        return 1, 0


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_a_capsule_is_used_once_and_its_memory_goes_with_the_last_view(version):
    array = np.arange(4.0)
    producer, alive = Producer(array, version), weakref.ref(array)
    view = tw.from_dlpack(producer)[1:]
    with pytest.raises(ValueError, match="used already"):
        tw.from_dlpack(producer)
    del array
    assert view.tolist() == [1, 2, 3] and alive() is not None
    del view
    assert alive() is None and "used_dltensor" in repr(producer.capsule)


@pytest.mark.usefixtures("quick_collections")
@pytest.mark.parametrize(("field", "error"), [("major", ValueError), ("lanes", TypeError)])
def test_a_refused_capsule_still_frees_its_memory(field, error):
    array = np.arange(4.0)
    producer, alive = Producer(array, (1, 0)), weakref.ref(array)
    managed = dlpack._contents(producer.capsule)
    setattr(managed if field == "major" else managed.tensor, field, 2)
    with pytest.raises(error, match="DLPack"):
        tw.from_dlpack(producer)
    del array, producer
    gc.collect()
    assert alive() is None


def test_an_export_says_whether_it_is_a_copy(real_device):
    def flags(tensor, **options):
        capsule = tensor.__dlpack__(max_version=(1, 1), **options)
        return dlpack._contents(capsule).flags

    assert [flags(tw.ones(4)), flags(tw.ones(4), copy=True), flags(tw.ones(4).share())] == [0, 2, 2]
    assert flags(tw.ones(4), dl_device=(1, 0)) == 2 * (real_device == "cuda")


def test_an_empty_export_has_no_pointer(real_device):
    capsule = tw.zeros((0, 3)).__dlpack__()
    assert dlpack._contents(capsule).tensor.data is None
    assert pytest.importorskip("torch").from_dlpack(capsule).shape == (0, 3)
