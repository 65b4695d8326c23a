"""An environment that a model with random weights solves about half the time, after a varying number of turns."""

import zlib

from envs import Env, Step


class Parity(Env):
    instructions = "Say anything at all, as long as it is not nothing."
    max_turns = 3

    def __init__(self, padding=0, winnable=True):
        self.padding, self.winnable = padding, winnable

    def splits(self):
        return {"train": [f"train {i}" for i in range(10)], "test": [f"test {i}" for i in range(7)]}

    def task_type(self, task):
        return "odd" if int(task[-1]) % 2 else "even"

    def reset(self, task):
        self.task = task
        return f"This is {task}."

    def step(self, action):
        number = zlib.crc32((self.task + action).encode()) % 8
        success = self.winnable and bool(action) and (number < 2 or action == "win")
        failed = self.winnable and number == 2
        return Step(
            f"That makes {number}." + "x" * self.padding, done=success or failed, success=success, valid=number != 3
        )

    def expert(self):
        return "win"

    def skills(self, task):
        return f"SECRET for {task}"
