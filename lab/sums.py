"""`--env lab/sums.py`: `59 + 63 =` and nothing else. The last number of the reply is its answer."""

import random
import re

from envs import Env, Step


class Sums(Env):
    """With `tuning`, other sums are held out than those on which results are reported."""

    max_turns = 1

    def __init__(self, tuning: bool = False) -> None:
        self._tuning = tuning

    def splits(self) -> dict[str, list[str]]:
        sums = [f"{a} + {b}" for a in range(10, 100) for b in range(10, 100)]
        random.Random(0).shuffle(sums)
        return {"train": sums[1000:], "test": sums[500:1000] if self._tuning else sums[:500]}

    def reset(self, task: str) -> str:
        self._answer = str(sum(map(int, task.split("+"))))
        return f"{task} ="

    def step(self, action: str) -> Step:
        numbers = re.findall(r"\d+", action)
        return Step("", done=True, success=numbers[-1:] == [self._answer], valid=bool(numbers))

    def expert(self) -> str:
        return self._answer
