"""What a kernel reads from its launch, and the memory that its operations name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilewright.abi import Argument as Argument
from tilewright.dtypes import DType
from tilewright.errors import Location
from tilewright.ir.tables import Table

# A table of rows holds each index plus this. So 1 is no row, and 0, as in fresh memory, says that the check failed.
ROW_BIAS = 2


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
    rows: str = ""  # the parameter that says where each of this output's rows lies, if they are not in order
    grid_axes: tuple[int | None, ...] = ()  # see `grid_axis`; empty if the output's axes are the grid's

    def grid_axis(self, axis: int) -> int | None:
        """The axis of the grid that counts an output's pieces along `axis`. With none, there is one piece."""
        if not self.grid_axes:
            return axis
        return self.grid_axes[axis] if axis < len(self.grid_axes) else None

    def length(self, axis: int) -> Argument:
        """The length of an axis, as the kernel sees it."""
        return Argument("shape", self.rows if self.rows and axis == 0 else self.name, axis)

    @property
    def is_scattered(self) -> bool:
        """Whether a piece has several rows that lie anywhere. Coordinates along axis 0 then count in `rows`."""
        return bool(self.rows) and self.piece is not None and self.piece[0] != 1

    @property
    def has_spare_blocks(self) -> bool:
        """Whether only the device knows how many pieces there are."""
        return bool(self.splits) and self.piece is not None and self.piece[0] is not None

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
