"""What a row of a table asks, and what it accepts. A row that cannot be read is refused with ValueError."""

import ast
import json
import re
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from envs import _answers, _jsonl

_QUESTION = ("question", "problem", "prompt", "messages")  # without --env_args, the first of these that a row has
_ANSWER = ("answer", "reward_model.ground_truth")  # the second is verl's
_CHOICES = ("choices", "options")
_ABOUT = ("id", "hint", "split", "type")
_FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w. -]*)\}")


@dataclass
class Row:
    stem: str  # the question without its choices
    text: str  # and with them
    choices: tuple[str, ...]
    answers: tuple[str, ...]  # any of them is right
    letters: dict[str, tuple[str, ...]]  # the answers as letters, for each way of reading them that fits
    id: str
    hint: str
    split: str
    type: str
    unseen: list[str]  # other columns with long text


def read(stored: dict[str, Any], question: str | None, answer: str | None) -> Row:
    """`question` is a column or a template, and `answer` a column. Their letter case is ignored."""
    cells = _jsonl.fields(list(stored.items()))
    question = question or next((name for name in _QUESTION if name in cells), "question")
    template = question if _FIELD.search(question) else None
    names = [name for name in _FIELD.findall(question) if name] if template else [question]
    for name in names:
        if not _has(cells, name):
            raise ValueError(
                f'it needs the field "{name}". It has: {", ".join(cells)[:200] or "none"}. '
                "To name another: --env_args.question COLUMN"
            )
    choices_column = next((name for name in _CHOICES if cells.get(name) is not None), "")
    labels, choices = _choices(cells.get(choices_column))
    lettered = "\n".join(f"{letter}) {choice}" for letter, choice in zip(ascii_uppercase, choices, strict=False))

    def fill(field: re.Match[str]) -> str:
        if not field[1]:
            return field[0][0]  # a doubled brace
        return lettered if choices and field[1].lower() == choices_column else _shown(_cell(cells, field[1]), field[1])

    stem = _jsonl.text(_FIELD.sub(fill, template) if template else _shown(_cell(cells, question), question), "question")
    is_shown = _answers.plain(lettered) in _answers.plain(stem) if choices else True
    text = stem if is_shown else f"{stem}\n{lettered}"

    answer = answer or next((name for name in _ANSWER if _has(cells, name)), "answer")
    given = _cell(cells, answer)
    answers = _accepted(given, answer)
    letters = _letters(answers, labels, choices, index_first=not isinstance(given, str))
    id, hint, split, kind = (_jsonl.text(cells.get(name), name, False) for name in _ABOUT)
    used = {name.lower().partition(".")[0] for name in (*names, answer, *_ABOUT, choices_column if choices else "")}
    unseen = [name for name, cell in cells.items() if name not in used and _is_long(cell) and str(cell) not in text]
    return Row(stem, text, choices, answers, letters, id, hint, split.lower(), kind.lower() or "all", unseen)


def _has(cells: dict[str, Any], name: str) -> bool:
    return name.strip().lower() in cells or _cell(cells, name) is not None


def _cell(cells: dict[str, Any], name: str) -> Any:
    """A dot reaches into a cell that is an object."""
    if name.strip().lower() in cells:
        return cells[name.strip().lower()]
    outer, _, inner = name.lower().partition(".")
    cell = _unpacked(cells.get(outer))
    return _cell(_jsonl.fields(list(cell.items())), inner) if isinstance(cell, dict) else None


