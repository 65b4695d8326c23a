"""Skills for a teacher's prompt: the environment's own or a file's, and the check that they help."""

import json
from collections.abc import Callable
from dataclasses import dataclass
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
    """Call it with a task for that task's text. Make it before any model is loaded, so bad input is refused early."""

    def __init__(self, run: Run, file: str | None, needed: bool = False) -> None:
        self._run, self._check = run, run.remember(_Check())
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
        """The untrained student's success on training tasks, with skills and without. A continued run remembers it."""
        check = self._check
        if check.with_skills is None and self._texts and tasks:
            chosen = self._run.sample_tasks("train", tasks)
            told, blind = (success_rate(flatten(player.play(chosen, 1, "skills", hint=hint))) for hint in (self, None))
            check.with_skills, check.without_skills = told, blind
            ranks.say(f"Success on {len(chosen)} training tasks: {told:.1%} with skills, {blind:.1%} without.")
            if told <= blind:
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
        given = _named({"general": given} if isinstance(given, list) else given, list(_SECTIONS), "the file")
        tasks = [task for split in env.splits().values() for task in split]
        names = {"by_type": sorted({env.task_type(task) for task in tasks}), "by_task": tasks}
        by_type, by_task = (
            {name: _entries(value, name) for name, value in _named(given.get(key) or {}, known, key).items()}
            for key, known in names.items()
        )
        general, mistakes = (_entries(given.get(key), key) for key in ("general", "mistakes"))
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not a file of skills: {error}") from None
    return lambda task: "\n".join([*general, *by_type.get(env.task_type(task), []), *by_task.get(task, []), *mistakes])


class _TextLoader(yaml.BaseLoader):
    """Every value is text, so that `no` or `1.10` stays as it was typed."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        return _mapping([(str(self.construct_object(k)), self.construct_object(v, deep)) for k, v in node.value])


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers keep only the last of two equal keys, which would lose skills without a word."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"'{key}' stands twice. Join the two.")
        mapping[key] = value
    return mapping


def _named(given: Any, known: list[str], where: str) -> dict[str, Any]:
    """The mapping with its keys spelled as in `known`, whatever their letter case."""
    choices = ", ".join(known[:6]) + ", ..." * (len(known) > 6)
    if not isinstance(given, dict):
        raise ValueError(f"{where} must map names ({choices}) to skills.")
    spelling = {name.lower(): name for name in known} | {name: name for name in known}
    pairs = []
    for key, value in given.items():
        if (name := spelling.get(key, spelling.get(key.strip().lower()))) is None:
            raise ValueError(f"{where} has '{key}', which is none of {choices}.")
        pairs.append((name, value))
    return _mapping(pairs)


def _entries(given: Any, where: str) -> list[str]:
    entries = given if isinstance(given, list) else [given or ""]
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, str):
            raise ValueError(f"skill {number} of '{where}' is not a text. Put it in quotes if it has a colon.")
    return [entry.strip() for entry in entries if entry.strip()]
