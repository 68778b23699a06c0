"""Lays out a float8 left operand that threads make from another product's result, as attention's weights are."""

from __future__ import annotations

from tilewright.backends.cuda.layout.exchange import traded_bits
from tilewright.backends.cuda.mma.fragments import Sides
from tilewright.ir.core import Region, Value
from tilewright.ir.layout import Layout
from tilewright.ir.ops.control import AnyLoop
from tilewright.ir.ops.scheduled import Product


def pack_as_fragments(body: Region, layouts: dict[Value, Layout]) -> None:
    """Bytes are packed in the order that tensor cores take them, and a loop carries them ready for its next trip."""
    result_of = {
        slot: result for loop in body.find(AnyLoop) for slot, result in zip(loop.carried, loop.results, strict=False)
    }
    for op in body.find(Product):
        left = op.factors[0]
        if op.mma.engine == "fma" or not left.dtype.is_float or left.dtype.size > 1 or left not in layouts:
            continue
        held, fragment = layouts[left], Sides.of(op).left_fragment(layouts[op.result], whole=True)
        if held.threads == fragment.threads:
            alike = [tile for tile, layout in layouts.items() if tile.type == left.type and layout == held]
            layouts.update(dict.fromkeys(alike, fragment))
        elif left in result_of and traded_bits(held, fragment, left.dtype):
            layouts[left] = layouts[result_of[left]] = fragment
