"""Finds the syntax tree of a Python function."""

import ast
import functools
import linecache
import sys
import weakref
from types import CodeType, FunctionType
from typing import NamedTuple

from tilewright.errors import CompileError, Location

FunctionNode = ast.FunctionDef | ast.Lambda


class Source(NamedTuple):
    node: FunctionNode
    file: str
    lines: list[str]


# By identity, because code objects from different cells or versions of a file can compare equal.
_TEXTS: dict[int, str] = {}


def remember_source(function: FunctionType) -> str:
    """The text of the function's file, as it was when first asked for: it may be edited while the program runs."""
    code = function.__code__
    if id(code) not in _TEXTS:
        _TEXTS[id(code)] = _read(code.co_filename, function.__globals__)
        weakref.finalize(code, _TEXTS.pop, id(code), None)
    return _TEXTS[id(code)]


def find_source(function: FunctionType) -> Source:
    code, text = function.__code__, remember_source(function)
    candidates = [node for node in _functions(text).get(code.co_firstlineno, []) if _matches(node, code)]
    if not candidates:
        location = Location(code.co_filename, code.co_firstlineno, code.co_name)
        if text and not code.co_filename.startswith("<"):
            raise CompileError(f"the file that defines `{code.co_name}` has changed", "Import it again.", location)
        advice = "Define it in a file, in a notebook cell or with `python -c`, not on standard input or through exec."
        raise CompileError(f"Python kept no source for `{code.co_name}`, and tilewright needs it", advice, location)
    # Where lambdas nest, the innermost one that covers the code is the one.
    return Source(max(candidates, key=lambda node: node.col_offset), code.co_filename, text.split("\n"))


def _read(file: str, module_globals: dict[str, object]) -> str:
    linecache.checkcache(file)
    lines = linecache.getlines(file, module_globals)
    if not lines and file == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)].removeprefix("-c")
    return "".join(lines)


@functools.lru_cache(maxsize=32)
def _functions(text: str) -> dict[int, list[FunctionNode]]:
    """The functions in `text`, by their first line."""
    found: dict[int, list[FunctionNode]] = {}
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return found
    for node in ast.walk(tree):
        if isinstance(node, FunctionNode):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def _matches(node: FunctionNode, code: CodeType) -> bool:
    names = tuple(arg.arg for arg in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs))
    if getattr(node, "name", "<lambda>") != code.co_name or names != code.co_varnames[: len(names)]:
        return False
    if isinstance(node, ast.FunctionDef):
        return True
    body = node.body
    first, last = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    spans = [((row, left), (end_row, right)) for row, end_row, left, right in code.co_positions() if right]
    inside = [first <= start and end <= last for start, end in spans]  # type: ignore[operator]
    return not spans or any(inside)


def locate(node: ast.AST, source: Source, caller: Location | None) -> Location:
    line, start = getattr(node, "lineno", source.node.lineno), getattr(node, "col_offset", 0)
    text = source.lines[line - 1]
    end = getattr(node, "end_col_offset", None) if getattr(node, "end_lineno", line) == line else None
    # The syntax tree counts columns in UTF-8 bytes.
    start, end = (len(text.encode()[:column].decode(errors="ignore")) for column in (start, end))
    return Location(source.file, line, getattr(source.node, "name", "<lambda>"), text, start, end, caller)
