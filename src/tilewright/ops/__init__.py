"""A library of kernels in the public language. Each takes our tensors or PyTorch's, and gives the same kind."""

import sys as _sys

from tilewright.ops.differentiable import attention, cross_entropy, layer_norm, rms_norm, softmax
from tilewright.ops.kernels.argmax import argmax
from tilewright.ops.kernels.attention import attention_backward
from tilewright.ops.kernels.cross_entropy import cross_entropy_backward
from tilewright.ops.kernels.cumsum import cumsum
from tilewright.ops.kernels.grouped_matmul import grouped_matmul
from tilewright.ops.kernels.histogram import histogram
from tilewright.ops.kernels.matmul import matmul
from tilewright.ops.kernels.norms import layer_norm_backward, rms_norm_backward
from tilewright.ops.kernels.paged_attention import paged_attention
from tilewright.ops.kernels.pointwise import dropout, embedding, rope, swiglu
from tilewright.ops.kernels.softmax import softmax_backward
from tilewright.ops.kernels.sort import sort, topk

__all__ = [
    "argmax", "attention", "attention_backward", "cross_entropy", "cross_entropy_backward", "cumsum", "dropout",
    "embedding", "grouped_matmul", "histogram", "layer_norm", "layer_norm_backward", "matmul", "paged_attention",
    "rms_norm", "rms_norm_backward", "rope", "softmax", "softmax_backward", "sort", "swiglu", "topk",
]  # fmt: skip

# A saved pickle may name an operation under one of these modules.
for _name in ("attending", "counting", "decoding", "norms", "ordering", "pointwise", "probabilities", "products"):
    _sys.modules[f"{__name__}.{_name}"] = _sys.modules[__name__]
