"""TextArena (Guertler et al., arXiv:2504.11442): its games for one player, such as GuessTheNumber-v0 or Sudoku-v0-easy.

A task is a seed. The game's own score at its end is the reward, and a score of 1 is a success.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from envs import Env, Step, UsageError, require_packages


class TextArena(Env):
    """`name` is a game, and `config` its own settings."""

    whole_history = True  # an observation has only what is new

    def __init__(
        self, name: str = "GuessTheNumber-v0", config: dict[str, Any] | None = None, reasoning: bool = True
    ) -> None:
        require_packages("textarena", "textarena")
        from textarena.envs.registration import ENV_REGISTRY

        raw = {game.lower(): game for game in ENV_REGISTRY}.get(f"{name}-raw".lower())  # without wrappers
        if not raw:
            raise UsageError(f"--env_args: textarena has no game '{name}'. Give one such as GuessTheNumber-v0.")
        self._name, self._config = raw, config or {}
        try:
            self.reset("0")
        except Exception as error:  # it is for several players, or lacks a word list or an API key
            raise UsageError(f"{name} cannot be started for one player: {error}") from None
        # A game counts only valid moves, and forgives one invalid move in a row.
        self.max_turns = 2 * (self._game.state.max_turns or 50) + 2
        ask = "Reason briefly in <think> </think> tags, then give one move in <action> </action> tags."
        self.instructions = ask if reasoning else "Reply with one move and nothing else."

    def splits(self) -> dict[str, list[str]]:
        return {"train": [str(seed) for seed in range(500, 10_500)], "test": [str(seed) for seed in range(500)]}

    def reset(self, task: str) -> str:
        import textarena

        self._random_state = random.Random(int(task)).getstate()
        with self._own_randomness():
            self._game = textarena.make(self._name, **self._config)  # some games draw their puzzle here
            self._game.reset(num_players=1, seed=int(task))
        return self._news()

    def step(self, action: str) -> Step:
        with self._own_randomness():
            done, _ = self._game.step(action if "[" in action else f"[{action}]")  # moves are in square brackets
        state = self._game.state
        score = state.rewards[0] if done else 0.0
        reward = 0.0 if isinstance(score, str) else float(score)  # some games give an invalid move's reason here
        text = f"{self._news()}\n{state.game_info[0].get('reason') or ''}".strip()
        valid = not (state.error_count or state.game_info[0]["invalid_move"])
        return Step(text, done, reward >= 1, valid, reward=reward)

    def _news(self) -> str:
        _, messages = self._game.get_observation()
        # Some games log the player's move with their arguments swapped, so that its text is a number.
        return "\n".join(text for _, text, kind in messages if isinstance(text, str) and kind.name != "PLAYER_ACTION")

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """The games draw from Python's global generator, which all episodes of a process would share."""
        outside = random.getstate()
        random.setstate(self._random_state)
        try:
            yield
        finally:
            self._random_state = random.getstate()
            random.setstate(outside)
