"""What a rollout leaves behind, and the metrics that describe a list of them."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal


@dataclass(eq=False)  # compared by identity, so that a method can keep its own dict[Turn, value]
class Turn:
    prompt: list[int]
    reply: list[int]  # exactly as sampled, with the stop token if there was one
    logprobs: list[float]  # the sampler's, one for each token of the reply
    text: str = ""  # the reply, decoded for the environment and for people
    observation: str = ""  # the environment's answer
    valid: bool = True
    cut_off: bool = False  # the reply reached --max_new_tokens without stopping
    mistake: bool | None = None  # by the environment's rule, if it has one


@dataclass(eq=False)
class Episode:
    task: str
    opening: str = ""  # the initial observation
    turns: list[Turn] = field(default_factory=list)
    success: bool = False
    ending: Literal["done", "turn_limit", "context_limit", "gave_up", "replay_failed", "fault"] = "turn_limit"
    score: float | None = None  # the benchmark's partial credit, if it gives any

    @property
    def is_open(self) -> bool:
        """Nothing but a limit on its turns would stop it."""
        return self.ending == "turn_limit"

    @property
    def last_reply(self) -> str:
        return self.turns[-1].text if self.turns else ""


def flatten(groups: list[list[Episode]]) -> list[Episode]:
    return [episode for group in groups for episode in group]


def without_faults(episodes: list[Episode]) -> list[Episode]:
    """An episode with an environment error (a "fault") is neither a success nor a failure."""
    return [episode for episode in episodes if episode.ending != "fault"]


def turns_of(episodes: list[Episode]) -> list[Turn]:
    return [turn for episode in episodes for turn in episode.turns]


def shared_length(first: list[int], second: list[int]) -> int:
    """The length of the longest common prefix."""
    return bisect_left(range(min(len(first), len(second))), True, key=lambda n: first[: n + 1] != second[: n + 1])


def success_rate(episodes: list[Episode]) -> float:
    return fmean([episode.success for episode in without_faults(episodes)] or [0])


def summarize(episodes: list[Episode]) -> dict[str, Any]:
    turns = turns_of(episodes := without_faults(episodes))
    count = max(len(turns), 1)
    scored = any(episode.score is not None for episode in episodes)
    return {
        "success": success_rate(episodes) if episodes else None,
        **({"score": fmean(episode.score or 0 for episode in episodes)} if scored else {}),
        "env_steps": len(turns),
        "valid_actions": sum(turn.valid for turn in turns) / count,
        "reply_length": sum(len(turn.reply) for turn in turns) / count,
        "cut_off_replies": sum(turn.cut_off for turn in turns) / count,
        "context_overflows": sum(episode.ending == "context_limit" for episode in episodes),
    }


def wilson_interval(rate: float, count: int) -> list[float]:
    """The 95% interval of a success rate."""
    z_squared = 1.96**2
    centre = rate + z_squared / (2 * count)
    radius = math.sqrt(z_squared * (rate * (1 - rate) / count + z_squared / (4 * count**2)))
    return [min(max((centre + sign * radius) / (1 + z_squared / count), 0.0), 1.0) for sign in (-1, 1)]
