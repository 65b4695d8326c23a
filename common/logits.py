"""Token log-probabilities and token-level KL, without ever holding tokens x vocabulary.

Logits are made for a few tokens at a time, reduced to one number a token, and made again in the backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_CHUNK_LOGITS = 2**25  # 128 MB in fp32: 220 tokens of Qwen's vocabulary


@dataclass
class Prediction:
    """A model's next-token distributions at a batch's reply tokens, kept as hidden states and the head."""

    hidden: Tensor  # (reply tokens, width)
    weight: Tensor  # (vocabulary, width)
    bias: Tensor | None = None  # (vocabulary,)
    temperature: float = 1.0
    scale: float = 1.0  # some architectures scale their logits
    cap: float | None = None  # and some squash them

    def _log_softmax(self, hidden: Tensor) -> Tensor:
        logits = F.linear(hidden, self.weight, self.bias).float()
        if self.cap:
            return (torch.tanh(logits * (self.scale / self.cap)) * (self.cap / self.temperature)).log_softmax(-1)
        return (logits * (self.scale / self.temperature)).log_softmax(-1)


def token_logprobs(prediction: Prediction, targets: Tensor) -> Tensor:
    """log p(target), as (reply tokens,)."""

    def chunk(hidden: Tensor, ids: Tensor) -> Tensor:
        return prediction._log_softmax(hidden).gather(1, ids[:, None])[:, 0]

    return _in_chunks(chunk, len(prediction.weight), prediction.hidden, targets)


def sampled_kl(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(p || other) from tokens that p sampled, as (reply tokens,)."""
    log_ratio = other_logprobs - logprobs
    return log_ratio.expm1() - log_ratio


def token_kl(
    teacher: Prediction, student: Prediction, direction: Literal["forward", "reverse"], top_k: int | None = None
) -> Tensor:
    """KL(teacher || student) if forward, KL(student || teacher) if reverse, as (reply tokens,).

    With `top_k`, the teacher's k likeliest tokens keep their probabilities and all others form one bucket. That is
    still a KL between two distributions, so it is never negative, as a truncated sum can be.
    """
    if direction not in ("forward", "reverse"):
        raise ValueError(f"direction must be 'forward' or 'reverse', not {direction!r}")

    def chunk(teacher_hidden: Tensor, student_hidden: Tensor) -> Tensor:
        with torch.no_grad():
            taught = teacher._log_softmax(teacher_hidden)  # (tokens, vocabulary)
        learned = student._log_softmax(student_hidden)
        if top_k is not None and top_k < taught.shape[1]:
            kept = taught.topk(top_k).indices
            taught, learned = _with_tail(taught, kept), _with_tail(learned, kept)  # (tokens, k + 1)
        log_p, log_q = (taught, learned) if direction == "forward" else (learned, taught)
        return (log_p.exp() * (log_p - log_q)).sum(1)

    return _in_chunks(chunk, len(student.weight), teacher.hidden.detach(), student.hidden)


def _with_tail(logprobs: Tensor, kept: Tensor) -> Tensor:
    tail = logprobs.scatter(1, kept, -torch.inf).logsumexp(1, keepdim=True)  # 1 - sum(kept) would round to 0
    return torch.cat([logprobs.gather(1, kept), tail], 1)


def _in_chunks(function: Callable[..., Tensor], vocabulary: int, *tensors: Tensor) -> Tensor:
    # With no tokens there is still one chunk, so that the head gets a (zero) gradient on every rank.
    chunks = zip(*(tensor.split(max(_CHUNK_LOGITS // vocabulary, 1)) for tensor in tensors), strict=True)
    return torch.cat([checkpoint(function, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks])
