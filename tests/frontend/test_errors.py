"""Python that a kernel cannot hold gets a CompileError with its line."""

import runpy
import textwrap

import pytest

import tilewright as tw

HEADER = """\
import math, os, random
import numpy as np
import tilewright as tw
TABLE, TENSOR, ITEMS = np.ones(4), tw.ones(4), [1]
def forever(n): return forever(n + 1)
@tw.kernel
def other(z: tw.Out): pass
@tw.kernel
def kernel(z: tw.Out, x: tw.In, n: int):
    t = x.load_like(z)
"""
# The faulty line is the last of each case.
CASES = {
    "z.store(tw.zeros(3))": "do not broadcast",
    "tw.zeros(n)": "compile-time constant",
    "tw.zeros((2**12, 2**12))": "too large",
    "tw.arange(0)": "must be positive",
    "t + tw.zeros(8)": "do not broadcast",
    "t.reshape(2, 4)": "preserve",
    "t @ tw.zeros((8, 8))": "do not multiply",
    "t[n:]": "constant",
    "t[4]": "out of range",
    "t[0] = 1": "cannot be changed",
    "t.sum(axis=1)": "axis 1",
    "t.foo": "no attribute",
    "t._value": "no attribute",
    "t.to(tw.float16)": "astype",
    "t.sum(dim=0)": "`axis`",
    "tw.max(t, 0, keepdim=True)": "`keepdims`",
    "t << 1": "integers",
    "t.astype(tw.uint8) + 300": "300 does not fit",
    "t.astype(tw.uint64) + n": "astype",
    "t.astype('text')": "not an element type",
    "t.reinterpret(tw.int8)": "sizes differ",
    "t.astype(tw.uint8).reinterpret(tw.bool)": "bit pattern",
    "x.load(0, 4, 1)": "positional",
    "x.load(0, 4, fill=t)": "scalar",
    "x.store(t)": "read-only",
    "x[0, 0]": "too many indices",
    "x[1.5]": "integer",
    "x + 1": "Read a tile",
    "x.tiles((4, 4))": "1 axes",
    "z.store(tw.zeros(8))": "broadcast|fit",
    "z.store(t, mask=t)": "must be bool",
    "z[tw.arange(4)] = t": "twice",
    "z.store(None)": "expected a tile",
    "z.store('a')": "expected a tile",
    "z.store(1j)": "does not convert",
    "z.store(TABLE[0])": "only as an argument",
    "z.store(TENSOR)": "only as an argument",
    "z.shape = 3": "attribute",
    "if t > 0: pass": "tw.where",
    "t and t": "neither true nor false",
    "return t": "cannot return a value",
    "missing + 1": "not defined",
    "if n: late = 1\nlate + 1": "may not be assigned",
    "for i in range(n): late = 1\nlate + 1": "may not be assigned",
    "if n: t = None\nt + 1": "on one path",
    "v = x if n else z": "on one path",
    "for i in range(n):\n    t = tw.concatenate([t, t])": "on one path",
    "a, b = 1, 2, 3": "unpack",
    "(1, None)[n]": "constant",
    "[i for i in range(n)]": "run-time bounds",
    "for v in x: pass": "cannot iterate",
    "for i in range(1.5): pass": "integer",
    "ITEMS.append(1)": "cannot change",
    "forever(0)": "nested more than",
    "forever()": "missing",
    "other(z)": "cannot call",
    "tw.Out(z)": "cannot call",
    "tw.synchronize()": "cannot call",
    "os.getcwd()": "cannot call",
    "random.random()": "cannot call",
    "np.random.rand()": "cannot call",
    "open('file')": "cannot call",
    "np.exp(t)": "Use tw.exp",
    "np.zeros(4)": "NumPy array",
    "math.sqrt(-1)": "domain|nonnegative",
    "n()": "cannot be called",
    "tw.reduce(lambda a, b: a + x[0], t)": "combining function",
    "import sys": "`import`",
    "raise ValueError": "assert",
    "with x: pass": "`with`",
    "del t": "`del`",
    "global ITEMS": "`global`",
    "class A: pass": "class",
    "yield 1": "`yield`",
    "{1, 2}": "set",
}


@pytest.mark.parametrize(("code", "words"), CASES.items(), ids=list(CASES))
def test_the_error_names_the_line_and_the_cause(cpu, tmp_path, code, words):
    path = tmp_path / "wrong.py"
    path.write_text(HEADER + textwrap.indent(code, "    ") + "\n")
    z = tw.ones(4)
    with pytest.raises(tw.CompileError, match=words) as caught:
        runpy.run_path(str(path))["kernel"](z.partition(4), tw.ones(4), 1)
    assert f"wrong.py:{HEADER.count(chr(10)) + code.count(chr(10)) + 1}," in str(caught.value)
    assert "^" in str(caught.value) and z.numpy().all()


def test_a_float_is_not_stored_as_an_integer_by_itself(cpu):
    @tw.kernel
    def halve(z: tw.Out):
        z.store(z.load() / 2)

    with pytest.raises(tw.CompileError, match="astype"):
        halve(tw.ones(4, tw.int32).partition(4))


def test_an_error_in_a_helper_shows_the_chain_of_calls(cpu):
    def inner(size):
        return tw.zeros(size)

    @tw.kernel
    def outer(z: tw.Out):
        z.store(inner(0))

    with pytest.raises(tw.CompileError) as caught:
        outer(tw.ones(4).partition(4))
    lines = [line.strip() for line in str(caught.value).splitlines()]
    assert lines[2:4] == ["return tw.zeros(size)", "^" * 14] and lines[5:7] == ["z.store(inner(0))", "^" * 8]
    assert lines[1].endswith("in inner") and lines[4].startswith("called from")


def test_a_constant_assert_stops_compiling(cpu):
    @tw.kernel
    def sized(z: tw.Out, N: tw.Const):
        assert N % 2 == 0, f"{N} is odd"
        z.store(tw.zeros(N))

    with pytest.raises(AssertionError, match="3 is odd"):
        sized(tw.ones(4).partition(4), 3)


def test_parameters_need_annotations():
    with pytest.raises(tw.CompileError, match="`x` has no annotation(.*\n)*.*tw.In, tw.Out"):
        tw.kernel(lambda x: None)
