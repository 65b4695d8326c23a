"""ALFWorld: household tasks in text, run on the upstream engine, grammar and expert.

Upstream's `PddlEnv` translates a game four times before the first move, and runs a parser for every admissible command
of every step. `_Game` drives the same parts without the repeats, and the tests check that the transcripts are equal.
The upstream packages are imported where they are used, so that a process that runs no episode never loads them.
`--env_args.engine python` runs the same games on alfworld_rules.py instead, and needs them only for the expert.

Only admissible commands are valid. The instructions and skills are our own, and the expert sometimes fails.
"""

import json
import os
import pickle
import random
import re
import sys
import weakref
import zlib
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from envs import NotInstalledError, Step, UsageError, alfworld_rules, require_packages
from envs._expert import WithThought

_TASK_TYPES = {
    "pick_and_place_simple": "pick",
    "look_at_obj_in_light": "look",
    "pick_clean_then_place_in_recep": "clean",
    "pick_heat_then_place_in_recep": "heat",
    "pick_cool_then_place_in_recep": "cool",
    "pick_two_obj_and_place": "pick_two",
}
_INSTRUCTIONS = (
    "Complete a household task, one command a turn. Commands: `go to Y`, `open Y`, `close Y`, `take X from Y`, "
    "`move X to Y`, `clean X with Y`, `heat X with Y`, `cool X with Y`, `use X`, `examine X`, `inventory`, `look`. "
    "X is an object and Y a place, each with its number."
)
# These end the first observation: a small model follows only what it has just read.
_ASK_REASONING = (  # without an example, SmolLM2-1.7B often leaves its thought open
    "Reason briefly, then give one command, as in this example:\n"
    "<think>A mug is often on a shelf.</think><action>go to shelf 2</action>"
)
_ASK_BARE = "Reply with one command, such as:\ngo to shelf 2"
_GENERAL_SKILLS = (
    "Search the likeliest places for the object first, and do not return to a place that you have searched.",
    "You must `go to Y` before acting there. If it is closed, `open Y`.",
    "You can hold one object. Take only the kind that the task names: a cup is not a mug.",
    "If nothing happens, do not repeat the command. Check where you are and what you hold.",
)
_SKILLS = {
    "pick": "Find the object, `take X from Y`, go to the destination and `move X to Y`.",
    "look": "Take the object first. Then find the desklamp and `use desklamp 1` while you still hold the object.",
    "clean": "Take the object, `go to sinkbasin 1` and `clean X with sinkbasin 1`. Then deliver it with `move X to Y`.",
    "heat": "Take the object, `go to microwave 1` and `heat X with microwave 1`; there is no need to open it or put "
    "the object in. Then deliver it with `move X to Y`.",
    "cool": "Take the object, `go to fridge 1` and `cool X with fridge 1`; there is no need to open it or put the "
    "object in. Then deliver it with `move X to Y`.",
    "pick_two": "Deliver one object with `move X to Y`, then fetch another of its kind to the very same place. "
    "Remember where you saw the second, and leave the first where you put it.",
}
# A game's state lives in a 34 MB C++ library, so each live instance needs its own copy. Unloading one makes the
# process crash at exit, so the copies of closed instances wait here to be used again.
_SPARE_LIBRARIES: list[Any] = []
_KEPT_FACTS = 10_000  # TextWorld would keep every fact that it has ever met: 1.5 MB for each new game


