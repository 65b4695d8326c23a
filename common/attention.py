"""Lets a model run on one flat stream of tokens from many sequences, while the caller says who sees whom.

Both the packed training pass and the transformers sampler use it, by passing `attend=` to the model.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from common import ranks

# (layer, query, key, value, scale) -> output. Each tensor is (1, heads, tokens, head width).
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]

_SHORT = 128  # tokens; up to here, a call for each sequence costs more than padding them all into one


def along_paths(new_lengths: list[int], paths: Sequence[Sequence[int]]) -> Attend:
    """Causal attention within each of many sequences, so the cost does not grow with the square of their sum.

    The keys and values of sequence i lie at `paths[i]`. The queries are those of its last `new_lengths[i]` tokens,
    sequence after sequence.
    """
    return _padded(new_lengths, paths) if max(map(len, paths)) <= _SHORT else _one_by_one(new_lengths, paths)


def _one_by_one(new_lengths: list[int], paths: Sequence[Sequence[int]]) -> Attend:
    scattered = not all(isinstance(path, range) for path in paths)
    visible = _flat(paths) if scattered else None

    def split(states: Tensor) -> Sequence[Tensor]:
        if visible is None:
            return [states[:, :, path[0] : path[-1] + 1] for path in paths]  # no copy
        return states.index_select(2, visible).split([len(path) for path in paths], 2)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        parts = zip(query.split(new_lengths, 2), split(key), split(value), strict=True)
        return torch.cat([_causal(*part, scale) for part in parts], 2)

    return attend


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Attention for the last tokens of one sequence, given the keys and values of all of it."""
    if query.shape[2] == 1:  # the heads that share a key head pass for its queries, so the keys are read only once
        grouped = query.reshape(1, key.shape[1], -1, query.shape[3])
        return F.scaled_dot_product_attention(grouped, key, value, scale=scale).reshape(1, query.shape[1], 1, -1)
    mask = causal_lower_right(query.shape[2], key.shape[2])
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


def _padded(new_lengths: list[int], paths: Sequence[Sequence[int]]) -> Attend:
    new, lengths = (torch.tensor(n, device=ranks.DEVICE)[:, None] for n in (new_lengths, [len(p) for p in paths]))
    rows, columns = (torch.arange(int(n.max()), device=ranks.DEVICE) for n in (new, lengths))
    asking = new.cumsum(0) - new + rows.minimum(new - 1)  # (sequences, rows); padding repeats the last query
    visible = _flat(paths)[lengths.cumsum(0) - lengths + columns.minimum(lengths - 1)]  # (sequences, columns)
    mask = (columns <= (lengths - new + rows)[..., None])[:, None]  # (sequences, 1, rows, columns)
    real = (rows < new).flatten().nonzero()[:, 0]

    def take(states: Tensor, places: Tensor) -> Tensor:
        by_token = states[0].transpose(0, 1).index_select(0, places.flatten())
        return by_token.unflatten(0, places.shape).transpose(1, 2)  # (sequences, heads, tokens, head width)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        parts = take(query, asking), take(key, visible), take(value, visible)
        output = F.scaled_dot_product_attention(*parts, mask, scale=scale, enable_gqa=True)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, real).transpose(0, 1)[None]

    return attend


def _flat(paths: Sequence[Sequence[int]]) -> Tensor:
    return torch.from_numpy(np.fromiter(chain.from_iterable(paths), np.int64)).to(ranks.DEVICE)


def is_plain(model: PreTrainedModel) -> bool:
    """Whether every layer is full causal attention, with no window, recurrence, capping or sinks."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or [
        "sliding" if getattr(config, "sliding_window", None) else "full_attention"
    ]
    return (
        set(kinds) == {"full_attention"}
        and not getattr(model, "_is_stateful", False)  # newer transformers list such layers in `layer_types`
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
