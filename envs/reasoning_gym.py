"""Reasoning Gym (Stojanovski et al., arXiv:2505.24760): about a hundred generators of questions, each with a scorer.

The scorer's partial credit is the reward, and a score of 1 is a success.

Partial credit can trap a small model, since `8 + 6 = 14` earns some where `14` is wanted. The answers of a few
generators, such as arc_agi and tower_of_hanoi, have over 1,024 tokens and need a larger --max_new_tokens.
"""

import random
import re
from typing import Any

from envs import Env, Step, UsageError, _answers, require_packages
from envs._cpu_time import OutOfTime, cpu_limit

# These scorers run an answer as Python. They get only a formula, or a list or board that calls nothing.
_EVALUATING = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion", "countdown", "puzzle24"}
_EVALUATING |= {"simple_integration", "intermediate_integration", "polynomial_multiplication"}
_INERT = re.compile(
    r"(a?(sin|cos|tan)\b|(exp|log|ln|sqrt|pi|[a-zA-Z])\b|[\d\s+*/^().-])*|[A-Z\d\s_,'\"\[\]-]*", re.ASCII
)
_LISTED = {"acre", "gsm_symbolic", "list_functions", "word_ladder"}  # these have only `size` questions
_LONG = {"arc_agi": 32768, "codeio": 8192, "rearc": 8192}  # the context that their questions need
_CPU_SECONDS = 3  # to score an answer
_TRIES = 200  # to draw a question of the right split


class ReasoningGym(Env):
    """`name` is a generator, and `config` its own settings. Another `seed` gives other questions."""

    max_turns = 1
    isolated = True  # the time limit needs a main thread, in a process that computes nothing else

    def __init__(
        self, name: str = "chain_sum", config: dict[str, Any] | None = None, reasoning: bool = True, seed: int = 0
    ) -> None:
        require_packages("reasoning_gym", "reasoning_gym")
        from reasoning_gym import factory

        self._name, self._seed, self._reasoning = str(name).lower(), seed, reasoning
        if self._name not in (names := sorted(set(factory.DATASETS) - {"composite"})):
            raise UsageError(f"--env_args: reasoning_gym has no '{name}'. Give one of {', '.join(names)}.")
        size = {"size": 2000} if self._name in _LISTED else {}
        try:
            self._dataset = factory.create_dataset(self._name, **size | (config or {}) | {"seed": 0})
        except (AssertionError, TypeError, ValueError) as error:
            raise UsageError(f"--env_args: the config does not fit {name}: {error}") from None

    @classmethod
    def needs(cls, env_args: dict[str, Any]) -> tuple[int, bool]:
        """A long question is the first observation, so no window on the history could make room for it."""
        name = str(env_args.get("name")).lower()
        return _LONG.get(name, 0), name in _LONG

    def splits(self) -> dict[str, list[str]]:
        return {"train": [f"train-{n}" for n in range(10_000)], "test": [f"test-{n}" for n in range(500)]}

    def reset(self, task: str) -> str:
        self._entry = self._entry_of(task)
        ask = _answers.ASK_REASONING if self._reasoning else _answers.ASK_BARE
        return f"{self._entry['question'].strip()}\n{ask}"

    def step(self, action: str) -> Step:
        is_safe = self._name not in _EVALUATING or action == self.expert() or bool(_INERT.fullmatch(action))
        valid = is_safe and bool(action.strip())
        reward = self._score(action) if valid else 0.0
        return Step("Right." if reward >= 1 else "Wrong.", True, reward >= 1, valid, reward=reward)

    def parse(self, reply: str) -> str:
        return _answers.final_answer(super().parse(reply))

    def reply(self, action: str) -> str:
        return f"<action>{action}</action>" if self._reasoning else action

    def expert(self) -> str | None:
        return None if self._entry["answer"] is None else str(self._entry["answer"])

    def _entry_of(self, task: str) -> dict[str, Any]:
        """Two seeds may give the same question. So its own text decides its split, and a task draws until that fits."""
        seeds = random.Random(f"{self._seed}/{task}")
        for _ in range(_TRIES):
            index = seeds.getrandbits(31)
            entry = self._dataset[index % len(self._dataset) if self._name in _LISTED else index]
            if (random.Random(entry["question"]).random() < 0.2) == task.startswith("test"):
                return entry
        raise UsageError(f"{self._name} has too few different questions for two splits. Widen its config.")

    def _score(self, answer: str) -> float:
        try:
            with cpu_limit(_CPU_SECONDS):
                return float(self._dataset.score_answer(answer, self._entry))
        except (Exception, OutOfTime):  # some scorers raise on an answer that they cannot read
            return 0.0
