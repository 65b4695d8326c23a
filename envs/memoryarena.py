"""MemoryArena's formal reasoning: chains of questions on a paper in mathematics or physics. For evaluation only.

Later questions build on earlier ones, and a run shuffles its tasks, so a whole chain is one task by default.

Earlier work stays in the chat, where upstream has a memory system. With `by_question`, as in OPD-Evolver's table, a
question may precede those that it builds on. Our judge is smaller and has our prompt, so scores do not compare.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from envs import Env, Step, UsageError
from envs._answers import ASK_JUDGED
from envs._data import data_file, rows_by_id
from envs._speaker import DEFAULT_MODEL
from envs._tables import as_text
from envs.judge import Judge

_FILES = {"math": "formal_reasoning_math/data.jsonl", "physics": "formal_reasoning_phys/data.jsonl"}
_RULE = "It is right if it states the same result, in whatever notation or equivalent form."
_SKILLS = (
    "- Keep to the definitions and the notation of the background.\n"
    "- Reuse what earlier questions on this paper have established.\n"
    "- Test your result on a simple case, and state it in full, with its conditions."
)


@dataclass(frozen=True)
class _Question:
    paper: str
    background: str
    text: str
    answer: str


class MemoryArena(Env):
    """`judge` is a model, here or at `judge_url`. `by_question` makes each question a task of its own."""

    instructions = "Answer questions on a research paper, one a turn. Later ones may build on your earlier results."
    context, whole_history = 32768, True

    def __init__(self, judge: str = DEFAULT_MODEL, judge_url: str | None = None, by_question: bool = False) -> None:
        self._judge = Judge(judge, judge_url)
        self.isolated = judge_url is not None
        self._splits = {
            split: _tasks(data_file("MEMORYARENA_DATA", "ZexueHe/memoryarena", name), split, by_question)
            for split, name in _FILES.items()
        }
        self.max_turns = max(len(chain) for tasks in self._splits.values() for chain in tasks.values())

    def splits(self) -> dict[str, list[str]]:
        return {split: list(tasks) for split, tasks in self._splits.items()}

    def reset(self, task: str) -> str:
        self._chain, self._asked, self._right = self._find(task), 0, 0
        return f"Paper: {self._chain[0].paper}\n\n{self._ask()}"

    def step(self, action: str) -> Step:
        """As upstream, verdicts are not shown, the last answer decides, and the score is the share right."""
        question = self._chain[self._asked]
        right = self._judge.is_right(question.text, question.answer, action, _RULE, question.paper)
        self._asked, self._right = self._asked + 1, self._right + right
        done = self._asked == len(self._chain)
        observation = "There are no more questions." if done else self._ask()
        return Step(observation, done, done and right, bool(action.strip()), not right, self._right / len(self._chain))

    def reply(self, action: str) -> str:
        return f"<action>{action}</action>"

    def task_type(self, task: str) -> str:
        return task.partition("/")[0]

    def goal(self, task: str, opening: str) -> str:
        first = self._find(task)[0]
        return f"Paper: {first.paper}\n{first.text}"

    def expert(self) -> str:
        return self._chain[self._asked].answer

    def skills(self, task: str) -> str:
        return _SKILLS

    def _find(self, task: str) -> list[_Question]:
        if not (chain := self._splits.get(self.task_type(task), {}).get(task)):
            raise UsageError(f"MemoryArena has no task '{task}'.")
        return chain

    def _ask(self) -> str:
        question = self._chain[self._asked]
        background = f"Background:\n{question.background}\n\n" if question.background else ""
        return f"{background}Question:\n{question.text}\n\n{ASK_JUDGED}"


@cache
def _tasks(path: Path, split: str, by_question: bool) -> dict[str, list[_Question]]:
    papers = {f"{split}/{id}": chain for id, chain in rows_by_id(path, "id", _paper).items()}
    if not by_question:
        return papers
    return {f"{task}/{n}": [question] for task, chain in papers.items() for n, question in enumerate(chain, 1)}


def _paper(row: dict[str, Any]) -> list[_Question]:
    columns: list[Any] = [row.get(name) for name in ("backgrounds", "questions", "answers")]
    if not all(isinstance(column, list) and 0 < len(column) == len(columns[0]) for column in columns):
        raise ValueError('"backgrounds", "questions" and "answers" must be lists of one length, and not empty.')
    paper = as_text(row.get("paper_name"), "paper_name", False)
    return [
        _Question(
            paper, as_text(background, "backgrounds", False), as_text(question, "questions"), as_text(answer, "answers")
        )
        for background, question, answer in zip(*columns, strict=True)
    ]
