"""A compiled kernel as plain data. It holds no IR, so storing or launching one needs nothing of the compiler."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from tilewright.abi import COUNTERS, MAX_PARTS, Argument, Dealing, Split, TensorMap
from tilewright.diagnostics import Message, Printed, Site
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import Location
from tilewright.runtime.faults import Access

_MAX_WORKSPACE_BYTES = 64 << 20


@dataclass(frozen=True)
class SideEffects:
    """What the runtime must know about a kernel on any device: how it uses its tensors, fails and prints."""

    accesses: tuple[Access, ...]  # one for each tensor parameter, in order
    can_fail: bool = False
    prints: bool = False
    sites: tuple[Site, ...] = ()  # a reported fault indexes these
    messages: tuple[Message, ...] = ()  # and a printed record these
    block_threads: int | None = None  # the block size of a thread kernel, whose faults name a thread


@dataclass(frozen=True)
class BlockShape:
    """What each hardware block needs, and how a launch's pieces are dealt to blocks."""

    threads: int
    shared_bytes: int
    cluster: int
    pieces_per_block: int
    resident: bool  # blocks loop over pieces, so any number of blocks will do
    blocks_per_piece: int = 1
    slot_bytes: int = 0  # what each part of a split loop takes of the workspace
    has_producer: bool = False

    def count(self, pieces: int, capacity: int) -> int:
        """How many blocks to launch on a GPU that holds `capacity` of them at once."""
        needed = -(-pieces // self.pieces_per_block) * self.blocks_per_piece
        return min(needed, capacity) if self.resident else needed

    def deal(self, pieces: int, capacity: int, split: Split | None) -> Dealing:
        if split is None:
            return Dealing(self.count(pieces, capacity), pieces)
        blocks = max(min(split.wave or capacity, capacity) // self.cluster, 1) * self.cluster
        wave = min(blocks * self.pieces_per_block, COUNTERS)
        remaining = (pieces - 1) % wave + 1
        slots = (_MAX_WORKSPACE_BYTES - 4 * COUNTERS) // self.slot_bytes
        parts = max(min(split.parts, MAX_PARTS, (slots if split.is_forced else min(slots, wave)) // remaining), 1)
        whole = pieces - remaining
        nbytes = 4 * COUNTERS + remaining * parts * self.slot_bytes * (parts > 1)
        return Dealing(self.count(whole + remaining * parts, capacity), whole, parts, nbytes)


@dataclass(frozen=True)
class Report:
    """What `compile` and `explain` show. A launch needs none of it."""

    cuda: str = field(repr=False)
    log: str = field(repr=False)  # from ptxas
    registers: int
    spills: int  # in bytes
    notes: tuple[str, ...]
    limits: tuple[str, ...]
    largest_tile: str


@dataclass(frozen=True)
class Artifact:
    """The function `entry` in `cubin` takes one struct, whose fields are `arguments`.

    A TMA descriptor takes 128 bytes of it, and is built from its recipe in `maps`. Every other field takes 8.
    """

    name: str
    target: str
    cubin: bytes = field(repr=False)
    entry: str
    arguments: tuple[Argument, ...]
    maps: tuple[TensorMap, ...]
    block: BlockShape
    starts_early: bool  # it waits for the stream's earlier work itself, so it may be launched before that ends
    early_inputs: tuple[str, ...]  # which it reads before that wait, if the launch allows
    effects: SideEffects
    report: Report

    def to_bytes(self) -> bytes:
        """JSON for everything but the cubin, then a zero byte, which JSON never contains, then the cubin."""
        header = {name: _encode(value) for name, value in _fields(self).items() if name != "cubin"}
        return json.dumps(header).encode() + b"\0" + self.cubin

    @staticmethod
    def from_bytes(data: bytes) -> Artifact:
        """The inverse of `to_bytes`. It raises ValueError for data of another format."""
        header, _, cubin = data.partition(b"\0")
        try:
            return Artifact(cubin=cubin, **{name: _decode(value) for name, value in json.loads(header).items()})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"this is not a compiled kernel: {error!r}") from None


# The only classes that stored data can name.
_RECORDS: dict[str, type] = {
    record.__name__: record
    for record in (Access, Argument, BlockShape, Location, Message, Printed, Report, SideEffects, Site, TensorMap)
}


def _fields(record: Any) -> dict[str, Any]:
    """The fields of a dataclass or a named tuple, in order."""
    return {name: getattr(record, name) for name in record.__match_args__}


def _encode(value: Any) -> Any:
    """A record becomes `{"ClassName": [fields]}`, and a tuple a list."""
    class_name = type(value).__name__
    if class_name in _RECORDS:
        return {class_name: [_encode(item) for item in _fields(value).values()]}
    if isinstance(value, DType):
        return {"DType": value.name}
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    return value


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    ((class_name, contents),) = value.items()
    if class_name == "DType":
        return as_dtype(contents)
    return _RECORDS[class_name](*map(_decode, contents))
