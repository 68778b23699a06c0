"""What a kernel reads from its launch, and the memory that its operations name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilewright.abi import Argument as Argument
from tilewright.dtypes import DType
from tilewright.errors import Location
from tilewright.ir.tables import Table


@dataclass(eq=False)
class Array:
    """Memory that a thread kernel makes for itself. Its first variable gives its `label`, and scratch memory grows."""

    space: Literal["shared", "local"]
    sizes: tuple[int, ...]
    location: Location | None
    label: str = ""
    area: object = None  # the scratch area that it lies in; each size of group has an array of its own over it
    validity: Root | None = None  # for cooperative items, whether each holds a value
    copied_from: frozenset[Array] = frozenset()  # the arrays whose place it took, where paths of control met


@dataclass(frozen=True, slots=True)
class Root:
    """A tensor parameter, as far as the frontend knows it, a kernel's own `array`, or a constant `table`.

    Memory holds real numbers of `dtype`. An `element` with parts is a run of unsigned words, along one more axis unless
    it is a single word.
    """

    name: str
    element: DType
    dtype: DType
    single: tuple[bool, ...]  # the axes of length 1, which `load_like` broadcasts
    piece: tuple[int | None, ...] | None = None  # the partition's shape, for an output
    splits: str = ""  # the parameter that lists this output's pieces along axis 0, if they are not evenly spaced
    scope: str = ""  # if every access is atomic, among which threads
    array: Array | None = None
    unchecked: bool = False  # the user vouches for bounds and races
    table: Table | None = None

    @property
    def label(self) -> str:
        return self.array.label or f"tw.{self.array.space}(...)" if self.array else self.name

    @property
    def space(self) -> str:
        return self.array.space if self.array else "global"

    @property
    def ndim(self) -> int:
        return len(self.single)

    @property
    def has_word_axis(self) -> bool:
        return self.element.size != self.dtype.size

    @property
    def visible_ndim(self) -> int:
        return self.ndim - self.has_word_axis

    @property
    def writable(self) -> bool:
        return self.piece is not None or bool(self.scope) or self.array is not None
