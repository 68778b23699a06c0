"""One call's arguments, checked, as the compiler and the planner see them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.abi import Argument
from tilewright.backends.cuda.setting import Memory, Setting
from tilewright.backends.cuda.target import Target
from tilewright.dtypes.composites import atomic, scope_of
from tilewright.errors import OwnershipError
from tilewright.frontend.constants import constant_key, is_constant
from tilewright.ir.roots import Root
from tilewright.launch.launcher import size_argument
from tilewright.launch.options import Options
from tilewright.launch.signature import Parameter, table_of
from tilewright.runtime.devices import get_device
from tilewright.safety.bounds.ranges import MAX_LENGTH
from tilewright.tensors.geometry import Geometry
from tilewright.tensors.partitions import Partition
from tilewright.tensors.tensor import Tensor

MAX_HARDWARE_BLOCKS = 2**31 - 1


class Call:
    """It keeps no tensor, so a plan can hold it for as long as it likes."""

    def __init__(self, name: str, parameters: Sequence[Parameter], values: Sequence[Any], options: Options) -> None:
        self.options = options
        self.geometries: dict[str, Geometry] = {}
        self.scalars: dict[str, Any] = {}
        self.scalar_kinds: dict[str, str] = {}
        self.types: dict[str, Any] = {}  # what the frontend is told
        grids = {}
        for parameter, value in zip(parameters, values, strict=True):
            key = parameter.name
            if parameter.scalar is not None:
                self.scalars[key] = value
                self.scalar_kinds[key] = parameter.kind
                self.types[key] = parameter.scalar
            elif parameter.kind == "const" or (parameter.kind == "in" and value is None):
                self.types[key] = _constant(key, value)
            elif parameter.kind == "out" and isinstance(value, Partition):
                self._add_tensor(key, value._cut.geometry, value._cut.piece)
                grids[key] = value._cut.grid
            elif parameter.kind == "in" and isinstance(value, Tensor):
                self._add_tensor(key, value._geometry, None)
            elif parameter.kind == "atomic" and isinstance(value, Tensor):
                self._add_atomic(key, value._geometry)
            else:
                raise TypeError(_wrong_tensor(parameter, value))
        for key in (key for key in grids if table_of(key) in self.types):
            self.types[key] = replace(self.types[key], splits=table_of(key))
        self._all_scalars = self.scalars
        self.grid = _common_grid(name, grids, options.grid)
        self.pieces = math.prod(self.grid)
        if options.ordered and self.pieces > MAX_HARDWARE_BLOCKS:
            raise ValueError(
                f"an ordered kernel may have {MAX_HARDWARE_BLOCKS} blocks, and the grid {self.grid} has more"
            )
        devices = {geometry.device: key for key, geometry in self.geometries.items()}
        if len(devices) > 1:
            places = " and ".join(f"`{key}` is on {device}" for device, key in devices.items())
            raise ValueError(f"a kernel's tensors must be on one device, but {places}; move one with .to(device)")
        self.device = next(iter(devices), None) or get_device()
        self.key = (
            len(self.grid),
            options.threads,
            *(
                x if x.__class__ is Root or p.scalar else constant_key(x)
                for p, x in zip(parameters, self.types.values(), strict=True)
            ),
        )

    def _add_tensor(self, name: str, geometry: Geometry, piece: tuple[int | None, ...] | None) -> None:
        element, geometry = geometry.dtype, geometry.in_words()
        if element.has_atomic:
            raise TypeError(f"`{name}` is a tensor of {element}, which can only be a tw.Atomic; or use into_plain()")
        piece = piece if piece is None or element.size == geometry.dtype.size else (*piece, None)
        self.geometries[name] = geometry
        # Only `load_like` looks at lengths of 1, and only in inputs.
        single = tuple(length == 1 and piece is None for length in geometry.shape)
        self.types[name] = Root(name, element, geometry.dtype, single, piece)

    def _add_atomic(self, name: str, geometry: Geometry) -> None:
        given = geometry.dtype
        element, scope = (given.fields[0].dtype, scope_of(given)) if given.kind == "atomic" else (given, "device")
        if scope == "block":
            raise TypeError(
                f"`{name}` is atomic only within a block, and every block sees it; use into_atomic('device')"
            )
        try:
            atomic(element)
        except TypeError as error:
            raise TypeError(f"`{name}` is a tw.Atomic, but {error}") from None
        self.geometries[name] = words = geometry.in_words()
        self.types[name] = Root(
            name, element, element if element.is_real else words.dtype, (False,) * len(words.shape), scope=scope
        )

    def refuse_unwritable(self) -> None:
        for name, geometry in self.geometries.items():
            if self.types[name].writable and geometry.readonly:
                raise OwnershipError(f"`{name}` is read-only, so a kernel cannot write it; pass a copy")
            if self.types[name].writable and geometry.at(0).overlaps_itself():
                raise OwnershipError(f"`{name}` overlaps itself, as a broadcast view does, so a kernel cannot write it")

    def argument(self, which: Argument) -> Any:
        """One of the numbers that the launch passes, or None for a scalar that this call has forgotten."""
        if which.kind in ("scalar", "words"):
            return self.scalars.get(which.name)
        return size_argument(which, self.geometries, self.grid)

    def any_argument(self, which: Argument) -> Any:
        """The same with no scalar forgotten, for a message about this very call."""
        return self._all_scalars[which.name] if which.kind == "scalar" else self.argument(which)

    def keep_scalars(self, names: set[str]) -> None:
        """Forget the other scalars: a plan serves any values of those."""
        self.scalars = {name: value for name, value in self.scalars.items() if name in names}

    def setting(self, target: Target, *, has_products: bool) -> Setting:
        memory = tuple(
            (name, Memory.of(g.shape, g.strides, g.skew, g.dtype.size)) for name, g in self.geometries.items()
        )
        factors = tuple(math.gcd(size, 4) for size in self.grid) if has_products else ()
        multiples = frozenset(name for name, value in self.scalars.items() if int(value) % 16 == 0)
        return Setting(target, memory, multiples, self.options.hints, self.pieces > MAX_HARDWARE_BLOCKS, factors)


def _constant(name: str, value: Any) -> Any:
    if not is_constant(value) or isinstance(value, Tensor):
        choices = "a number, a dtype, a tuple, a string, None or a function"
        raise TypeError(f"`{name}` is a tw.Const, which takes {choices}, not {type(value).__name__}")
    return value


def _wrong_tensor(parameter: Parameter, value: Any) -> str:
    name, given = parameter.name, type(value).__name__
    if parameter.kind == "out":
        return f"`{name}` is a tw.Out, so pass {name}.partition(shape), or tw.partition({name}, shape), not a {given}"
    if parameter.kind == "atomic":
        return f"`{name}` is a tw.Atomic, so pass a whole tensor or a DLPack array, not a {given}"
    return f"`{name}` is a tw.In, so pass a tensor, a DLPack array or None, not a {given}"


def _trimmed(grid: Sequence[int]) -> list[int]:
    counts = list(grid)
    while counts and counts[-1] == 1:
        counts.pop()
    return counts


def _common_grid(kernel: str, outputs: dict[str, tuple[int, ...]], given: Sequence[int] | None) -> tuple[int, ...]:
    grids = [(f"`{name}`", grid) for name, grid in outputs.items()]
    grids += [] if given is None else [("using(grid=...)", tuple(given))]
    if not grids:
        raise ValueError(f"`{kernel}` has no tw.Out to give its grid, so launch it as {kernel}.using(grid=...)(...)")
    (first, grid), *others = grids
    for name, other in others:
        if _trimmed(other) != _trimmed(grid):
            raise ValueError(f"a launch has one grid, but {first} gives {grid} and {name} gives {other}")
    if math.prod(grid) > MAX_LENGTH:
        raise ValueError(f"the grid {grid} has more than 2**56 blocks")
    return grid
