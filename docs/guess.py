"""A whole environment. Try it: python -m envs.check docs/guess.py"""

from envs import Env, Step


class Guess(Env):
    instructions = "Find my number, from 1 to 100. Reply with one number and nothing else."
    max_turns = 7

    def splits(self) -> dict[str, list[str]]:
        numbers = [str(number) for number in range(1, 101)]
        return {"train": [n for i, n in enumerate(numbers) if i % 5], "test": numbers[::5]}

    def reset(self, task: str) -> str:
        self.secret, self.low, self.high = int(task), 1, 100
        return "Guess."

    def step(self, action: str) -> Step:
        if not action.isdecimal() or len(action) > 3:
            return Step("That is not a number from 1 to 100.", valid=False)
        if int(action) < self.secret:
            self.low = int(action) + 1
            return Step("Higher.")
        if int(action) > self.secret:
            self.high = int(action) - 1
            return Step("Lower.")
        return Step("Right!", done=True, success=True)

    def expert(self) -> str:  # optional
        return str((self.low + self.high) // 2)
