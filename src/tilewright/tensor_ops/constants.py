"""`tw.constant`."""

from typing import Any, cast

import numpy as np

from tilewright import dtypes
from tilewright.errors import CompileError
from tilewright.frontend.library import is_symbolic
from tilewright.hints import ConstantTable
from tilewright.ir.tables import Table
from tilewright.language import tables, trace
from tilewright.tensors import foreign


def _in_kernel(data: Any, dtype: Any = None) -> Any:
    if is_symbolic(data) or isinstance(data, trace.KernelObject):
        raise CompileError("tw.constant takes only compile-time constants", "A tuple takes a run-time index as it is.")
    return tables.view_of(_table(data, dtype), "table")


@trace.in_kernels(_in_kernel)
def constant(data: Any, dtype: Any = None) -> ConstantTable:
    """An immutable table of up to 64 KiB, copied from what `tw.tensor` takes. Any kernel reads it as a `tw.In`."""
    return cast(Any, _table(data, dtype))


def _table(data: Any, dtype: Any) -> Table:
    element = None if dtype is None else dtypes.storable(dtype)
    if foreign.is_array(data) and not isinstance(data, np.ndarray):
        source = foreign.from_dlpack(data)
        element = element or source.dtype
        tables.require_fitting(source.shape, element)  # before a large one is fetched
        data = source.numpy()
    return tables.table_of(data, element)
