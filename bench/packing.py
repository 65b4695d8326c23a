"""`python -m bench.packing`: how much of a pass is lost to waiting for other ranks and to repeated prefixes.

FSDP runs the ranks' micro-batches in lock step, so each takes as long as the largest. The loss is
1 - distinct tokens / lock-step tokens, over one update of gats.py. It counts tokens, and runs no model.
The observations are ALFWorld's own, after random admissible commands. The thoughts are random words.
"""

import random
from statistics import fmean
from typing import Literal

from jsonargparse import auto_cli

import gats
from common import balancing, models
from common.chat import Chat, first_message
from common.episodes import Episode, Turn, turns_of
from common.packing import rows_of, split_minibatches
from envs import Env, make

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CFG = gats.Config()
_LAYOUTS = [(ranks, limit) for ranks in (8, 16) for limit in (8192, 16384, 32768)]  # and --micro_batch_tokens
_SUCCESS_RATE = 0.3  # these episodes end early


def _episode(env: Env, chat: Chat, task: str, history: int | Literal["all"], draw: random.Random) -> Episode:
    episode = Episode(task, env.reset(task))
    message = first_message("", env.instructions, episode.opening)
    observation = episode.opening
    words = [word for word in episode.opening.split() if word.isalpha()]
    for _ in range(draw.randint(8, 30) if draw.random() < _SUCCESS_RATE else env.max_turns):
        prompt = chat.prompt(message, episode.turns, history)
        if len(prompt) + _CFG.max_new_tokens > env.context:
            break
        command = draw.choice(observation.rpartition("Admissible commands: ")[2].splitlines()[0].split(", "))
        thought = " ".join(draw.choices(words, k=draw.randint(15, 45)))
        reply = chat.encode_reply(f"<think>{thought}</think><action>{command}</action>")
        observation = env.step(command).observation
        episode.turns.append(Turn(prompt, reply, [], observation=observation))
    return episode


def one_update(history: int | Literal["all"], seed: int) -> list[Episode]:
    env = make("alfworld", {"engine": "python"})
    chat = models.load_chat(_TOKENIZER, _CFG)
    draw = random.Random(seed)
    tasks = draw.sample(env.splits()["train"], _CFG.tasks_per_update)
    return [_episode(env, chat, task, history, draw) for task in tasks for _ in range(_CFG.group_size)]


def _report(name: str, passes: list[list[Turn]], tree: bool = True) -> None:
    """A line of the table. Each of the `passes` is packed by itself, as a minibatch is."""
    trees = [rows_of(turns, tree=True)[1] for turns in passes]
    distinct = sum(rows.size(list(range(len(rows.lengths)))) for rows in trees)
    shapes = trees if tree else [rows_of(turns, tree=False)[1] for turns in passes]
    cells = []
    for ranks, limit in _LAYOUTS:
        lock_step = 0
        for rows in shapes:
            lock_step += ranks * sum(max(map(rows.size, packs)) for packs in balancing.rounds(rows, limit, ranks))
        cells.append(f"{1 - distinct / lock_step:.1%}")
    print(f"| {name} | {' | '.join(cells)} |")


def main(seed: int = 0) -> None:
    episodes = one_update(_CFG.history, seed)
    turns = turns_of(episodes)
    prompt = fmean(len(turn.prompt) for turn in turns)
    reply = fmean(len(turn.reply) for turn in turns)
    print(f"{len(turns)} turns, with {prompt:.0f} tokens in a prompt and {reply:.0f} in a reply.\n")
    print(f"| ranks x tokens | {' | '.join(f'{ranks} x {limit}' for ranks, limit in _LAYOUTS)} |")
    print("|---|" + "--:|" * len(_LAYOUTS))

    minibatches = [turns_of(part) for part in split_minibatches(episodes, _CFG.minibatch_turns)]
    _report("the defaults", minibatches)
    _report("`--packing rows`", minibatches, tree=False)

    episodes = one_update("all", seed)
    for size in (_CFG.minibatch_turns, 2048):
        minibatches = [turns_of(part) for part in split_minibatches(episodes, size)]
        _report(f"`--history all --minibatch_turns {size}`", minibatches)


if __name__ == "__main__":
    auto_cli(main)
