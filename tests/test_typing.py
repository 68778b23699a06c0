import re

import pytest
import typed_user
from support import ROOT, python

SOURCE = (ROOT / "tests/typed_user.py").read_text()
MISTAKES = ["y.stor(row)", "tw.expp(row)", "x.tiles(8, 0)", "tw.this_block().shuffle(1, 0)", "ops.softmax(x, axes=0)"]


@pytest.mark.parametrize(
    "checker", [["mypy", "--follow-imports=silent", "--allow-untyped-defs", "--allow-incomplete-defs"], ["pyright"]]
)
def test_a_type_checker_objects_to_the_mistakes_alone(tmp_path, checker):
    pytest.importorskip(checker[0])
    wrong = ["def wrong(y: tw.Out, x: tw.In, row: tw.Tile) -> None:", *(f"    {line}" for line in MISTAKES)]
    (tmp_path / "user.py").write_text(SOURCE + "\n".join(wrong) + "\n")
    others = [ROOT / "examples/kernels.py", ROOT / "examples/fused.py"]
    report = python("-m", *checker, tmp_path / "user.py", *others, MYPYPATH=str(ROOT / "src")).stdout
    first = SOURCE.count("\n") + 2
    found = {(name, int(line)) for name, line in re.findall(r"(\w+)\.pyi?:(\d+):(?:\d+ -)? error", report)}
    assert found == {("user", first + i) for i in range(len(MISTAKES))}, report


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("y.", "store"), ("x.load_like(y).", "astype"), ("x[0].", "tiles"), ("x.tiles(8).", "count"),
     ("x.tiles(8)[0].", "sum"), ("tw.zeros(4).", "partition"), ("tw.exp(x.load()).", "cumsum"),
     ("tw.this_warp().", "shuffle"), ("tw.", "bfloat16"), ("tw.coop.", "scan"), ("weigh.", "explain")],
)  # fmt: skip
def test_an_editor_completes_methods(typed, offered):
    jedi = pytest.importorskip("jedi")
    project = jedi.Project(ROOT, added_sys_path=[ROOT / "src"])
    script = jedi.Script(f"{SOURCE}def next_kernel(y: tw.Out, x: tw.In):\n    {typed}", project=project)
    assert offered in [completion.name for completion in script.complete()]


def test_the_typed_program_runs(real_device):
    assert typed_user.main() == pytest.approx((8, 32 * 8))
