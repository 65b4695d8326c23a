"""Skills for a teacher's prompt: the environment's own or a file's, and the check that they help."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from common import ranks
from common.episodes import flatten, success_rate
from common.rollouts import Player
from common.run import Run, records
from common.settings import require
from envs import Env, UsageError, provides

_SECTIONS = ("general", "by_type", "by_task", "mistakes")  # in the order of the prompt
_LARGEST_FILE = 10_000_000  # bytes


@dataclass
class _Check:
    """Saved with each checkpoint."""

    digest: str | None = None  # of the training tasks' skills
    with_skills: float | None = None
    without_skills: float | None = None


class Skills:
    """Call it with a task for that task's text. Make it before any model is loaded, to reject bad input early."""

    def __init__(self, run: Run, file: str | None, needed: bool = False) -> None:
        self._run = run
        self._check = run.remember(_Check())
        self._texts: dict[str, str] = {}
        if not (run.cfg.updates or needed):
            return  # evaluation uses no skills
        require(file or provides(run.env, "skills"), f"{run.cfg.env} has no skills. Give some with --skills FILE.")
        source = read(Path(file).expanduser(), run.env) if file else run.env.skills
        self._texts = {task: source(task) for task in run.splits["train"]}
        digest = records.digest(self._texts)
        require(
            self._check.digest in (None, digest),
            f"The skills have changed since {run.folder} began. Restore them, or give another --out.",
        )
        self._check.digest = digest
        missing = sum(not text for text in self._texts.values())
        require(missing < len(self._texts), f"{file or run.cfg.env} has no skill for any training task.")
        if missing:
            ranks.say(f"Warning: {missing} of {len(self._texts)} training tasks have no skills.")

    def __call__(self, task: str) -> str:
        return self._texts[task]

    def check(self, player: Player, tasks: int) -> dict[str, float | None]:
        """The untrained student's success on training tasks, with and without skills. A resumed run remembers it."""
        check = self._check
        if check.with_skills is None and self._texts and tasks:
            chosen = self._run.sample_tasks("train", tasks)
            with_skills = success_rate(flatten(player.play(chosen, 1, "skills", hint=self)))
            without = success_rate(flatten(player.play(chosen, 1, "skills", hint=None)))
            check.with_skills, check.without_skills = with_skills, without
            ranks.say(f"Success on {len(chosen)} training tasks: {with_skills:.1%} with skills, {without:.1%} without.")
            if with_skills <= without:
                ranks.say(
                    "Warning: the skills do not help, so the teacher is no better than the student. Write better "
                    "ones, see that --max_context leaves room for them, or give a --student that can follow them "
                    "(python -m baselines.sft --skills true)."
                )
        return {"success_with_skills": check.with_skills, "success_without_skills": check.without_skills}


def read(path: Path, env: Env) -> Callable[[str], str]:
    """A file of skills, as a function from a task to its text. docs/ovcsd.md has the format."""
    require(path.is_file(), f"--skills {path} is not a file.")
    require(
        path.stat().st_size <= _LARGEST_FILE, f"{path} is larger than the {_LARGEST_FILE:,} bytes that skills may take."
    )
    try:
        if path.suffix.lower() == ".json":
            given = json.loads(path.read_bytes(), object_pairs_hook=_mapping)
        else:
            given = yaml.load(path.read_bytes(), _TextLoader)
        if isinstance(given, list):
            given = {"general": given}
        sections = _named(given, list(_SECTIONS), "the file")
        tasks = list(chain.from_iterable(env.splits().values()))
        task_types = sorted({env.task_type(task) for task in tasks})
        by_type = _entries_by_name(sections.get("by_type"), task_types, "by_type")
        by_task = _entries_by_name(sections.get("by_task"), tasks, "by_task")
        general = _entries(sections.get("general"), "general")
        mistakes = _entries(sections.get("mistakes"), "mistakes")
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not a file of skills: {error}") from None

    def skills_of(task: str) -> str:
        of_type = by_type.get(env.task_type(task), [])
        of_task = by_task.get(task, [])
        return "\n".join(general + of_type + of_task + mistakes)

    return skills_of


class _TextLoader(yaml.BaseLoader):
    """Every value is text, so that `no` or `1.10` stays as it was typed."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        return _mapping([(str(self.construct_object(k)), self.construct_object(v, deep)) for k, v in node.value])


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers keep only the last of two equal keys, which would lose skills without a word."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"'{key}' appears twice. Join the two.")
        mapping[key] = value
    return mapping


def _named(given: Any, known: list[str], where: str) -> dict[str, Any]:
    """The mapping with its keys spelled as in `known`, whatever their letter case."""
    choices = ", ".join(known[:6])
    if len(known) > 6:
        choices += ", ..."
    if not isinstance(given, dict):
        raise ValueError(f"{where} must map names ({choices}) to skills.")
    spelling = {name.lower(): name for name in known} | {name: name for name in known}
    pairs = []
    for key, value in given.items():
        name = spelling.get(key, spelling.get(key.strip().lower()))  # an exact match comes first
        if name is None:
            raise ValueError(f"{where} has '{key}', which is none of {choices}.")
        pairs.append((name, value))
    return _mapping(pairs)


def _entries_by_name(given: Any, known: list[str], where: str) -> dict[str, list[str]]:
    named = _named(given or {}, known, where)
    return {name: _entries(value, name) for name, value in named.items()}


def _entries(given: Any, where: str) -> list[str]:
    entries = given if isinstance(given, list) else [given or ""]
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, str):
            raise ValueError(f"skill {number} of '{where}' is not a text. Put it in quotes if it has a colon.")
    return [entry.strip() for entry in entries if entry.strip()]
