"""The implementation of `tensors.kernels.TensorKernels`: this module itself satisfies that protocol."""

from tilewright.language.functions import clip
from tilewright.tensor_ops.copying import assign, astype, copy
from tilewright.tensor_ops.elementwise import apply, binary, conj, update
from tilewright.tensor_ops.indexing.subscripts import read, take_along_axis, write
from tilewright.tensor_ops.joining import concatenate, stack
from tilewright.tensor_ops.ordering.sorting import argsort, sort
from tilewright.tensor_ops.products.matmul import matmul, matmul_in_place
from tilewright.tensor_ops.reductions import reduce
from tilewright.tensor_ops.rows import row_table
from tilewright.tensor_ops.scanning.scans import cumprod, cumsum
from tilewright.tensor_ops.splits import checked_offsets, piece_table
from tilewright.tensor_ops.statistics import std, var
from tilewright.tensors.transfer import moved_to

__all__ = [
    "apply", "argsort", "assign", "astype", "binary", "checked_offsets", "clip", "concatenate", "conj", "copy",
    "cumprod", "cumsum", "matmul", "matmul_in_place", "moved_to", "piece_table", "read", "reduce", "row_table",
    "sort", "stack", "std", "take_along_axis", "update", "var", "write",
]  # fmt: skip
