# What these functions give depends on where they are called, which a type checker cannot know. So each class has the
# members of both answers, for editors to complete, and `Any` lets a variable take either answer later.
# Jedi follows only the `Union` spelling.
from typing import Any, Union

from tilewright.language.atomics import Atomic
from tilewright.language.tile import Tile
from tilewright.language.views import In
from tilewright.tensors.tensor import Tensor

class _TileOrTensor(Tile, Tensor): ...  # type: ignore[misc]
class _TileOrView(Tile, In): ...  # type: ignore[misc]

class _KernelArray(In, Atomic):  # type: ignore[misc]
    load: Any
    store: Any
    tiles: Any

TileOrTensor = Union[_TileOrTensor, Any]  # noqa: UP007
TileOrView = Union[_TileOrView, Any]  # noqa: UP007
KernelArray = Union[_KernelArray, Any]  # noqa: UP007
ConstantTable = Union[In, Any]  # noqa: UP007
