"""One call's arguments, checked, as the compiler and the planner see them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.abi import Argument
from tilewright.backends.cuda.setting import Memory, Setting, largest_power_dividing
from tilewright.dtypes.composites import atomic, scope_of
from tilewright.errors import OwnershipError
from tilewright.frontend.constants import constant_key, is_constant
from tilewright.ir.roots import Root
from tilewright.launch.grids import common_grid, grid_axes, require_matching
from tilewright.launch.launcher import size_argument
from tilewright.launch.options import Options
from tilewright.launch.signature import Parameter
from tilewright.launch.targets import Destination
from tilewright.runtime.device import Device
from tilewright.runtime.devices import get_device
from tilewright.tensors.foreign import LISTED, ForeignListedPartition, ForeignPartition
from tilewright.tensors.geometry import Cut, Geometry, piece_count
from tilewright.tensors.partitions import Partition
from tilewright.tensors.tensor import Tensor

MAX_HARDWARE_BLOCKS = 2**31 - 1


class Call:
    """A call's geometries, scalars and constants. If it `is_symbolic`, its sizes and integers may be symbols."""

    def __init__(
        self,
        name: str,
        parameters: Sequence[Parameter],
        values: Sequence[Any],
        options: Options,
        *,
        is_symbolic: bool = False,
    ) -> None:
        self.options, self.is_symbolic = options, is_symbolic
        self.geometries: dict[str, Geometry] = {}
        self.scalars: dict[str, Any] = {}
        self.scalar_kinds: dict[str, str] = {}
        self.types: dict[str, Any] = {}  # what the frontend is told
        constants = set()
        grids = {}
        for parameter, value in zip(parameters, values, strict=True):
            key = parameter.name
            if parameter.scalar is not None:
                self.scalars[key] = value
                self.scalar_kinds[key] = parameter.kind
                self.types[key] = parameter.scalar
            elif parameter.kind == "const" or (parameter.is_tensor and value is None):
                self.types[key] = _constant(key, value)
                constants.add(key)
            elif parameter.kind == "out" and isinstance(cut := _described(value), Cut):
                self._add_tensor(key, cut.geometry, cut.piece)
                grids[key] = cut.grid
            elif parameter.kind == "in" and isinstance(geometry := _described(value), Geometry):
                self._add_tensor(key, geometry, None)
            elif parameter.kind == "atomic" and isinstance(geometry := _described(value), Geometry):
                self._add_atomic(key, geometry)
            else:
                raise TypeError(_wrong_tensor(parameter, value))
        for parameter in parameters:
            if parameter.splits or parameter.rows:
                grids[parameter.name] = (self._add_tables(parameter), *grids[parameter.name][1:])
        for parameter in parameters:
            if (axes := parameter.grid_axes) is not None:
                require_matching(parameter.name, grids.pop(parameter.name), axes, options.grid or ())
                self.types[parameter.name] = replace(self.types[parameter.name], grid_axes=axes)
        if not grids and options.grid is None and (absent := [p.name for p in parameters if p.kind == "out"]):
            advice = f"Pass {absent[0]}.partition(shape), or launch it as {name}.using(grid=...)(...)."
            raise TypeError(f"every tw.Out of `{name}` is None, so nothing gives its grid. {advice}")
        self._all_scalars = self.scalars
        self.grid = common_grid(name, grids, options.grid)
        for key, grid in grids.items():
            if axes := grid_axes(grid, self.grid):
                self.types[key] = replace(self.types[key], grid_axes=axes)
        self.pieces = math.prod(self.grid)
        if options.ordered and self.pieces > MAX_HARDWARE_BLOCKS:
            raise ValueError(
                f"an ordered kernel may have {MAX_HARDWARE_BLOCKS} blocks, and the grid {self.grid} has more"
            )
        self.device = _common_device(self.geometries)
        type_keys = (
            constant_key(kind) if parameter.name in constants else kind
            for parameter, kind in zip(parameters, self.types.values(), strict=True)
        )
        self.key = (len(self.grid), options.threads, *type_keys)  # selects a compiled form

    def _add_tensor(self, name: str, geometry: Geometry, piece: tuple[int | None, ...] | None) -> None:
        element = geometry.dtype
        geometry = geometry.in_words()
        if element.has_atomic:
            raise TypeError(f"`{name}` is a tensor of {element}, which can only be a tw.Atomic; or use into_plain()")
        if piece is not None and element.size != geometry.dtype.size:
            piece = (*piece, None)  # a piece has all the words of each element
        self.geometries[name] = geometry
        # Only `load_like` looks at lengths of 1, and only in inputs.
        single = tuple(length == 1 and piece is None for length in geometry.shape)
        self.types[name] = Root(name, element, geometry.dtype, single, piece)

    def _add_tables(self, output: Parameter) -> int:
        """Tie an output to its tables, and return the number of its pieces along axis 0."""
        root = self.types[output.name] = replace(self.types[output.name], splits=output.splits, rows=output.rows)
        count = self.geometries[output.splits or output.rows].shape[0]
        return count if output.splits else piece_count(count, root.piece[0])

    def _add_atomic(self, name: str, geometry: Geometry) -> None:
        element, scope = geometry.dtype, "device"
        if element.kind == "atomic":
            scope = scope_of(element)
            element = element.fields[0].dtype
        if scope == "block":
            raise TypeError(
                f"`{name}` is atomic only within a block, and every block sees it; use into_atomic('device')"
            )
        try:
            atomic(element)
        except TypeError as error:
            raise TypeError(f"`{name}` is a tw.Atomic, but {error}") from None
        words = geometry.in_words()
        stored = element if element.is_real else words.dtype
        self.geometries[name] = words
        self.types[name] = Root(name, element, stored, single=(False,) * len(words.shape), scope=scope)

    def refuse_unwritable(self) -> None:
        for name, geometry in self.geometries.items():
            if self.types[name].writable and geometry.readonly:
                raise OwnershipError(f"`{name}` is read-only, so a kernel cannot write it; pass a copy")
            if self.types[name].writable and geometry.at(0).overlaps_itself():
                raise OwnershipError(f"`{name}` overlaps itself, as a broadcast view does, so a kernel cannot write it")

    def argument(self, which: Argument) -> Any:
        """Return a number that the launch passes, or None for a scalar that `keep_scalars` dropped."""
        if which.kind in ("scalar", "words"):
            return self.scalars.get(which.name)
        return size_argument(which, self.geometries, self.grid)

    def any_argument(self, which: Argument) -> Any:
        """Like `argument`, but with every scalar, for a message about this very call."""
        return self._all_scalars[which.name] if which.kind == "scalar" else self.argument(which)

    def keep_scalars(self, names: set[str]) -> None:
        """Drop the other scalars, so that a plan made from this call serves any values of those."""
        self.scalars = {name: plain_number(value) for name, value in self.scalars.items() if name in names}

    def setting(self, destination: Destination, *, may_multicast: bool, is_split: bool) -> Setting:
        memory = tuple((name, self._memory(self.types[name], g)) for name, g in self.geometries.items())
        widest = 4 if (self.options.hints.cluster or 0) >= 4 else 2  # telling more apart would only compile more
        factors = tuple(largest_power_dividing([size], widest) for size in self.grid) if may_multicast else ()
        multiples = frozenset(name for name, value in self.scalars.items() if value % 16 == 0)
        huge_grid = self.pieces > MAX_HARDWARE_BLOCKS
        target, architecture = destination
        setting = Setting(
            target, memory, multiples, self.options.hints._replace(split=None), huge_grid, factors, architecture
        )
        return replace(setting, split="forced" if self.options.hints.split else "chosen") if is_split else setting

    def _memory(self, root: Root, geometry: Geometry) -> Memory:
        memory = Memory.of(geometry.shape, geometry.strides, geometry.skew, geometry.dtype.size)
        words = root.element.size // root.dtype.size
        is_packed = self.options.threads and words > 1 and root.visible_ndim and geometry.strides[-2] == words
        return memory._replace(words=words) if is_packed else memory


