"""An environment of one turn, whose initial observations (`openings`) are given."""

from envs import Env, Step


class Openings(Env):
    def __init__(self, openings: dict[str, str]) -> None:
        self._openings = openings

    def splits(self) -> dict[str, list[str]]:
        return {"train": list(self._openings)}

    def reset(self, task: str) -> str:
        return self._openings[task]

    def step(self, action: str) -> Step:
        return Step("", done=True)
