"""`--env FILE` or `--env hf:NAME`: a table of your own questions, as an environment of one turn.

{"question": "What is 6 times 7?", "answer": 42, "hint": "It is 7 more than 5 times 7."}
"""

import inspect
from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from dataclasses import replace
from numbers import Real
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from envs import Env, Message, Step, UsageError, _answers, _question_set, after_reasoning, import_file
from envs._columns import Columns, Row, digest, followed_by
from envs.redaction import printable

_LETTERS = set(ascii_uppercase)


class Questions(Env):
    """docs/envs/questions.md explains the arguments."""

    max_turns = 1
    revision = 1

    def __init__(
        self,
        path: str | Path,
        /,
        reasoning: bool = True,  # asks for think and action tags
        answer_as_hint: bool = True,  # a row without a hint gives its solution or its answer instead
        question: str | None = None,  # a column, or a template of columns
        answer: str | None = None,  # a column
        hint: str | None = None,  # a column
        system: str | None = None,  # the system message, in place of a chat's own
        checker: str | None = None,  # exact, math, choice or FILE.py:function
        instructions: str | None = None,  # follows the question, in place of ours
        config: str | None = None,  # of a Hugging Face dataset
        train_split: str = "train",  # the table's own name for it
    ) -> None:
        # A table that is evaluated beside this one gets these too.
        self.shared_args = {"system": system, "checker": checker, "instructions": instructions, "reasoning": reasoning}
        self._reasoning = reasoning
        self._answer_as_hint = answer_as_hint
        self._system = system
        self._own_instructions = instructions
        self._train_split = str(train_split).lower()
        self._checker = (checker or "").lower()
        self._own_checker = None if self._checker in ("", "exact", "math", "choice") else _located(str(checker))

        self._source: Path | str = str(path)
        version = None
        if not str(path).lower().startswith("hf:"):
            self._source = Path(path).expanduser().resolve()
            if not self._source.exists():
                raise UsageError(f"There is no file {self._source}. docs/envs/questions.md shows how to write one.")
            version = self._source.stat().st_mtime_ns, self._source.stat().st_size
        columns = Columns(question or "", answer or "", hint or "", bool(self._own_checker))
        self._set = _question_set.load(self._source, version, config, columns)
        self._row = next(iter(self._set.rows.values()))
        self.without_reward = self._set.unanswered and printable(f"{self._source}, {self._set.unanswered}")

        # In a worker, a slow answer holds up no other, and math-verify has a main thread for its time limit.
        self.isolated = self._set.has_math or self._checker == "math" or bool(self._own_checker)
        if self._own_checker and inspect.iscoroutinefunction(_function(*self._own_checker)):
            self.isolated = False
            self.step = self._awaited_step  # type: ignore[method-assign, assignment]

    def splits(self) -> dict[str, list[str]]:
        splits: dict[str, list[str]] = {}
        for row in self._set.rows.values():
            splits.setdefault(row.split, []).append(row.id)
        if self._train_split != "train":
            if self._train_split not in splits:
                raise UsageError(printable(f"--env_args: train_split must be one of {', '.join(splits)}."))
            splits["train"] = splits.pop(self._train_split)
        return dict(sorted(splits.items(), key=lambda split: (split[0] != "train", split[0])))

    def evaluation_splits(self) -> dict[str, list[str]]:
        held_out = super().evaluation_splits() if self._set.names_splits else {}
        return held_out or {"test": list(self._set.rows)}

    def content_key(self, task: str) -> str:
        row = self._find(task)
        said = [message["content"] for message in row.chat if message["role"] != "system"]
        return digest((" ".join(said) or row.text).casefold())

    def notes_for_user(self) -> str:
        task = next(iter(self.splits().values()))[0]
        lines = [f"{self._source} has {len(self._set.rows)} questions. The student is given the first as:"]
        lines += [f"  [{message['role']}] {message['content']}" for message in self._prompt(task)]
        lines += [f"Its answer is: {answer[:200]}" for answer in self._find(task).answers[:1]]
        return printable("\n".join(lines + self._set.notes))

    def for_worker(self, task: str) -> "Questions":
        small = copy(self)
        small._set = replace(self._set, rows={task: self._find(task)})
        if "step" in vars(self):  # it is bound to the original
            small.step = small._awaited_step  # type: ignore[method-assign, assignment]
        return small

    def earlier_messages(self, task: str) -> list[Message]:
        return self._prompt(task)[:-1]

    def task_tools(self, task: str) -> tuple[Message, ...]:
        return self._find(task).tools

    def reset(self, task: str) -> str:
        self._row = self._find(task)
        self.tools = () if self._own_checker else self._row.tools  # a user's checker gets the calls as written
        return self._prompt(task)[-1]["content"]

    def step(self, action: str) -> Step:
        valid = bool(action.strip())
        if self._own_checker:
            return _as_step(_function(*self._own_checker)(action, deepcopy(self._row.stored)), valid)
        if not self._row.answers:
            return Step("", True, valid=valid)
        right = valid and any(self._matches(action, gold) for gold in self._row.answers)
        return Step("Right." if right else "Wrong.", True, right, valid=valid, mistake=not right)

    async def _awaited_step(self, action: str) -> Step:
        assert self._own_checker
        verdict = await _function(*self._own_checker)(action, deepcopy(self._row.stored))
        return _as_step(verdict, bool(action.strip()))

    def parse(self, reply: str) -> str:
        if self._own_checker:
            return after_reasoning(reply)
        answer = _answers.final_answer(super().parse(reply))
        return answer.replace("\n", " ") if self.tools else answer  # on one line, several calls are one answer

    def reply(self, action: str) -> str:
        return f"<action>{action}</action>" if self._asks_for_tags(self._row) else action

    def task_type(self, task: str) -> str:
        return self._find(task).type

    def goal(self, task: str, opening: str) -> str:
        return self._find(task).text

    def expert(self) -> str | None:
        return self._row.answers[0] if self._row.answers else None

    def demonstrated_chat(self, task: str) -> list[Message]:
        row = self._find(task)
        if not row.demonstration or (row.answers and not self._reasoning):  # the expert gives the bare answer
            return []
        *earlier, last = row.demonstration
        if self._asks_for_tags(row) and "<action>" not in last["content"]:
            thought = last["content"] if "</think>" in last["content"] else f"<think>{last['content']}</think>"
            last = last | {"content": f"{thought}\n<action>{row.answers[0]}</action>"}
        return [*self._prompt(task), *earlier, last]

    def skills(self, task: str) -> str:
        row = self._find(task)
        if row.hint or not self._answer_as_hint:
            return row.hint
        solution = row.demonstration[-1]["content"].strip() if row.demonstration else ""
        return solution or (f"The answer is: {row.answers[0]}" if row.answers else "")

    def _find(self, task: str) -> Row:
        if task not in self._set.rows:
            raise UsageError(printable(f"{self._source} has no question with the id '{task}'."))
        return self._set.rows[task]

    def _prompt(self, task: str) -> list[Message]:
        row = self._find(task)
        messages = list(followed_by(row.chat or ({"role": "user", "content": row.text},), self._ask(row)))
        if self._system is None:
            return messages
        system = [{"role": "system", "content": self._system}] if self._system else []
        return system + (messages[1:] if len(messages) > 1 and messages[0]["role"] == "system" else messages)

    def _asks_for_tags(self, row: Row) -> bool:
        """A chat stays as it will be served, and only our own checkers read our tags."""
        is_ours = self._own_instructions is None and not self._own_checker
        return is_ours and self._reasoning and bool(row.answers) and not row.chat

    def _ask(self, row: Row) -> str:
        if self._own_instructions is not None:
            return self._own_instructions.rstrip()
        if self._reasoning and not self._asks_for_tags(row):
            return ""
        ask = _answers.ASK_REASONING if self._reasoning else _answers.ASK_BARE
        is_lettered = row.choices and not _LETTERS.isdisjoint(row.answers)
        return ask.replace("the answer", "the answer's letter") if is_lettered else ask

    def _matches(self, answer: str, gold: str) -> bool:
        if _answers.canonical(answer) == _answers.canonical(self.parse(gold) if self.tools else gold):
            return True
        if self._checker == "choice" or (gold in _LETTERS and (self._row.choices or not self._checker)):
            letter = _answers.letter_in(answer, self._row.choices)
            if letter is not None:
                return letter == _answers.letter_in(gold)
            choice = dict(zip(ascii_uppercase, self._row.choices, strict=False)).get(gold)
            return self._checker != "exact" and bool(choice and _answers.is_stated(answer, choice, self._row.text))
        if self._checker == "exact":
            return _answers.is_number(answer) and _answers.is_number(gold) and _answers.same_math(answer, gold)
        if self._checker == "math" or _answers.is_math(gold):
            return _answers.same_math(answer, gold)
        return _answers.is_stated(answer, gold, self._row.text)


