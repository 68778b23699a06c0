"""What generated code and the host agree on: how a kernel gets its arguments, reports a fault, and prints.

Each launch that can fail or print has a ticket, which picks one of `SLOTS` slots. A launch in a graph has the same
arguments in each replay, so it may also be given the address of an int64, which it adds to its ticket.

- claims, in device memory: one int64 for each slot. The thread that first swaps its ticket in makes the report.
- reports, in mapped host memory: rows of `REPORT_ROW` int64s. Row 0 starts with the alarm, which any report sets.
  Row 1 + slot holds the ticket, the site, the block and the site's numbers.
- records, in device memory: rows of `RECORD_ROW`. Row 0 starts with the count; each later row is one printed
  element: the ticket, the block, the block's print number, the message, the element's position among the message's,
  and its bits.

A launch that splits a loop also gets a workspace, as the pointer named `WORKSPACE`. That starts with `COUNTERS`
uint32s, one for each split piece, which are zero between launches. A slot for each part of each such piece follows.
"""

from typing import Literal, NamedTuple

SLOTS = 4096
TICKET_BITS = 32  # the host keeps that address above them, in one Python integer
REPORT_ROW, RECORD_ROW = 21, 6
MAX_RECORDS = 1 << 16
LINE_BYTES = 128  # of the caches
MAP_BYTES = 128  # of a TMA descriptor
WORKSPACE, COUNTERS = "<workspace>", 1 << 14
MAX_PARTS = 27  # a counter has a bit for each, and above those the number of a slot


class Argument(NamedTuple):
    """One number that the launch passes: `name` is a parameter's, and `axis` a tensor's or the grid's.

    A scalar that has parts is sent as 64-bit words, numbered by `axis`. A "split" is a field of `Dealing`.
    The "early" ones are 0 except in our graphs: "chained" lets the next launch start at once, and the first so many
    "blocks" read their early inputs before they wait for the launch before. A "prefetch" is likewise the bytes of an
    input that L2 should fetch meanwhile.
    """

    kind: Literal[
        "map", "pointer", "scalar", "words", "ticket", "turns", "shape", "stride", "grid", "split", "early",
        "prefetch", "reporting",
    ]  # fmt: skip
    name: str = ""
    axis: int = 0


class TensorMap(NamedTuple):
    """How to build a TMA descriptor at launch. `axes` are the root's, contiguous one first; `box` follows them."""

    root: str
    axes: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int  # bytes in one row of the box
    added_as: str = ""  # the driver's name for the element type, if TMA adds; a copy needs only its size


class Split(NamedTuple):
    """How a launch wants the pieces of its last wave split."""

    parts: int  # at most
    wave: int | None  # the blocks that keep the GPU busy, if those may be fewer than it holds
    is_forced: bool  # by a hint, so the parts may take several waves


class Dealing(NamedTuple):
    """How one launch deals its pieces to blocks. The first `whole` pieces are not split, and the rest into `parts`."""

    blocks: int
    whole: int
    parts: int = 1
    workspace_bytes: int = 0


class Failure(NamedTuple):
    """A failed check, as a device reports it. In a thread kernel, `block` counts threads."""

    site: int
    block: int
    numbers: tuple[int, ...]
