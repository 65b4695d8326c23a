"""Texts as unit vectors, by an embedding model or, for the lab, by their words."""

import json
import re
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoTokenizer
from transformers.utils import cached_file

from common import ranks
from common.settings import require
from envs import UsageError

Embed = Callable[[list[str]], Tensor]  # (texts, width), in fp32 on the CPU

_WORD_SLOTS = 1024  # the width of `words`, which hashes each word to one of these
_LONGEST = 2048  # tokens of a text that a model reads
_BATCH = 16  # texts in a forward pass
_POOLINGS = {"pooling_mode_lasttoken": "last", "pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "first"}


def embedder(name: str) -> Embed:
    """`words`, or a model that is saved for sentence-transformers. It is checked now, and loaded at its first use."""
    if name.lower() == "words":
        return _by_words
    name = str(Path(name).expanduser())
    try:
        modes = json.loads(Path(cached_file(name, "1_Pooling/config.json")).read_bytes())
    except (OSError, ValueError, TypeError) as error:
        cause = str(error).strip().splitlines()[0]
        fix = "Give `words`, or a model with a 1_Pooling/config.json."
        raise UsageError(f"Cannot load the embedder {name}: {cause}\n{fix}") from None
    poolings = [pooling for mode, pooling in _POOLINGS.items() if modes.get(mode)]
    require(len(poolings) == 1, f"The embedder {name} must pool by the mean, the first token or the last.")

    @cache
    def load() -> tuple[Any, Any]:
        dtype = torch.bfloat16 if ranks.DEVICE.type == "cuda" else torch.float32
        model = AutoModel.from_pretrained(name, dtype=dtype, trust_remote_code=False).to(ranks.DEVICE)
        model.config.use_cache = False
        return AutoTokenizer.from_pretrained(name, padding_side="right", trust_remote_code=False), model

    @torch.no_grad()
    def embed(texts: list[str]) -> Tensor:
        tokenizer, model = load()
        longest = min(_LONGEST, model.config.max_position_embeddings, tokenizer.model_max_length)
        parts = []
        for start in range(0, len(texts), _BATCH):
            some = texts[start : start + _BATCH]
            inputs = tokenizer(some, padding=True, truncation=True, max_length=longest, return_tensors="pt")
            hidden = model(**inputs.to(ranks.DEVICE)).last_hidden_state.float()  # (texts, tokens, width)
            parts.append(_pool(hidden, inputs["attention_mask"], poolings[0]))
        return F.normalize(torch.cat(parts)).cpu()

    return embed


def _pool(hidden: Tensor, mask: Tensor, pooling: str) -> Tensor:
    """From (texts, tokens, width) to (texts, width). `mask` is (texts, tokens), and 0 at the padding on the right."""
    if pooling == "mean":
        return (hidden * mask[:, :, None]).sum(1)  # once normalised, a sum and a mean are the same vector
    if pooling == "first":
        return hidden[:, 0].clone()  # a view would keep all of `hidden` on the device
    last_tokens = mask.sum(1) - 1
    return hidden[range(len(hidden)), last_tokens]


def _by_words(texts: list[str]) -> Tensor:
    """The cosine of two texts is then the count of words that they share, over the geometric mean of their counts."""
    vectors = torch.zeros(len(texts), _WORD_SLOTS)
    for vector, text in zip(vectors, texts, strict=True):
        words = re.findall(r"\w+", text.lower())
        slots = [zlib.crc32(word.encode()) % _WORD_SLOTS for word in words]
        vector[slots] = 1
    return F.normalize(vectors)
