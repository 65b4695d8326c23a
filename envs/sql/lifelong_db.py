"""LifelongAgentBench's database tasks (Zheng et al., 2025): read or change one MySQL table, then give an answer.

Unlike upstream, an unreadable reply costs a turn and not the episode, and a change counts only after a final answer.
The splits are our own. It has run only on the copy of the tasks in MemTensor/MemRL.
"""

import ast
import hashlib
import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from envs import Step, UsageError, require_packages
from envs._data import GET_LIFELONG, data_folder, lifelong_tasks
from envs._expert import WithThought
from envs._infrastructure import infrastructure
from envs.sql._database import Database, Result, unfenced

_OBSERVATION_CHARACTERS = 2500  # the answer is copied from a result, so the longest answer must fit
_SPARE_ROWS, _ROW_BYTES = 1000, 10_000  # how far an agent can grow its table
_ANSWER = re.compile(r"final answer:(.*)", re.IGNORECASE | re.DOTALL)
_INSTRUCTIONS = (
    "Carry out a task on a MySQL table, one SQL statement a turn. End a question by giving all rows of its answer, in "
    "order, as in `Final Answer: [(1, 'Ann'), (2, 'Bo')]`. End a change to the table with `Final Answer: done`."
)
_ASK_REASONING = (
    "Reason briefly in <think> </think> tags, then give one statement or the final answer in <action> </action> tags."
)
_ASK_BARE = "Reply with one statement or the final answer."
_READING = (
    "Write one query that returns just the columns that are asked for, in the order in which they are named.",
    "Copy its result after `Final Answer:`, with every row and digit, in the same order.",
)
_WRITING = (
    "Make the change with one statement, and do not repeat it once it has worked. Then reply `Final Answer: done`.",
    "MySQL refuses a subquery on the table that is being changed, unless you wrap it: (SELECT x FROM (...) AS t).",
)


@dataclass(frozen=True)
class _Task:
    instruction: str
    table: str
    columns: list[tuple[str, str]]  # name and type
    rows: list[list[Any]]
    sql: str
    answer: list[list[Any]] | None  # of a question
    md5: str | None  # of the table after a change
    skills: list[str]


class LifelongDb(WithThought):
    """`reasoning` asks for think and action tags, `seconds` limits each statement, and `server` names a server to use
    in place of a private one."""

    instructions = _INSTRUCTIONS
    max_turns = 3
    context = 8192  # a result of digits can take a token for each character
    isolated = True  # a slow statement must not hold up sampling

    def __init__(self, reasoning: bool = True, seconds: float = 5, server: str | None = None):
        require_packages("lifelong_db", "pymysql", "pyarrow")
        self._tasks, self._reasoning = _load(data_folder("LIFELONG_DATA", GET_LIFELONG)), reasoning
        self._database = Database(server, seconds, strict_grouping=True)

    def splits(self) -> dict[str, list[str]]:
        # Upstream has one split. About a fifth is held out, by the table's name, which similar tasks share.
        test = {number for number, task in self._tasks.items() if zlib.crc32(task.table.encode()) % 5 == 0}
        return {"train": [task for task in self._tasks if task not in test], "test": sorted(test, key=int)}

    @infrastructure("MySQL")
    def reset(self, task: str) -> str:
        if task not in self._tasks:
            raise UsageError(f"No LifelongAgentBench database task '{task}'. Ids run from 0 to {len(self._tasks) - 1}.")
        self._task = self._tasks[task]
        self._reference: Result | None = None  # what the reference statement gave, once it has been run
        self._database.begin(_statements(self._task), writable=True)
        columns = ", ".join(name for name, _ in self._task.columns)
        ask = _ASK_REASONING if self._reasoning else _ASK_BARE
        return f"Task: {self._task.instruction}\nTable {self._task.table}: {columns}\n{ask}"

    @infrastructure("MySQL")
    def step(self, action: str) -> Step:
        task = self._task
        if not (final := _ANSWER.match(action.strip())):
            result = self._database.run(action)
            if action == task.sql:
                self._reference = result
            return Step(result.text(_OBSERVATION_CHARACTERS), valid=not result.error)
        success = self._table_hash() == task.md5 if task.answer is None else _matches(final[1], task.answer)
        return Step("Submitted.", done=True, success=success)

    def parse(self, reply: str) -> str:
        """This also reads upstream's two forms: a block of SQL, or a line with the final answer."""
        text = super().parse(reply)
        code, final = unfenced(text), _ANSWER.search(text)
        return final[0] if final and code == text else code

    def task_type(self, task: str) -> str:
        return self._tasks[task].sql.split()[0].lower()

    def goal(self, task: str, opening: str) -> str:
        return self._tasks[task].instruction

    def expert(self) -> str | None:
        if self._reference is None:
            return self._task.sql
        return f"Final Answer: {'done' if self._reference.rows is None else self._reference.rows}"

    def skills(self, task: str) -> str:
        needed = ", ".join(skill.replace("_", " ") for skill in self._tasks[task].skills)
        general = _WRITING if self._tasks[task].answer is None else _READING
        return "\n".join(f"- {skill}" for skill in (*general, f"The statement needs: {needed}."))

    def close(self) -> None:
        self._database.close()

    def _table_hash(self) -> str:
        """The upstream hash. It is computed in SQL there, but MySQL 9.6 no longer has MD5()."""
        with self._database.server.admin(self._database.name) as cursor:
            cursor.execute(f"SELECT {_joined(self._task)} FROM {_quoted(self._task.table)}")
            hashes = sorted(_md5(row)[:5] for (row,) in cursor.fetchall())
        return _md5(",".join(hashes)) if hashes else "None"


