"""Token log-probabilities and token-level KL, without ever holding tokens x vocabulary.

Logits are made for a few tokens at a time, reduced to one number a token, and made again in the backward pass.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK_TOKENS = 1024  # at most. With far fewer, a GPU spends its time reading the head and not multiplying by it
CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**23}  # at most, of all models together. 2**28 is 1 GiB in fp32
_HEAD_ROWS = 4096  # of the head's gradient, which are added to its sum at a time
_LOWEST = torch.finfo(torch.float32).min  # stands in for -inf where that would make a gradient NaN
_Result = TypeVar("_Result", Tensor, tuple[Tensor, dict[str, Tensor]])


@dataclass
class Prediction:
    """A model's next-token distributions at a batch's reply tokens, kept as hidden states and the head."""

    hidden: Tensor  # (reply tokens, width)
    weight: Tensor  # (rows, width), with the rows that only pad it: cuBLAS is slow on an odd number of them
    bias: Tensor | None = None  # (rows,)
    temperature: float = 1.0
    scale: float = 1.0  # some architectures scale their logits
    cap: float | None = None  # and some squash them
    vocabulary: int | None = None  # how many of the rows are tokens, if not all
    columns: Tensor | None = None  # for each of the student's ids, a teacher's own, if they differ

    def at(self, chosen: Tensor) -> "Prediction":
        """Only the tokens where `chosen`, (reply tokens,), is true."""
        return replace(self, hidden=self.hidden[chosen])

    def _logits(self, chunk: slice) -> Tensor:
        return F.linear(self.hidden[chunk], self.weight, self.bias)

    def _logprobs(self, chunk: slice) -> Tensor:
        return self._log_softmax(self._logits(chunk))

    def _log_softmax(self, logits: Tensor) -> Tensor:
        """From (tokens, rows) to (tokens, vocabulary)."""
        logits = logits[:, : self.vocabulary] if self.columns is None else logits[:, self.columns]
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

    def _spread(self, rows: Tensor, vocabulary: int) -> Tensor:
        """As (rows, vocabulary), with the bucket shared evenly. Cut down to k tokens again, it is as it was."""
        share = self.logprobs[rows, -1:] - math.log(max(vocabulary - self.ids.shape[1], 1))
        ids = self.ids[rows].clamp(max=vocabulary)  # those that the student lacks go to a column that is dropped
        return share.repeat(1, vocabulary + 1).scatter(1, ids, self.logprobs[rows, :-1])[:, :-1].log_softmax(1)


@dataclass
class Patchwork(Prediction):
    """The distributions of several teachers, or of a server. Each token's `hidden` is its part and its row in that."""

    parts: Sequence[Prediction | TopK] = field(default_factory=list)

    def _logprobs(self, chunk: slice) -> Tensor:
        owners, rows = self.hidden[chunk].T
        logprobs = torch.empty(len(rows), len(self.weight), device=rows.device)
        for number, part in enumerate(self.parts):
            own = owners == number
            if isinstance(part, TopK):
                logprobs[own] = part._spread(rows[own], len(self.weight))
            else:
                logprobs[own] = part.at(rows[own])._logprobs(slice(None))
        return logprobs


def token_logprobs(prediction: Prediction, targets: Tensor) -> Tensor:
    """log p(target), as (reply tokens,)."""

    def reduce(chunk: slice, logprobs: Tensor) -> Tensor:
        return logprobs.gather(1, targets[chunk, None])[:, 0]

    return _in_chunks(reduce, prediction)


