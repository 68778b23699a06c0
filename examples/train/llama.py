"""`swap_in(model)` moves one `LlamaForCausalLM` of `transformers` onto tilewright's operators."""

import copy
from typing import Any

from torch import Tensor, nn
from transformers.models.llama import modeling_llama as original

from tilewright import ops

from . import inputs


class RMSNorm(original.LlamaRMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return ops.rms_norm(hidden_states, self.weight, self.variance_epsilon)


class MLP(original.LlamaMLP):
    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ops.swiglu(self.gate_proj(x), self.up_proj(x)))


class Attention(original.LlamaAttention):
    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **unused: Any
    ) -> tuple[Tensor, None]:
        """It needs no mask, since `inputs` lets through only what a causal one covers."""
        q, k, v = (
            project(hidden_states).unflatten(-1, (-1, self.head_dim))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        cos, sin = (table[..., : self.head_dim // 2] for table in position_embeddings)  # the other half repeats it
        q, k = _rotated(q, cos, sin), _rotated(k, cos, sin)
        mixed = ops.attention(q, k, v.transpose(1, 2), causal=True, scale=self.scaling)
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """From (batch, length, heads, size) to (batch, heads, length, size)."""
    if len(cos) == 1:
        return ops.rope(x.transpose(1, 2), cos[0], sin[0])
    # Each row has its own positions, so the batch is turned as one long sequence.
    turned = ops.rope(x.flatten(0, 1).transpose(0, 1), cos.flatten(0, 1), sin.flatten(0, 1))
    return turned.unflatten(1, x.shape[:2]).transpose(0, 1)


def causal_loss(
    logits: Tensor,
    labels: Tensor,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = inputs.IGNORED,
    shift_labels: Tensor | None = None,
    **unused: Any,
) -> Tensor:
    """The logits stay as they are: it is the labels that shift, and the operator sums in float32."""
    targets = inputs.targets_of(labels, shift_labels, ignore_index).to(logits.device).reshape(logits.shape[:-1])
    if num_items_in_batch is None:
        return ops.cross_entropy(logits, targets, ignore_index=ignore_index)
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(logits.device)
    return ops.cross_entropy(logits, targets, reduction="sum", ignore_index=ignore_index) / num_items_in_batch


_REPLACEMENTS: dict[type, type] = {
    original.LlamaRMSNorm: RMSNorm,
    original.LlamaMLP: MLP,
    original.LlamaAttention: Attention,
}


def swap_in(model: original.LlamaForCausalLM) -> original.LlamaForCausalLM:
    """Replace this model's norms, rotary positions, attention, SwiGLU and loss, in place. Other models are untouched.

    The parameters and their names stay, so optimisers and checkpoints go on working.
    """
    parts = _replaceable_parts(model)
    # Other models may share the configuration. For an attention that it does not know, `transformers` builds no mask.
    shared, own = model.config, copy.deepcopy(model.config)
    own._attn_implementation = "tilewright"
    for module in model.modules():
        if getattr(module, "config", None) is shared:
            module.config = own
    for part in parts:
        part.__class__ = _REPLACEMENTS[type(part)]
    model.loss_function = causal_loss
    model.register_forward_pre_hook(inputs.check_labels, with_kwargs=True)
    model.model.register_forward_pre_hook(inputs.check_sequences, with_kwargs=True)
    return model


def _replaceable_parts(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, original.LlamaForCausalLM):
        raise TypeError(f"this needs a LlamaForCausalLM, not a {type(model).__name__}")
    if model.config.hidden_act not in ("silu", "swish"):
        raise ValueError(f"SwiGLU needs the activation silu, not {model.config.hidden_act}")
    if model.config.attention_dropout:
        raise ValueError("ops.attention has no dropout, so `attention_dropout` must be 0")
    parts = [model.model.norm]
    for layer in model.model.layers:
        parts += layer.input_layernorm, layer.self_attn, layer.post_attention_layernorm, layer.mlp
    for part in parts:
        if type(part) not in _REPLACEMENTS or "forward" in vars(part):
            raise ValueError(f"this model's {type(part).__name__} has been replaced or wrapped already")
    if "_loss_function" in vars(model):
        raise ValueError("this model's loss has been replaced already")
    return parts
