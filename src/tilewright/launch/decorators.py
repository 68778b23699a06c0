"""`@tw.kernel` and `@tw.thread_kernel`."""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, overload

from tilewright.dtypes import float32
from tilewright.frontend.constants import MISSING
from tilewright.frontend.source import remember_source
from tilewright.launch.definition import Definition
from tilewright.launch.kernel import Kernel
from tilewright.launch.options import Options, block_shape, untyped_floats
from tilewright.launch.signature import parameters_of

Decorator = Callable[[Callable[..., None]], Kernel]


@overload
def kernel(
    function: Callable[..., None], *, ordered: bool = False, floats: Any = float32, differentiable: bool = False
) -> Kernel: ...
@overload
def kernel(*, ordered: bool = False, floats: Any = float32, differentiable: bool = False) -> Decorator: ...
def kernel(
    function: Any = MISSING, *, ordered: bool = False, floats: Any = float32, differentiable: bool = False
) -> Any:
    """Make a tile kernel of `function`, whose body describes one block.

    Annotate each parameter with `tw.In`, `tw.Out`, `tw.Atomic`, `tw.Const`, `int`, `float`, `bool` or an element type.
    With `ordered`, a block may wait for an atomic that a lower-numbered block sets. With `floats=tw.float64`, every
    float that comes from literals, `float` parameters and integers alone is float64. With `differentiable`, PyTorch's
    autograd records each launch, and derives its backward pass as `Kernel.vjp` does.
    """
    options = Options(ordered=bool(ordered), floats=untyped_floats(floats), differentiable=bool(differentiable))
    make = _decorator("kernel", options)
    return make if function is MISSING else make(function)


@overload
def thread_kernel(
    function: Callable[..., None], *, threads: Any, ordered: bool = False, floats: Any = float32
) -> Kernel: ...
@overload
def thread_kernel(*, threads: Any, ordered: bool = False, floats: Any = float32) -> Decorator: ...
def thread_kernel(function: Any = MISSING, *, threads: Any = None, ordered: bool = False, floats: Any = float32) -> Any:
    """Make a thread kernel of `function`, whose body describes one thread.

    `threads` is the size of a block, a number or a tuple, 1024 in all at most. The rest is as in `tw.kernel`.
    """
    if threads is None:
        raise TypeError("a thread kernel needs the size of its block, as in @tw.thread_kernel(threads=128)")
    options = Options(threads=block_shape(threads), ordered=bool(ordered), floats=untyped_floats(floats))
    make = _decorator("thread_kernel", options)
    return make if function is MISSING else make(function)


def _decorator(name: str, options: Options) -> Decorator:
    scope = dict(sys._getframe(2).f_locals)

    def make(function: Callable[..., None]) -> Kernel:
        if not isinstance(function, FunctionType):
            raise TypeError(f"@tw.{name} needs a plain Python function, not {type(function).__name__}")
        remember_source(function)
        return Kernel(Definition(function, parameters_of(function, scope)), options)

    return make
