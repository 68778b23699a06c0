"""A sample of every kind of element type, each with two values."""

import tilewright as tw
from tilewright.dtypes import SCALARS
from tilewright.types import array, atomic, struct, vector
from tilewright.types import tuple as tuple_of


@struct
class Padded:
    tag: tw.uint8
    value: tw.uint32


@struct
class Packed:
    x: tw.float32
    y: tw.int16
    z: tw.bfloat16


@struct(align=64)
class Line:
    first: tw.float64


@struct(align=4096)
class Page:
    first: tw.int8


@struct
class Nothing:
    pass


@struct
class Nested:
    flag: tw.bool
    inner: array(Padded, 2)
    gap: Nothing
    position: vector(tw.float32, 4)
    phase: tw.complex64
    letter: tw.char
    pair: tuple_of(tw.int8, tw.float64)


NESTED = (True, [(1, 2), (3, 4)], (), [1.0, 2.0, 3.0, 4.0], 1 - 2j, "é", (-5, 0.25))
SAMPLES = {
    **{dtype: [1, 0] for dtype in SCALARS},
    tw.complex64: [1 + 2j, -3j],
    tw.complex128: [0.1j, 7],
    tw.int128: [-(2**127), 2**100 + 5],
    tw.uint128: [2**128 - 1, 1],
    tw.char: ["a", "\U0010ffff"],
    vector(tw.float32, 4): [[1, 2, 3, 4], [5, 6, 7, 8]],
    vector(tw.uint8, 3): [[1, 2, 3], [4, 5, 6]],
    vector(tw.float16, 2): [[1, 2], [3, 4]],
    vector(tw.float64, 4): [[1, 2, 3, 4], [5, 6, 7, 8]],
    array(tw.bool, 2): [[True, False], [False, True]],
    array(array(tw.int16, 3), 2): [[[1, 2, 3], [4, 5, 6]], [[7, 8, 9], [1, 1, 1]]],
    array(tw.int32, 0): [[], []],
    array(Padded, 1): [[(1, 2)], [(3, 4)]],
    tuple_of(tw.uint32): [(1,), (2,)],
    tuple_of(tw.int8, tw.int128): [(1, -2), (3, 2**90)],
    tuple_of(): [(), ()],
    Padded: [(255, 2**32 - 1), (3, 4)],
    Packed: [(1.5, -2, 3.0), (0.0, 1, -1.0)],
    Line: [(1.5,), (2.5,)],
    Page: [(1,), (-2,)],
    Nothing: [(), ()],
    Nested: [NESTED, (False, *NESTED[1:])],
}
ATOMICS = [atomic(tw.int32), atomic(tw.float64, "system"), atomic(tw.bool, "block")]
