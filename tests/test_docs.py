import re
import runpy
import sys

import pytest
from support import ROOT, output_of

PAGES = {page.stem: page.read_text() for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGES[page], re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_a_page_runs_and_prints_what_it_shows(real_device, tmp_path, capsys, monkeypatch, page):
    if page == "debugging":  # it shows an H100's report, and names no target
        monkeypatch.delenv("TILEWRIGHT_TARGET", raising=False)
    code = "\n".join(["import tilewright as tw", *blocks(page, "python")])
    if re.search(r"\.(explain|compile)\(", code) and sys.platform != "linux":
        pytest.skip("needs NVRTC")
    if "import torch" in code:
        pytest.importorskip("torch")
    (tmp_path / "page.py").write_text(code)
    runpy.run_path(str(tmp_path / "page.py"))
    printed = capsys.readouterr().out
    assert [shown for shown in blocks(page, "text") if shown not in printed] == []


def test_the_manual_has_no_block_that_is_not_run():
    assert [page for page in PAGES if page != "README" and blocks(page, r"(?!python|text)\w+")] == []


def test_the_manual_builds_with_its_links_whole(tmp_path):
    pytest.importorskip("mkdocs")
    output_of("-m", "mkdocs", "build", "--strict", "-f", ROOT / "mkdocs.yml", "-d", tmp_path)
    assert "cut into a grid of tiles" in (tmp_path / "reference/index.html").read_text()


def test_the_figures_are_those_of_the_recorded_run():
    report = runpy.run_path(str(ROOT / "benchmarks/report.py"))
    assert report["with_tables"](PAGES["performance"]) == PAGES["performance"]
    chart = (ROOT / "docs/speed.svg").read_text()
    assert all(f">{label}<" in chart for _, _, label in report["bars"]())
