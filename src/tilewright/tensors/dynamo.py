"""Makes a call into tilewright a graph break. Dynamo would otherwise trace the compiler, and rewrite its NumPy."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

_PACKAGE = Path(__file__).parent.parent
# The library's operators, and `tw.cdiv` and its like, which are plain arithmetic.
_VISIBLE = [_PACKAGE / name for name in ("__init__.py", "ops", "torch.py", "language", "language/functions.py")]


def hide_from(dynamo: Any) -> None:
    hidden = [path for folder in (_PACKAGE, _PACKAGE / "language") for path in folder.iterdir() if path not in _VISIBLE]
    dynamo.trace_rules.SKIP_DIRS += [path.as_posix() for path in hidden]
    dynamo.trace_rules._recompile_re()
    # That skips our frames alone. Newer versions of PyTorch can skip whatever those call, too.
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip_all = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        prefixes = tuple(map(str, hidden))
        for code in _functions():
            if code.co_filename.startswith(prefixes):
                frames.set_code_exec_strategy(code, skip_all)


def _functions() -> Iterator[CodeType]:
    """Yield the code objects of the functions and methods in our modules."""
    for module in [module for name, module in sys.modules.copy().items() if name.startswith("tilewright.")]:
        for member in vars(module).values():
            found = vars(member).values() if isinstance(member, type) else [member]
            yield from (each.__code__ for each in found if isinstance(each, FunctionType))
