"""How a running kernel reports a fault or prints. The generated code and the runtime both follow this.

Each launch that can do either has a ticket, which picks one of `SLOTS` slots. A launch in a graph has the same
arguments in each replay, so it may also be given the address of an int64, which it adds to its ticket.

- claims, in device memory: one int64 for each slot. The thread that first swaps its ticket in makes the report.
- reports, in mapped host memory: rows of `REPORT_ROW` int64s. Row 0 starts with the alarm, which any report sets.
  Row 1 + slot holds the ticket, the site, the block and the site's numbers.
- records, in device memory: rows of `RECORD_ROW`. Row 0 starts with the count; each later row is one printed
  element: the ticket, the block, the block's print number, the message, the element's position among the message's,
  and its bits.
"""

from typing import NamedTuple

SLOTS = 4096
TICKET_BITS = 32  # the host keeps that address above them, in one Python integer
REPORT_ROW, RECORD_ROW = 21, 6
MAX_RECORDS = 1 << 16


class Failure(NamedTuple):
    """A failed check, as a device reports it. In a thread kernel, `block` counts threads."""

    site: int
    block: int
    numbers: tuple[int, ...]
