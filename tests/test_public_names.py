import re

from support import ROOT

import tilewright as tw

# NumPy's longer spellings of these, and the types that the manual gives as ranges.
IMPLIED = r"a(rc)?(sin|cos|tan)h?2?|u?int(16|32)|DType|Tile|Kernel|Partition|Graph|Operation|matmul"


def test_the_manual_mentions_every_public_name():
    manual = " ".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    names = [name for module in (tw, tw.coop, tw.ops, tw.types, tw.random, tw.unsafe) for name in module.__all__]
    assert [n for n in names if not re.search(rf"[`.@]{n}\b", manual) and not re.fullmatch(IMPLIED, n)] == []
