"""MiniHack: small NetHack levels, drawn as text. The goal is always the staircase down.

Two traps in the upstream interface: `reset(seed=...)` does not fix the level, and a time-out or a death ends an
episode just as a success does. So the game's own generators are seeded, and only its verdict counts as success.
Small levels repeat, so a layout's own content decides its split, and a task draws layouts until one is of its split.

The splits and the expert are our own. There is no partial credit, and no penalty for a wasted move.
"""

import importlib.util
import random
import re
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

from envs import Step, UsageError, require_packages
from envs._expert import WithThought
from envs._minihack_expert import MOVES, Cell, Expert, around

_TURNS = {  # by the upstream names, without "MiniHack-" and "-v0"
    "Room-5x5": 80,
    "Room-Random-5x5": 80,
    "Room-Dark-5x5": 80,
    "Room-Random-15x15": 80,
    "MazeWalk-9x9": 80,
    "MazeWalk-Mapped-9x9": 80,
    "MazeWalk-15x15": 200,
    "KeyRoom-Fixed-S5": 80,
    "KeyRoom-S5": 80,
    "KeyRoom-Dark-S5": 80,
    "KeyRoom-S15": 200,
    "River-Narrow": 80,
    "River": 200,
}
_DEFAULT_LEVELS = ("Room-Random-5x5", "MazeWalk-9x9", "KeyRoom-S5", "River-Narrow")
_SEEDS = {"train": range(1000), "test": range(1000, 1050)}
_FIXED_LEVEL = "Room-5x5"  # it has one layout, so none can be held out
_HELD_OUT_SHARE = 0.2
_ACTIONS = [*MOVES, "pickup", "apply"]  # in the game's order. Only KeyRoom has the last two
_SHORT = dict(zip(["n", "e", "s", "w", "ne", "se", "sw", "nw"], MOVES, strict=True))
_SIGNS = {
    ".": "floor",
    ">": "staircase down",
    "<": "staircase up",
    "-": "wall",
    "|": "wall",
    "+": "locked door",
    "'": "open door",
    "(": "key",
    "`": "boulder",
    "}": "water",
    "?": "rock",
}
_INSTRUCTIONS = (
    "Play a small level of NetHack, one command a turn. You see a map with north at the top. Signs: @ you, . floor, "
    "> staircase down, < staircase up, - and | wall, + locked door, ' open door, ( key, ` boulder, } water, ? rock or "
    f"not seen yet. Commands: {', '.join(MOVES)}, and where there is a key also pickup and apply."
)
_GOALS = {
    "Room": "Your task is to cross the room to the staircase down.",
    "MazeWalk": "Your task is to explore the maze and step onto the staircase down.",
    "KeyRoom": "Your task is to pick up the key, apply it beside the locked door and step onto the staircase down.",
    "River": "Your task is to bridge the river by pushing boulders into it, and step onto the staircase down.",
}
_ASK_REASONING = "Reason briefly in <think> </think> tags, then give one command in <action> </action> tags."
_ASK_BARE = "Reply with one command, such as:\nnortheast"
_GENERAL_SKILLS = (
    "Compare the row and column of @ with those of your target. A higher row is north, and further right is east.",
    "Move diagonally while both differ. Never walk into a wall or rock, and ignore the staircase up.",
)
_SKILLS = {
    "Room": "Head straight for the >. If it is not in view, walk towards the part of the room that you have not seen.",
    "MazeWalk": "Follow a passage until it ends or the > appears. From a dead end return to the last fork and take a "
    "passage that you have not tried. You can cut corners diagonally.",
    "KeyRoom": "Stand on the ( and `pickup`. Then stand squarely in front of the + and `apply`, which opens it. Enter "
    "and leave a doorway straight, never diagonally.",
    "River": "Walking into a boulder pushes it, also diagonally. Push the one nearest the river east into the water, "
    "where it usually becomes floor. Push the next over that floor into the water beyond. Keep boulders off the edges.",
}


