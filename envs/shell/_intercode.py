"""Finds and reads InterCode's files."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from envs import UsageError
from envs._data import GET_INTERCODE


@cache
def find(folder: Path, name: str) -> Path | None:
    """The folder may be the upstream checkout, one above it, or its data/, beside which the setup scripts lie."""
    return min(folder.rglob(name), default=None) or min(folder.parent.glob(f"docker/*/{name}"), default=None)


@cache
def read(path: Path, *fields: str) -> list[dict[str, Any]]:
    """Tasks that each have a `query`, a `gold` and these other fields."""
    try:
        rows = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}. {GET_INTERCODE}") from None
    if not isinstance(rows, list):
        raise UsageError(f"{path} must hold a JSON list of tasks. {GET_INTERCODE}")
    for number, row in enumerate(rows, 1):
        texts = isinstance(row, dict) and all(isinstance(row.get(k), str) and row[k].strip() for k in ("query", "gold"))
        if not (texts and all(field in row for field in fields)):
            raise UsageError(
                f"{path}: task {number} must have {', '.join(('query', 'gold', *fields))}. {GET_INTERCODE}"
            )
    return rows
