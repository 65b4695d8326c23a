"""InterCode-SQL (Yang et al., 2023): Spider's questions, answered by querying a MySQL database and submitting.

Upstream scores every turn and shows the reward; here one `submit` decides, and the agent may only read. The splits are
our own. Spider is by Yu et al., under CC BY-SA 4.0. Each rank starts a private MySQL server, unless `server` names one.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any

from envs import Step, UsageError, require_packages
from envs._data import GET_INTERCODE, data_folder
from envs._expert import WithThought
from envs._infrastructure import infrastructure
from envs.sql._database import Database, Result, unfenced

_OBSERVATION_CHARACTERS = 1000
_INSTRUCTIONS = (
    "Answer a question about a MySQL database, one SQL statement a turn. `SHOW TABLES` and `DESCRIBE name` show what "
    "it holds. When the result of your latest statement is the answer, with no other rows or columns, reply `submit`."
)
_ASK_REASONING = (
    "Reason briefly in <think> </think> tags, then give one statement or submit in <action> </action> tags."
)
_ASK_BARE = "Reply with one statement or submit, such as:\nSHOW TABLES"
_GENERAL_SKILLS = (
    "Do not guess names: `SHOW TABLES`, then `DESCRIBE` the tables that you need.",
    "Select only the columns that the question asks for, in its order. Sort only if it asks for an order.",
    "If a filter finds nothing, look at how the column's values are spelled.",
    "Only the latest result counts, so `submit` straight after the query that answers the question.",
)
_SKILLS = {  # by what the reference query contains
    r"\bJOIN\b": "The answer needs more than one table: join them on their key columns.",
    r"\bGROUP BY\b": "Use GROUP BY, and put any condition on a count or sum in HAVING.",
    r"\bLIMIT\b": "For the most, the least or the first few, use ORDER BY with LIMIT.",
    r"\(\s*SELECT\b": "Work out the value or the list to compare with in a subquery.",
    r"\b(UNION|INTERSECT|EXCEPT)\b": "Write a query for each condition, and use UNION, INTERSECT or EXCEPT.",
    r"\bDISTINCT\b": "Remove repeats with DISTINCT.",
}


class IntercodeSql(WithThought):
    """`reasoning` asks for think and action tags, `schema` lists the tables and columns at the start, `seconds` limits
    each statement, and `server` names a server to use in place of a private one."""

    instructions = _INSTRUCTIONS
    max_turns = 10
    context = 8192  # a result of digits can take a token for each character
    isolated = True  # a slow statement must not hold up sampling

    def __init__(self, reasoning: bool = True, schema: bool = False, seconds: float = 5, server: str | None = None):
        require_packages("intercode_sql", "pymysql")
        self._tasks, self._dumps = _load(data_folder("INTERCODE_DATA", GET_INTERCODE))
        self._reasoning, self._schema = reasoning, schema
        # Spider's queries were written for SQLite, and some select columns that they do not group by.
        self._database = Database(server, seconds, strict_grouping=False)
        if server:
            with self._database.server.admin() as cursor:
                cursor.execute("SELECT @@lower_case_table_names")
                (ignores_case,) = cursor.fetchone()
            if not ignores_case:
                self.close()
                raise UsageError(
                    f"Spider's queries ignore the case of table names, and {server} does not. Name a server that was "
                    "initialised with --lower-case-table-names=1, or none, to get a private one."
                )

    def splits(self) -> dict[str, list[str]]:
        # Most queries are asked for twice, in other words. So whole databases are held out: every fourth.
        held_out = sorted({record["db"] for record in self._tasks.values()})[::4]
        return {
            "train": [task for task, record in self._tasks.items() if record["db"] not in held_out],
            "test": [task for task, record in self._tasks.items() if record["db"] in held_out],
        }

    @infrastructure("MySQL")
    def reset(self, task: str) -> str:
        if task not in self._tasks:
            raise UsageError(f"No InterCode-SQL task '{task}'. An id looks like {next(iter(self._tasks))}.")
        self._task, self._latest = self._tasks[task], Result()
        self._actions: list[str] = []
        self._database.begin(self._dumps[self._task["db"]], writable=False)
        tables = [f"Table {name}: {', '.join(columns)}" for name, columns in self._task["db_tables"].items()]
        ask = _ASK_REASONING if self._reasoning else _ASK_BARE
        return "\n".join([*(tables if self._schema else []), f"Question: {self._task['query']}", ask])

    @infrastructure("MySQL")
    def step(self, action: str) -> Step:
        if not action.strip():  # the latest result stays the answer
            return Step(self._database.run("").text(_OBSERVATION_CHARACTERS), valid=False, score=0.0)
        if not action.lstrip().lower().startswith("submit"):
            self._actions.append(action)
            self._latest = self._database.run(action)
            return Step(self._latest.text(_OBSERVATION_CHARACTERS), valid=not self._latest.error, score=0.0)
        answer, gold = self._latest, self._database.run(self._task["gold"])
        if gold.rows is None:
            raise RuntimeError(f"The reference query failed: {self._task['gold']}\n{gold.error}")
        score = 0.0 if answer.rows is None else _reward(answer.rows, gold.rows)
        # Any empty result matches an empty answer. So that `SELECT 1 WHERE 0` fails, the columns must match too.
        success = score == 1 and (bool(gold.rows) or answer.columns == gold.columns)
        return Step("Submitted.", done=True, success=success, score=score)

    def parse(self, reply: str) -> str:
        return unfenced(super().parse(reply))

    def task_type(self, task: str) -> str:
        return self._tasks[task]["hardness"]

    def goal(self, task: str, opening: str) -> str:
        return self._tasks[task]["query"]

    def expert(self) -> str | None:
        """Looks at the tables that the reference query names, as a player must, then runs it."""
        gold = self._task["gold"]
        if self._actions[-1:] == [gold]:
            return "submit"
        named = {name.lower() for name in re.findall(r"(?i)\b(?:FROM|JOIN)\s+([\w`]+)", gold)}
        looks = [] if self._schema else ["SHOW TABLES", *(f"DESCRIBE {name}" for name in sorted(named))]
        return next((look for look in looks if look not in self._actions), gold)

    def skills(self, task: str) -> str:
        own = [skill for pattern, skill in _SKILLS.items() if re.search(pattern, self._tasks[task]["gold"], re.I)]
        return "\n".join(f"- {skill}" for skill in (*_GENERAL_SKILLS, *own))

    def close(self) -> None:
        self._database.close()


def _reward(answer: Sequence[object], gold: Sequence[object]) -> float:
    """The upstream reward: intersection over union of the printed rows, times Kendall's tau-b of those in common."""
    ours, theirs = [str(row) for row in answer], [str(row) for row in gold]
    if ours == theirs:
        return 1.0
    common = Counter(ours) & Counter(theirs)
    overlap = common.total() / (Counter(ours) | Counter(theirs)).total()
    pairs = combinations(zip(_among(ours, common), _among(theirs, common), strict=True), 2)
    signs = Counter(((a > b) - (a < b), (x > y) - (x < y)) for (a, x), (b, y) in pairs)
    untied = sum(count for (first, _), count in signs.items() if first)  # alike on both sides: they hold the same rows
    agreement = sum(first * second * count for (first, second), count in signs.items())
    return round(overlap * agreement / untied, 2) if untied else overlap


