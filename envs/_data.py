"""Finds and reads the files of benchmarks."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from envs import NotInstalledError, UsageError
from envs._tables import as_text, json_lines

_T = TypeVar("_T")
_DOWNLOAD = "Run `hf download {dataset} --repo-type dataset --local-dir FOLDER`, and set {variable} to that folder."
GET_LIFELONG = _DOWNLOAD.format(dataset="csyq/LifelongAgentBench", variable="LIFELONG_DATA")
GET_INTERCODE = "Run `git clone https://github.com/princeton-nlp/intercode`, and set INTERCODE_DATA to that folder."


def data_folder(variable: str, fix: str) -> Path:
    """The folder that an environment variable names."""
    value = os.environ.get(variable)
    if not value:
        raise NotInstalledError(f"{variable} is not set. {fix}")
    folder = Path(value).expanduser().resolve()
    if not folder.is_dir():
        raise NotInstalledError(f"{variable} is {value}, which is no folder. {fix}")
    return folder


def data_file(variable: str, dataset: str, name: str) -> Path:
    """A file of a Hugging Face dataset."""
    fix = _DOWNLOAD.format(dataset=dataset, variable=variable)
    folder = data_folder(variable, fix)
    if not (folder / name).is_file():
        raise NotInstalledError(f"{variable} is {folder}, which has no {name}. {fix}")
    return folder / name


def rows_by_id(path: Path, id_field: str, convert: Callable[[dict[str, Any]], _T]) -> dict[str, _T]:
    """What `convert` makes of each object in a JSON Lines file. It refuses one with ValueError."""
    rows: dict[str, _T] = {}
    try:
        with path.open(encoding="utf-8") as file:
            for place, row in json_lines(file):
                try:
                    id = as_text(row.get(id_field) if isinstance(row, dict) else None, id_field)
                    if id in rows:
                        raise ValueError(f"an earlier line has the {id_field} {id} too.")
                    rows[id] = convert(row)
                except ValueError as error:
                    raise ValueError(f"{place}: {error}") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}, {error}") from None
    if not rows:
        raise UsageError(f"{path} is empty. Download it again.")
    return rows


def lifelong_tasks(folder: Path, part: str, convert: Callable[[dict[str, Any]], _T]) -> dict[str, _T]:
    """What `convert` makes of each row of a part of LifelongAgentBench, by the row's number."""
    import pyarrow.parquet

    paths = sorted(path for path in folder.rglob("*.parquet") if part in str(path))
    if not paths:
        raise UsageError(f"No {part}/*.parquet under {folder}. {GET_LIFELONG}")
    tasks: list[_T] = []
    for path in paths:
        try:
            tasks += map(convert, pyarrow.parquet.ParquetFile(path).read(use_threads=False).to_pylist())
        except (OSError, ValueError, SyntaxError, LookupError, TypeError, AttributeError) as error:
            raise UsageError(f"{path} does not hold the upstream tasks ({error!r}). {GET_LIFELONG}") from None
    return {str(number): task for number, task in enumerate(tasks)}
