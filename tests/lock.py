"""An environment in which rollouts share prefixes and whole groups fail, for a model that writes only a, b and -."""

import re
import zlib

from envs import Env, Step


class Lock(Env):
    instructions = "Turn the dials."

    def splits(self):
        return {"train": [f"train {i}" for i in range(10)], "test": [f"test {i}" for i in range(3)]}

    def reset(self, task):
        self.state = task
        return f"This is {task}."

    def parse(self, reply):
        """The last letter is the action, and the rest stands for reasoning."""
        return "".join(re.findall("[ab]", reply)[-1:])

    def step(self, action):
        self.state += action or "?"
        success = len(self.state) >= len("train 0") + 4 and zlib.crc32(self.state.encode()) % 11 == 0
        return Step(f"Now {self.state[-2:]}.", done=success, success=success)

    def skills(self, task):
        return f"SECRET for {task}"
