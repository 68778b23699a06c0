"""GPU programming in Python that cannot race or corrupt memory. The names in `__all__` are the public API."""

from typing import TYPE_CHECKING

from tilewright import coop, random, types, unsafe
from tilewright.dtypes import DType
from tilewright.errors import (
    BoundsError,
    CompileError,
    DeviceError,
    DivergenceError,
    Error,
    OutOfMemoryError,
    OwnershipError,
    RaceError,
)
from tilewright.language.arithmetic import where
from tilewright.language.arrays import local, shared
from tilewright.language.atomics import Atomic
from tilewright.language.conversions import astype
from tilewright.language.float_parts import frexp, ldexp, modf, nextafter
from tilewright.language.functions import (
    abs,
    acos,
    acosh,
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cbrt,
    cdiv,
    ceil,
    clip,
    clz,
    conj,
    conjugate,
    copysign,
    cos,
    cosh,
    erf,
    erfc,
    exp,
    exp2,
    expm1,
    floor,
    fma,
    fmod,
    gamma,
    hypot,
    isfinite,
    isinf,
    isnan,
    lgamma,
    log,
    log1p,
    log2,
    log10,
    maximum,
    minimum,
    next_power_of_2,
    popcount,
    power,
    rint,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
)
from tilewright.language.groups import Group, WarpGroup, this_block, this_warp, thread_index
from tilewright.language.packing import reinterpret
from tilewright.language.products import matmul
from tilewright.language.reductions import (
    all,
    any,
    argmax,
    argmin,
    cumprod,
    cumsum,
    max,
    mean,
    min,
    prod,
    reduce,
    scan,
    sum,
)
from tilewright.language.shapes import broadcast_to, concatenate, permute, reshape, stack
from tilewright.language.sorting import argsort, sort
from tilewright.language.subscripts import take_along_axis
from tilewright.language.tile import Tile
from tilewright.language.views import In, Out, block_index, grid_shape
from tilewright.launch.decorators import kernel, thread_kernel
from tilewright.launch.kernel import Kernel
from tilewright.launch.signature import Const
from tilewright.launch.targets import target_info
from tilewright.launch.tuning import TunedKernel, autotune
from tilewright.named_types import (
    bfloat16,
    bool,
    char,
    complex64,
    complex128,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    int128,
    tfloat32,
    uint8,
    uint16,
    uint32,
    uint64,
    uint128,
)
from tilewright.runtime.devices import empty_cache, memory_stats, synchronize
from tilewright.runtime.graph import Graph, capture
from tilewright.runtime.streams import Event, Stream
from tilewright.runtime.timing import benchmark
from tilewright.tensor_ops import methods as _tensor_methods
from tilewright.tensor_ops.constants import constant
from tilewright.tensor_ops.copying import tensor
from tilewright.tensor_ops.creation import (
    arange,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    rand,
    randn,
    zeros,
    zeros_like,
)
from tilewright.tensor_ops.fusion import fuse
from tilewright.tensor_ops.indexing.compaction import nonzero
from tilewright.tensor_ops.indexing.searching import searchsorted
from tilewright.tensor_ops.ordering.unique import unique
from tilewright.tensor_ops.products.contraction import einsum, tensordot
from tilewright.tensor_ops.statistics import std, var
from tilewright.tensors.base import TensorBase as _TensorBase
from tilewright.tensors.deferred import Operation, defer, join
from tilewright.tensors.dynamo import hide_from as _hide_from
from tilewright.tensors.foreign import from_dlpack, partition
from tilewright.tensors.hooks import when_imported as _when_imported
from tilewright.tensors.kernels import TensorKernels as _TensorKernels
from tilewright.tensors.listings import distinct, segments
from tilewright.tensors.partitions import Partition
from tilewright.tensors.tensor import Tensor
from tilewright.tensors.transfer import pinned
from tilewright.tracing import join_dispatcher as _join_dispatcher
from tilewright.tracing import join_dynamo as _join_dynamo

__version__ = "0.1.0"

__all__ = [
    "Atomic", "BoundsError", "CompileError", "Const", "DType", "DeviceError", "DivergenceError", "Error", "Event",
    "Graph", "Group", "In", "Kernel", "Operation", "Out", "OutOfMemoryError", "OwnershipError", "Partition",
    "RaceError", "Stream", "Tensor", "Tile", "TunedKernel", "WarpGroup", "abs", "acos", "acosh", "all", "any",
    "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort",
    "asin", "asinh", "astype", "atan", "atan2", "atanh", "autotune", "benchmark", "bfloat16", "block_index", "bool",
    "broadcast_to", "capture", "cbrt", "cdiv", "ceil", "char", "clip", "clz", "complex128", "complex64",
    "concatenate", "conj", "conjugate", "constant", "coop", "copysign", "cos", "cosh", "cumprod", "cumsum", "defer",
    "distinct", "einsum", "empty", "empty_cache", "empty_like", "erf", "erfc", "exp", "exp2", "expm1", "eye",
    "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "floor", "fma", "fmod", "frexp", "from_dlpack",
    "full", "full_like", "fuse", "gamma", "grid_shape", "hypot", "int128", "int16", "int32", "int64", "int8",
    "isfinite", "isinf", "isnan", "join", "kernel", "ldexp", "lgamma", "linspace", "local", "log", "log10", "log1p",
    "log2", "matmul", "max", "maximum", "mean", "memory_stats", "min", "minimum", "modf", "next_power_of_2",
    "nextafter", "nonzero", "ones", "ones_like", "partition", "permute", "pinned", "popcount", "power", "prod",
    "rand", "randn", "random", "reduce", "reinterpret", "reshape", "rint", "round", "rsqrt", "scan", "searchsorted",
    "segments", "shared", "sigmoid", "sign", "sin", "sinh", "sort", "sqrt", "stack", "std", "sum", "synchronize",
    "take_along_axis", "tan", "tanh", "target_info", "tensor", "tensordot", "tfloat32", "this_block", "this_warp",
    "thread_index", "thread_kernel", "trunc", "types", "uint128", "uint16", "uint32", "uint64", "uint8", "unique",
    "unsafe", "var", "where", "zeros", "zeros_like",
]  # fmt: skip

_tensor_kernels: _TensorKernels[Tensor] = _tensor_methods
_TensorBase._kernels = _tensor_kernels
_when_imported("torch", _join_dispatcher)
_when_imported("torch._dynamo", _join_dynamo)
_when_imported("torch._dynamo", _hide_from)  # last, when there is everything to hide

if TYPE_CHECKING:
    from tilewright import array_api as array_api
    from tilewright import ops as ops
    from tilewright import torch as torch
else:

    def __getattr__(name: str) -> object:
        if name not in ("array_api", "ops", "torch"):  # loaded on first use: they build on this module, or on PyTorch
            is_standard = not name.startswith("_") and name in __getattr__("array_api").__all__
            advice = ", but tilewright.array_api has" if is_standard else ""
            raise AttributeError(f"module 'tilewright' has no attribute {name!r}{advice}")
        return __import__(f"tilewright.{name}", fromlist=["__all__"])
