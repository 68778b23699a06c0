"""tests/public_names.txt pins the public API. It may grow, with --update-records, but old calls must still work."""

import inspect

import pytest
from reference import public_items, signature
from support import ROOT

RECORD = ROOT / "tests/public_names.txt"


def test_the_public_names_and_signatures_are_the_recorded_ones(request):
    pytest.importorskip("torch")
    lines = [name + signature(item) for name, item in public_items()]
    if request.config.getoption("--update-records"):
        RECORD.write_text("\n".join(lines) + "\n")
    assert lines == RECORD.read_text().splitlines()


def test_every_public_function_and_class_has_a_docstring():
    items = [(name, item) for name, item in public_items() if inspect.isfunction(item) or inspect.isclass(item)]
    assert [name for name, item in items if not item.__doc__] == []
