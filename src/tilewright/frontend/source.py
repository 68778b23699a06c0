"""Finds the syntax tree of a Python function."""

import ast
import dis
import functools
import linecache
import os
import sys
import time
import weakref
from types import CodeType, FunctionType
from typing import NamedTuple

from tilewright.errors import CompileError, Location

FunctionNode = ast.FunctionDef | ast.Lambda
_OUTLINED = ("LOAD", "STORE", "BINARY", "UNARY", "COMPARE", "RETURN_CONST")


class Source(NamedTuple):
    node: FunctionNode
    file: str
    lines: list[str]


# By identity, because code objects from different cells or versions of a file can compare equal.
_TEXTS: dict[int, str] = {}
_VERSIONS: dict[str, dict[str, None]] = {}  # every text that each file has been seen to have
_STARTED = time.time()


def remember_source(function: FunctionType) -> str:
    """Return the text that the function was made from, or "" if it is lost because its file was edited."""
    code = function.__code__
    if id(code) not in _TEXTS:
        file = code.co_filename
        text = _read(file, function.__globals__)
        if os.path.isfile(file):
            versions = _VERSIONS.setdefault(file, {})
            versions[text] = None
            if len(versions) > 1 or os.path.getmtime(file) > _STARTED:
                # An import hook, such as pytest's, may have changed the code, which then matches no text.
                fallback = text if any(name.startswith("@") for name in function.__globals__) else ""
                text = next((old for old in (text, *versions) if _outline(code) in _outlines(old)), fallback)
        _TEXTS[id(code)] = text
        weakref.finalize(code, _TEXTS.pop, id(code), None)
    return _TEXTS[id(code)]


def _outline(code: CodeType) -> tuple[object, ...]:
    """List the names, constants and operators of a function, in order."""
    steps = [step for step in dis.get_instructions(code) if step.opname.startswith(_OUTLINED)]
    operands = (_outline(step.argval) if isinstance(step.argval, CodeType) else repr(step.argval) for step in steps)
    return code.co_name, code.co_firstlineno, *operands


@functools.lru_cache(maxsize=32)
def _outlines(text: str) -> set[tuple[object, ...]]:
    try:
        pending = [compile(text, "", "exec", dont_inherit=True)]
    except SyntaxError:
        return set()
    for code in pending:
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(map(_outline, pending))


def find_source(function: FunctionType) -> Source:
    code = function.__code__
    text = remember_source(function)
    candidates = [node for node in _functions(text).get(code.co_firstlineno, []) if _matches(node, code)]
    if not candidates:
        location = Location(code.co_filename, code.co_firstlineno, code.co_name)
        if os.path.isfile(code.co_filename):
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
    """Index the functions in `text` by their first line."""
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
    inside = [first <= start and end <= last for start, end in spans]
    return not spans or any(inside)


def locate(node: ast.AST, source: Source, caller: Location | None) -> Location:
    line = getattr(node, "lineno", source.node.lineno)
    start = getattr(node, "col_offset", 0)
    text = source.lines[line - 1]
    end = getattr(node, "end_col_offset", None) if getattr(node, "end_lineno", line) == line else None
    # The syntax tree counts columns in UTF-8 bytes.
    start, end = (len(text.encode()[:column].decode(errors="ignore")) for column in (start, end))
    return Location(source.file, line, getattr(source.node, "name", "<lambda>"), text, start, end, caller)
