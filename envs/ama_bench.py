"""AMA-Bench: questions on the recorded runs of other agents. For evaluation only.

Each question is a task of one turn. A run can be far longer than a context, so its middle is left out, as in the
authors' long-context baseline. The agent is told of the gap, and the user of how much is lost.
"""

import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from envs import Env, Step, UsageError, _jsonl, _judge
from envs._speaker import DEFAULT_MODEL, Speaker

_TYPES = {"A": "recall", "B": "causal_inference", "C": "state_updating", "D": "state_abstraction"}
_RULE = "It is right if it agrees with the reference on the facts and gives all that the question asks for."
_LONGEST_ASSIGNMENT = 2000  # characters of the recorded agent's task that the judge is shown
_SKILLS = (
    "- Find the steps that the question names, and read those just before and after them.\n"
    "- To know a state, follow each change to it in order. The latest one holds.\n"
    "- Answer every part of the question, and name the steps that show it."
)


@dataclass(frozen=True)
class _Recording:
    id: str
    assignment: str
    shown: str
    length: int  # in characters, before it was shortened


@dataclass(frozen=True)
class _Question:
    recording: _Recording
    text: str
    answer: str
    type: str


class AmaBench(Env):
    """`judge` is a model, here or at `judge_url`. The agent sees at most `characters` of a recorded run."""

    instructions = "Read the record of another agent's run, then answer a question on it, directly and briefly."
    max_turns = 1

    def __init__(self, judge: str = DEFAULT_MODEL, judge_url: str | None = None, characters: int = 6000) -> None:
        if type(characters) is not int or characters < 1:
            raise UsageError(f"--env_args: characters must be a whole number above 0, not {characters!r}.")
        self._judge, self.isolated = Speaker(judge, judge_url), judge_url is not None
        path = _judge.data_file("AMA_BENCH_DATA", "AMA-bench/AMA-bench", "test/open_end_qa_set.jsonl")
        self._questions, self._characters, self._warned = _tasks(path, characters), characters, False

    def splits(self) -> dict[str, list[str]]:
        lengths = {question.recording.id: question.recording.length for question in self._questions.values()}.values()
        if (
            lost := [length - self._characters for length in lengths if length > self._characters]
        ) and not self._warned:
            self._warned = True  # here, since a run asks only one of its instances for the splits
            print(
                f"Warning: {len(lost)} of {len(lengths)} recorded runs are shortened, which hides "
                f"{sum(lost) / sum(lengths):.0%} of all text. The longest has {max(lengths)} characters. "
                "Raise `characters` in --env_args, and --max_context with it.",
                file=sys.stderr,
            )
        return {"test": list(self._questions)}

    def reset(self, task: str) -> str:
        if task not in self._questions:
            raise UsageError(f"AMA-Bench has no task '{task}'.")
        question = self._question = self._questions[task]
        return f"{question.recording.shown}\n\nQuestion: {question.text}\n\n{_judge.ASK}"

    def step(self, action: str) -> Step:
        question = self._question
        assignment = question.recording.assignment
        right = _judge.is_right(self._judge, _RULE, assignment, question.text, question.answer, action)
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


@cache
def _tasks(path: Path, characters: int) -> dict[str, _Question]:
    """A process keeps only what is shown, and the questions on a run share it."""
    tasks: dict[str, _Question] = {}
    for number, questions in _jsonl.read(path, lambda row: _questions(row, characters)):
        if f"{(id := questions[0].recording.id)}/1" in tasks:
            raise UsageError(f"{path}, line {number}: an earlier line has the episode_id {id} too.")
        tasks |= {f"{id}/{n}": question for n, question in enumerate(questions, 1)}
    if not tasks:
        raise UsageError(f"{path} is empty. Download it again.")
    return tasks


def _questions(row: dict[str, Any], characters: int) -> list[_Question]:
    text = _jsonl.text
    for name in ("trajectory", "qa_pairs"):
        if not (isinstance(row.get(name), list) and row[name] and all(isinstance(item, dict) for item in row[name])):
            raise ValueError(f'"{name}" must be a list of objects, and not empty.')
    assignment = text(row.get("task"), "task", False)
    steps = [
        "Step {}\nAction: {}\nObservation: {}".format(
            *(text(step.get(name), name, False) for name in ("turn_idx", "action", "observation"))
        )
        for step in row["trajectory"]
    ]
    whole = "\n\n".join([f"The agent's task: {assignment}", *steps])
    recording = _Recording(
        text(row.get("episode_id"), "episode_id"),
        _judge.shorten(assignment, _LONGEST_ASSIGNMENT),
        _judge.shorten(whole, characters),
        len(whole),
    )
    return [
        _Question(
            recording,
            text(pair.get("question"), "question"),
            text(pair.get("answer"), "answer"),
            _TYPES.get(text(pair.get("type"), "type", False).upper(), "other"),
        )
        for pair in row["qa_pairs"]
    ]
