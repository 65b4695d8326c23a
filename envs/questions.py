"""`--env FILE` or `--env hf:NAME`: a table of your own questions, as an environment of one turn.

{"question": "What is 6 times 7?", "answer": 42, "hint": "It is 7 more than 5 times 7."}
"""

import os
import re
import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from envs import Env, Step, UsageError, _answers, _question_set, after_reasoning, import_file, require_packages


class Questions(Env):
    """docs/envs/questions.md explains the arguments."""

    max_turns = 1

    def __init__(
        self,
        path: str | Path,
        /,
        reasoning: bool = True,  # asks for think and action tags
        answer_as_hint: bool = True,  # a row without a hint gives its answer instead
        question: str | None = None,  # a column, or a template of columns
        answer: str | None = None,  # a column
        checker: str | None = None,  # exact, math, choice or FILE.py:function
        instructions: str | None = None,  # follows the question, in place of ours
        config: str | None = None,  # of a Hugging Face dataset
        train_split: str = "train",  # the table's own name for it
    ) -> None:
        for name, flag in {"reasoning": reasoning, "answer_as_hint": answer_as_hint}.items():
            if not isinstance(flag, bool):
                raise UsageError(f"--env_args: {name} must be true or false, not {flag!r}.")
        texts = dict(question=question, answer=answer, checker=checker, instructions=instructions, config=config)
        for name, text in (texts | {"train_split": train_split}).items():
            if not isinstance(text, str | None):
                raise UsageError(f"--env_args: {name} must be a text, not {text!r}.")
        self._checker = (checker or "").lower()
        self._own_checker = None if self._checker in ("", "exact", "math", "choice") else _function(str(checker))
        if self._checker == "math":
            require_packages("math", "math_verify")
        self.isolated = self._checker == "math" or bool(self._own_checker)  # where a slow answer holds up no other

        self._source: Path | str = str(path)
        version = None
        if not str(path).lower().startswith("hf:"):
            self._source = file = Path(path).expanduser().resolve()
            if not file.is_file():
                raise UsageError(f"There is no file {file}. docs/envs/questions.md shows how to write one.")
            version = file.stat().st_mtime_ns, file.stat().st_size
        self._set = _question_set.load(self._source, version, config, question, answer, bool(self._own_checker))
        self.without_reward = "" if self._own_checker else self._set.unanswered
        self._reasoning, self._answer_as_hint, self._warned = reasoning, answer_as_hint, False
        self._own_instructions, self._train_split = instructions, str(train_split).lower()

    def splits(self) -> dict[str, list[str]]:
        while self._set.warnings:  # here, since the run asks for the splits and its workers do not
            self._warn(f"in {self._source}, {self._set.warnings.pop(0)}")
        splits: dict[str, list[str]] = {}
        for row in self._set.rows.values():
            splits.setdefault(row.split, []).append(row.id)
        if self._train_split != "train":
            if self._train_split not in splits:
                raise UsageError(f"--env_args: train_split must be one of {', '.join(splits)}.")
            splits["train"] = splits.pop(self._train_split)
        return dict(sorted(splits.items(), key=lambda split: (split[0] != "train", split[0])))

    def reset(self, task: str) -> str:
        if task not in self._set.rows:
            raise UsageError(f"{self._source} has no question with the id '{task}'.")
        self._row = self._set.rows[task]
        return f"{self._row.text}\n{self._ask()}".rstrip()

    def step(self, action: str) -> Step:
        valid = bool(action.strip())
        if self._own_checker:
            return replace(_as_step(self._own_checker(action, deepcopy(self._set.stored[self._row.id]))), valid=valid)
        if not self._row.answers:
            return Step("", True, valid=valid)
        right = valid and any(self._matches(action, gold) for gold in self._row.answers)
        return Step("Right." if right else "Wrong.", True, right, valid=valid, mistake=not right)

    def parse(self, reply: str) -> str:
        return after_reasoning(reply) if self._own_checker else _answers.final_answer(super().parse(reply))

    def reply(self, action: str) -> str:
        asks_for_tags = self._reasoning and self._own_instructions is None and not self._own_checker
        return f"<action>{action}</action>" if asks_for_tags else action

    def task_type(self, task: str) -> str:
        return self._set.rows[task].type

    def goal(self, task: str, opening: str) -> str:
        return self._set.rows[task].text

    def expert(self) -> str | None:
        return self._row.answers[0] if self._row.answers else None

    def skills(self, task: str) -> str:
        row, rows = self._set.rows[task], self._set.rows.values()
        if row.hint or not self._answer_as_hint or not row.answers:
            return row.hint
        if not self._warned:
            self._warned, missing = True, sum(not other.hint for other in rows)
            self._warn(
                f"{missing} of {len(rows)} questions have no hint, so their answers are used. "
                "To give them none: --env_args.answer_as_hint false"
            )
        return f"The answer is: {row.answers[0]}"

    def _ask(self) -> str:
        if self._own_instructions is not None:
            return self._own_instructions
        if not self._reasoning:
            ask = _answers.ASK_BARE
        elif self._own_checker or not self._row.answers:
            ask = ""  # nothing here would read our tags
        else:
            ask = _answers.ASK_REASONING
        is_lettered = self._row.choices and any(map(_is_letter, self._row.answers))
        return ask.replace("the answer", "the answer's letter") if is_lettered else ask

    def _matches(self, answer: str, gold: str) -> bool:
        if _answers.canonical(answer) == _answers.canonical(gold):
            return True
        if self._checker == "choice" or (_is_letter(gold) and (self._row.choices or not self._checker)):
            letter = _answers.letter_in(answer, self._row.choices)
            return letter is not None and letter == _answers.letter_in(gold)
        return self._checker == "math" and _answers.same_math(answer, gold)

    def _warn(self, text: str) -> None:
        if os.environ.get("RANK", "0") == "0":
            print(f"Warning: {text}", file=sys.stderr)


def _is_letter(answer: str) -> bool:
    return bool(re.fullmatch("[A-Z]", answer))


def _function(checker: str) -> Callable[[str, dict[str, Any]], Any]:
    file, _, name = checker.rpartition(":")
    if not (file.endswith(".py") and Path(file).expanduser().is_file()):
        raise UsageError(f"--env_args: checker must be exact, math, choice or an existing FILE.py:function: {checker}")
    if not callable(function := getattr(import_file(Path(file).expanduser().resolve()), name, None)):
        raise UsageError(f"--env_args: {file} has no function {name}(reply, row).")
    return function


def _as_step(verdict: Any) -> Step:
    """A checker returns true or false, a reward, of which 1 or more is a success, or a whole `Step`."""
    if isinstance(verdict, Step):
        return replace(verdict, done=True)
    if not hasattr(verdict, "__float__"):
        raise TypeError(f"The checker must return true, false or a number, not {verdict!r:.80}.")
    reward = float(verdict)
    return Step("Right." if reward >= 1 else "Wrong.", True, reward >= 1, reward=reward)
