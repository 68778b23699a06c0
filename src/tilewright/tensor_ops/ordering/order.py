"""The orders in which tensors are sorted, each as a function from an element to an unsigned key of its size.

Keys ascend. -0.0 has the key of 0.0, and all NaNs share one.
"""

from collections.abc import Callable
from typing import Any

from tilewright.language.sorting import sort_keys

Order = Callable[[Any], Any]


def ascending(x: Any) -> Any:
    return sort_keys(x, False)


def descending(x: Any) -> Any:
    """NaN is last, as in `tw.sort`."""
    return sort_keys(x, True)


def greatest_first(x: Any) -> Any:
    """NaN is first, as in PyTorch."""
    return ~sort_keys(x, False)


def last_key(order: Order, dtype: Any) -> Any:
    """What stands in past a row's end. No key is greater, so a stable sort leaves it there."""
    return ~order(dtype(0)).dtype(0)
