"""A library of kernels in the public language. Each takes our tensors or PyTorch's, and gives the same kind."""

import sys as _sys

from tilewright.ops.declaration import OPERATORS as _OPERATORS
from tilewright.ops.operators.attention import attention, attention_backward, paged_attention
from tilewright.ops.operators.cross_entropy import cross_entropy, cross_entropy_backward
from tilewright.ops.operators.linear_cross_entropy import linear_cross_entropy
from tilewright.ops.operators.moe import moe
from tilewright.ops.operators.norms import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from tilewright.ops.operators.ordering import argmax, cumsum, histogram, sort, topk
from tilewright.ops.operators.pointwise import dropout, embedding, rope, swiglu
from tilewright.ops.operators.probabilities import softmax, softmax_backward
from tilewright.ops.operators.products import grouped_matmul, matmul
from tilewright.ops.operators.quantized import quantized_matmul
from tilewright.ops.operators.sampling import sample
from tilewright.ops.operators.scaled_matmul import scaled_matmul
from tilewright.tensors.hooks import when_imported as _when_imported

__all__ = [
    "argmax", "attention", "attention_backward", "cross_entropy", "cross_entropy_backward", "cumsum", "dropout",
    "embedding", "grouped_matmul", "histogram", "layer_norm", "layer_norm_backward", "linear_cross_entropy", "matmul",
    "moe", "paged_attention", "quantized_matmul", "rms_norm", "rms_norm_backward", "rope", "sample", "scaled_matmul",
    "softmax", "softmax_backward", "sort", "swiglu", "topk",
]  # fmt: skip

# A saved pickle may name an operation under one of these modules.
for _name in ("attending", "counting", "decoding", "norms", "ordering", "pointwise", "probabilities", "products"):
    _sys.modules[f"{__name__}.{_name}"] = _sys.modules[__name__]


def _connect(torch: object) -> None:
    from tilewright.ops.routing import connect  # only now, since it imports PyTorch

    for operator in _OPERATORS:
        connect(operator)


_when_imported("torch", _connect)  # not at the first call, since an exported program may name an operator before it