def _among(rows: list[str], allowed: Counter[str]) -> list[str]:
    """The first occurrences of each row, as many as are allowed."""
    left, kept = allowed.copy(), []
    for row in rows:
        if left[row] > 0:
            left[row] -= 1
            kept.append(row)
    return kept


@cache
def _load(root: Path) -> tuple[dict[str, dict[str, Any]], dict[str, list[str]]]:
    """The tasks by id, and for each database the statements that fill it."""
    tasks_path, dump_path = _find(root, "ic_spider_dev.json"), _find(root, "ic_spider_dbs.sql")
    try:
        # The dump also makes an all-powerful account and picks its own database names. Only tables are taken from it.
        parts = re.split(r"(?m)^USE `(\w+)`;", dump_path.read_text(encoding="utf-8-sig"))
        dumps = {name: _statements(text) for name, text in zip(parts[1::2], parts[2::2], strict=True)}
    except ValueError as error:
        raise UsageError(f"{dump_path} is not the upstream dump ({error}). {GET_INTERCODE}") from None
    try:
        tasks = {
            f"{record['db']}/{number}": {key: record[key] for key in ("db", "query", "hardness", "db_tables")}
            | {"gold": _fixed(record["gold"].strip())}
            for number, record in enumerate(json.loads(tasks_path.read_bytes()))
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{tasks_path} is not the upstream list of tasks ({error!r}). {GET_INTERCODE}") from None
    if missing := {record["db"] for record in tasks.values()} - set(dumps):
        raise UsageError(f"{dump_path} lacks the database {min(missing)}. {GET_INTERCODE}")
    return tasks, dumps


def _fixed(gold: str) -> str:
    """Three reference queries are in SQLite's dialect, which MySQL refuses."""
    gold = re.sub(r"FROM SHOW$", "FROM `show`", gold).replace("COUNT (*)", "COUNT(*)")
    return re.sub(r"^(SELECT COUNT\(\*\) FROM \(.*\))$", r"\1 AS t", gold)


def _statements(dump: str) -> list[str]:
    statements = re.findall(r"(?ms)^((?:CREATE TABLE|INSERT INTO) `\w+` .*?);[ \t]*$", dump)
    # Statistics that arrived later, in the background, would change query plans, and with them the order of rows.
    analyses = [f"ANALYZE TABLE {table}" for table in re.findall(r"(?m)^CREATE TABLE (`\w+`) ", dump)]
    return [
        "SET foreign_key_checks = 0, sql_mode = 'NO_AUTO_VALUE_ON_ZERO', time_zone = '+00:00'",
        *statements,
        *analyses,
    ]


def _find(root: Path, name: str) -> Path:
    if not (paths := sorted(root.rglob(name))):
        raise UsageError(f"No {name} under {root}. {GET_INTERCODE}")
    return paths[0]
