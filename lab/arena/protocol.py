"""Reads the arena's protocol, and turns it into commands."""

import json
import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

import yaml

from lab.arena import games

FILE = Path(__file__).with_name("protocol.yaml")


@dataclass
class Start:
    label: str
    student: str
    max_turns: int
    eval_every: int
    types: list[str] | None = None  # of task; all by default


@dataclass
class Arm:
    label: str
    run: str  # follows `python -m`
    own: list[str] = field(default_factory=lambda: ["", ""])  # two values of its own weight, as flags
    family: str | None = None


@dataclass
class Trial:
    flags: str
    own: int


@dataclass
class Protocol:
    budget: int
    seeds: list[int]
    tuning_seed: int
    teacher: str
    every_run: str
    scoring: str
    starts: dict[str, Start]
    trials: list[Trial]
    arms: dict[str, Arm]
    claims: list[list[str]]

    def tuned_flags(self, arm: str, trial: int) -> str:
        return f"{self.trials[trial].flags} {self.arms[arm].own[self.trials[trial].own]}".strip()

    def command(self, run: str, start_name: str, test: str, **values: object) -> str:
        """`run` with the shared flags, which its own override. `test` is tuning or held_out. `values` fill $NAME."""
        start = self.starts[start_name]
        env_args = json.dumps({"test": test, "types": start.types})

        samples = 2 if test == "tuning" else 1  # there are fewer games to tune on
        module, _, own_flags = run.strip().partition(" ")
        shared = f"""{self.every_run} --env {shlex.quote(os.path.relpath(games.__file__))} --env_args '{env_args}'
            --student {start.student} --max_turns {start.max_turns} --max_env_steps {self.budget}
            --eval_every {start.eval_every} --eval_samples {samples}"""
        text = f"{module} {shared} {own_flags}".replace("$scoring", self.scoring)
        return " ".join(Template(text).safe_substitute(values, teacher=self.teacher, student=start.student).split())


def read(path: Path = FILE) -> Protocol:
    given = yaml.safe_load(path.read_bytes())
    given["starts"] = {name: Start(**start) for name, start in given["starts"].items()}
    given["arms"] = {name: Arm(**arm) for name, arm in given["arms"].items()}
    given["trials"] = [Trial(**trial) for trial in given["trials"]]
    return Protocol(**given)
