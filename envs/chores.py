"""Chores: a small household in plain English, built in, with nothing to install.

A task reads "Chore: warm the apple, then put it away." Three facts are never stated, and are fixed by the world's
number: where each thing lies, which appliance does each job, and where each thing belongs. So there is something to
discover, to tell in a hint and to remember. Held-out tasks pair jobs and things that training only shows apart.
"""

import random

from envs import Env, Step, UsageError

_THINGS = ("apple", "bowl", "bread", "cup", "egg", "fork", "jar", "pan")
_PLACES = ("bench", "box", "chest", "closet", "desk", "drawer", "shelf", "table")
_APPLIANCES = ("red machine", "blue machine", "green machine", "white machine")
_JOBS = {"warm": "warm", "cool": "cold", "wash": "clean", "dry": "dry"}  # and what each leaves a thing as
_ASK = "Reply with one command, such as:\ngo to table"  # last, because a small model follows what it has just read


class Chores(Env):
    instructions = (
        "Do the chore. Commands: go to PLACE, take THING, use MACHINE, put THING.\n"
        f"Places: {', '.join(_PLACES)}, {', '.join(_APPLIANCES)}."
    )
    max_turns = 12

    def __init__(self, world: int = 0) -> None:
        if type(world) is not int:
            raise UsageError(f"The world of chores must be a whole number, not {world!r}.")
        draw = random.Random(f"chores/{world}")
        self._found_at, self._belongs_at = {}, {}
        for thing in _THINGS:
            self._found_at[thing], self._belongs_at[thing] = draw.sample(_PLACES, 2)
        self._appliance_for = dict(zip(_JOBS, draw.sample(_APPLIANCES, len(_JOBS)), strict=True))

    def splits(self) -> dict[str, list[str]]:
        splits: dict[str, list[str]] = {"train": [], "test": []}
        for j, job in enumerate(["fetch", "tidy", *_JOBS]):
            for t, thing in enumerate(_THINGS):
                splits["test" if (j + t) % 4 == 0 else "train"].append(f"{job} {thing}")
        return splits

    def task_type(self, task: str) -> str:
        job = task.split()[0]
        return "treat" if job in _JOBS else job

    def reset(self, task: str) -> str:
        self._job, self._thing = task.split()
        self._lies_at = dict(self._found_at)  # a thing that is held is not in here
        self._place: str | None = None
        self._held: str | None = None
        self._treated = self._job not in _JOBS
        goals = {"fetch": f"pick up the {self._thing}", "tidy": f"put the {self._thing} away"}
        return f"Chore: {goals.get(self._job, f'{self._job} the {self._thing}, then put it away')}.\n{_ASK}"

    def step(self, action: str) -> Step:
        words = [word for word in action.lower().strip().rstrip(".").split() if word not in ("to", "the")]
        verb, noun = "".join(words[:1]), " ".join(words[1:])
        if verb == "go" and noun in _PLACES + _APPLIANCES:
            self._place = noun
            here = [thing for thing in _THINGS if self._lies_at.get(thing) == noun]
            return Step(f"You are at the {noun}. You see: {', '.join(here) or 'nothing'}.")
        if verb == "take" and self._held is None and noun in self._lies_at and self._lies_at[noun] == self._place:
            self._held = noun
            del self._lies_at[noun]
            return self._judged(f"You take the {noun}.", self._job == "fetch" and noun == self._thing)
        if verb == "use" and self._held and noun == self._place and noun in _APPLIANCES:
            job = next(job for job, appliance in self._appliance_for.items() if appliance == noun)
            self._treated |= (job, self._held) == (self._job, self._thing)
            return Step(f"The {self._held} is now {_JOBS[job]}.")
        if verb == "put" and noun == self._held and self._place:
            self._lies_at[noun], self._held = self._place, None
            away = noun == self._thing and self._place == self._belongs_at[noun]
            return self._judged(f"You put the {noun} down.", away and self._treated and self._job != "fetch")
        return Step("Nothing happens.", valid=False)

    def expert(self) -> str:
        """Knows the hidden facts, and goes on from any state."""
        if self._held not in (None, self._thing):
            return f"put {self._held}"
        if self._held is None:
            place, action = self._lies_at[self._thing], f"take {self._thing}"
        elif not self._treated:
            place, action = self._appliance_for[self._job], f"use {self._appliance_for[self._job]}"
        else:
            place, action = self._belongs_at[self._thing], f"put {self._thing}"
        return action if self._place == place else f"go to {place}"

    def skills(self, task: str) -> str:
        job, thing = task.split()
        facts = [f"The {thing} is at the {self._found_at[thing]}."]
        if job in _JOBS:
            facts.append(f"To {job} it, use the {self._appliance_for[job]}.")
        if job != "fetch":
            facts.append(f"It belongs at the {self._belongs_at[thing]}.")
        return " ".join(facts)

    @staticmethod
    def _judged(observation: str, won: bool) -> Step:
        return Step(observation + " The chore is done." * won, done=won, success=won)
