"""`--env FILE.jsonl`: your own questions and answers, as an environment of one turn.

{"question": "What is 6 times 7?", "answer": 42, "hint": "It is 7 more than 5 times 7."}
"""

import hashlib
import re
import sys
import unicodedata
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

from envs import Env, Step, UsageError, _jsonl

_TEST_SHARE = 0.2
_ASK_REASONING = "Reason briefly in <think> </think> tags, then give only the answer in <action> </action> tags."
_ASK_BARE = "Reply with the answer alone."
_NUMBER = re.compile(r"[-+]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d+)?|\.\d+)(e[-+]?\d{1,3})?")


@dataclass(frozen=True)
class _Question:
    id: str
    text: str
    answers: tuple[str, ...]  # any of them is right, and the expert gives the first
    hint: str
    split: str
    type: str


class Questions(Env):
    """`reasoning` asks for think and action tags. With `answer_as_hint`, a line without a hint gives its answer."""

    max_turns = 1

    def __init__(self, path: str | Path, /, reasoning: bool = True, answer_as_hint: bool = True) -> None:
        for name, value in (("reasoning", reasoning), ("answer_as_hint", answer_as_hint)):
            if not isinstance(value, bool):
                raise UsageError(f"--env_args: {name} must be true or false, not {value!r}.")
        self._path = Path(path).expanduser().resolve()
        if not self._path.is_file():
            raise UsageError(f"There is no file {self._path}. docs/envs/questions.md shows how to write one.")
        self._questions = _load(self._path, (self._path.stat().st_mtime_ns, self._path.stat().st_size))
        self._reasoning, self._answer_as_hint, self._warned = reasoning, answer_as_hint, False

    def splits(self) -> dict[str, list[str]]:
        splits: dict[str, list[str]] = {}
        for question in self._questions.values():
            splits.setdefault(question.split, []).append(question.id)
        return dict(sorted(splits.items(), key=lambda split: (split[0] != "train", split[0])))

    def reset(self, task: str) -> str:
        if task not in self._questions:
            raise UsageError(f"{self._path} has no question with the id '{task}'.")
        self._question = self._questions[task]
        return f"{self._question.text}\n{_ASK_REASONING if self._reasoning else _ASK_BARE}"

    def step(self, action: str) -> Step:
        right = _canonical(action) in map(_canonical, self._question.answers)
        return Step("Right." if right else "Wrong.", True, right, valid=bool(action.strip()), mistake=not right)

    def parse(self, reply: str) -> str:
        return _final_answer(super().parse(reply))

    def reply(self, action: str) -> str:
        return f"<action>{action}</action>" if self._reasoning else action

    def task_type(self, task: str) -> str:
        return self._questions[task].type

    def goal(self, task: str, opening: str) -> str:
        return self._questions[task].text

    def expert(self) -> str:
        return self._question.answers[0]

    def skills(self, task: str) -> str:
        question = self._questions[task]
        if question.hint or not self._answer_as_hint:
            return question.hint
        if not self._warned:
            self._warned, missing = True, sum(not other.hint for other in self._questions.values())
            print(
                f"Warning: {missing} of {len(self._questions)} questions have no hint, so their answers are used. "
                "To give them none: --env_args '{\"answer_as_hint\": false}'",
                file=sys.stderr,
            )
        return f"The answer is: {question.answers[0]}"


def _final_answer(text: str) -> str:
    """What is in the last answer tags, then after the last `Answer:` or `####` on its line, then in the last box."""
    if tagged := re.findall(r"(?is)<answer>((?:(?!<answer>).)*?)</answer>", text):
        text = tagged[-1]
    if marked := re.findall(r"(?im)(?:\banswer(?: is)?:(?:\*\*(?=\s))?|^####(?= +[-$]?\d\S*\s*\Z))\s*(\S.*)", text):
        text = marked[-1]
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if box else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()].strip()
    return text.strip()


def _canonical(answer: str) -> str | Decimal:
    """Two answers match if these are equal."""
    text = _plain(answer).casefold().replace("\N{MINUS SIGN}", "-")
    if wrapped := re.fullmatch(r"(\*\*|\$\$?|`)(.+)\1\.?", text):
        text = wrapped[2].strip()
    text = text.removesuffix(".") or text
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else text


@lru_cache(maxsize=16)
def _load(path: Path, version: tuple[int, int]) -> dict[str, _Question]:
    """By id. All slots of a process share this, and `version` has a changed file read again."""
    lines = dict(_jsonl.read(path, _question))
    if not lines:
        raise UsageError(f'{path} has no questions. Write one on each line: {{"question": "...", "answer": "..."}}')
    named = any(question.split for question in lines.values())
    held_out = set() if named else _held_out({_digest(question.text) for question in lines.values()})
    questions: dict[str, _Question] = {}
    by_id: dict[str, int] = {}
    by_text: dict[str, int] = {}
    for number, given in lines.items():
        digest = _digest(given.text)
        split = given.split or ("test" if digest in held_out else "train")
        question = questions[given.id] = lines[number] = replace(given, split=split)
        if lines[first := by_id.setdefault(question.id, number)] != question:
            what = "question" if _digest(lines[first].text) == digest else "id"
            raise UsageError(f'{path}, line {number}: line {first} has the same {what}. Give each its own "id".')
        if lines[first := by_text.setdefault(digest, number)].split != split:
            raise UsageError(f"{path}, line {number}: line {first} has the same question in another split. Drop one.")
    return questions


def _question(row: dict[str, Any]) -> _Question:
    if missing := [name for name in ("question", "answer") if name not in row]:
        raise ValueError(f'it needs the field "{missing[0]}". It has: {", ".join(row)[:200] or "none"}.')
    text, given = _jsonl.text(row["question"], "question"), row["answer"]
    listed = (given or [None]) if isinstance(given, list) else [given]
    answers = tuple(_jsonl.text(_final_answer(_jsonl.text(answer, "answer")), "answer") for answer in listed)
    id, hint, split, kind = (_jsonl.text(row.get(name), name, False) for name in ("id", "hint", "split", "type"))
    return _Question(id or _digest(text), text, answers, hint, split.lower(), kind.lower() or "all")


def _held_out(digests: set[str]) -> set[str]:
    """Each question's own hash decides, so adding lines moves none. Only a split that would be empty takes one."""
    count = sum(int(digest, 16) < _TEST_SHARE * 16 ** len(digest) for digest in digests)
    return set(sorted(digests)[: min(max(count, 1), len(digests) - 1)])


def _digest(text: str) -> str:
    return hashlib.sha256(_plain(text).encode()).hexdigest()[:16]


def _plain(text: str) -> str:
    """Without the differences that an editor makes unseen: in spaces, and in how an accent is stored."""
    return " ".join(unicodedata.normalize("NFC", text).split())
