import re
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import kernels
import pytest
from support import ROOT

import tilewright as tw
from tilewright.launch.bottlenecks import bottlenecks

pytestmark = pytest.mark.usefixtures("nvrtc")


@tw.kernel
def fill(z: tw.Out, x: tw.In):
    z.tiles((1,) * z.ndim)[(0,) * z.ndim] = x[int(x[0] < 1)]


def explain(shape, piece, **options):
    return fill.explain(tw.zeros(shape).partition(piece, **options), tw.zeros(1))


def test_a_terminal_shows_the_pieces():
    text = explain((5, 1000), (4, 128))
    assert repr(text) == text and isinstance(text, str)
    assert text[text.index("\n`z`") + 1 :].splitlines()[:7] == [
        "`z`, (5, 1000), in pieces of (4, 128)",
        "      128   128   ...   104",
        "    +-----+-----+-----+-----+",
        "  4 | 0,0 | 0,1 | ... | 0,7 |",
        "    +-----+-----+-----+-----+",
        "  1 | 1,0 | 1,1 | ... | 1,7 |",
        "    +-----+-----+-----+-----+",
    ]


@pytest.mark.parametrize(
    ("shape", "piece", "cells"),
    [((5, 9), (4, 4), 6), ((2, 3, 4, 5), (1, 1, 2, None), 6), (7, 2, 4), ((), (), 0), ((0, 4), (2, 2), 0)],
)
def test_a_notebook_draws_them(shape, piece, cells):
    page = ElementTree.fromstring(explain(shape, piece)._repr_html_().replace(" open>", ">"))
    assert len(page.findall(".//rect")) == cells and "x[0] < 1" in "".join(page.itertext())


def test_the_pieces_of_a_split_are_not_guessed():
    assert "each split\nchecks" in explain(9, 4, splits=tw.tensor([0, 2, 9]))


def test_spills_come_first_and_then_an_idle_gpu():
    form, (variant, *_), _ = fill._choice((tw.zeros(4096).partition(4096), tw.zeros(1)), {}, None)
    assert variant.artifact.block.pieces_per_block == 4
    kernel = form.analysis.program.location

    def findings(pieces, multiprocessors, **changes):
        report = replace(variant.artifact.report, **{"limits": (), "largest_tile": "", **changes})
        return bottlenecks(replace(variant.artifact, report=report), kernel, pieces, multiprocessors)

    spills, idle, *others = findings(12, 108, spills=96, largest_tile="line 7: a tile: `x`", limits=tuple("abc"))
    assert spills == "line 7: 96 bytes spill from registers, and the largest value is a tile: `x`"
    assert idle.startswith(f"line {kernel.line}: too few pieces: they fill 3 of the GPU's 108 SMs: `def fill(")
    assert others == ["a", "b"]
    assert findings(2000, None, spills=8)[0].startswith(f"line {kernel.line}: 8 bytes spill from registers: `def fill(")
    assert [line[:4] for line in findings(2000, None, spills=8, limits=("most",))] == ["most", "line"]
    assert "they fill 3 of an H100's 132 SMs" in findings(12, None)[0]
    log = "(C7512) wgmma.mma_async instructions are serialized due to too few registers for the function 'tw_fill'"
    assert "one at a time, due to too few registers: `def fill(" in findings(10_000, 132, log=log)[0]
    assert findings(10_000, 132) == findings(4 * 128, None) == []


def test_another_target_is_not_taken_for_an_h100():
    text = fill.explain(tw.zeros(8, device="cpu").partition(8), tw.zeros(1, device="cpu"), target="sm_89")
    assert "they fill 1 SM, and" in text and "H100" not in text


def test_a_gpu_with_too_few_pieces_is_named(gpu):
    assert "too few pieces: they fill 1 of the GPU's" in "".join(explain(8, 8).splitlines()[1:5])


def test_the_cubin_knows_its_python_lines(tmp_path):
    x = tw.zeros((4, 64))
    compiled, lines = kernels.softmax.compile(x.partition((1, 64)), x), (ROOT / "examples/kernels.py").read_text()
    marked = {lines.split("\n")[int(n) - 1].strip() for n in re.findall(r'#line (\d+) ".*kernels.py"', compiled.cuda)}
    assert "y.store(e / e.sum(axis=1, keepdims=True))" in marked and b"kernels.py" in compiled.cubin
    if shutil.which("nvdisasm"):
        (tmp_path / "cubin").write_bytes(compiled.cubin)
        code = subprocess.check_output(["nvdisasm", "--print-line-info", tmp_path / "cubin"], text=True)
        line = re.findall(r'kernels.py", line (\d+)', code[: code.index("STG")])[-1]
        assert "y.store" in lines.split("\n")[int(line) - 1]