class Alfworld(WithThought):
    """`reasoning` asks for think and action tags, `admissible` lists the possible commands after each observation,
    `train_splits` names the data folders to train on, and `engine` is upstream or python."""

    instructions = _INSTRUCTIONS
    max_turns = 50
    context = 32768
    isolated = True  # the engine is slow and not thread-safe

    def __init__(
        self,
        reasoning: bool = True,
        admissible: bool = True,
        train_splits: Sequence[str] = ("train",),
        *,
        engine: str = "upstream",
    ):
        is_list = isinstance(train_splits, list | tuple)
        if not (is_list and train_splits and all(folder in ("train", "valid_train") for folder in train_splits)):
            raise UsageError(f"--env_args: train_splits must list train, valid_train or both, not {train_splits!r}.")
        self._engine = str(engine).lower()
        if self._engine == "python":
            self.isolated = False
        elif self._engine == "upstream":
            require_packages("alfworld", "alfworld", "textworld", "fast_downward")
        else:
            raise UsageError(f"--env_args: engine must be upstream or python, not {engine!r}.")
        self._root = data_root()
        self._folders = {"train": sorted(set(train_splits)), "seen": ["valid_seen"], "unseen": ["valid_unseen"]}
        for folder in (*train_splits, "valid_seen", "valid_unseen"):
            _check_folder(self._root / folder)
        self._reasoning, self._admissible = reasoning, admissible
        self._library: Any = None

    @classmethod
    def needs(cls, env_args: dict[str, Any]) -> tuple[int, bool]:
        """The expert's longest prompts have 22,200 tokens with the lists of commands, and 3,400 without."""
        return cls.context if env_args.get("admissible", True) else 8192, False

    def splits(self) -> dict[str, list[str]]:
        return {
            split: [task for folder in folders for task in _tasks(self._root, folder)]
            for split, folders in self._folders.items()
        }

    def reset(self, task: str) -> str:
        path = self._root / task / "game.tw-pddl"
        if not path.is_file():
            raise UsageError(f"No ALFWorld task '{task}' in {self._root}.")
        self._path = path
        self._game = alfworld_rules.Game(alfworld_rules.read(path)) if self._engine == "python" else self._start(path)
        self._expert: _Expert | None = None
        return f"{self._observation()}\n{_ASK_REASONING if self._reasoning else _ASK_BARE}"

    def step(self, action: str) -> Step:
        valid = self._game.act(" ".join(action.lower().split()))
        return Step(self._observation(), done=self._game.solved, success=self._game.solved, valid=valid)

    def task_type(self, task: str) -> str:
        return _TASK_TYPES[Path(task).parent.name.partition("-")[0]]

    def goal(self, task: str, opening: str) -> str:
        return next((line for line in opening.splitlines() if line.startswith("Your task is to")), opening)

    def expert(self) -> str | None:
        self._expert = self._expert or _Expert(self._game, self._path)
        return self._expert.advise()

    def skills(self, task: str) -> str:
        return "\n".join(f"- {skill}" for skill in (*_GENERAL_SKILLS, _SKILLS[self.task_type(task)]))

    def close(self) -> None:
        if self._library is not None:
            self._library = None
            self._release()
            vars(self).pop("_game", None)  # a late step must not reach the library's next owner

    def _start(self, path: Path) -> "_Game":
        if self._library is None:
            self._library = _SPARE_LIBRARIES.pop() if _SPARE_LIBRARIES else _load_library()
            self._release = weakref.finalize(self, _SPARE_LIBRARIES.append, self._library)
        return _Game(path, self._library)

    def _observation(self) -> str:
        listing = f"\nAdmissible commands: {', '.join(sorted(self._game.actions))}" if self._admissible else ""
        return self._game.feedback + listing


class _Game:
    """One episode on the upstream engine."""

    def __init__(self, path: Path, library: Any):
        from alfworld.agents.utils.misc import Demangler
        from mementos.core import _memento_cache as facts
        from textworld.envs.pddl.logic import PddlState
        from textworld.generator.game import EntityInfo

        if len(facts) > _KEPT_FACTS:
            facts.clear()  # they are compared by value, so running games do not notice
        data = _read_game(path)
        # The grammars of two games differ only in the goal sentence. Without it, one parse serves them all.
        before, goal, after = re.split(r'("Your task is to: .*")', data["grammar"])
        self._logic = _logic(data["pddl_domain"], f'{before}"GOAL"{after}')
        translation = pickle.loads(zlib.decompress(_translate(data["pddl_domain"], data["pddl_problem"])))
        with patch("fast_downward.pddl2sas", lambda *args, **kwargs: translation):
            self.state = PddlState(library, data["pddl_problem"], self._logic)
        self.entities = {thing.name: EntityInfo(thing.name, thing.type) for thing in self.state.variables}
        demangler = Demangler(game_infos=self.entities)  # turns ids into names such as "shelf 2"
        for entity in self.entities.values():
            entity.name, entity.indefinite = demangler.demangle_alfred_name(entity.id), "a"
        self.turn, self.last_command = 0, ""
        self.initial_observation = self.feedback = self._describe("#look.feedback#", {}) + "\n\n" + json.loads(goal)
        self._refresh()

    def act(self, command: str) -> bool:
        """Carry out a command if it is admissible, and say whether it was."""
        self.turn, self.last_command = self.turn + 1, command
        if (action := self.actions.get(command)) is None:
            self.feedback = "Nothing happens."
            return False
        self.state.apply(action)
        self.feedback = self._describe(action.feedback_rule, action.mapping)
        self._refresh()
        return True

    def facts(self) -> list[tuple[str, ...]]:
        """Those that the expert reads, each as its predicate and then its names."""
        read = [
            fact for fact in self.state.facts if fact.name in ("holds", "inreceptacle", "isclean", "ishot", "iscool")
        ]
        return [(fact.name, *(self.entities[name].name for name in fact.names)) for fact in read]

    def _refresh(self) -> None:
        self.solved: bool = self.state.check_goal()
        self.actions: dict[str, Any] = {}
        for action in self.state.all_applicable_actions():
            # Only this template needs the grammar, and it always comes to the name of the place.
            template = "go to {r}" if action.name == "gotolocation" else action.command_template
            self.actions.setdefault(template.format(**self._variables(action.mapping)), action)

    def _variables(self, mapping: dict[Any, Any]) -> dict[str, Any]:
        return {slot.name: self.entities[thing.name] for slot, thing in mapping.items()}

    def _describe(self, rule: str, mapping: dict[Any, Any]) -> str:
        context = {"state": self.state, "facts": [], "entity_infos": self.entities, "mapping": mapping}
        # The grammar deep-copies its context for every word. It never changes an entity, so shallow copies will do.
        with patch("textworld.envs.pddl.textgen.copy_context", _copy_context):
            return self._logic.grammar.derive(rule, context | {"variables": self._variables(mapping)})