def _described(value: Any) -> Any:
    """A call that is only explained may give a geometry or a cut, and no memory."""
    return value._geometry if isinstance(value, Tensor) else value._cut if type(value) is Partition else value


def plain_number(scalar: Any) -> Any:
    return scalar.item() if isinstance(scalar, np.generic) else scalar


def _common_device(geometries: dict[str, Geometry]) -> Device:
    holders = {geometry.device: name for name, geometry in geometries.items()}
    if len(holders) > 1:
        places = " and ".join(f"`{name}` is on {device}" for device, name in holders.items())
        raise ValueError(f"a kernel's tensors must be on one device, but {places}; move one with .to(device)")
    return next(iter(holders)) if holders else get_device()


def _constant(name: str, value: Any) -> Any:
    if not is_constant(value) or isinstance(value, Tensor):
        choices = "a number, a dtype, a tuple, a string, None or a function"
        raise TypeError(f"`{name}` is a tw.Const, which takes {choices}, not {type(value).__name__}")
    return value


def _wrong_tensor(parameter: Parameter, value: Any) -> str:
    name, given = parameter.name, type(value).__name__
    if isinstance(value, Partition | ForeignPartition | ForeignListedPartition):
        given = "partition" + (". Only a tw.Out takes `rows` or `splits`" if type(value) in LISTED else "")
    if parameter.kind == "out":
        return f"`{name}` is a tw.Out, so pass {name}.partition(shape), or tw.partition({name}, shape), not a {given}"
    if parameter.kind == "atomic":
        return f"`{name}` is a tw.Atomic, so pass a whole tensor or a DLPack array, not a {given}"
    return f"`{name}` is a tw.In, so pass a tensor, a DLPack array or None, not a {given}"