class MiniHack(WithThought):
    """`levels` names the levels to mix, and `reasoning` asks for think and action tags. A task is `LEVEL/SEED`."""

    instructions = _INSTRUCTIONS
    context = 32768
    isolated = True  # a crash in the game's C code would end the trainer
    revision = 1

    def __init__(self, levels: Sequence[str] = _DEFAULT_LEVELS, reasoning: bool = True):
        if not (isinstance(levels, list | tuple) and levels and all(level in list(_TURNS) for level in levels)):
            raise UsageError(f"--env_args: levels must list some of {', '.join(_TURNS)}, not {levels!r}.")
        require_packages("minihack", "minihack", "nle", "pkg_resources")
        packages = [spec.origin for name in ("minihack", "nle") if (spec := importlib.util.find_spec(name))]
        # The upstream script that builds a level would fail unnoticed, and leave a whole game of NetHack in its place.
        if spaced := [path for path in (tempfile.gettempdir(), *packages) if " " in str(path)]:
            raise UsageError(
                f"MiniHack cannot use a path with a space: {spaced[0]}. Move TMPDIR or the virtual environment."
            )
        self._levels, self._reasoning = list(dict.fromkeys(levels)), reasoning
        self.max_turns = max(_TURNS[level] for level in levels)
        self._game: Any = None
        self._level = ""
        self._last = Step("")

    @classmethod
    def needs(cls, env_args: dict[str, Any]) -> tuple[int, bool]:
        """The expert's longest prompts have 40,400 tokens in `River`, and 24,100 in any other level."""
        levels = env_args.get("levels")
        has_river = isinstance(levels, list | tuple) and "River" in levels
        return 49152 if has_river else cls.context, False

    def splits(self) -> dict[str, list[str]]:
        splits: dict[str, list[str]] = {}
        for split, seeds in _SEEDS.items():
            for seed in seeds:
                for level in self._levels:
                    is_seen = split == "test" and level == _FIXED_LEVEL
                    splits.setdefault("seen" if is_seen else split, []).append(f"{level}/{seed}")
        return splits

    def reset(self, task: str) -> str:
        level, seed = _read(task)
        if self._game is None or level != self._level:
            self.close()
            self._game, self._level = _new_game(level), level
        is_test = seed in _SEEDS["test"]
        while level != _FIXED_LEVEL and self._is_held_out(seed) != is_test:
            seed += _SEEDS["test"].stop  # no other task of the splits draws this seed
        self._start(seed)
        return f"{_GOALS[_family(level)]}\n{self._describe()}\n{_ASK_REASONING if self._reasoning else _ASK_BARE}"

    def step(self, action: str) -> Step:
        if self._last.done:  # the game has quit, and would raise
            return self._last
        command = re.sub(r"^(go|move)\s|[\s.`_-]", "", action.strip().lower())
        command, commands = _SHORT.get(command, command), _ACTIONS[: len(self._game.actions)]
        if command not in commands:
            return Step(f"That is not a command. Commands: {', '.join(commands)}.\n{self._describe()}", valid=False)
        before = (self._seen, self._has_key)
        view, _, done, _, info = self._game.step(commands.index(command))
        if done:  # the screen is blank by now
            success = info["end_status"].name == "TASK_SUCCESSFUL"
            self._last = Step(
                "You reach the staircase down." if success else "The game is over.", done=True, success=success
            )
            return self._last
        self._look(view)
        message, valid = _text(view["message"]), (self._seen, self._has_key) != before
        if not valid:
            self._expert.note_failure(self._here, command)
        if command == "apply":  # the game's own message answers a further key press that the upstream wrapper sends
            message = "You unlock the door and open it." if valid else "You need the key, and a locked door beside you."
        return Step(f"{message}\n{self._describe()}".lstrip(), valid=valid)

    def task_type(self, task: str) -> str:
        return _read(task)[0]

    def goal(self, task: str, opening: str) -> str:
        return opening.partition("\n")[0]

    def expert(self) -> str | None:
        return self._expert.advise(self._seen, self._here, self._has_key)

    def skills(self, task: str) -> str:
        return "\n".join(f"- {skill}" for skill in (*_GENERAL_SKILLS, _SKILLS[_family(self.task_type(task))]))

    def close(self) -> None:
        if self._game is not None:
            self._game.close()
            self._game = None
            _FOLDER.release()

    def _start(self, seed: int) -> None:
        self._game.seed(seed, seed, reseed=False)
        self._look(self._game.reset()[0])
        self._expert = Expert()
        self._last = Step("")

    def _is_held_out(self, seed: int) -> bool:
        """It depends only on what a player sees of the layout, so equal layouts are in one split."""
        self._start(seed)
        seen = self._describe()
        # Most dark levels look alike at the start, so there the expert's whole walk tells them apart.
        for _ in range(_TURNS[self._level] if "Dark" in self._level else 0):
            action = None if self._last.done else self.expert()
            if action is None:
                break
            seen += action
            self.step(action)
        return random.Random(seen).random() < _HELD_OUT_SHARE

    def _look(self, view: dict[str, Any]) -> None:
        from nle.nethack import GLYPH_CMAP_OFF

        signs = view["chars"].copy()
        for open_door in (13, 14):  # the game draws them like walls, and tells them apart by colour
            signs[view["glyphs"] == GLYPH_CMAP_OFF + open_door] = ord("'")
        rows, columns = (signs != ord(" ")).nonzero()
        self._seen = {(x, y): chr(signs[y, x]) for x, y in zip(columns.tolist(), rows.tolist(), strict=True)}
        self._here: Cell = (int(view["blstats"][0]), int(view["blstats"][1]))
        self._has_key = b"Master Key" in view["inv_strs"].tobytes()

    def _describe(self) -> str:
        columns, rows = zip(*self._seen, strict=True)
        lines = [
            " ".join(self._seen.get((x, y), "?") for x in range(min(columns), max(columns) + 1))
            for y in range(min(rows), max(rows) + 1)
        ]
        beside: dict[str, list[str]] = {}
        for move, cell in zip(MOVES, around(self._here), strict=True):
            beside.setdefault(_SIGNS.get(self._seen.get(cell, "?"), "something"), []).append(move)
        lines.append("Beside you: " + "; ".join(f"{name} {', '.join(moves)}" for name, moves in beside.items()) + ".")
        return "\n".join([*lines, "You hold the key."] if self._has_key else lines)


