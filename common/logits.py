"""Token log-probabilities and token-level KL, without ever holding tokens x vocabulary.

Logits are made for a few tokens at a time, reduced to one number a token, and made again in the backward pass.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK_LOGITS = {"cuda": 2**25, "cpu": 2**23}  # 2**25 is 128 MB in fp32: 220 tokens of Qwen's vocabulary


@dataclass
class Prediction:
    """A model's next-token distributions at a batch's reply tokens, kept as hidden states and the head."""

    hidden: Tensor  # (reply tokens, width)
    weight: Tensor  # (vocabulary, width)
    bias: Tensor | None = None  # (vocabulary,)
    temperature: float = 1.0
    scale: float = 1.0  # some architectures scale their logits
    cap: float | None = None  # and some squash them

    def at(self, chosen: Tensor) -> "Prediction":
        """Only the tokens where `chosen`, (reply tokens,), is true."""
        return replace(self, hidden=self.hidden[chosen])

    def _logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.weight, self.bias)

    def _log_softmax(self, logits: Tensor) -> Tensor:
        if self.cap:
            logits = torch.tanh(logits.float() * (self.scale / self.cap)) * (self.cap / self.temperature)
        elif self.scale != self.temperature:
            logits = logits.float() * (self.scale / self.temperature)
        return logits.log_softmax(-1, dtype=torch.float32)


@dataclass
class TopK:
    """Distributions cut down to their k likeliest tokens and one bucket for all others: small enough to keep."""

    ids: Tensor  # (tokens, k)
    logprobs: Tensor  # (tokens, k + 1), the bucket last


def token_logprobs(prediction: Prediction, targets: Tensor) -> Tensor:
    """log p(target), as (reply tokens,)."""
    return _in_chunks(prediction, lambda logprobs, chunk: logprobs.gather(1, targets[chunk, None])[:, 0], models=1)


def sampled_kl(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(p || other) from tokens that p sampled, as (reply tokens,)."""
    log_ratio = other_logprobs - logprobs
    return log_ratio.expm1() - log_ratio


def token_kl(
    teacher: Prediction, student: Prediction, direction: Literal["forward", "reverse", "jsd"], top_k: int | None = None
) -> Tensor:
    """KL(teacher || student) if forward, KL(student || teacher) if reverse, or Jensen-Shannon, as (reply tokens,).

    With `top_k`, the teacher's k likeliest tokens keep their probabilities and all others form one bucket. That is
    still a KL between two distributions, so it is never negative, as a truncated sum can be.
    """
    if direction not in ("forward", "reverse", "jsd"):
        raise ValueError(f"direction must be 'forward', 'reverse' or 'jsd', not {direction!r}")

    def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
        return (log_p.exp() * (log_p - log_q)).sum(1)

    def divergence(log_teacher: Tensor, log_student: Tensor) -> Tensor:
        if top_k is not None and top_k < log_teacher.shape[1]:
            kept = log_teacher.topk(top_k).indices
            log_teacher, log_student = _with_tail(log_teacher, kept), _with_tail(log_student, kept)  # (tokens, k + 1)
        if direction == "forward":
            return kl(log_teacher, log_student)
        if direction == "reverse":
            return kl(log_student, log_teacher)
        log_mixture = torch.logaddexp(log_teacher, log_student) - math.log(2)
        return (kl(log_teacher, log_mixture) + kl(log_student, log_mixture)) / 2

    return token_divergence(teacher, student, divergence)


def token_divergence(teacher: Prediction, student: Prediction, between: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`between` takes the teacher's and the student's log-probabilities, each (tokens, vocabulary), to (tokens,)."""

    def reduce(log_student: Tensor, chunk: slice) -> Tensor:
        with torch.no_grad():
            log_teacher = teacher._log_softmax(teacher._logits(teacher.hidden[chunk]))
        return between(log_teacher, log_student)

    return _in_chunks(student, reduce, models=2)


@torch.no_grad()
def top_k(prediction: Prediction, k: int) -> TopK:
    ids, kept = [], []
    for chunk in _chunks(prediction, models=1):
        logprobs = prediction._log_softmax(prediction._logits(prediction.hidden[chunk]))
        ids.append(logprobs.topk(min(k, logprobs.shape[1] - 1)).indices)  # the bucket is never empty
        kept.append(_with_tail(logprobs, ids[-1]))
    return TopK(torch.cat(ids), torch.cat(kept))


def top_k_kl(teacher: list[TopK], student: Prediction) -> Tensor:
    """The forward `token_kl`, to a teacher's kept distributions, whose tokens in a row are the student's."""
    if not teacher:
        return student.hidden.new_zeros(0, dtype=torch.float32)
    ids = torch.cat([part.ids for part in teacher]).to(student.hidden.device)
    log_teacher = torch.cat([part.logprobs for part in teacher]).to(student.hidden.device)

    def reduce(log_student: Tensor, chunk: slice) -> Tensor:
        return (log_teacher[chunk].exp() * (log_teacher[chunk] - _with_tail(log_student, ids[chunk]))).sum(1)

    return _in_chunks(student, reduce, models=1)


def _with_tail(logprobs: Tensor, kept: Tensor) -> Tensor:
    tail = logprobs.scatter(1, kept, -torch.inf).logsumexp(1, keepdim=True)  # 1 - sum(kept) would round to 0
    return torch.cat([logprobs.gather(1, kept), tail], 1)


def _in_chunks(prediction: Prediction, reduce: Callable[[Tensor, slice], Tensor], models: int) -> Tensor:
    """`reduce` takes the log-probabilities of a chunk of tokens, (tokens, vocabulary), to one number a token."""
    chunks = _chunks(prediction, models)
    return _Chunked.apply(prediction.hidden, prediction.weight, prediction.bias, prediction, reduce, chunks)


def _chunks(prediction: Prediction, models: int) -> list[slice]:
    size = max(CHUNK_LOGITS[prediction.weight.device.type] // (models * len(prediction.weight)), 1)
    # With no tokens there is still one chunk, so that the head gets a (zero) gradient on every rank.
    return [slice(start, start + size) for start in range(0, max(len(prediction.hidden), 1), size)]


class _Chunked(torch.autograd.Function):
    """Checkpointing each chunk would do the same, but would make a gradient the size of the head for each."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, *job: Any) -> Tensor:
        ctx.job = prediction, reduce, chunks = job
        return torch.cat([reduce(prediction._log_softmax(prediction._logits(hidden[c])), c) for c in chunks])

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        prediction, reduce, chunks = ctx.job
        del ctx.job  # a loss that is kept must not keep the head's copy
        leaves = prediction.hidden, prediction.weight, prediction.bias
        to_hidden, to_weight, to_bias = (
            torch.zeros_like(leaf) if needed else None
            for leaf, needed in zip(leaves, ctx.needs_input_grad, strict=False)
        )
        for chunk in chunks:
            logits = prediction._logits(prediction.hidden[chunk]).requires_grad_()
            with torch.enable_grad():
                values = reduce(prediction._log_softmax(logits), chunk)
            (to_logits,) = torch.autograd.grad(values, logits, outer[0][chunk])  # (tokens, vocabulary)
            if to_hidden is not None:
                to_hidden[chunk] = to_logits @ prediction.weight
            if to_weight is not None:
                to_weight.addmm_(to_logits.T, prediction.hidden[chunk])
            if to_bias is not None:
                to_bias += to_logits.sum(0)
        return to_hidden, to_weight, to_bias, None, None, None
