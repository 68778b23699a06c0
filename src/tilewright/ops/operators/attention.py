"""`attention` and `paged_attention`."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Sequence
from typing import Any, Literal

from tilewright.ops.arrays import Array, name_of
from tilewright.ops.batching import with_batch
from tilewright.ops.declaration import Autocast, Operator, declare, public
from tilewright.ops.kernels.attention import backward, checks, forward, paged
from tilewright.ops.operators.results import like, wide
from tilewright.ops.options import number, number_or_item

_PYTORCHS = "scaled_dot_product_attention"
_PACKING = "Tensor? offsets, Tensor? key_offsets"
_OPTIONS = "bool causal, float? scale, bool at_end, SymInt? window, float? softcap"
_PLAIN = False, None, None  # `at_end`, `window` and `softcap`


def _fold_into_batch(operator: Operator, size: int, is_batched: Sequence[bool], *args: Any) -> Any:
    """Make one batch of all the samples' batches. A `summary` has two tensors in one, so its batch is second."""
    given = dict(zip(operator.parameters, args, strict=True))
    if given["offsets"] is not None or given["bias"] is not None:
        return None

    def folded(name: str, has_batch: bool) -> Any:
        x = with_batch(given[name], size, has_batch)
        return x.transpose(0, 1).flatten(1, 2) if name == "summary" else x.flatten(0, 1)

    count = operator.tensor_count
    named = zip(operator.parameters[:count], is_batched, strict=False)
    results = operator.call(*(None if given[name] is None else folded(name, has) for name, has in named), *args[count:])
    sizes = size, given["q"].shape[-4]
    if operator is not _ATTENTION:
        return tuple(x if x is None else x.unflatten(0, sizes) for x in results)
    *rest, summary = results
    return *(x if x is None else x.unflatten(0, sizes) for x in rest), summary.unflatten(1, sizes).transpose(0, 1)


def _allocate(q: Array, k: Array, v: Array, *rest: Any) -> tuple[Array, ...]:
    rows, (with_logsums, name) = q.shape[:-1], rest[-2:]
    logsums = q.new_empty(rows, dtype=wide(q)) if with_logsums else None
    dtype = getattr(sys.modules["torch"], checks.result_type(q, name).name)
    return q.new_empty((*rows, v.shape[-1]), dtype=dtype), logsums, q.new_empty((2, *rows), dtype=wide(q))


def _keep(ctx: Any, result: tuple[Array, ...], q: Array, k: Array, v: Array, bias: Array, *rest: Any) -> Any:
    return q, k, v, bias, result[0], result[2], *rest[:2]


def _backward(ctx: Any, grad: Array, logsum_grad: Array, *args: Any) -> tuple[Array, ...]:
    needs, o, with_logsums = ctx.needs_input_grad, args[4], args[-2]
    grads = o.new_zeros(o.shape) if grad is None else grad, logsum_grad if with_logsums else None
    return _BACKWARD.call(*grads, *args[:-2], needs[1] or needs[2], needs[3])


def _allocate_gradients(grad: Array, logsum_grad: Array, q: Array, k: Array, v: Array, bias: Array, *rest: Any) -> Any:
    of_keys, of_bias = rest[-2:]
    return like(q), *(like(x) if of_keys else None for x in (k, v)), like(bias) if of_bias else None


_ATTENTION: Operator = declare(
    f"attend(Tensor q, Tensor k, Tensor v, Tensor? bias, {_PACKING}, {_OPTIONS}, bool with_logsums, "
    "str? dtype) -> (Tensor, Tensor, Tensor)",
    forward.attention_forward,
    _allocate,
    lambda *args: checks.check_attention(*args[:-2]),
    wanted_if=(None, "with_logsums", None),
    keep=_keep,
    backward=_backward,
    differentiable_results=2,
    batch=_fold_into_batch,
    autocast=Autocast("narrow", 3, like=_PYTORCHS),
    public_name="attention",
    supersedes=(
        "attention(Tensor q, Tensor k, Tensor v, Tensor? offsets, bool causal, float? scale) -> (Tensor, Tensor)",
        lambda *args: _ATTENTION.call(*args[:3], None, args[3], None, *args[4:], *_PLAIN, False, None)[::2],
    ),
)
_BACKWARD: Operator = declare(
    "attend_backward(Tensor grad, Tensor? logsum_grad, Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor o, "
    f"Tensor summary, {_PACKING}, {_OPTIONS}, bool of_keys, bool of_bias) -> (Tensor, Tensor, Tensor, Tensor)",
    backward.attention_gradients,
    _allocate_gradients,
    wanted_if=(None, "of_keys", "of_keys", "of_bias"),
    is_gradient=True,
    batch=_fold_into_batch,
    public_name="attention_backward",
    supersedes=(
        "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor o, Tensor summary, Tensor? offsets, "
        "bool causal, float? scale, bool of_keys=True) -> (Tensor, Tensor, Tensor)",
        lambda grad, q, k, v, o, summary, offsets, causal, scale, of_keys: _BACKWARD.call(
            grad, None, q, k, v, None, o, summary, offsets, None, causal, scale, *_PLAIN, of_keys, False
        )[:3],
    ),
)
_BACKWARD_FROM_INPUTS = declare(
    f"attend_backward_from_inputs(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? bias, {_PACKING}, {_OPTIONS}) "
    "-> (Tensor, Tensor, Tensor)",
    backward.gradients_from_inputs,
    lambda grad, q, k, v, *unused: (like(q), like(k), like(v)),
    backward.check_gradients,
    is_gradient=True,
    batch=_fold_into_batch,
    autocast=Autocast("narrow", 4, like=_PYTORCHS),
    public_name="attention_backward",
    supersedes=(
        "attention_backward_from_inputs(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? offsets, bool causal, "
        "float? scale) -> (Tensor, Tensor, Tensor)",
        lambda *args: attention_backward(*args[:4], offsets=args[4], causal=args[5], scale=args[6]),
    ),
)


