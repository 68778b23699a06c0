"""The core namespace of the Python array API standard, 2024.12, for tensors."""

# ruff: noqa: F403
from math import e, inf, nan, pi

from tilewright.array_api import (
    conversion,
    creation,
    data_types,
    elementwise,
    indexing,
    inspection,
    linear_algebra,
    manipulation,
    searching,
    sets,
    sorting,
    statistics,
    utilities,
)
from tilewright.array_api.conversion import *
from tilewright.array_api.creation import *
from tilewright.array_api.data_types import *
from tilewright.array_api.elementwise import *
from tilewright.array_api.indexing import *
from tilewright.array_api.inspection import *
from tilewright.array_api.linear_algebra import *
from tilewright.array_api.manipulation import *
from tilewright.array_api.searching import *
from tilewright.array_api.sets import *
from tilewright.array_api.sorting import *
from tilewright.array_api.statistics import *
from tilewright.array_api.utilities import *
from tilewright.named_types import (
    bool,
    complex64,
    complex128,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)

__array_api_version__ = "2024.12"
newaxis = None

__all__ = [
    "__array_api_version__", "bool", "complex64", "complex128", "e", "float32", "float64", "inf", "int8", "int16",
    "int32", "int64", "nan", "newaxis", "pi", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip
__all__ += conversion.__all__
__all__ += creation.__all__
__all__ += data_types.__all__
__all__ += elementwise.__all__
__all__ += indexing.__all__
__all__ += inspection.__all__
__all__ += linear_algebra.__all__
__all__ += manipulation.__all__
__all__ += searching.__all__
__all__ += sets.__all__
__all__ += sorting.__all__
__all__ += statistics.__all__
__all__ += utilities.__all__
