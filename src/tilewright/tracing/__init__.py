"""Puts launches in PyTorch's graphs. The modules of this package import PyTorch, so they are loaded only after it."""

import sys
from types import ModuleType

from tilewright.tensors.hooks import when_imported
from tilewright.tensors.pytorch import Interception


def join_dispatcher(torch: ModuleType) -> None:
    """Register the operator at once, since loading an exported program needs it."""
    from tilewright.tracing.dispatch import DispatchInterceptor

    Interception.interceptor = DispatchInterceptor()


def join_dynamo(dynamo: ModuleType) -> None:
    from tilewright.tracing import old_inductor, variables

    variables.install()
    if sys.modules["torch"].__version__ < "2.13":  # which compares as a version
        when_imported("torch._inductor.lowering", old_inductor.constrain_lists)
