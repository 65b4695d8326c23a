"""What a sampler is, and the one built on transformers, for CPUs and for GPUs without vLLM."""

import inspect
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import attention, models, ranks
from common.episodes import shared_length
from common.settings import Settings

Reply = tuple[list[int], list[float]]  # the sampled ids, and their log-probabilities at the sampling temperature

_FEW_TOKENS = 32  # `_linear_on_cpu` pays for at most this many tokens
_WIDE = 256  # and for layers with at least this many inputs
_VERY_WIDE = 2048  # from here on it is as fast for many tokens too
_ON_MKL = ranks.DEVICE.type == "cpu" and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


class Sampler(Protocol):
    """Requests come and go at any time, and each `step` advances all that are open. There is no top-k or top-p."""

    stop_ids: list[int]  # a reply ends with any of these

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

    def serve_others(self) -> None:
        """This rank has no more requests. Keep stepping an engine that it shares, until all its ranks say so."""

    def sleep(self) -> None:
        """Give the device's memory back to the trainer."""

    def close(self) -> None: ...


@dataclass
class _Cache:
    """What is kept of one episode from turn to turn."""

    tokens: list[int] = field(default_factory=list)  # those that have been computed
    slots: list[int] = field(default_factory=list)  # where the KV cache has their keys and values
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
    """All open requests run as one flat stream of tokens, without padding.

    The cache is a prefix tree, so a prefix is computed and stored once, whichever episodes and turns have it.
    """

    def __init__(self, cfg: Settings, vocabulary: int, stop_ids: list[int]) -> None:
        self._cfg = cfg
        self._vocabulary = vocabulary
        self.stop_ids = stop_ids
        self._model = models.map_model(cfg.student)  # `wake` brings the weights
        for buffer in self._model.buffers():
            buffer.data = buffer.data.to(ranks.DEVICE)
        self._wide_layers: list[nn.Linear] = []
        if _ON_MKL and (models.compute_dtype(cfg) == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()):
            self._wide_layers = [m for m in self._model.modules() if type(m) is nn.Linear and m.in_features >= _WIDE]
        self._flat = cfg.packing != "rows" and attention.is_plain(self._model)
        if self._flat:
            attention.use_packed_attention(self._model)
        self._caches: dict[int, _Cache] = {}
        self._requests: list[_Request] = []
        self._tree: dict[tuple[int, int], int] = {}  # (the slot of the token before or -1, a token) -> its slot
        self._free: list[int] = []
        self._capacity = 0
        self._states: dict[int, Tensor] = {}  # by layer: (keys and values, slots, heads, head width)
        # vLLM needs transformers 5.20 or older, which has not yet renamed this argument to `cache`.
        arguments = inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"

    def wake(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.sleep()
        for name, weight in weights:
            self._model.get_parameter(name).data = weight  # no copy: one fp32 process shares the trainer's memory
        for layer in self._wide_layers:
            blocked = torch.ops.mkldnn._reorder_linear_weight(layer.weight.data, 8)  # a usual count of tokens
            layer.forward = partial(_linear_on_cpu, layer, blocked)  # type: ignore[method-assign]
            if self._flat and layer.in_features >= _VERY_WIDE and layer is not self._model.get_output_embeddings():
                layer.weight.data = layer.weight.data.new_empty(0)  # or a large frozen model would be held twice

    def submit(self, episode: int, prompt: list[int], temperature: float, seed: int) -> Future[Reply]:
        cache = self._caches.setdefault(episode, _Cache())
        kept = shared_length(cache.tokens, prompt[:-1])  # the last token runs again, for its logits
        if kept < len(cache.tokens) and not self._flat:
            kept = 0  # a recurrent state cannot be wound back
            cache.native = None
        del cache.tokens[kept:]
        del cache.slots[kept:]
        request = _Request(cache, list(prompt), temperature, torch.Generator(ranks.DEVICE).manual_seed(seed))
        self._requests.append(request)
        return request.future

    @torch.inference_mode()
    def step(self) -> bool:
        if not self._requests:
            return False
        if self._flat:
            requests, logits = self._forward_flat()
        else:
            requests = self._requests
            logits = torch.stack([self._forward_one(request) for request in requests])
        temperatures = [request.temperature for request in requests]
        generators = [request.generator for request in requests]
        tokens, logprobs = _draw(logits[:, : self._vocabulary].float(), temperatures, generators)
        for request, token, logprob in zip(requests, tokens, logprobs, strict=True):
            request.cache.tokens += request.tokens[len(request.cache.tokens) :]
            request.tokens.append(token)
            request.logprobs.append(logprob)
            if token in self.stop_ids or len(request.logprobs) == self._cfg.max_new_tokens:
                request.future.set_result((request.tokens[-len(request.logprobs) :], request.logprobs))
        self._requests = [request for request in self._requests if not request.future.done()]
        return True

    def release(self, episode: int) -> None:
        self._caches.pop(episode, None)

    def serve_others(self) -> None:
        pass

    def sleep(self) -> None:
        self._caches = {}
        self._tree = {}
        self._states = {}
        self._free = []
        self._capacity = 0
        for weight in self._model.parameters():
            weight.data = weight.data.new_empty(0)
        for layer in self._wide_layers:
            vars(layer).pop("forward", None)

    def close(self) -> None:
        pass

    def _forward_flat(self) -> tuple[list[_Request], Tensor]:
        """The requests that fit into this step, and their logits: (requests, vocabulary)."""
        requests: list[_Request] = []
        tokens: list[int] = []
        depths: list[int] = []
        new_lengths = []
        paths = []
        computed: dict[int, int] = {}  # by slot: where its token is in this step's stream
        for request in sorted(self._requests, key=lambda request: request.tokens):  # neighbours share most
            new = self._follow(request)
            if requests and len(tokens) + new > self._cfg.batch_tokens and new > 1:
                continue
            slots = request.cache.slots
            self._make_room(new)
            for token in request.tokens[len(slots) :]:
                slot = self._free.pop()
                self._tree[slots[-1] if slots else -1, token] = slot
                slots.append(slot)
            requests.append(request)
            if slots[-1] not in computed:
                span = range(len(slots) - max(new, 1), len(slots))  # a known last token runs again, for its logits
                computed |= {slots[depth]: len(tokens) + i for i, depth in enumerate(span)}
                tokens += request.tokens[span.start :]
                depths += span
                new_lengths.append(len(span))
                paths.append(slots)
        written = _ids(list(computed))
        attend_to_cache = attention.along_paths(new_lengths, paths)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            new = torch.cat([key, value]).transpose(1, 2)  # (keys and values, new tokens, heads, head width)
            if layer not in self._states:
                self._states[layer] = new.new_zeros(2, self._capacity, *new.shape[2:])
            keys, values = self._states[layer].index_copy_(1, written, new).transpose(1, 2).split(1)
            return attend_to_cache(layer, query, keys, values, scale)

        last = _ids([computed[request.cache.slots[-1]] for request in requests])
        inputs = {"input_ids": _ids(tokens)[None], "position_ids": _ids(depths)[None], "logits_to_keep": last}
        return requests, self._model(**inputs, use_cache=False, attend=attend).logits[0]

    def _follow(self, request: _Request) -> int:
        """Extend the request's slots as far as the tree knows its tokens. Returns how many tokens are left."""
        slots = request.cache.slots
        for token in request.tokens[len(slots) :]:
            slot = self._tree.get((slots[-1] if slots else -1, token))
            if slot is None:
                break
            slots.append(slot)
        return len(request.tokens) - len(slots)

    def _make_room(self, needed: int) -> None:
        """When the cache is full, forget what no episode uses, and grow unless that leaves a third of it free."""
        if needed <= len(self._free):
            return
        used = {slot for cache in self._caches.values() for slot in cache.slots}
        self._tree = {edge: slot for edge, slot in self._tree.items() if slot in used}
        wanted = (len(used) + needed) * 3 // 2
        if wanted > self._capacity:
            for layer, old in self._states.items():
                self._states[layer] = old.new_zeros(2, wanted, *old.shape[2:])
                self._states[layer][:, : self._capacity] = old
            self._capacity = wanted
        self._free = [slot for slot in reversed(range(self._capacity)) if slot not in used]

    def _forward_one(self, request: _Request) -> Tensor:
        """Right for any architecture, and slow: one request at a time, with the model's own cache."""
        cache = request.cache
        tokens = torch.tensor([request.tokens[len(cache.tokens) :]], device=ranks.DEVICE)
        output = self._model(input_ids=tokens, use_cache=True, logits_to_keep=1, **{self._cache_name: cache.native})
        cache.native = output[self._cache_name]
        return output.logits[0, -1]


def _linear_on_cpu(layer: nn.Linear, blocked: Tensor, inputs: Tensor) -> Tensor:
    """MKL rearranges the weight in every call, which few tokens do not repay. oneDNN takes it ready `blocked`."""
    if inputs.numel() > _FEW_TOKENS * layer.in_features and layer.weight.numel():
        return F.linear(inputs, layer.weight, layer.bias)
    return torch.ops.mkldnn._linear_pointwise.default(inputs, blocked, layer.bias, "none", [], "")


def _ids(values: list[int]) -> Tensor:
    return torch.tensor(values, device=ranks.DEVICE)


def _draw(
    logits: Tensor, temperatures: list[float], generators: list[torch.Generator]
) -> tuple[list[int], list[float]]:
    """A token for each row of (requests, vocabulary), with its log-probability. Temperature 0 is greedy.

    The Gumbel-max trick: unlike a search of cumulative sums, it hardly feels the rounding that batching changes.
    """
    temperature = torch.tensor(temperatures, device=logits.device)[:, None]
    logprobs = (logits / temperature.where(temperature > 0, 1.0)).log_softmax(1)
    uniform = torch.stack([torch.rand(logits.shape[1], generator=g, device=logits.device) for g in generators])
    gumbel = uniform.log_().neg_().log_().neg_()  # -log(-log u), in place
    gumbel.masked_fill_(temperature == 0, 0.0)
    tokens = (logprobs + gumbel).argmax(1, keepdim=True)
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()