class _Folder:
    """Where the games of this process keep their files. A shell removes it when its input closes, which also
    happens if this process is killed."""

    def __init__(self) -> None:
        self._users = 0

    def acquire(self) -> str:
        if not self._users:
            self._path = tempfile.mkdtemp(prefix="minihack-")
            command = ["sh", "-c", 'read -r line; rm -rf -- "$0"', self._path]
            self._cleaner = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        self._users += 1
        return self._path

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._cleaner.communicate()


_FOLDER = _Folder()


def _new_game(level: str) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "pkg_resources is deprecated")
        import gymnasium
        import minihack  # noqa: F401  (it registers the levels)

    with patch.object(tempfile, "tempdir", _FOLDER.acquire()):
        return gymnasium.make(
            f"MiniHack-{level}-v0",
            observation_keys=("chars", "glyphs", "blstats", "message", "inv_strs", "screen_descriptions"),
            fix_moon_phase=True,  # otherwise the player's luck depends on today's date
        ).unwrapped


def _read(task: str) -> tuple[str, int]:
    level, _, seed = task.partition("/")
    if level not in _TURNS or not re.fullmatch("[0-9]{1,9}", seed):
        raise UsageError(f"No MiniHack task '{task}'. A task is a level and a seed, such as MazeWalk-9x9/0.")
    return level, int(seed)


def _family(level: str) -> str:
    return level.partition("-")[0]


def _text(message: Any) -> str:
    return " ".join(message.tobytes().partition(b"\0")[0].decode().split())
