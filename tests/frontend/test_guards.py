"""Globals, closures and helpers are constants, and changing one gives the new result."""

import dataclasses
import linecache
import sys
from fractions import Fraction
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from support import output_of, python, result_of

import tilewright as tw

VALUE = 3


def test_a_global_changes(real_device, monkeypatch):
    @tw.kernel
    def put(out: tw.Out):
        out.store(VALUE)

    assert result_of(put) == 3
    monkeypatch.setattr(sys.modules[__name__], "VALUE", 4)
    assert result_of(put) == 4


def test_a_global_changes_between_processes(real_device, tmp_path):
    script = "import tilewright as tw\nN = {}\n@tw.kernel\ndef put(z: tw.Out): z.store(N)\n"
    script += "z = tw.zeros(1); put(z.partition(1)); print(z.item())"
    for value in (3, 4):
        (tmp_path / "put.py").write_text(script.format(value))
        assert output_of(tmp_path / "put.py", TILEWRIGHT_CACHE=str(tmp_path)) == f"{value}.0"


def test_a_helper_behind_an_alias_changes(real_device):
    helpers = SimpleNamespace(combine=lambda a, b: a * b)

    def indirect(a, b):
        return helpers.combine(a, b)

    alias = indirect

    @tw.kernel
    def apply(out: tw.Out, a: int, b: int):
        out.store(alias(a, b))

    assert result_of(apply, 2, 5) == 10
    helpers.combine = lambda a, b: a + b
    assert result_of(apply, 2, 5) == 7
    helpers.combine.__code__ = (lambda a, b: a - b).__code__
    assert result_of(apply, 2, 5) == -3
    alias = max
    assert result_of(apply, 2, 5) == 5


def test_a_container_changes_in_place(cpu):
    weights, options = [1, [2]], {"scale": 1}

    @tw.kernel
    def put(out: tw.Out):
        out.store((weights[0] + weights[1][0]) * options["scale"])

    assert result_of(put) == 3
    weights[1][0] = 5
    assert result_of(put) == 6
    options["scale"] = 0.5
    assert result_of(put) == 3


def test_equal_constants_of_other_types_are_different_constants(cpu):
    @tw.kernel
    def put(out: tw.Out, C: tw.Const):
        out.store(math_sign(C[0]) * (tw.int8(100) * 2 * C[1] > 0 or 2))

    def math_sign(x):
        return np.copysign(1.0, x)

    assert [result_of(put, c) for c in ((0.0, 1), (-0.0, 1), (0.0, -1))] == [2, -2, 1]

    @tw.kernel
    def double(out: tw.Out, C: tw.Const):
        out.store(tw.int8(100) * C)

    assert [result_of(double, c) for c in (2, 2.0, np.int16(2))] == [-56, 200, 200]


def test_a_fresh_lambda_is_compiled_once_for_each_closure(cpu):
    @tw.kernel
    def apply(out: tw.Out, fn: tw.Const):
        out.store(fn(2))

    def times(n):
        return lambda x: x * n

    assert [result_of(apply, times(n)) for n in (3, 4, 3, 4)] == [6, 8, 6, 8]
    assert len(apply._definition._forms) == 2


REDEFINED = """
import tilewright as tw
z = tw.zeros(1)
@tw.kernel
def put(z: tw.Out): z.store(1)
put(z.partition(1))
@tw.kernel
def put(z: tw.Out): z.store(z.load() + (lambda: 2)() * (lambda: 3)())
put(z.partition(1))
print(z.item())
"""


def test_a_kernel_in_python_dash_c(real_device):
    assert output_of("-c", REDEFINED, "an argument") == "7.0"


def test_a_kernel_on_standard_input_works_or_says_what_to_do(cpu):
    done = python("-", stdin=REDEFINED)
    assert done.stdout.strip() == "7.0" or ("CompileError" in done.stderr and "Define it in a file" in done.stderr)


def test_a_notebook_cell_is_redefined(real_device, monkeypatch):
    namespace = {"tw": tw}
    for value in (1, 2):
        cell = f"@tw.kernel\ndef put(z: tw.Out): z.store({value})\n"
        monkeypatch.setitem(linecache.cache, "<cell>", (len(cell), None, cell.splitlines(keepends=True), "<cell>"))
        exec(compile(cell, "<cell>", "exec"), namespace)
        assert result_of(namespace["put"]) == value


def test_a_kernel_without_source_says_what_to_do(cpu):
    namespace = {"tw": tw}
    exec("@tw.kernel\ndef put(z: tw.Out): z.store(1)", namespace)
    with pytest.raises(tw.CompileError, match="Define it in a file"):
        result_of(namespace["put"])


def test_editing_the_file_does_not_change_a_kernel_that_is_already_defined(cpu, tmp_path):
    path = tmp_path / "edited.py"
    path.write_text(
        "import tilewright as tw\ndef helper(): return 1\n@tw.kernel\ndef put(z: tw.Out): z.store(helper())\n"
    )
    namespace = {}
    exec(compile(path.read_text(), str(path), "exec"), namespace)
    path.write_text(path.read_text().replace("return 1", "return 22"))
    assert result_of(namespace["put"]) == 1


@tw.kernel
def put_result(out: tw.Out, fn: tw.Const):
    out.store(fn())


def test_a_dict_changes_behind_its_bound_method(cpu):
    get = (table := {"a": 1}).get
    assert result_of(put_result, read := lambda: get("a")) == 1
    table["a"] = 5
    assert result_of(put_result, read) == 5


def test_keywords_may_have_any_name_and_an_unused_one_any_value(cpu):
    options = {"a": 1, "table": np.ones(3)}

    def helper(a, *, other=options["table"], **rest):
        return a + dict(items=4)["items"]  # noqa: C408

    assert result_of(put_result, lambda: helper(**options)) == 5


def test_arithmetic_on_immutable_objects_needs_no_tracing_at_each_launch(nvrtc):
    @dataclasses.dataclass(frozen=True)
    class Length:
        metres: int

        def __mul__(self, factor):
            return Length(self.metres * factor)

    class Pair(NamedTuple):
        first: object

        def __repr__(self):
            return "a pair"

    half, length = Fraction(1, 2), Length(2)
    for fn in (lambda: float(half * 4), lambda: (length * 1).metres, lambda: Pair(tw.full((), 2))[0]):
        assert result_of(put_result, fn) == 2
        assert "trace the kernel again" not in put_result.explain(tw.zeros(()).partition(()), fn)
