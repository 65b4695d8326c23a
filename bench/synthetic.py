"""Random models and episodes of a given shape, and how to measure work on them. Nothing is downloaded."""

import random
import time
import weakref
from collections.abc import Callable
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from common import attention, ranks
from common.episodes import Episode, Turn, shared_length, turns_of
from common.policy import Student

_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "small": (256, 1024, 4, 4, 2),
    "1.5B": (1536, 8960, 28, 12, 2),
    "7B": (3584, 18944, 28, 28, 4),
    "14B": (5120, 13824, 48, 40, 8),
}


def qwen_config(size: str, vocabulary: int | None = None) -> Any:
    """Qwen2.5's architecture, in one of `SHAPES`."""
    tied = size in ("small", "1.5B")
    shape = dict(zip(_NAMES, SHAPES[size], strict=True))
    vocabulary = vocabulary or (151936 if tied else 152064)
    return AutoConfig.for_model("qwen2", **shape, vocab_size=vocabulary, tie_word_embeddings=tied)


def save_model(folder: str, config: Any) -> None:
    """Random weights, and a tokenizer that does nothing but have the right size."""
    torch.manual_seed(0)
    with ranks.DEVICE:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(WordLevel({str(i): i for i in range(config.vocab_size)}, unk_token="0"))
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages }}").save_pretrained(folder)


def episodes(tasks: int, group_size: int, turns: int, history: int | None = None, *, seed: int = 0) -> list[Episode]:
    """Like ALFWorld's: about 450 tokens at first, 50 in a reply and 60 in an observation. `None` keeps all turns."""
    rng, made = random.Random(seed), []

    def tokens(mean: int) -> list[int]:
        return rng.choices(range(1000), k=rng.randint(mean // 2, mean * 3 // 2))

    instructions = tokens(200)
    for first_prompt in [instructions + tokens(250) for _ in range(tasks)]:
        for _ in range(group_size):
            made.append(episode := Episode(""))
            past: list[tuple[list[int], list[int]]] = []  # replies and observations
            for turn in range(turns):
                dropped = 0 if history is None else max(turn - history, 0)
                prompt = first_prompt + (past[dropped - 1][1] if dropped else [])
                prompt += [token for reply, observation in past[dropped:] for token in reply + observation]
                past.append((tokens(50), tokens(60)))
                episode.turns.append(Turn(prompt, past[-1][0], []))
    return made


def distinct_spans(played: list[Episode]) -> list[range]:
    """The depths of all tokens that must be computed, if each prefix of the episodes `played` is computed once."""
    sequences = sorted(turn.prompt + turn.reply[:-1] for turn in turns_of(played))
    return [range(shared_length(before, tokens), len(tokens)) for before, tokens in pairwise([[], *sequences])]


def attended_pairs(played: list[Episode]) -> int:
    """Each distinct token attends to itself and to all before it."""
    return sum(sum(span) + len(span) for span in distinct_spans(played))


def training_flops(config: Any, played: list[Episode], lora: bool = False) -> float:
    """What a forward and a backward pass need. Work done twice, as for checkpointing, does not count."""
    width, layers, spans = config.hidden_size, config.num_hidden_layers, distinct_spans(played)
    key_width = width * config.num_key_value_heads // config.num_attention_heads
    body = layers * width * (2 * width + 2 * key_width + 3 * config.intermediate_size) * sum(map(len, spans))
    head = width * config.vocab_size * sum(len(turn.reply) for turn in turns_of(played))
    attending = layers * 2 * width * attended_pairs(played)
    return 2 * ((2 if lora else 3) * (body + head) + 3 * attending)  # frozen weights need no gradient


def training_pass(student: Student, played: list[Episode]) -> None:
    """Packing, forward and backward, as in every method, for the mean -log p of the reply tokens."""
    student.optimizer.zero_grad()
    for minibatch in student.minibatches(played):
        for batch in minibatch:
            student.backward(batch.token_mean(-student.logprobs(batch)))


def measure(work: Callable[[], Any], *, warm_up: Callable[[], Any] | None = None) -> tuple[float, int]:
    """Seconds of `work`, and the most bytes of tensors that its warm-up held beyond those at the start.

    By default `work` warms itself up, which hides any cost of meeting a tensor shape for the first time.
    """
    warm_up = warm_up or work
    if ranks.DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        warm_up()
        peak = torch.cuda.max_memory_allocated() - before
        torch.cuda.synchronize()
    else:
        outside = _disable_current_modes()(attention.causal_lower_right)  # no dispatch mode can make its subclass
        with patch.object(attention, "causal_lower_right", outside), _TensorBytes() as tensors:
            warm_up()
        peak = tensors.peak
    started = time.perf_counter()
    work()
    if ranks.DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started, peak


class _TensorBytes(TorchDispatchMode):
    """The CPU's allocator keeps no statistics, so follow each storage that an operation makes until it is freed."""

    held = peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in _storages(result) - _storages([args, kwargs]):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, count: int) -> None:
        self.held += count
        self.peak = max(self.peak, self.held)


def _storages(values: Any) -> set[torch.UntypedStorage]:
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return {tensor.untyped_storage() for tensor in tensors if not tensor.is_mkldnn}  # blocked weights show no storage
