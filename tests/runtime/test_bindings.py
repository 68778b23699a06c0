"""Our calls fit the installed cuda-bindings, whose signatures differ between versions 12 and 13. CI has each."""

import ast
import ctypes
import inspect
from pathlib import Path
from types import SimpleNamespace

import pytest

import tilewright as tw
from tilewright.runtime import cuda_graph

bindings = pytest.importorskip("cuda.bindings.driver")


def is_of_the_api(node):
    """`api.name`, `self.api.name` or `api().name`."""
    return isinstance(node, ast.Attribute) and ast.unparse(node.value).removesuffix("()").split(".")[-1] == "api"


def test_each_call_has_the_arguments_that_the_bindings_take():
    sources = [text for file in Path(tw.__path__[0]).rglob("*.py") if "api" in (text := file.read_text())]
    nodes = [node for text in sources for node in ast.walk(ast.parse(text))]
    calls = [node for node in nodes if isinstance(node, ast.Call) and is_of_the_api(node.func)]
    assert len(calls) > 50
    for call in calls:
        function = getattr(bindings, call.func.attr)
        if not isinstance(function, type) and not any(isinstance(arg, ast.Starred) for arg in call.args):
            assert len(inspect.signature(function).parameters) == len(call.args), ast.unparse(call)
    for member in (node for node in nodes if isinstance(node, ast.Attribute) and is_of_the_api(node.value)):
        assert hasattr(getattr(bindings, member.value.attr), member.attr), ast.unparse(member)


def test_what_we_read_of_a_capture_comes_first():
    results = bindings.cuStreamGetCaptureInfo.__doc__.partition("Returns\n")[2]
    names = [line.split()[0] for line in results.splitlines() if " : " in line]
    assert names[:3] == ["captureStatus_out", "id_out", "graph_out"]


class DryBindings:
    """The bindings' own types and signatures, with no driver behind them."""

    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        real = getattr(bindings, name)

        def call(*args):
            self.calls.append(inspect.signature(real).bind(*args).arguments)
            return 0, len(self.calls)

        return call if name.startswith("cuGraph") else real


def test_a_launch_that_starts_early_gets_its_edge():
    kernel = cuda_graph.KernelNode(1, [1] * 6, 0, [ctypes.c_int()], starts_early=True)
    nodes = [cuda_graph.FillNode(16, 4), cuda_graph.CopyNode(16, 32, 4), None, kernel, kernel]
    steps = [SimpleNamespace(node=lambda node=node: node, after=[i - 1] if i else []) for i, node in enumerate(nodes)]
    cuda_graph.instantiate(api := DryBindings(), 1, steps)
    (call,) = [call for call in api.calls if "edgeData" in call]
    assert (call["from_"], call["to"], call["numDependencies"]) == ([5], [6], 1)
    assert call["edgeData"][0].type == int(bindings.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
