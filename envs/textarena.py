"""TextArena (Guertler et al., arXiv:2504.11442): its games for one player, such as GuessTheNumber-v0 or Sudoku-v0-easy.

The game's own score at its end is the reward, and a score of 1 is a success. Two seeds may give the same puzzle, so
a puzzle's own content decides its split, and a task draws puzzles until one is of its split.

An episode that a limit ends early gets 0. Games that download a word list or call an API are untested.
"""

import json
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pprint import pformat
from typing import Any

from envs import Env, Step, UsageError, require_packages
from envs._infrastructure import infrastructure

_DEFAULT_GAME = "Mastermind-v0-hard"  # it has 1,680 codes
_TEST_TASKS = 500  # they are numbered from 0, and the training tasks follow
_TASKS = 10_500
_HELD_OUT_SHARE = 0.2
_FEWEST_PUZZLES = 50
_DRAWS = 500  # to find that many, or one of the right split
# These draw no board after a move, so even their longest games fit a small context.
_WITHOUT_BOARD = ("bandit", "blackjack", "guessthenumber", "mastermind", "secretary", "threecardmonte")
_PUZZLES_FOUND: dict[str, int] = {}  # by game and config, since every parallel episode makes an instance


class TextArena(Env):
    """`name` is a game, and `config` its own settings. `few_puzzles` accepts a game with too few to hold any out."""

    context = 32768
    whole_history = True  # an observation has only what is new
    revision = 1

    def __init__(
        self,
        name: str = _DEFAULT_GAME,
        config: dict[str, Any] | None = None,
        reasoning: bool = True,
        few_puzzles: bool = False,
    ) -> None:
        require_packages("textarena", "textarena")
        from textarena.envs.registration import ENV_REGISTRY

        raw = {game.lower(): game for game in ENV_REGISTRY}.get(f"{name}-raw".lower())  # without wrappers
        if not raw:
            raise UsageError(f"--env_args: textarena has no game '{name}'. Give one such as {_DEFAULT_GAME}.")
        self._name = raw
        self._config = config or {}
        try:
            self._start(0)
        except Exception as error:  # it is for several players, or lacks a word list or an API key
            raise UsageError(f"{name} cannot be started for one player: {error}") from None
        # A game counts only valid moves, and forgives one invalid move in a row.
        self.max_turns = 2 * (self._game.state.max_turns or 50) + 2
        ask = "Reason briefly in <think> </think> tags, then give one move in <action> </action> tags."
        self.instructions = ask if reasoning else "Reply with one move and nothing else."

        puzzles = self._count_puzzles()
        self._holds_out = puzzles >= _FEWEST_PUZZLES
        if not (self._holds_out or few_puzzles):
            raise UsageError(
                f"{name} has too few puzzles to hold some out: {_DRAWS} seeds gave {puzzles}. Choose another game, or "
                "widen its config. With --env_args.few_puzzles true, it is evaluated on its training puzzles."
            )

    @classmethod
    def needs(cls, env_args: dict[str, Any]) -> tuple[int, bool]:
        name = str(env_args.get("name", _DEFAULT_GAME)).lower()
        return 8192 if name.startswith(_WITHOUT_BOARD) else cls.context, True

    @classmethod
    def upgrade_args(cls, env_args: dict[str, Any]) -> dict[str, Any]:
        return {"name": "GuessTheNumber-v0", "few_puzzles": True} | env_args

    def splits(self) -> dict[str, list[str]]:
        tasks = [str(number) for number in range(_TASKS)]
        return {"train": tasks[_TEST_TASKS:], "test" if self._holds_out else "seen": tasks[:_TEST_TASKS]}

    def reset(self, task: str) -> str:
        if not self._holds_out:
            return self._start(int(task))
        for draw in range(_DRAWS):
            seed = int(task) + draw * _TASKS
            is_held_out = random.Random(self._puzzle(seed)).random() < _HELD_OUT_SHARE
            if is_held_out == (int(task) < _TEST_TASKS):
                return self._start(seed)
        raise UsageError(f"{self._name} has too few different puzzles for two splits. Widen its config.")

    def step(self, action: str) -> Step:
        asks_a_model = hasattr(self._game, "gamemaster")
        with self._own_randomness(), infrastructure("The game's host") if asks_a_model else nullcontext():
            done, _ = self._game.step(action if "[" in action else f"[{action}]")  # moves are in square brackets
        state = self._game.state
        score = state.rewards[0] if done else 0.0
        reward = 0.0 if isinstance(score, str) else float(score)  # some games give an invalid move's reason here
        text = f"{self._news()}\n{state.game_info[0].get('reason') or ''}".strip()
        valid = not (state.error_count or state.game_info[0]["invalid_move"])
        return Step(text, done, reward >= 1, valid, reward=reward)

    def _start(self, seed: int) -> str:
        import textarena

        self._random_state = random.Random(seed).getstate()
        with self._own_randomness():
            self._game = textarena.make(self._name, **self._config)  # some games draw their puzzle here
            self._game.reset(num_players=1, seed=seed)
        return self._news()

    def _puzzle(self, seed: int) -> str:
        """A text that is equal for equal puzzles: what the game shows at the start, and what it hides."""
        shown = self._start(seed)
        if self._name.startswith("LogicPuzzle"):  # it shuffles the clues and rows of a few fixed puzzles
            return pformat(self._game.game_board_solution, width=1)
        if self._name.startswith("Minesweeper"):  # it lays its mines at the first move
            self.step("[0 0]")
            return pformat(self._game.grid)
        hidden = pformat(self._game.state.game_state, width=1)  # so narrow, it sorts sets as well as dicts
        return shown + re.sub(" at 0x[0-9a-f]+", "", hidden)

    def _count_puzzles(self) -> int:
        """How many different ones there are, up to as many as two splits need."""
        game = json.dumps([self._name, self._config], default=str)
        if game not in _PUZZLES_FOUND:
            puzzles = set()
            for seed in range(_DRAWS):
                puzzles.add(self._puzzle(seed))
                if len(puzzles) == _FEWEST_PUZZLES:
                    break
            _PUZZLES_FOUND[game] = len(puzzles)
        return _PUZZLES_FOUND[game]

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
            with redirect_stdout(None):  # some games print their authors' debugging lines
                yield
        finally:
            self._random_state = random.getstate()
            random.setstate(outside)
