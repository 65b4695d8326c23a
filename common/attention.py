"""Lets a model run on one flat stream of tokens from many sequences, while the caller says who sees whom.

Both the packed training pass and the transformers sampler use it, by passing `attend=` to the model.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

# (layer, query, key, value, scale) -> output. Each tensor is (1, heads, tokens, head width).
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]


def causal(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Attention for the last tokens of one sequence, given the keys and values of all of it."""
    mask = causal_lower_right(query.shape[2], key.shape[2]) if query.shape[2] > 1 else None
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


def is_plain(model: PreTrainedModel) -> bool:
    """Whether every layer is full causal attention, with no window, recurrence, capping or sinks."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or [
        "sliding" if getattr(config, "sliding_window", None) else "full_attention"
    ]
    return (
        set(kinds) == {"full_attention"}
        and not model._is_stateful
        and not getattr(config, "attn_logit_softcapping", None)
        and model._supports_attention_backend
        and model.config._attn_implementation == "sdpa"
    )


def flatten(model: PreTrainedModel, on: bool = True) -> None:
    """Make a plain model obey `attend=`, or give it its own attention back."""
    AttentionInterface.register("flat", _attention)
    model.set_attn_implementation("flat" if on else "sdpa")


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    attend: Attend | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attend is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, the rotary embedding returns fp32
    layer: Any = module.layer_idx
    return attend(layer, query, key, value, options.get("scaling")).transpose(1, 2), None
