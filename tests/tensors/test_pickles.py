"""Tensors and element types in pickles."""

import pickle
import pickletools
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright import dtypes

SAMPLE = Path(__file__).with_name("tensors.pickle")  # of `saved()`; every later release must open it
PAIR = np.dtype([("a", "i1"), ("b", "f4", (2,))], align=True)


def saved():
    return [
        tw.tensor([[1, 2], [3, 4]], tw.int16, "cpu").T,
        tw.tensor(1.5, tw.bfloat16, "cpu"),
        tw.tensor([0.5, -2], tw.float8_e4m3fn, "cpu"),
        tw.tensor([1 - 2j], tw.complex128, "cpu"),
        tw.tensor([[1, 2]], tw.types.vector(tw.uint8, 2), "cpu"),
    ]


def described(x):
    return x.dtype, x.shape, x.device, x.numpy().tobytes()


def test_a_saved_pickle_opens():
    assert [described(x) for x in pickle.loads(SAMPLE.read_bytes())] == [described(x) for x in saved()]


def test_a_pickle_names_nothing_internal():
    words = {word for _, word, _ in pickletools.genops(pickle.dumps(saved())) if "tilewright" in str(word)}
    assert "tilewright:tensor" in words and all(word.startswith("tilewright:") for word in words)


@pytest.mark.parametrize("dtype", [dtype for dtype in dtypes.NUMBERS if dtype.any_bits], ids=str)
def test_every_bit_survives_every_protocol(real_device, dtype):
    x = tw.tensor(np.random.default_rng(0).integers(0, 256, (16, 64), np.uint8).view(dtype))
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        for view in x, x[::-1].T, x[0, 0], x[:0]:
            assert described(pickle.loads(pickle.dumps(view, protocol))) == described(view)


def test_a_view_holds_its_own_elements_and_comes_back_as_a_plain_tensor(real_device):
    x = tw.tensor(np.arange(10_000, dtype=np.float32))
    stored = pickle.dumps(x.share()[5:8].broadcast_to((2, 3)))
    loaded = pickle.loads(stored)
    loaded[0] = 0
    assert len(stored) < 500 and loaded.tolist() == [[0, 0, 0], [5, 6, 7]]


def test_composite_types_and_their_tensors(cpu, monkeypatch):
    @tw.types.struct
    class Local:
        x: tw.int8

    with pytest.raises(TypeError, match="Local cannot be pickled"):
        pickle.dumps(tw.zeros(1, Local))
    module = types.ModuleType("particles")
    monkeypatch.setitem(sys.modules, "particles", module)
    module.Point = tw.types.struct(type("Point", (), {"__annotations__": {"x": tw.int8}, "__module__": "particles"}))
    examples = {
        module.Point: (1,), PAIR: (1, [2, 3]), tw.types.tuple(tw.bool, module.Point): (True, (2,)), tw.char: "é",
        tw.types.array(tw.float16, 3): [1, 2, 3], tw.types.atomic(tw.int32, "system"): 4, tw.int128: -(2**100),
        tw.bool: True,
    }  # fmt: skip
    for dtype, value in examples.items():
        x = tw.tensor([value], dtype)
        assert described(pickle.loads(pickle.dumps(x))) == described(x)
    assert pickle.loads(pickle.dumps(tw.tfloat32)) is tw.tfloat32


def test_a_tensor_of_a_missing_gpu_is_refused():
    stored = pickle.dumps(saved()[0], 0).replace(b"Vcpu\n", b"Vcuda:99\n")
    with pytest.raises(tw.DeviceError, match="there is no cuda:99"):
        pickle.loads(stored)