class _Expert:
    """The upstream handcoded expert, following one game. It searches the room as a player must."""

    def __init__(self, game: _Game | alfworld_rules.Game, path: Path):
        require_packages("alfworld", "alfworld")  # the Python engine needs it only here
        from alfworld.agents.expert import HandCodedTWAgent

        self._game, self._random = game, random.Random(0)
        self._agent = HandCodedTWAgent(max_steps=200)
        self._agent.reset(str(path))
        self._agent.observe("Welcome. " + game.initial_observation)  # it knows the list of places by this word
        # The upstream wrapper always opens with `look`. That shows nothing new, and SFT on it would forbid the
        # student every useful first command, so here the agent is asked from the start.
        self._advice: dict[int, str | None] = {}  # by turn, since asking the agent changes it

    def advise(self) -> str | None:
        if self._game.turn not in self._advice:
            self._advice[self._game.turn] = self._ask()
        return self._advice[self._game.turn]

    def _ask(self) -> str | None:
        from alfworld.agents.expert import HandCodedAgentFailed, HandCodedAgentTimeout, handcoded_expert

        game = self._game
        # Sorted, since it takes the first match, and the order of a set depends on the hash seed.
        facts = [SimpleNamespace(name=name, names=names) for name, *names in sorted(game.facts())]
        # It would take the places in the initial observation for objects.
        feedback = game.feedback if game.turn else "You see nothing."
        view = {"feedback": feedback, "facts": facts, "admissible_commands": sorted(game.actions)}
        # It still waits for the older word "put" to learn that its hands are free, which it needs for a second object.
        last_command = re.sub("^move ", "put ", game.last_command)
        try:
            with patch.object(handcoded_expert, "random", self._random):
                command = self._agent.act(view, 0, game.solved, last_command)
        except (HandCodedAgentFailed, HandCodedAgentTimeout, IndexError):  # IndexError: nothing is left to try
            return None
        return command if command in game.actions else "look"  # as in the upstream wrapper


def data_root() -> Path:
    """The folder that task ids are relative to."""
    return Path(os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld").expanduser().resolve() / "json_2.1.1"


@cache  # every parallel episode makes an instance
def _check_folder(folder: Path) -> None:
    first_game = next(folder.glob("*/*/game.tw-pddl"), None)
    if first_game is None:
        raise NotInstalledError(
            f"No ALFWorld games in {folder}. Run `alfworld-download`, "
            "or set ALFWORLD_DATA to the folder that holds json_2.1.1."
        )
    _read_game(first_game)  # refuses an old download


@cache
def _tasks(root: Path, folder: str) -> list[str]:
    """The games that the upstream loader keeps: solvable, of the six types, and with nothing to slice."""
    return sorted(
        path.parent.relative_to(root).as_posix()
        for path in (root / folder).glob("*/*/game.tw-pddl")
        if path.parent.parent.name.partition("-")[0] in _TASK_TYPES
        and "Sliced" not in path.parent.parent.name
        and path.with_name("traj_data.json").is_file()
        and _read_game(path).get("solvable")
    )


def _read_game(path: Path) -> dict[str, Any]:
    """A game file has its own grammar, and the instructions, the skills and the expert fit only the present one."""
    game = json.loads(path.read_text())
    if game.get("solvable") and re.search(r'template :: "put \S+ in/on ', game.get("grammar", "")):
        raise UsageError(
            f"The ALFWorld game {path} has the old grammar, with `put X in/on Y` for `move X to Y`. "
            "Run `alfworld-download -f` to replace the games."
        )
    return game


def _copy_context(context: dict[str, Any]) -> dict[str, Any]:
    return context | {"variables": dict(context["variables"]), "mapping": dict(context["mapping"])}


def _load_library() -> Any:
    import fast_downward

    library = fast_downward.load_lib()
    library.load_sas_replan = lambda sas: None  # only the planner reads this second copy of the game
    return library


@lru_cache(maxsize=4)
def _logic(domain: str, grammar: str) -> Any:
    from textworld.envs.pddl.logic import GameLogic

    return GameLogic(domain, grammar)


@lru_cache(maxsize=512)
def _translate(domain: str, problem: str) -> bytes:
    """A game in the engine's format. This is the slow part of a reset, so it is kept, compressed to fit many."""
    import fast_downward

    with patch.object(sys, "argv", sys.argv):  # the translator overwrites it
        return zlib.compress(pickle.dumps(fast_downward.pddl2sas(domain, problem)), level=1)
