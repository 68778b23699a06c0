import re
import runpy

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem}-{i}": code
    for page in PAGES
    for i, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("name", BLOCKS)
def test_each_code_block_runs(real_device, tmp_path, name):
    if "import torch" in BLOCKS[name]:
        pytest.importorskip("torch")
    (tmp_path / "block.py").write_text("import tilewright as tw\n" + BLOCKS[name])
    runpy.run_path(str(tmp_path / "block.py"))
