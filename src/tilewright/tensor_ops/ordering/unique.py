"""`tw.unique`."""

from __future__ import annotations

from typing import Any

from tilewright import dtypes
from tilewright.dtypes import bool_, int64
from tilewright.language.arithmetic import where
from tilewright.language.functions import isnan
from tilewright.language.views import In, Out
from tilewright.launch.decorators import kernel
from tilewright.launch.signature import Const
from tilewright.tensor_ops.arrays import empty
from tilewright.tensor_ops.creation import arange
from tilewright.tensor_ops.indexing.compaction import nonzero
from tilewright.tensor_ops.ordering.sorting import argsort, sorted_along
from tilewright.tensor_ops.scanning import scans
from tilewright.tensors import foreign
from tilewright.tensors.tensor import Tensor

_PIECE = 2048


@kernel
def _mark_firsts(is_first: Out, ordered: In, EQUAL_NAN: Const) -> None:
    (start,), (size,) = is_first.offset, is_first.shape
    own, earlier = ordered.load(start, size), ordered.load(start - 1, size)
    is_repeat = (own == earlier) | (EQUAL_NAN & (own != own) & (earlier != earlier))
    is_first.store(~is_repeat | (start + arange(size) == 0))


def unique(
    x: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    """The distinct elements in ascending order, as in NumPy. It waits, to learn how many there are.

    A tuple adds what is asked for: where each first occurs, which of them each element is, and how often each occurs.
    """
    x = foreign.from_dlpack(x)
    dtypes.require_numeric(x.dtype)
    flat = x.reshape(-1)
    ordered, *origins = _sorted(flat, places=return_index or return_inverse)
    is_first = empty(flat, flat.shape, bool_)
    _mark_firsts(is_first.partition(_PIECE), ordered, bool(equal_nan))
    results = [ordered[is_first]]
    del ordered
    if return_index:
        results.append(origins[0][is_first])
    if return_inverse:
        numbers, inverse = scans.cumsum(is_first, 0, int64), empty(flat, flat.shape, int64)
        numbers -= 1
        inverse[origins[0]] = numbers
        results.append(inverse.reshape(x.shape))
    if return_counts:
        (starts,) = nonzero(is_first)
        counts = flat.size - starts
        counts[:-1] = starts[1:] - starts[:-1]
        results.append(counts)
    return tuple(results) if len(results) > 1 else results[0]


def _sorted(flat: Tensor, *, places: bool) -> list[Tensor]:
    """Complex numbers go by their real parts, and then by their imaginary ones. One with a NaN in either is last."""
    if flat.dtype.kind != "complex":
        return sorted_along(flat, 0, False, places=places)
    real, imag = (where(isnan(flat), float("nan"), part) for part in (flat.real, flat.imag))
    origins = argsort(imag, 0, False)
    origins = origins[argsort(real[origins], 0, False)]
    return [flat[origins], origins]