def _numbers(scale: Any, window: Any, softcap: Any) -> tuple[Any, Any, Any]:
    return (
        None if scale is None else number_or_item("scale", scale),
        None if window is None else number("window", window, int),
        None if softcap is None else number_or_item("softcap", softcap),
    )


def _options(causal: Any, align: str, scale: Any, window: Any, softcap: Any) -> tuple[Any, ...]:
    if isinstance(causal, str):
        raise TypeError(f'`causal` must be a bool, not {causal!r}; `align` takes "start" or "end"')
    if align not in ("start", "end"):
        raise ValueError(f'`align` must be "start" or "end", not {align!r}')
    scale, window, softcap = _numbers(scale, window, softcap)
    return bool(causal), scale, align == "end", window, softcap


@public
def attention(
    q: Array, k: Array, v: Array, *, causal: bool = False, scale: float | None = None, offsets: Array = None,
    key_offsets: Array = None, align: Literal["start", "end"] = "start", window: int | None = None,
    softcap: float | None = None, bias: Array = None, return_logsums: bool = False, dtype: Any = None,
) -> Array:  # fmt: skip
    """softmax(q @ k.T * scale + bias) @ v, with `scale` by default 1 / sqrt(size). A row that sees no key gives zeros.

    Query i lies at key i, or with `align="end"` the last query at the last key. With `causal` it sees no later key, and
    with a `window` none that far away or farther. A bool `bias` is true where a key is seen. A `softcap` makes each
    score `softcap * tanh(score / softcap)`, before the bias. Several heads of `q` may share one of `k` and `v`.

    With `offsets`, which run from 0 to the number of tokens, the sequences are packed end to end, and the keys by
    `key_offsets` if they have their own. `return_logsums` adds each row's `log(sum(exp(scores)))` as a second result.

    For float8 inputs, whose weights may be rounded to float8 too, `dtype` asks for a wider result.
    """
    options = *_options(causal, align, scale, window, softcap), bool(return_logsums)
    results = _ATTENTION.call(q, k, v, bias, offsets, key_offsets, *options, None if dtype is None else name_of(dtype))
    return results[:2] if return_logsums else results[0]


@public
def attention_backward(
    grad: Array, q: Array, k: Array, v: Array, *, causal: bool = False, scale: float | None = None,
    offsets: Array = None, key_offsets: Array = None, align: Literal["start", "end"] = "start",
    window: int | None = None, softcap: float | None = None, bias: Array = None,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """The gradients of `q`, `k` and `v`. It runs the forward pass again, which PyTorch's autograd spares."""
    options = _options(causal, align, scale, window, softcap)
    return _BACKWARD_FROM_INPUTS.call(grad, q, k, v, bias, offsets, key_offsets, *options)


_PAGED = declare(
    "attend_to_pages(Tensor q, Tensor keys, Tensor values, Tensor pages, Tensor lengths, Tensor? offsets, "
    "Tensor? key_scales, Tensor? value_scales, float? scale, SymInt? window, float? softcap, float key_scale, "
    "float value_scale) -> Tensor",
    paged.paged_attention,
    lambda q, keys, values, *unused: q.new_empty((*q.shape[:-1], values.shape[-1])),
    checks.check_paged_attention,
    autocast=Autocast("second", 1, like=_PYTORCHS),  # a cache is too large to cast at each token
    public_name="paged_attention",
    supersedes=(
        "paged_attention(Tensor q, Tensor keys, Tensor values, Tensor pages, Tensor lengths, float? scale) -> Tensor",
        lambda *args: paged_attention(*args[:5], scale=args[5]),
    ),
)


@public
def paged_attention(
    q: Array, keys: Array, values: Array, pages: Array, lengths: Array, *, scale: float | None = None,
    offsets: Array = None, window: int | None = None, softcap: float | None = None, key_scale: Array | float = 1.0,
    value_scale: Array | float = 1.0,
) -> Array:  # fmt: skip
    """`q` is (batch, heads, size), and the caches are (pages, page size, heads, size), perhaps with fewer heads.

    Sequence b has `lengths[b]` tokens, in the pages that `pages[b]` lists. One with none gives zeros. With `offsets`,
    `q` packs each sequence's last few tokens, and each sees the keys up to its own. The caches may be float8. They are
    multiplied by `key_scale` and `value_scale`, each a number, or a tensor with one number or one for each head.
    """
    given = key_scale, value_scale
    tensors = (None if isinstance(x, numbers.Real) else x for x in given)
    factors = (float(x) if isinstance(x, numbers.Real) else 1.0 for x in given)
    return _PAGED.call(q, keys, values, pages, lengths, offsets, *tensors, *_numbers(scale, window, softcap), *factors)
