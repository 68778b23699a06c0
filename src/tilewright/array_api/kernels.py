"""The namespace's own fused functions. Those that reduce convert as they read, and so need no converted copy."""

from typing import Any

import tilewright as tw


@tw.fuse
def keep_lower(x: Any, column: Any, diagonal: Any) -> Any:
    return tw.where(column <= diagonal, x, False)


@tw.fuse
def keep_upper(x: Any, column: Any, diagonal: Any) -> Any:
    return tw.where(column >= diagonal, x, False)


@tw.fuse
def reduce_as(x: Any, reduce: tw.Const, dtype: tw.Const, axis: tw.Const, keepdims: tw.Const) -> Any:
    return reduce(x.astype(dtype), axis, keepdims=keepdims)


@tw.fuse
def count_nonzero(x: Any, axis: tw.Const, keepdims: tw.Const) -> Any:
    return x.astype(tw.bool).astype(tw.int64).sum(axis, keepdims=keepdims)


@tw.fuse
def dot(a: Any, b: Any, working: tw.Const) -> Any:
    return (a.astype(working).conj() * b.astype(working)).sum(-1)
