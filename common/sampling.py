"""What a sampler is, and the one built on transformers, for CPUs and for GPUs without vLLM."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from common import attention, models, ranks
from common.packing import shared_length
from common.settings import Settings

Reply = tuple[list[int], list[float]]  # the sampled ids, and their log-probabilities at the sampling temperature


class Sampler(Protocol):
    """Requests come and go at any time, and each `step` advances all that are open. There is no top-k or top-p."""

    def wake(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Take new weights, and forget all that was computed with the old ones."""

    def submit(self, episode: int, prompt: list[int], temperature: float, seed: int) -> Future[Reply]:
        """The reply depends on the weights, the prompt, the temperature and the seed, and on nothing else."""

    def step(self) -> bool:
        """Do a little work. False if there was none."""

    def release(self, episode: int) -> None:
        """The episode is over."""

    def sleep(self) -> None:
        """Give the device's memory back to the trainer."""

    def close(self) -> None: ...


@dataclass
class _Cache:
    """The keys and values of one episode, kept from turn to turn."""

    tokens: list[int] = field(default_factory=list)  # those that have been computed
    layers: dict[int, Tensor] = field(default_factory=dict)  # (keys and values, 1, heads, capacity, head width)
    native: Any = None  # the model's own cache instead, if its layers are not plain attention


@dataclass
class _Request:
    cache: _Cache
    tokens: list[int]  # the prompt, then the reply so far
    temperature: float
    generator: torch.Generator
    logprobs: list[float] = field(default_factory=list)
    future: Future[Reply] = field(default_factory=Future)


class TransformersSampler:
    """All open requests run as one flat stream of tokens, without padding, and each attends to its own cache."""

    def __init__(self, cfg: Settings, vocabulary: int, stop_ids: list[int]) -> None:
        self._cfg, self._vocabulary, self._stop_ids = cfg, vocabulary, stop_ids
        self._model = models.load_model(cfg.student)
        for buffer in self._model.buffers():
            buffer.data = buffer.data.to(ranks.DEVICE)
        self._flat = cfg.packing != "rows" and attention.is_plain(self._model)
        if self._flat:
            attention.flatten(self._model)
        self._caches: dict[int, _Cache] = {}
        self._requests: list[_Request] = []

    def wake(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._caches.clear()
        for name, weight in weights:
            self._model.get_parameter(name).data = weight  # no copy: one fp32 process shares the trainer's memory

    def submit(self, episode: int, prompt: list[int], temperature: float, seed: int) -> Future[Reply]:
        cache = self._caches.setdefault(episode, _Cache())
        kept = shared_length(cache.tokens, prompt[:-1])  # the last token runs again, for its logits
        if kept < len(cache.tokens) and not self._flat:
            kept, cache.native = 0, None  # a recurrent state cannot be wound back
        del cache.tokens[kept:]
        request = _Request(cache, list(prompt), temperature, torch.Generator(ranks.DEVICE).manual_seed(seed))
        self._requests.append(request)
        return request.future

    @torch.no_grad()
    def step(self) -> bool:
        if not self._requests:
            return False
        requests = self._admit() if self._flat else self._requests
        logits = self._forward_flat(requests) if self._flat else torch.stack([self._forward_one(r) for r in requests])
        for request, row in zip(requests, logits[:, : self._vocabulary].float(), strict=True):
            request.cache.tokens += request.tokens[len(request.cache.tokens) :]
            token, logprob = _draw(row, request.temperature, request.generator)
            request.tokens.append(token)
            request.logprobs.append(logprob)
            if token in self._stop_ids or len(request.logprobs) == self._cfg.max_new_tokens:
                request.future.set_result((request.tokens[-len(request.logprobs) :], request.logprobs))
        self._requests = [request for request in self._requests if not request.future.done()]
        return True

    def release(self, episode: int) -> None:
        self._caches.pop(episode, None)

    def sleep(self) -> None:
        for weight in self._model.parameters():
            weight.data = weight.data.new_empty(0)

    def close(self) -> None:
        pass

    def _admit(self) -> list[_Request]:
        """The requests of this step. Of equal first prompts one is computed, and the others copy it a step later."""
        admitted: list[_Request] = []
        budget = self._cfg.micro_batch_tokens
        for request in self._requests:
            cache, prefix = request.cache, request.tokens[:-1]
            if not cache.tokens:
                twins = (other for other in self._caches.values() if other.tokens[: len(prefix)] == prefix)
                if twin := next(twins, None):
                    cache.tokens = prefix
                    cache.layers = {i: states[..., : len(prefix), :].clone() for i, states in twin.layers.items()}
                elif any(other.tokens == request.tokens for other in admitted):
                    continue
            new = len(request.tokens) - len(cache.tokens)
            if new <= budget or not admitted:
                admitted.append(request)
                budget -= new
        return admitted

    def _forward_flat(self, requests: list[_Request]) -> Tensor:
        spans = [range(len(request.cache.tokens), len(request.tokens)) for request in requests]
        lengths = [len(span) for span in spans]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            outputs = []
            news = torch.stack([key, value]).split(lengths, 3)
            for request, span, queries, new in zip(requests, spans, query.split(lengths, 2), news, strict=True):
                states = request.cache.layers.get(layer, new[..., :0, :])
                if states.shape[3] < span.stop:  # grow by half, so that copying costs a constant per token
                    states = request.cache.layers[layer] = F.pad(
                        states, (0, 0, 0, span.stop * 3 // 2 - states.shape[3])
                    )
                states[..., span.start : span.stop, :] = new
                keys, values = states[..., : span.stop, :]
                outputs.append(attention.causal(queries, keys, values, scale))
            return torch.cat(outputs, 2)

        tokens = [request.tokens[i] for request, span in zip(requests, spans, strict=True) for i in span]
        return self._model(
            input_ids=torch.tensor([tokens], device=ranks.DEVICE),
            position_ids=torch.tensor([[i for span in spans for i in span]], device=ranks.DEVICE),
            logits_to_keep=torch.tensor(lengths, device=ranks.DEVICE).cumsum(0) - 1,
            use_cache=False,
            attend=attend,
        ).logits[0]  # (requests, vocabulary)

    def _forward_one(self, request: _Request) -> Tensor:
        """Right for any architecture, and slow: one request at a time, with the model's own cache."""
        cache = request.cache
        tokens = torch.tensor([request.tokens[len(cache.tokens) :]], device=ranks.DEVICE)
        output = self._model(input_ids=tokens, past_key_values=cache.native, use_cache=True, logits_to_keep=1)
        cache.native = output.past_key_values
        return output.logits[0, -1]


def _draw(logits: Tensor, temperature: float, generator: torch.Generator) -> tuple[int, float]:
    """The Gumbel-max trick: unlike a search of cumulative sums, it hardly feels the rounding that batching changes."""
    logprobs = (logits / (temperature or 1.0)).log_softmax(0)
    noise = -(-torch.rand(len(logits), generator=generator, device=logits.device).log()).log() if temperature else 0.0
    token = int((logprobs + noise).argmax())
    return token, logprobs[token].item()