def _located(checker: str) -> tuple[Path, str]:
    """The file and the name of a user's checker. A worker can be sent these, but not the function."""
    file, _, name = checker.rpartition(":")
    if not (file.endswith(".py") and Path(file).expanduser().is_file()):
        raise UsageError(f"--env_args: checker must be exact, math, choice or an existing FILE.py:function: {checker}")
    return Path(file).expanduser().resolve(), name


def _function(file: Path, name: str) -> Callable[[str, Any], Any]:
    function = getattr(import_file(file), name, None)
    if not callable(function):
        raise UsageError(f"--env_args: {file} has no function {name}(reply, row).")
    return function


def _as_step(verdict: Any, valid: bool) -> Step:
    """A checker returns true or false, a reward, of which 1 or more is a success, verl's dict, or a whole `Step`."""
    if isinstance(verdict, Step):
        return replace(verdict, done=True, valid=valid)
    result = verdict if isinstance(verdict, Mapping) else {"score": verdict}
    if not hasattr(result.get("score"), "__float__"):
        raise TypeError(f'The checker must return true, false, a number or {{"score": number}}, not {verdict!r:.80}.')
    right = float(result["acc" if "acc" in result else "score"]) >= 1
    info = {name: float(value) for name, value in result.items() if name != "score" and isinstance(value, Real)}
    return Step("Right." if right else "Wrong.", True, right, valid, reward=float(result["score"]), info=info)
