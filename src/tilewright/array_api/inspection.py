"""The inspection API."""

from __future__ import annotations

from typing import Any

from tilewright import dtypes
from tilewright.array_api.data_types import isdtype
from tilewright.dtypes import DType
from tilewright.runtime import driver
from tilewright.runtime.devices import get_device
from tilewright.tensors.geometry import MAX_RANK

__all__ = ["__array_namespace_info__"]

_STANDARD = [dtype for dtype in dtypes.NUMBERS if not dtype.is_float or dtype.size >= 4]


class Info:
    """Every device has every type, so `device` is only checked."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> str:
        return get_device().name

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        get_device(device)
        return {
            "real floating": dtypes.float32,
            "complex floating": dtypes.complex64,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def devices(self) -> list[str]:
        return ["cpu", *(f"cuda:{ordinal}" for ordinal in range(driver.device_count()))]

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        get_device(device)
        return {dtype.name: dtype for dtype in _STANDARD if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> Info:
    """An object with the methods `capabilities`, `default_device`, `default_dtypes`, `devices` and `dtypes`."""
    return Info()