def _unpacked(cell: Any) -> Any:
    """A CSV file holds a list or an object as text, in JSON's spelling or Python's."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        for read in (json.loads, ast.literal_eval):
            try:
                return read(cell)
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
    return cell


def _messages(cell: Any) -> list[tuple[str, str]]:
    """The roles and texts of a cell in the chat format, or none."""
    listed = _unpacked(cell) if not isinstance(cell, str) or "role" in cell else None
    if not isinstance(listed, list) or not all(isinstance(m, dict) and {"role", "content"} <= set(m) for m in listed):
        return []
    messages = []
    for message in listed:
        content = message["content"]
        if isinstance(content, list):  # of parts, among which an image has no text
            content = "\n".join(_jsonl.text(p.get("text") if isinstance(p, dict) else p, "text") for p in content)
        messages.append((str(message["role"]).lower(), _jsonl.text(content, "content", False)))
    return messages


def _shown(cell: Any, name: str) -> str:
    """A cell as text for the student. A chat loses its last reply, and all the rest becomes one message."""
    if messages := _messages(cell):
        while messages and messages[-1][0] == "assistant":
            messages.pop()
        is_dialogue = any(role == "assistant" for role, _ in messages)
        return "\n\n".join(f"{role.title()}: {text}" if is_dialogue else text for role, text in messages if text)
    return "\n".join(_jsonl.text(part, name, False) for part in (cell if isinstance(cell, list) else [cell]))


def _accepted(cell: Any, name: str) -> tuple[str, ...]:
    if messages := _messages(cell):
        cell = messages[-1][1] if messages[-1][0] == "assistant" else None
    texts = [_jsonl.text(answer, name, False) for answer in (cell if isinstance(cell, list) else [cell])]
    return tuple(_jsonl.text(_answers.final_answer(text), name) for text in texts if text)


def _choices(cell: Any) -> tuple[list[str], tuple[str, ...]]:
    """The table's own labels, if it has any, and 2 to 26 choices. A cell that holds anything else gives none."""
    cell, labels = _unpacked(cell), list[Any]()
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):  # as in ARC
        cell, labels = cell["text"], cell.get("label") or []
    elif isinstance(cell, dict) and all(len(str(label)) == 1 for label in cell):
        cell, labels = list(cell.values()), list(cell)
    elif isinstance(cell, str):  # A) Mars B) Venus
        rest, cell = f" {cell}", []
        for letter in ascii_uppercase:
            if not (label := re.search(rf"\s\(?{letter}(\)|\.\s)", rest)):
                break
            cell.append(rest[: label.start()])
            rest = rest[label.end() :]
        cell = [*cell[1:], rest] if cell and not cell[0].strip() else []
    if not isinstance(cell, list) or not 2 <= len(cell) <= 26 or any(isinstance(c, list | dict) for c in cell):
        return [], ()
    choices = [_jsonl.text(choice, "choices", False) for choice in cell]
    marks = [re.match(rf"\(?{letter}(\)|\.\s)", c) for letter, c in zip(ascii_uppercase, choices, strict=False)]
    if all(marks):  # they have their letters already
        choices = [mark.string[mark.end() :].strip() for mark in marks if mark]
    return [str(label) for label in labels], tuple(choices)


def _letters(
    answers: tuple[str, ...], labels: list[str], choices: tuple[str, ...], index_first: bool
) -> dict[str, tuple[str, ...]]:
    """The likeliest reading comes first. `2` may be an index or a choice's text, and only the whole table can tell."""
    if not (answers and choices):
        return {}
    letters = ascii_uppercase[: len(choices)]
    by_label = dict(zip(labels, letters, strict=False))
    by_index: dict[object, str] = dict(enumerate(letters))
    from_one: dict[object, str] = dict(enumerate(letters, 1))
    as_letters = [by_label.get(answer) or _answers.letter_in(answer) for answer in answers]
    as_indices = {"an index from 0": [by_index.get(_answers.canonical(answer)) for answer in answers]}
    as_texts = {"a choice's text": [_answers.letter_of_text(answer, choices) for answer in answers]}
    readings = {"a letter": as_letters} | (as_indices | as_texts if index_first else as_texts | as_indices)
    readings["an index from 1"] = [from_one.get(_answers.canonical(answer)) for answer in answers]
    return {way: tuple(map(str, found)) for way, found in readings.items() if set(found) <= set(letters)}


def _is_long(cell: Any) -> bool:
    """Prose, rather than a name, a number, an address or a hash."""
    if isinstance(cell, list):
        return any(map(_is_long, cell)) or _is_long(" ".join(part for part in cell if isinstance(part, str)))
    return isinstance(cell, str) and len(cell) >= 30 and (" " in cell or not cell.isascii())
