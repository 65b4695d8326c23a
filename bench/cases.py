"""The work that both sides of `make bench` do, and how a side reports to it. TRL's environment imports this too."""

import json
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
ENV_ARGS = {"reasoning": False, "admissible": False}
LR = 1e-6


@dataclass(frozen=True)
class Case:
    tasks: int
    turns: int
    history: int | Literal["all"] = "all"
    distill: bool = False
    group_size: int = 8
    new_tokens: int = 16
    may_stop: bool = True  # false: every reply has `new_tokens`, so that both sides do equal work


CASES = {
    "single_turn": Case(tasks=1, turns=1),
    "multi_turn": Case(tasks=1, turns=8),
    "multi_turn_history_2": Case(tasks=1, turns=8, history=2),
    "distill": Case(tasks=1, turns=1, distill=True),
    "long_replies": Case(tasks=1, turns=1, new_tokens=256, may_stop=False),
    "distill_one_sample": Case(tasks=8, turns=1, distill=True, group_size=1),
}


@dataclass
class Job:
    """What a side is given, as JSON on its first line of input."""

    case: str
    precision: Literal["bf16", "fp32"]
    tasks: list[list[str]]  # for each update, those that warm up first
    openings: dict[str, str]  # each task's first message; the cases of one turn need no more of ALFWorld
    settings: dict[str, Any]  # the side's own


def reward(member: int) -> int:
    """The untrained model never succeeds, and a trainer may skip a group of equal rewards. So every other gets 1."""
    return member % 2


class Clock:
    """Times one update after another, and pauses while the other side has its turn."""

    def __init__(self) -> None:
        self.stages: dict[str, float] = defaultdict(float)

    def watch(self, owner: Any, name: str, stage: str, only: Callable[..., bool] = lambda *_: True) -> None:
        """Count the time spent in a method towards a stage, in those calls whose arguments pass `only`."""
        method: Callable[..., Any] = getattr(owner, name)

        def timed(*arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            result = method(*arguments, **options)
            if only(*arguments):
                self.stages[stage] += time.perf_counter() - started
            return result

        setattr(owner, name, timed)

    def start(self) -> None:
        self.stages.clear()
        self._started = time.perf_counter()

    def stop(self, work: Callable[[], dict[str, Any]]) -> None:
        seconds = time.perf_counter() - self._started
        stages = {**self.stages, "training": seconds - sum(self.stages.values())}
        print("\n" + json.dumps({"seconds": seconds, "stages": stages, "peak": peak_bytes(), **work()}), flush=True)
        if not sys.stdin.readline():  # the driver needs no more
            sys.exit()


def peak_bytes() -> int:
    """The most memory that this process has had resident."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
