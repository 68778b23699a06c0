"""Makes constant tables, and gives a kernel its views of them."""

from __future__ import annotations

import math
from typing import Any

from tilewright.dtypes import DType, host_data
from tilewright.ir.roots import Root
from tilewright.ir.tables import Table, stored_as
from tilewright.language import trace, views

MAX_BYTES = 64 * 1024


def table_of(data: Any, dtype: DType | None) -> Table:
    array, element = host_data.to_array(data, dtype)
    shape = host_data.element_shape(array, element)
    require_fitting(shape, element)
    return Table(element, shape, array.tobytes())


def require_fitting(shape: tuple[int, ...], element: DType) -> None:
    nbytes = math.prod(shape) * element.size
    if element.has_atomic:
        raise TypeError(f"a tw.constant cannot hold {element}, since nothing may write it")
    if not nbytes:
        raise ValueError(f"a tw.constant cannot be empty, as one of {element} with shape {shape} is")
    if nbytes > MAX_BYTES:
        limit = f"the limit is {MAX_BYTES // 1024} KiB"
        raise ValueError(f"this tw.constant has {nbytes} bytes, and {limit}; pass a tensor as a tw.In instead")


def view_of(table: Table, name: str) -> views.In:
    """Give the kernel's one view of a table. Messages call it by the `name` under which it was first read."""
    tracing = trace.current()
    if table not in tracing.tables:
        taken = {*tracing.program.roots, *(view._root.name for view in tracing.tables.values())}
        name = name if name.isidentifier() else "table"
        if name in taken:
            name += f"#{len(tracing.tables) + 1}"
        word, shape = stored_as(table)
        root = Root(name, table.dtype, word, tuple(size == 1 for size in shape), table=table)
        tracing.tables[table] = views.whole(root)
    return tracing.tables[table]
