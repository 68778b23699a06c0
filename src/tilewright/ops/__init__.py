"""A library of kernels in the public language. Each takes our tensors or PyTorch's, and gives the same kind."""

from tilewright.ops.attending import attention, attention_backward
from tilewright.ops.counting import cumsum, histogram
from tilewright.ops.decoding import paged_attention
from tilewright.ops.norms import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from tilewright.ops.ordering import argmax, sort, topk
from tilewright.ops.pointwise import dropout, embedding, rope, swiglu
from tilewright.ops.probabilities import cross_entropy, cross_entropy_backward, softmax, softmax_backward
from tilewright.ops.products import grouped_matmul, matmul

__all__ = [
    "argmax", "attention", "attention_backward", "cross_entropy", "cross_entropy_backward", "cumsum", "dropout",
    "embedding", "grouped_matmul", "histogram", "layer_norm", "layer_norm_backward", "matmul", "paged_attention",
    "rms_norm", "rms_norm_backward", "rope", "softmax", "softmax_backward", "sort", "swiglu", "topk",
]  # fmt: skip
