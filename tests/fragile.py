"""Parity in worker processes, each with a child of its own. It breaks at one turn of some tasks."""

import os
import signal
import subprocess
import time
from functools import cache

from parity import Parity


@cache
def simulator():
    return subprocess.Popen(["sleep", "1000"])


class Fragile(Parity):
    def __init__(self, fault=None, tasks=(), turn=1, isolated=True):
        super().__init__()
        self.fault, self.tasks, self.turn, self.isolated = fault, tasks, turn, isolated

    def reset(self, task):
        self.turns = 0
        if self.isolated:
            simulator()
        return super().reset(task)

    def step(self, action):
        self.turns += 1
        if self.task in self.tasks and self.turns == self.turn:
            if self.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(1000 * (self.fault == "hang"))
            raise OSError("The simulator is broken.")
        step = super().step(action)
        return type(step)(f"{step.observation} {self.turns}", step.done, step.success, step.valid)
