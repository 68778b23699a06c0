import itertools

import numpy as np
import pytest
from element_types import ATOMICS, NESTED, SAMPLES, Line, Nested, Nothing, Packed, Padded, Page

import tilewright as tw
from tilewright.backends.cuda.codegen.nvrtc import compile_source
from tilewright.types import array, atomic, struct, vector
from tilewright.types import tuple as tuple_of

CUDA_NAMES = {
    tw.int8: "char", tw.uint8: "uchar", tw.int16: "short", tw.uint16: "ushort", tw.int32: "int", tw.uint32: "uint",
    tw.int64: "longlong", tw.uint64: "ulonglong", tw.float32: "float", tw.float64: "double",
}  # fmt: skip
DECLARATIONS = """
struct Padded { unsigned char tag; unsigned value; };
struct Packed { float x; short y; unsigned short z; };
struct alignas(64) Line { double first; };
struct Pair { signed char f0; double f1; };
struct Nested { bool flag; Padded inner[2]; float4 position; float2 phase; char32_t letter; Pair pair; };
struct Big { char f0; __int128 f1; };
"""


def test_layouts_are_those_of_cuda(nvrtc):
    types = {f"{name}{n}": vector(dtype, n) for dtype, name in CUDA_NAMES.items() for n in (1, 2, 3, 4)}
    types |= {"Padded": Padded, "Packed": Packed, "Line": Line, "Nested": Nested, "Padded[3]": array(Padded, 3)}
    types |= {"Pair": tuple_of(tw.int8, tw.float64), "Big": tuple_of(tw.int8, tw.int128), "__uint128_t": tw.uint128}
    types |= {"bool": tw.bool, "char32_t": tw.char, "float2 ": tw.complex64, "double2 ": tw.complex128}
    claims = [f"sizeof({name}) == {t.size} && alignof({name}) == {t.align}" for name, t in types.items()]
    for name, dtype in types.items():
        fields = [field for field in dtype.fields if field.dtype.size] if dtype.kind in ("struct", "tuple") else []
        claims += [f"__INTADDR__(&(({name}*)0)->{field.name}) == {field.offset}" for field in fields]
    source = DECLARATIONS + "\n".join(f"static_assert({claim});" for claim in claims) + "\n__global__ void k() {}"
    compile_source(source, "layouts", "sm_80", "--device-int128")
    with pytest.raises(tw.CompileError, match="static assertion"):
        compile_source(source + "static_assert(alignof(float3) == 16);", "layouts", "sm_80", "--device-int128")


def test_properties_are_derived_from_the_parts():
    lacking_any_bits = {tw.bool, tw.char, array(tw.bool, 2), Nested, *ATOMICS}
    padded = {Padded, array(Padded, 1), Line, Page, Nested, *ATOMICS}
    for dtype in (*SAMPLES, *ATOMICS):
        assert dtype.any_bits == (dtype not in lacking_any_bits and dtype.kind != "tuple"), dtype
        assert dtype.no_padding == (dtype not in padded and dtype.kind != "tuple"), dtype
        assert dtype.numpy.itemsize == dtype.size and dtype.size % dtype.align == 0
    assert not array(atomic(tw.int32), 2).any_bits and (Nothing.size, Nothing.align) == (0, 1)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: setattr(Padded, "no_padding", True), AttributeError),
        (lambda: type("Lie", (tw.DType,), {}), TypeError),
        (lambda: tw.DType("lie"), TypeError),
        (lambda: struct(type("Lie", (), {"__annotations__": {"x": tw.bool}, "any_bits": True})), TypeError),
        (lambda: struct(type("Text", (), {"__annotations__": {"x": str}})), TypeError),
        (lambda: struct(align=3), ValueError),
        (lambda: vector(tw.float32, 5), ValueError),
        (lambda: vector(Padded, 2), TypeError),
        (lambda: array(tw.int8, -1), ValueError),
        (lambda: atomic(tw.int32, "warp"), ValueError),
        (lambda: atomic(Padded), TypeError),
        (lambda: atomic(atomic(tw.int32)), TypeError),
        (lambda: Padded(1), TypeError),
        (lambda: Padded(256, 0), ValueError),
        (lambda: tw.tensor([0xD800], tw.char), ValueError),
        (lambda: tw.tensor(np.array([0x110000], np.uint32).view("U1")), ValueError),
        (lambda: tw.tensor([(*NESTED[:5], "\ud800", NESTED[6])], Nested), ValueError),
        (lambda: tw.from_dlpack(np.array(["a"])), TypeError),
        (lambda: tw.tensor([2**127], tw.int128), ValueError),
        (lambda: tw.tensor(np.zeros((2, 3)), vector(tw.float32, 4)), ValueError),
        (lambda: tw.zeros(1, Padded) + 1, TypeError),
        (lambda: tw.zeros(1, tw.int128) * tw.zeros(1, tw.int128), TypeError),
        (lambda: tw.zeros(1, tw.uint32).astype(tw.char), TypeError),
        (lambda: tw.zeros(1, tw.char).sum(), TypeError),
        (lambda: tw.zeros(1, Padded).__dlpack__(), BufferError),
    ],
)
def test_nothing_invalid_can_be_made(cpu, make, error):
    with pytest.raises(error):
        make()


