"""What a sampler is, and the one built on transformers, for CPUs and for GPUs without vLLM."""

import inspect
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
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
        """The reply depends on the weights, the prompt, the temperature and the seed, and on nothing else.

        `episode` is a small number, which is used again after `release`.
        """

    def step(self) -> bool:
        """Do a little work. False if there was none."""

    def release(self, episode: int) -> None:
        """The episode is over."""

    def sleep(self) -> None:
        """Give the device's memory back to the trainer."""

    def close(self) -> None: ...


@dataclass
class _Cache:
    """What is kept of one episode from turn to turn."""

    slot: int  # where its keys and values are
    tokens: list[int] = field(default_factory=list)  # those that have been computed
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
        self._slots = self._capacity = 0
        self._states: dict[int, Tensor] = {}  # by layer: (keys and values, slots, capacity, heads, head width)
        arguments = inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"  # transformers has renamed it

    def wake(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._caches.clear()
        for name, weight in weights:
            self._model.get_parameter(name).data = weight  # no copy: one fp32 process shares the trainer's memory

    def submit(self, episode: int, prompt: list[int], temperature: float, seed: int) -> Future[Reply]:
        cache = self._caches.setdefault(episode, _Cache(episode))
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
        temperatures, generators = [r.temperature for r in requests], [r.generator for r in requests]
        draws = _draw(logits[:, : self._vocabulary].float(), temperatures, generators)
        for request, token, logprob in zip(requests, *draws, strict=True):
            request.cache.tokens += request.tokens[len(request.cache.tokens) :]
            request.tokens.append(token)
            request.logprobs.append(logprob)
            if token in self._stop_ids or len(request.logprobs) == self._cfg.max_new_tokens:
                request.future.set_result((request.tokens[-len(request.logprobs) :], request.logprobs))
        self._requests = [request for request in self._requests if not request.future.done()]
        return True

    def release(self, episode: int) -> None:
        self._caches.pop(episode, None)

    def sleep(self) -> None:
        self._states, self._slots, self._capacity = {}, 0, 0
        for weight in self._model.parameters():
            weight.data = weight.data.new_empty(0)

    def close(self) -> None:
        pass

    def _admit(self) -> list[_Request]:
        """The requests of this step. Of equal first prompts one is computed, and the others copy it a step later."""
        admitted: list[_Request] = []
        budget = self._cfg.micro_batch_tokens
        self._make_room(max(r.cache.slot for r in self._requests) + 1, max(len(r.tokens) for r in self._requests))
        for request in self._requests:
            cache, prefix = request.cache, request.tokens[:-1]
            if not cache.tokens:
                twins = (other for other in self._caches.values() if other.tokens[: len(prefix)] == prefix)
                if twin := next(twins, None):
                    cache.tokens = prefix
                    for states in self._states.values():
                        states[:, cache.slot, : len(prefix)] = states[:, twin.slot, : len(prefix)]
                elif any(other.tokens == request.tokens for other in admitted):
                    continue
            new = len(request.tokens) - len(cache.tokens)
            if new <= budget or not admitted:
                admitted.append(request)
                budget -= new
        return admitted

    def _make_room(self, slots: int, length: int) -> None:
        """Every slot has room for the longest episode. Growing in large steps keeps copying to a constant a token."""
        if slots <= self._slots and length <= self._capacity:
            return
        if slots > self._slots:
            self._slots = max(slots, min(2 * slots, self._cfg.parallel_episodes))
        if length > self._capacity:
            self._capacity = max(length, min(length * 3 // 2, self._cfg.max_context))
        for layer, old in self._states.items():
            # What is never written is never read, and on a CPU it takes no memory.
            new = self._states[layer] = old.new_empty(2, self._slots, self._capacity, *old.shape[3:])
            for cache in (cache for cache in self._caches.values() if cache.tokens):
                new[:, cache.slot, : len(cache.tokens)] = old[:, cache.slot, : len(cache.tokens)]

    def _forward_flat(self, requests: list[_Request]) -> Tensor:
        spans = [range(len(request.cache.tokens), len(request.tokens)) for request in requests]
        lengths = [len(span) for span in spans]
        starts = [request.cache.slot * self._capacity for request in requests]
        paths = [range(start, start + span.stop) for start, span in zip(starts, spans, strict=True)]
        places = [start + i for start, span in zip(starts, spans, strict=True) for i in span]
        written, attend_to_cache = torch.tensor(places, device=ranks.DEVICE), attention.along_paths(lengths, paths)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            new = torch.cat([key, value]).transpose(1, 2)  # (keys and values, new tokens, heads, head width)
            if layer not in self._states:
                self._states[layer] = new.new_empty(2, self._slots, self._capacity, *new.shape[2:])
            keys, values = self._states[layer].flatten(1, 2).index_copy_(1, written, new).transpose(1, 2).split(1)
            return attend_to_cache(layer, query, keys, values, scale)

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
        output = self._model(input_ids=tokens, use_cache=True, logits_to_keep=1, **{self._cache_name: cache.native})
        cache.native = output[self._cache_name]
        return output.logits[0, -1]


def _draw(
    logits: Tensor, temperatures: list[float], generators: list[torch.Generator]
) -> tuple[list[int], list[float]]:
    """A token for each row of (requests, vocabulary), with its log-probability. Temperature 0 is greedy.

    The Gumbel-max trick: unlike a search of cumulative sums, it hardly feels the rounding that batching changes.
    """
    heat = torch.tensor(temperatures, device=logits.device)[:, None]
    logprobs = (logits / heat.where(heat > 0, 1.0)).log_softmax(1)
    uniform = torch.stack([torch.rand(logits.shape[1], generator=g, device=logits.device) for g in generators])
    tokens = (logprobs - (-uniform.log()).log().where(heat > 0, 0.0)).argmax(1, keepdim=True)
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()
