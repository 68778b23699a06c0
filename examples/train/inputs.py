"""Hooks that refuse the inputs for which plain causal attention would differ from the original model's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

IGNORED = -100
_POSITIONAL = "input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds"
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def targets_of(labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> Tensor:
    """What each position should predict."""
    return functional.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels


def check_sequences(model: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Arguments:
    """Each row must be one whole sequence, with any padding after it."""
    given = _by_name(args, options, "use_cache")
    # Later versions of `transformers` say `cache`.
    if given.get("use_cache") or given.get("past_key_values") is not None or given.get("cache") is not None:
        raise ValueError("the swapped model has no KV cache; pass use_cache=False")
    if given.get("output_attentions", model.config.output_attentions):
        raise ValueError("ops.attention never forms the weights that `output_attentions` asks for")
    if given.get("is_causal", getattr(model.config, "is_causal", True)) is False:
        raise ValueError("the swapped model's attention is always causal")
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    if mask is not None and mask.ndim != 2:
        raise ValueError("`attention_mask` must have the shape (batch, length)")
    if positions is not None:
        jumps = positions.diff() != 1
        if mask is not None:
            jumps = jumps & (mask[:, 1:] != 0)
        positions = _unless(jumps, "`position_ids` must count up by one, so sequences cannot be packed", positions)
    if mask is not None:
        if positions is None:
            positions = torch.arange(mask.shape[1], device=model.device)[None]
        resumes = (mask[:, :-1] == 0) & (mask[:, 1:] != 0)
        positions = _unless(resumes, "`attention_mask` may pad only on the right", positions)
    return (), given | {"position_ids": positions, "use_cache": False}


def check_labels(model: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Arguments:
    """Padding sees the padding before it, as it does not in the original, so its logits must not count."""
    given = _by_name(args, options, "labels", "use_cache", "logits_to_keep")
    mask, labels, ignored = given.get("attention_mask"), given.get("labels"), given.get("ignore_index", IGNORED)
    if mask is None or labels is None or mask.ndim != 2:
        return args, options
    targets = targets_of(labels, given.get("shift_labels"), ignored).reshape(mask.shape)
    counted = (mask == 0) & (targets.to(mask.device) != ignored)
    problem = "`attention_mask` may pad only on the right, and the labels of padding must be -100"
    return (), given | {"shift_labels": _unless(counted, problem, targets)}


def _by_name(args: tuple[Any, ...], options: dict[str, Any], *later_names: str) -> dict[str, Any]:
    names = *_POSITIONAL, *later_names
    return {names[i]: value for i, value in enumerate(args) if value is not None} | options


@torch.library.custom_op("train::unless", mutates_args=())
def _unless(wrong: Tensor, problem: str, result: Tensor) -> Tensor:
    """As an operator it may read values inside a compiled graph, which keeps it because it needs the result."""
    if wrong.any():
        raise ValueError(problem)
    return result.clone()


_unless.register_fake(lambda wrong, problem, result: result.clone())
