import pytest

import tilewright as tw
from tilewright.ir.builder import Builder
from tilewright.ir.core import Label, Level, Region
from tilewright.ir.printer import format_program
from tilewright.ir.program import Program
from tilewright.ir.roots import Argument
from tilewright.ir.verify import verify


def leak_from_a_branch(builder, n):
    inner = []
    builder.branch(builder.lt(n, 1), lambda: inner.append(builder.add(n, 2)))
    builder.add(inner[0], n)


def branch_without_exit(builder, n):
    builder.emit("if", [builder.lt(n, 1)], (), [Region(), Region()], label=Label())


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (leak_from_a_branch, "outside the branch"),
        (branch_without_exit, "no exit"),
        (lambda builder, n: builder.add(n, builder.const(2, tw.int32)), "ill typed"),
        (lambda builder, n: builder.exit(Label()), "does not enclose"),
        (lambda builder, n: builder.count(n, n, [n], lambda i, total: []), "wrong types"),
        (lambda builder, n: builder.emit("barrier", threads=32), "does not belong"),
    ],
)
def test_a_malformed_program_is_refused(build, words):
    program = Program("broken", {}, 1)
    builder = Builder(program.body)
    n = builder.argument(Argument("scalar", "n"))
    verify(program, Level.TILE)
    build(builder, n)
    with pytest.raises(tw.CompileError, match=words):
        verify(program, Level.TILE)


def test_a_program_prints_as_text():
    program = Program("sum", {}, 1)
    builder = Builder(program.body)
    builder.count(builder.const(0), builder.const(4), [builder.const(0)], lambda i, total: [builder.add(total, i)])
    assert format_program(program).splitlines()[3:] == [
        "  %3: int32 = for %0, %1, %0, label=^2, step=1",
        "    (%4: int32, %5: int32):",
        "      %6: int32 = add %5, %4",
        "      exit %6, target=^2",
    ]