def _matches(text: str, answer: Sequence[Sequence[Any]]) -> bool:
    """As upstream reads an answer: rows in round brackets, or one bare row; quotes are optional."""
    text = re.sub(r"""Decimal\(['"]?([^()'"]*)['"]?\)""", r"\1", text.strip())
    if not answer:
        return text == "[]"
    rows = [row.split(",") for row in re.findall(r"\(([^()]*)\)", text) or [text]]
    rows = [[cell.strip() for cell in row if cell.strip()] for row in rows]
    if [len(row) for row in rows] != [len(row) for row in answer]:
        return False
    return all(all(map(_equal, row, wanted)) for row, wanted in zip(rows, answer, strict=True))


def _equal(cell: str, wanted: Any) -> bool:
    if not isinstance(wanted, int | float):
        return str(wanted) in (cell, re.sub(r"""^['"]|['"]$""", "", cell))
    try:
        return math.isclose(float(cell), wanted, rel_tol=1e-6, abs_tol=1e-6)
    except ValueError:
        return False


def _statements(task: _Task) -> list[str]:
    table, columns = _quoted(task.table), ", ".join(f"{_quoted(name)} {kind}" for name, kind in task.columns)
    rows = ", ".join(f"({', '.join(map(_literal, row))})" for row in task.rows)
    return [
        "SET sql_mode = 'STRICT_TRANS_TABLES,NO_BACKSLASH_ESCAPES'",
        # The check and the trigger stop a statement while it runs, before it can fill the disk.
        f"CREATE TABLE {table} ({columns}, CONSTRAINT row_size CHECK (LENGTH({_joined(task)}) <= {_ROW_BYTES}))",
        *([f"INSERT INTO {table} VALUES {rows}"] if rows else []),
        f"CREATE TRIGGER row_count BEFORE INSERT ON {table} FOR EACH ROW "
        f"IF (SELECT COUNT(*) FROM {table}) >= {len(task.rows) + _SPARE_ROWS} "
        "THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'The table is full.'; END IF",
    ]


def _joined(task: _Task) -> str:
    return f"CONCAT_WS(',', {', '.join(_quoted(name) for name, _ in task.columns)})"


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _literal(value: object) -> str:
    return "NULL" if value is None else "'" + str(value).replace("'", "''") + "'"


def _md5(text: str) -> str:
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


@cache
def _load(folder: Path) -> dict[str, _Task]:
    return lifelong_tasks(folder, "db_bench", _task)


def _task(record: dict[str, Any]) -> _Task:
    nested = (record[key] for key in ("table_info", "answer_info", "skill_list"))
    table, answer, skills = (ast.literal_eval(value) if isinstance(value, str) else value for value in nested)
    columns = [(column["name"], column["type"]) for column in table["column_info_list"]]
    return _Task(
        record["instruction"],
        table["name"],
        columns,
        table["row_list"],
        answer["sql"].strip(),
        answer["direct"],
        answer["md5"],
        skills,
    )