@pytest.mark.parametrize("dtype", SAMPLES, ids=str)
def test_a_round_trip(real_device, dtype):
    values = SAMPLES[dtype] * 3
    tensor = tw.tensor(values, dtype)
    assert (tensor.shape, tensor.dtype, tensor.data_ptr % dtype.align) == ((6,), dtype, 0)
    assert tensor.tolist() == tw.tensor(tensor.numpy(), dtype).tolist() == values
    assert tensor[::-1].copy().to("cpu").tolist() == values[::-1]
    tensor[2:] = values[1]
    assert tensor[3].item() == values[1] and repr(tensor).startswith("tensor(")
    assert not any(tw.zeros(3, dtype).numpy().tobytes())


@tw.kernel
def reverse(out: tw.Out, x: tw.In):
    tile = x.gather(len(x) - 1 - out.offset[0] - tw.arange(4), mask=out.valid)
    out.store(tw.where(tw.arange(4) < 3, tile, x.load_like(out)))


@pytest.mark.parametrize("dtype", [dtype for dtype in SAMPLES if not dtype.is_real and dtype is not Page], ids=str)
def test_kernels_move_every_type_and_take_it_by_value(device, dtype):
    @tw.kernel
    def put(out: tw.Out, value: dtype):
        out[1] = value

    a, b = SAMPLES[dtype]
    out = tw.zeros(6, dtype)
    reverse(out.partition(4), tw.tensor([a, a, a, a, b, b], dtype))
    assert out.tolist() == [b, b, a, a, a, a]
    put(out[4:].partition(2), b)
    assert out.tolist() == [b, b, a, a, a, b]


def test_kernels_use_fields_and_build_values(device):
    float4 = vector(tw.float32, 4)
    origin = Padded(tag=7, value=100)

    @tw.kernel
    def update(out: tw.Out, x: tw.In, start: Padded, i: int):
        old, total = x.load_like(out), start
        for _ in range(i):
            total = Padded(total.tag + 1, value=total.value + origin.value)
        x0, *_ = old.position
        position = float4(old.position.w, old.position[i], x0, old.pair[1])
        inner = (total, old.inner[i - 1])
        out.store(Nested(~old.flag, inner, Nothing(), position, old.phase * 1j, tw.char("z"), (old.pair[0] * 2, 1)))

    out = tw.zeros(3, Nested)
    update(out.partition(2), tw.full(3, NESTED, Nested), Padded(1, 5), 2)
    assert out.tolist() == [(False, [(3, 205), (3, 4)], (), [4, 3, 1, 0.25], 2 + 1j, "z", (-10, 1))] * 3
    with pytest.raises(tw.BoundsError, match="index 4"):
        update(out.partition(2), tw.zeros(3, Nested), origin, 4)


def test_padding_never_shows(real_device):
    dirty = np.full(16, 0xFF, np.uint8)
    clean = bytes([0xFF, 0, 0, 0, 0xFF, 0xFF, 0xFF, 0xFF] * 2)
    assert tw.tensor(dirty.view(Padded.numpy)).numpy().tobytes() == clean
    assert tw.tensor(dirty).reinterpret(Padded).copy().numpy().tobytes() == clean


def test_reinterpreting_over_every_pair_of_types(cpu):
    types = [*SAMPLES, *ATOMICS]
    for source, target in itertools.product(types, types):
        tensor = tw.zeros((2, 6), source)
        allowed = source.no_padding and target.any_bits
        fits = source.size == target.size or (target.size > 0 and 6 * source.size % target.size == 0)
        fits = fits and tensor.data_ptr % target.align == 0
        assert tensor.can_reinterpret(target) == (allowed and fits), (source, target)
        if not (allowed and fits):
            with pytest.raises(ValueError if allowed else TypeError):
                tensor.reinterpret(target)
            continue
        view = tensor.reinterpret(target)
        assert view.data_ptr == tensor.data_ptr and view.size * target.size == 12 * source.size
        assert view._geometry.readonly != (source.any_bits and target.no_padding)


def test_reinterpreted_views(real_device):
    with pytest.raises(TypeError):
        tw.tensor([0, 1, 2], tw.uint8).reinterpret(tw.bool)
    flags = tw.tensor([False, True, True, False])
    as_bytes = flags.reinterpret(tw.uint8)
    assert as_bytes.tolist() == [0, 1, 1, 0]
    for view in (as_bytes, as_bytes[1:], as_bytes.reinterpret(tw.uint16)):
        with pytest.raises(tw.OwnershipError, match="read-only"):
            view[0] = 2
    words = tw.zeros((2, 2), tw.uint32)
    words.reinterpret(tw.uint8)[1, 5] = 1
    assert words.tolist() == [[0, 0], [0, 256]] and flags.tolist() == [False, True, True, False]
    raw = tw.zeros((4, 12), tw.uint8)
    for view in (raw[:, 1:5], raw[:, :6], raw[:, :8:2], raw.T, raw[0, 0], raw.reshape(8, 6)[:, :4]):
        with pytest.raises(ValueError):
            view.reinterpret(tw.uint32)


def test_a_tile_is_reinterpreted_by_the_same_rules(device):
    @tw.kernel
    def cast(out: tw.Out, x: tw.In):
        out.store(x.load_like(out).reinterpret(out.dtype))

    packed, out = tw.tensor(SAMPLES[Packed], Packed), tw.zeros(2, vector(tw.uint16, 4))
    cast(out.partition(2), packed)
    assert out.numpy().tobytes() == packed.numpy().tobytes()
    with pytest.raises(tw.CompileError, match="padding"):
        cast(out.partition(2), tw.zeros(2, Padded))
