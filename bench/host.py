"""`python -m bench.host`: the CPU seconds that one rank of 8 spends on an update's episodes while its GPU waits.

One process stands in for that rank, with no model. It runs the real `ranks.gather`, `Policy.score`, `pack` and
`ovcsd.learn` on random episodes of the papers' size: groups of 8, 50 turns, 512-token replies, a history of 2.

No method has all of these steps. GATS finds no action tokens, but scores once more, for the old policy. Left out are
the transfer between ranks, copies to the GPU, the loss, metrics, sampling and the environment.
"""

import gc
import pickle
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from jsonargparse import auto_cli
from torch import Tensor

import envs
import ovcsd
from common import models, ranks
from common.chat import Chat
from common.episodes import Episode, Turn, flatten
from common.packing import Batch, pack, split_minibatches
from common.policy import Policy
from common.settings import Settings

_RANKS, _GROUP_SIZE, _HISTORY, _REPLY_TOKENS, _VOCABULARY = 8, 8, 2, 512, 150_000
_THOUGHT = " I have not found the mug yet, so I should look in the places where one is usually kept."


class _Teacher(Policy):
    """It packs and gathers as a teacher does, but has no model."""

    def __init__(self) -> None:
        pass

    def batches(self, turns: list[Turn]) -> list[Batch]:
        return pack([Episode("", turns=turns)], Settings.micro_batch_tokens, tree=True)

    def logprobs(self, batch: Batch) -> Tensor:
        return torch.zeros(len(batch.targets))


@contextmanager
def _as_rank_zero(others: Sequence[bytes] = ()) -> Iterator[None]:
    """The other ranks send these pickles, or else the same as this rank."""

    def all_gather_object(values: list[Any], value: Any) -> None:
        own = pickle.dumps(value)
        values[:] = map(pickle.loads, [own, *others] if others else [own] * _RANKS)

    with patch.object(ranks, "SIZE", _RANKS), patch("torch.distributed.all_gather_object", all_gather_object):
        yield


@contextmanager
def _timed(seconds: dict[str, float], step: str) -> Iterator[None]:
    gc.collect()  # so that no step pays for the garbage of the set-up
    started = time.process_time()
    yield
    seconds[step] = time.process_time() - started


def _rollouts(rank: int, tasks: int, turns: int) -> list[Episode]:
    """One rank's share. As in ALFWorld, a first prompt has about 450 tokens and an observation 60."""
    rng = random.Random(rank)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(_VOCABULARY), k=count)

    instructions = random.Random("shared").choices(range(_VOCABULARY), k=200)
    episodes = []
    for _ in range(tasks):
        first_prompt = instructions + tokens(250)
        for _ in range(_GROUP_SIZE):
            replies = [tokens(_REPLY_TOKENS) for _ in range(turns)]
            observations = [tokens(60) for _ in range(turns)]
            episode = Episode("")
            for number, reply in enumerate(replies):
                dropped = max(number - _HISTORY, 0)
                prompt = first_prompt + (observations[dropped - 1] if dropped else [])
                for earlier in range(dropped, number):
                    prompt += replies[earlier] + observations[earlier]
                logprobs = [-rng.random() for _ in reply]
                episode.turns.append(Turn(prompt, reply, logprobs, "word" * len(reply), "word" * 60))
            episodes.append(episode)
    return episodes


def _time_packing(tasks: int, turns: int) -> dict[str, float]:
    own = _rollouts(0, tasks // _RANKS, turns)
    others = [pickle.dumps(_rollouts(rank, tasks // _RANKS, turns)) for rank in range(1, _RANKS)]
    seconds: dict[str, float] = {}
    with _as_rank_zero(others), _timed(seconds, "gather the episodes"):
        episodes = flatten(ranks.gather(own))
    with _as_rank_zero():
        with _timed(seconds, "pack for the teacher, and gather its scores"):
            _Teacher().score(episodes)
        with _timed(seconds, "pack each minibatch"):
            for minibatch in split_minibatches(episodes, Settings.minibatch_turns):
                pack(minibatch, Settings.micro_batch_tokens, tree=True)
    with _timed(seconds, "free the episodes"):
        del episodes
    return seconds


def _time_action_tokens(tasks: int, turns: int, model: str) -> dict[str, float]:
    chat = Chat(models.load_tokenizer(model))
    rng, words = random.Random(0), chat.encode(_THOUGHT)

    def turn() -> Turn:
        start = chat.encode("<think>")
        end = [*chat.encode(f"</think>\n<action>go to cabinet {rng.randint(1, 20)}</action>"), chat.end_of_reply]
        reply = start + rng.choices(words, k=_REPLY_TOKENS - len(start + end)) + end
        return Turn([0], reply, [], chat.decode(reply))

    def group() -> list[Episode]:
        return [Episode("", turns=[turn() for _ in range(turns)]) for _ in range(_GROUP_SIZE)]

    groups = [group() for _ in range(tasks)]
    # A student without minibatches leaves what `learn` does before its first step.
    student: Any = SimpleNamespace(top_k=lambda *_: {}, minibatches=lambda *_, **__: [])
    player: Any = SimpleNamespace(chat=chat, pool=SimpleNamespace(env=envs.make("chores")))
    seconds: dict[str, float] = {}
    with _as_rank_zero(), _timed(seconds, "OVCSD's action tokens and their weights"):
        ovcsd.learn(ovcsd.Config(), student, None, player, groups, {})
    return seconds


def _main(tasks: int = 16, turns: int = 50, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    """Time one rank's work on the host in one update.

    Args:
        tasks: over all ranks; a multiple of 8
        turns: in each episode
        model: whose tokenizer spells the actions
    """
    if tasks < _RANKS or tasks % _RANKS or turns < 1:
        raise SystemExit(f"--tasks must be a positive multiple of {_RANKS}, and --turns at least 1.")
    seconds = _time_packing(tasks, turns) | _time_action_tokens(tasks, turns, model)
    seconds["total"] = sum(seconds.values())
    print("| step | CPU seconds |\n|---|--:|")
    for step, value in seconds.items():
        print(f"| {step} | {value:.2f} |")


if __name__ == "__main__":
    auto_cli(_main)
