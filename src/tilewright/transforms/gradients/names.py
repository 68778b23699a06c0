"""The tensors and integers that a backward pass takes besides the kernel's own."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection

from tilewright.dtypes import DType
from tilewright.ir.program import Program
from tilewright.ir.roots import Argument, Root
from tilewright.language import trace
from tilewright.language.tile import Tile
from tilewright.transforms.gradients.writing import plain_root

_PREFIX = "_derived_"  # keeps these names clear of the kernel's parameters
_ROLES = {
    "given": "the gradient{s} of {owners}",
    "grad": "the gradient{s} of {owners}",
    "copy": "a copy of {owners}",
    "saved": "saved tiles",
    "tape": "a tape",
    "log": "saved loads",
    "sums": "the sums of repeated indices",
}
_NAME = rf"{_PREFIX}((?P<owner>\w+)_)?(?P<role>{'|'.join(_ROLES)})\d+(_rounded)?"


def unused_name(taken: Collection[str], wanted: str) -> str:
    return next(name for i in itertools.count() if (name := f"{_PREFIX}{wanted}{i}") not in taken)


def describe(*names: str) -> list[str]:
    """Say in words what these tensors hold, with a phrase for each kind."""
    owners: dict[str, list[str]] = {}
    for name in names:
        found = re.fullmatch(_NAME, name)
        assert found is not None
        owners.setdefault(_ROLES[found["role"]], []).append(f"`{found['owner']}`")
    return [phrase.format(s="s" * (len(each) > 1), owners=", ".join(each)) for phrase, each in owners.items()]


def readable(text: str) -> str:
    """Describe each of these tensors that a remark names."""
    return re.sub(f"`({_NAME})`", lambda found: describe(found[1])[0], text)


def add_root(program: Program, wanted: str, dtype: DType, ndim: int, **fields: object) -> Root:
    root = plain_root(unused_name(program.roots, wanted), dtype, ndim, **fields)
    program.roots[root.name] = root
    return root


def blocks_parameter(axis: int) -> str:
    """The integer parameter that tells a launch with another grid the length of this axis of the kernel's own."""
    return f"{_PREFIX}blocks{axis}"


def forward_blocks(axis: int) -> Tile:
    return Tile(trace.current().builder.argument(Argument("scalar", blocks_parameter(axis))))
