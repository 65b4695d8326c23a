"""AMA-Bench: questions on the recorded runs of other agents. For evaluation only.

Each question is a task of one turn. The split `test` has those whose run fits the context, and is shown whole. The
others are the split `shortened`: the middle of their run is left out, as in the authors' long-context baseline.

That baseline asks all of a run's questions at once, and has a larger judge, so scores do not compare. No memory is
built from the run itself. Without a readable verdict an episode is left out, where the authors give token F1.
"""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from envs import Env, Step, UsageError
from envs._answers import ASK_JUDGED
from envs._data import data_file, rows_by_id
from envs._speaker import DEFAULT_MODEL
from envs._tables import as_text
from envs.judge import Judge, shorten

_TYPES = {"A": "recall", "B": "causal_inference", "C": "state_updating", "D": "state_abstraction"}
_RULE = "It is right if it agrees with the reference on the facts and gives all that the question asks for."
_LONGEST_ASSIGNMENT = 2000  # characters of the recorded agent's task that the judge is shown
_RESERVED = 4096  # tokens of the context, for the question, a method's notes and the reply
# An environment has no tokenizer. Counting each of these as a token errs on the safe side for prose, code and JSON.
_TOKEN = re.compile(rb"[A-Z]?[a-z]{1,6}|\S|\s\s+|[\t\n]|[ ](?=\d)")
_SKILLS = (
    "- Find the steps that the question names, and read those just before and after them.\n"
    "- To know a state, follow each change to it in order. The latest one holds.\n"
    "- Answer every part of the question, and name the steps that show it."
)


@dataclass(frozen=True)
class _Recording:
    assignment: str
    shown: str
    is_whole: bool


@dataclass(frozen=True)
class _Question:
    recording: _Recording
    text: str
    answer: str
    type: str


class AmaBench(Env):
    """`judge` is a model, here or at `judge_url`. The agent sees as much of a recorded run as fits a `context` of
    that many tokens, or else at most `characters` of it."""

    instructions = "Read the record of another agent's run, then answer a question on it, directly and briefly."
    max_turns = 1
    context = 32768
    revision = 1

    def __init__(
        self,
        judge: str = DEFAULT_MODEL,
        judge_url: str | None = None,
        characters: int | None = None,
        context: int = context,
    ) -> None:
        _check_sizes(characters, context)
        self._judge = Judge(judge, judge_url)
        self.isolated = judge_url is not None
        path = data_file("AMA_BENCH_DATA", "AMA-bench/AMA-bench", "test/open_end_qa_set.jsonl")
        self._questions = _tasks(path, characters, context - _RESERVED)

    @classmethod
    def needs(cls, env_args: dict[str, Any]) -> tuple[int, bool]:
        """The run is in the first observation, so no window on the history could make room for it."""
        characters = env_args.get("characters")
        context = env_args.get("context", cls.context)
        _check_sizes(characters, context)
        return characters // 2 + _RESERVED if characters else context, True

    @classmethod
    def upgrade_args(cls, env_args: dict[str, Any]) -> dict[str, Any]:
        return {"characters": 6000} | env_args

    def splits(self) -> dict[str, list[str]]:
        splits: dict[str, list[str]] = {"test": [], "shortened": []}
        for task, question in self._questions.items():
            splits["test" if question.recording.is_whole else "shortened"].append(task)
        return {split: tasks for split, tasks in splits.items() if tasks}

    def reset(self, task: str) -> str:
        if task not in self._questions:
            raise UsageError(f"AMA-Bench has no task '{task}'.")
        question = self._question = self._questions[task]
        return f"{question.recording.shown}\n\nQuestion: {question.text}\n\n{ASK_JUDGED}"

    def step(self, action: str) -> Step:
        question = self._question
        right = self._judge.is_right(question.text, question.answer, action, _RULE, question.recording.assignment)
        return Step("Your answer is noted.", True, right, valid=bool(action.strip()), mistake=not right)

    def reply(self, action: str) -> str:
        return f"<action>{action}</action>"

    def task_type(self, task: str) -> str:
        return self._questions[task].type

    def goal(self, task: str, opening: str) -> str:
        return self._questions[task].text

    def expert(self) -> str:
        return self._question.answer

    def skills(self, task: str) -> str:
        return _SKILLS


def _check_sizes(characters: object, context: object) -> None:
    if characters is not None and (type(characters) is not int or characters < 1):
        raise UsageError(f"--env_args: characters must be a whole number above 0, not {characters!r}.")
    if type(context) is not int or context < _RESERVED + 100:
        raise UsageError(f"--env_args: context must be a whole number from {_RESERVED + 100}, not {context!r}.")


def _fitted(text: str, tokens: int) -> str:
    """The text, without its middle if it has more than this many tokens."""
    characters = min(len(text), 8 * tokens)  # no more could fit
    while True:
        shown = shorten(text, characters)
        needed = len(_TOKEN.findall(shown.encode()))
        if needed <= tokens:
            return shown
        characters = int(0.99 * characters * tokens / needed)


@cache
def _tasks(path: Path, characters: int | None, tokens: int) -> dict[str, _Question]:
    """A process keeps only what is shown, and the questions on a run share it."""
    runs = rows_by_id(path, "episode_id", lambda row: _questions(row, characters, tokens))
    return {f"{id}/{n}": question for id, questions in runs.items() for n, question in enumerate(questions, 1)}


def _questions(row: dict[str, Any], characters: int | None, tokens: int) -> list[_Question]:
    for name in ("trajectory", "qa_pairs"):
        if not (isinstance(row.get(name), list) and row[name] and all(isinstance(item, dict) for item in row[name])):
            raise ValueError(f'"{name}" must be a list of objects, and not empty.')
    assignment = as_text(row.get("task"), "task", False)
    steps = [
        "Step {}\nAction: {}\nObservation: {}".format(
            *(as_text(step.get(name), name, False) for name in ("turn_idx", "action", "observation"))
        )
        for step in row["trajectory"]
    ]
    whole = "\n\n".join([f"The agent's task: {assignment}", *steps])
    shown = shorten(whole, characters) if characters else _fitted(whole, tokens)
    recording = _Recording(shorten(assignment, _LONGEST_ASSIGNMENT), shown, is_whole=shown == whole)
    return [
        _Question(
            recording,
            as_text(pair.get("question"), "question"),
            as_text(pair.get("answer"), "answer"),
            _TYPES.get(as_text(pair.get("type"), "type", False).upper(), "other"),
        )
        for pair in row["qa_pairs"]
    ]
