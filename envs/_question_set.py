"""A table's rows as tasks: their ids and splits, and what only the whole table can tell."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from envs import UsageError, _answers, _columns, _tables

_TEST_SHARE = 0.2


@dataclass
class QuestionSet:
    rows: dict[str, _columns.Row] = field(default_factory=dict)  # by id
    stored: dict[str, dict[str, Any]] = field(default_factory=dict)  # by id: all columns, for a user's own checker
    unanswered: str = ""  # names the rows without an answer
    warnings: list[str] = field(default_factory=list)


@lru_cache(maxsize=16)
def load(
    source: Path | str, version: object, config: str | None, question: str | None, answer: str | None, keep: bool
) -> QuestionSet:
    """`source` is a file or hf:NAME. All slots of a process share this, and a new `version` has it read again."""
    table = _tables.read_file(source) if isinstance(source, Path) else _tables.read_dataset(source[3:], config)
    rows: dict[str, _columns.Row] = {}  # by place, such as "line 3"
    stored: dict[str, dict[str, Any]] = {}
    columns: dict[str, None] = {}
    for place, cells in table:
        try:
            rows[place] = _columns.read(cells, question, answer)
        except ValueError as error:
            raise UsageError(f"{source}, {place}: {error}") from None
        columns |= dict.fromkeys(cells)
        stored[place] = cells if keep else {}
    if not rows:
        raise UsageError(f"{source} has no questions. docs/envs/questions.md shows how to write them.")

    found = QuestionSet()
    can_be_edited = isinstance(source, Path) and source.suffix.lower() != ".parquet"
    for place in _name_and_split(source, rows, can_be_edited, found.warnings):
        found.rows[rows[place].id], found.stored[rows[place].id] = rows[place], stored[place]
    _letter_answers(rows, found.warnings)

    if missing := [place for place, row in rows.items() if not row.answers]:
        found.unanswered = (
            f'{source}, {missing[0]}: "{answer or "answer"}" is missing or empty, as in {len(missing)} of {len(rows)} '
            f"rows. The columns are: {', '.join(columns)[:200]}. To name another: --env_args.answer COLUMN"
        )
        if answer and len(missing) == len(rows):
            raise UsageError(found.unanswered)
    counts = Counter(name for row in rows.values() for name in row.unseen)
    if unseen := [f'"{name}"' for name, count in counts.items() if count >= len(rows) / 10]:
        found.warnings.append(
            f"the student never sees the long text in {', '.join(unseen)}. If that is part of the question, give a "
            f"template, such as --env_args.question '{{{unseen[0][1:-1]}}} {{{question or 'question'}}}'"
        )
    return found


def _name_and_split(source: Path | str, rows: dict[str, _columns.Row], strict: bool, warnings: list[str]) -> list[str]:
    """Give each row its id and split, and return the places of those that are kept."""
    stems = {place: _digest(row.stem) for place, row in rows.items()}
    named = any(row.split for row in rows.values())
    held_out = set() if named else _held_out(set(stems.values()))
    by_id: dict[str, str] = {}
    by_text: dict[str, str] = {}
    left_out = []
    for place, row in rows.items():
        text = stems[place] if row.text == row.stem else _digest(row.text)
        row.split = row.split or ("test" if stems[place] in held_out else "train")
        has_own_id, row.id = bool(row.id), row.id or stems[place]
        first = rows[by_id.get(row.id, place)]
        differs = _identity(first) != _identity(row)
        if differs and first.text != row.text and (not strict or (row.choices and not has_own_id)):
            row.id = text  # such as "Which is true?" with other choices
            first = rows[by_id.get(row.id, place)]
            differs = _identity(first) != _identity(row)

        fault = ""
        if differs:
            what = "question" if stems[by_id[row.id]] == stems[place] else "id"
            fault = f'{place}: {by_id[row.id]} has the same {what}. Give each its own "id".'
        elif rows[by_text.setdefault(text, place)].split != row.split:
            fault = f"{place}: {by_text[text]} has the same question in another split. Drop one."
        if fault and strict:
            raise UsageError(f"{source}, {fault}")
        if fault or first.choices != row.choices:
            left_out.append(place)
        else:
            by_id.setdefault(row.id, place)
    if left_out:
        warnings.append(f"{len(left_out)} rows repeat another's question and are left out, first {left_out[0]}.")
    return list(by_id.values())


def _identity(row: _columns.Row) -> tuple[object, ...]:
    return row.stem, row.answers, row.hint, row.split, row.type


def _letter_answers(rows: dict[str, _columns.Row], warnings: list[str]) -> None:
    """Read the answers to all rows with choices in the same way, if there is one that fits them all."""
    chosen = {place: row for place, row in rows.items() if row.choices and row.answers}
    ways = list(next(iter(chosen.values())).letters) if chosen else []
    ways = [way for way in ways if all(way in row.letters for row in chosen.values())]
    rivals = [way for way in ways[1:] if way != "an index from 1"]
    doubtful = any(row.letters[way] != row.letters[ways[0]] for way in rivals for row in chosen.values())
    if doubtful or ways == ["an index from 1"]:
        warnings.append(f"each answer is read as {ways[0]}. If that is wrong, give letters.")
    unfit = []
    for place, row in chosen.items():
        own_ways = ways or [way for way in row.letters if way != "an index from 1"]
        if own_ways:
            row.answers = row.letters[own_ways[0]]
        else:
            unfit.append(place)
    if unfit:
        warnings.append(f"{len(unfit)} answers name none of their choices and are matched as text, first {unfit[0]}.")


def _held_out(digests: set[str]) -> set[str]:
    """Each question's own hash decides, so adding lines moves none. Only a split that would be empty takes one."""
    count = sum(int(digest, 16) < _TEST_SHARE * 16 ** len(digest) for digest in digests)
    return set(sorted(digests)[: min(max(count, 1), len(digests) - 1)])


def _digest(text: str) -> str:
    return hashlib.sha256(_answers.plain(text).encode()).hexdigest()[:16]
