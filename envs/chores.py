"""Chores: a small household in plain English, built in, with nothing to install.

    Chore: wash the cup, then put it away.
    > take the cup from the box             It is not there.
    > take the cup from the chest           You have it.
    > wash it in the red machine            That worked.
    > put the cup in the drawer             The chore is done.

Three kinds of fact are never stated, and are fixed by the world's number: where each thing lies, which machine does
each job, and where each thing belongs. So there is something to discover, to tell in a hint and to remember. Only
`mistakes` wrong commands are forgiven, so guessing rarely succeeds. A held-out chore is a new combination of facts that
training chores need too.
"""

import random
import re

from envs import Env, Step, UsageError

THINGS = ("apple", "bowl", "cup", "egg", "fork", "jar", "lemon", "pan", "pear", "plate", "pot", "spoon")
PLACES = ("bag", "barrel", "basket", "box", "bucket", "cellar", "chest", "closet", "crate", "drawer", "pantry", "shed")
MACHINES = ("red machine", "blue machine", "green machine", "white machine")
JOBS = ("wash", "dry", "warm", "cool")
_JOB_LISTS = ((), *((job,) for job in JOBS), ("wash", "dry"), ("wash", "cool"), ("dry", "warm"))
_FAMILIES = ("tidy", "one_job", "two_jobs")  # solved in 2, 3 and 4 commands
_COMMAND = re.compile(r"(\w+) (\w+) (from|in|into) (.+)")  # once the articles are gone


class Chores(Env):
    instructions = (
        "Do a chore, one command at a time, with few mistakes. Commands:\n"
        "take the THING from the PLACE\n"
        f"JOB it in the MACHINE (jobs: {', '.join(JOBS)})\n"
        "put the THING in the PLACE\n"
        f"Places: {', '.join(PLACES)}\n"
        f"Machines: {', '.join(MACHINES)}"
    )

    def __init__(self, world: int = 0, mistakes: int = 1) -> None:
        for name, value in {"world": world, "mistakes": mistakes}.items():
            if type(value) is not int or value < 0:
                raise UsageError(f"'{name}' of chores must be a whole number from 0 up, not {value!r}.")
        self._forgiven, self.max_turns = mistakes, 4 + mistakes
        draw = random.Random(f"chores/{world}")
        self._lies_in, self._belongs_in = {}, {}
        for thing in THINGS:
            self._lies_in[thing], self._belongs_in[thing] = draw.sample(PLACES, 2)
        self._machine_for = dict(zip(JOBS, draw.sample(MACHINES, len(JOBS)), strict=True))

    def splits(self) -> dict[str, list[str]]:
        splits: dict[str, list[str]] = {"train": [], "test": []}
        for j, jobs in enumerate(_JOB_LISTS):
            for t, thing in enumerate(THINGS):
                splits["test" if (j + t) % 4 == 0 else "train"].append(" ".join([*jobs, thing]))
        return splits

    def task_type(self, task: str) -> str:
        return _FAMILIES[task.count(" ")]

    def reset(self, task: str) -> str:
        *jobs, self._thing = task.split()
        self._to_do, self._mistakes = self.solution(task), 0
        if not jobs:
            return f"Chore: put the {self._thing} away."
        return f"Chore: {' and '.join(jobs)} the {self._thing}, then put it away."

    def step(self, action: str) -> Step:
        """A mistake is any command but the one that the chore needs next. It changes nothing in the household."""
        command, needed = self._read(action), self._read(self._to_do[0])
        if command == needed:
            del self._to_do[0]
            if not self._to_do:
                return Step("The chore is done.", done=True, success=True, mistake=False)
            return Step("You have it." if needed and needed[0] == "take" else "That worked.", mistake=False)

        self._mistakes += 1
        if command is None:
            answer = "That is not a command."
        elif needed and command[:2] != needed[:2]:
            answer = "That is not what this chore needs now."
        else:
            answers = {"take": "It is not there.", "put": "It does not belong there."}
            answer = answers.get(command[0], "That machine cannot do it.")
        failed = self._mistakes > self._forgiven
        if failed:
            answer += " That was one mistake too many."
        return Step(answer, done=failed, valid=command is not None, mistake=True)

    def expert(self) -> str:
        """Knows the hidden facts, and goes on from any state."""
        return self._to_do[0]

    def skills(self, task: str) -> str:
        """The hidden facts that this task needs."""
        return " ".join(f"You can {command}." for command in self.solution(task))

    def solution(self, task: str) -> list[str]:
        """The commands that succeed with no mistake."""
        *jobs, thing = task.split()
        return [
            f"take the {thing} from the {self._lies_in[thing]}",
            *(f"{job} it in the {self._machine_for[job]}" for job in jobs),
            f"put the {thing} in the {self._belongs_in[thing]}",
        ]

    def _read(self, action: str) -> tuple[str, str, str] | None:
        """(verb, thing, place or machine). Case, "the" and a full stop do not matter. "It" is the chore's thing."""
        words = [word for word in action.lower().strip().rstrip(".").split() if word != "the"]
        if not (match := _COMMAND.fullmatch(" ".join(words))):
            return None
        verb, thing, preposition, where = match.groups()
        thing = self._thing if thing == "it" else thing
        fits = where in MACHINES if verb in JOBS else verb in ("take", "put") and where in PLACES
        return (
            (verb, thing, where) if fits and thing in THINGS and (verb == "take") == (preposition == "from") else None
        )
