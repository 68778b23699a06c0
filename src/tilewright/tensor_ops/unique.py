"""`unique`."""

from typing import Any

from tilewright.tensors.tensor import Tensor


def unique(
    x: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Tensor:
    raise NotImplementedError
