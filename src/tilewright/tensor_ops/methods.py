"""The implementation of `tensors.kernels.TensorKernels`: this module itself satisfies that protocol."""

from tilewright.language.functions import clip
from tilewright.tensor_ops.copying import assign, astype, copy
from tilewright.tensor_ops.elementwise import apply, binary, conj, update
from tilewright.tensor_ops.matmul import matmul, matmul_in_place
from tilewright.tensor_ops.reductions import reduce
from tilewright.tensor_ops.rows import row_table
from tilewright.tensor_ops.splits import checked_offsets, piece_table
from tilewright.tensors.transfer import moved_to

__all__ = [
    "apply", "assign", "astype", "binary", "checked_offsets", "clip", "conj", "copy", "matmul", "matmul_in_place",
    "moved_to", "piece_table", "reduce", "row_table", "update",
]  # fmt: skip