def sampled_kl(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(p || other) from tokens that p sampled, as (reply tokens,)."""
    log_ratio = other_logprobs - logprobs
    return log_ratio.expm1() - log_ratio


def kl_terms(log_p: Tensor, log_q: Tensor) -> Tensor:
    """p log(p / q), entry by entry: KL(p || q) is their sum. Where p is 0, so are the term and its gradient."""
    p = log_p.exp()
    return p * (log_p - log_q).masked_fill_(p == 0, 0.0)


def log_mixture(log_p: Tensor, log_q: Tensor) -> Tensor:
    """log((p + q) / 2), entry by entry, with a finite gradient where both are 0."""
    return torch.logaddexp(log_p.clamp(min=_LOWEST), log_q.clamp(min=_LOWEST)) - math.log(2)


def token_kl(
    teacher: Prediction, student: Prediction, direction: Literal["forward", "reverse", "jsd"], top_k: int | None = None
) -> Tensor:
    """KL(teacher || student) if forward, KL(student || teacher) if reverse, or Jensen-Shannon, as (reply tokens,).

    With `top_k`, the teacher's k likeliest tokens keep their probabilities and all others form one bucket. That is
    still a KL between two distributions, so it is never negative, as a truncated sum can be.
    """
    if direction not in ("forward", "reverse", "jsd"):
        raise ValueError(f"direction must be 'forward', 'reverse' or 'jsd', not {direction!r}")

    def divergence(log_teacher: Tensor, log_student: Tensor) -> Tensor:
        if top_k is not None and top_k < log_teacher.shape[1]:
            kept = log_teacher.topk(top_k).indices
            log_teacher = _with_tail(log_teacher, kept)  # (tokens, k + 1)
            log_student = _with_tail(log_student, kept)
        if direction == "forward":
            return kl_terms(log_teacher, log_student).sum(1)
        if direction == "reverse":
            return kl_terms(log_student, log_teacher).sum(1)
        mixture = log_mixture(log_teacher, log_student)
        return (kl_terms(log_teacher, mixture).sum(1) + kl_terms(log_student, mixture).sum(1)) / 2

    return token_divergence(teacher, student, divergence)


def token_divergence(
    teacher: Prediction | Sequence[Prediction], student: Prediction, between: Callable[..., _Result]
) -> _Result:
    """Your own function of whole distributions, as (reply tokens,). Gradients reach only the student.

    `between` takes the log-probabilities of each teacher and then the student's, all (tokens, vocabulary), and returns
    (tokens,). It may also return a pair: that, and a dict of further (tokens,) values to log. Then so does this.
    """
    teachers = [teacher] if isinstance(teacher, Prediction) else list(teacher)
    teacher_learns = any(other.hidden.requires_grad for other in teachers)
    if torch.is_grad_enabled() and teacher_learns and not student.hidden.requires_grad:
        raise ValueError(
            "The teacher comes first and the student second, since only the second gets a gradient. "
            "In `token_kl`, `direction` chooses between the forward and the reverse KL."
        )
    further: dict[int, dict[str, Tensor]] = {}  # by the chunk's first token

    def reduce(chunk: slice, log_student: Tensor, *log_teachers: Tensor) -> Tensor:
        result = between(*log_teachers, log_student)
        if isinstance(result, Tensor):
            return result
        values, named = result
        further[chunk.start] = {name: more.detach() for name, more in named.items()}
        return values

    result: Any = _in_chunks(reduce, student, teachers)
    if further:
        result = result, {name: torch.cat([named[name] for named in further.values()]) for name in further[0]}
    return result


@torch.no_grad()
def top_k(prediction: Prediction, k: int) -> TopK:
    ids = []
    kept = []
    for chunk in _chunks(prediction, models=1):
        logprobs = prediction._logprobs(chunk)
        ids.append(logprobs.topk(min(k, logprobs.shape[1] - 1)).indices)  # the bucket is never empty
        kept.append(_with_tail(logprobs, ids[-1]))
    return TopK(torch.cat(ids), torch.cat(kept))


def top_k_kl(teacher: list[TopK], student: Prediction) -> Tensor:
    """The forward `token_kl`, to a teacher's kept distributions, whose tokens in a row are the student's."""
    if not teacher:
        return student.hidden.new_zeros(0, dtype=torch.float32)
    ids = torch.cat([part.ids for part in teacher]).to(student.hidden.device)
    log_teacher = torch.cat([part.logprobs for part in teacher]).to(student.hidden.device)

    def reduce(chunk: slice, log_student: Tensor) -> Tensor:
        return kl_terms(log_teacher[chunk], _with_tail(log_student, ids[chunk])).sum(1)

    return _in_chunks(reduce, student)


def _with_tail(logprobs: Tensor, kept: Tensor) -> Tensor:
    """The log-probabilities of the ids in `kept`, (tokens, k), and last that of all others together."""
    tail = logprobs.scatter(1, kept, _LOWEST).logsumexp(1, keepdim=True)  # 1 - sum(kept) would round to 0
    tail = tail.masked_fill(tail == _LOWEST, -torch.inf)  # all others are impossible
    return torch.cat([logprobs.gather(1, kept), tail], 1)


def _in_chunks(reduce: Callable[..., Tensor], student: Prediction, teachers: Sequence[Prediction] = ()) -> Tensor:
    """`reduce` takes a chunk of tokens and each model's (tokens, vocabulary) log-probabilities to (tokens,)."""
    tensors = [student.hidden, student.weight, student.bias]
    for teacher in teachers:
        tensors += [None if x is None else x.detach() for x in (teacher.hidden, teacher.weight, teacher.bias)]
    nothing = torch.empty(0)
    settings = [replace(model, hidden=nothing, weight=nothing, bias=None) for model in (student, *teachers)]
    return _Chunked.apply(reduce, settings, *tensors)


def _chunks(prediction: Prediction, models: int) -> list[slice]:
    fitting = CHUNK_LOGITS[prediction.weight.device.type] // (models * len(prediction.weight))
    size = max(min(fitting, CHUNK_TOKENS), 1)
    # With no tokens there is still one chunk, so that the head gets a (zero) gradient on every rank.
    return [slice(start, start + size) for start in range(0, max(len(prediction.hidden), 1), size)]


def _predictions(settings: list[Prediction], tensors: Sequence[Any]) -> list[Prediction]:
    """Put together what `_in_chunks` took apart."""
    parts = zip(settings, tensors[0::3], tensors[1::3], tensors[2::3], strict=True)
    return [replace(model, hidden=hidden, weight=weight, bias=bias) for model, hidden, weight, bias in parts]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, where `total` may be more precise, without a second tensor of its size."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    for total_rows, left_rows in zip(total.split(_HEAD_ROWS), left.split(_HEAD_ROWS), strict=True):
        total_rows += left_rows @ right


class _Chunked(torch.autograd.Function):
    """Checkpointing each chunk would do the same, but would make a gradient the size of the head for each."""

    @staticmethod
    def forward(ctx: Any, reduce: Callable[..., Tensor], settings: list[Any], *tensors: Tensor | None) -> Tensor:
        ctx.reduce = reduce
        ctx.settings = settings
        ctx.save_for_backward(*tensors)  # autograd frees these after the last backward pass, even if the loss is kept
        models = _predictions(settings, tensors)
        chunks = _chunks(models[0], len(models))
        return torch.cat([reduce(chunk, *(model._logprobs(chunk) for model in models)) for chunk in chunks])

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        student, *teachers = _predictions(ctx.settings, ctx.saved_tensors)
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[2:5]
        chunks = _chunks(student, 1 + len(teachers))
        # A sum in bf16 would be rounded after every chunk. Autograd rounds this one once, at the end.
        dtype = torch.promote_types(student.weight.dtype, torch.float32) if len(chunks) > 1 else student.weight.dtype
        to_hidden = torch.zeros_like(student.hidden) if needs_hidden else None
        to_weight = torch.zeros_like(student.weight, dtype=dtype) if needs_weight else None
        to_bias = torch.zeros_like(student.weight[:, 0], dtype=dtype) if needs_bias else None
        for chunk in chunks:
            log_teachers = [teacher._logprobs(chunk) for teacher in teachers]
            logits = student._logits(chunk).requires_grad_()
            with torch.enable_grad():
                values = ctx.reduce(chunk, student._log_softmax(logits), *log_teachers)
            (to_logits,) = torch.autograd.grad(values, logits, outer[0][chunk])  # (tokens, rows)
            if to_hidden is not None:
                to_hidden[chunk] = to_logits @ student.weight
            if to_weight is not None:
                _add_product(to_weight, to_logits.T, student.hidden[chunk])
            if to_bias is not None:
                to_bias += to_logits.sum(0, dtype=dtype)
            del log_teachers, logits, to_logits  # or two chunks would be held at once
        to_teachers = [None] * (3 * len(teachers))
        return None, None, to_hidden, to_weight, to_bias, *to_teachers
