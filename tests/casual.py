"""An environment as people write it: numpy everywhere, integer ids, a real-valued reward, and a flaw on request."""

import sys

import numpy as np

from envs import Env, Step

FLAWS = {
    "none": lambda: Step(None),
    "bytes": lambda: Step(b"x"),
    "tuple": lambda: ("x", 0.0, False, False, {}),
    "exit": lambda: sys.exit(0),
    "nan": lambda: Step("x", reward=float("nan")),
    "fraction": lambda: Step("x", success=0.33),
}


class Casual(Env):
    max_turns = 2

    def __init__(self, flaw="", winnable=False):
        self.flaw, self.winnable = flaw, winnable

    def splits(self):
        return {"train": np.arange(4), "test": range(4, 6)}

    def reset(self, task):
        self.number = task + 0  # it must be the integer again
        return None if self.flaw == "reset" and task == 1 else f"Task {task} \ud800"

    def step(self, action):
        if self.flaw in FLAWS and self.number == 1:
            return FLAWS[self.flaw]()
        total = sum(action.encode(errors="replace"))
        success = np.bool_(self.winnable and total % 3 == 1)
        return Step(
            np.str_("On \udc00"), np.False_, success, np.True_, np.False_, np.float32(0), np.float32(total % 5 / 4)
        )

    def parse(self, reply):
        return reply.split()[99] if self.flaw == "parse" and "x" in reply else reply

    def expert(self):
        return "a"

    def skills(self, task):
        return f"Think of {task + 1}."
