"""Reads the rows of a table: a file, or a Hugging Face dataset. A cell's text stays as it was typed."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from envs import UsageError, _jsonl, require_packages

Rows = Iterator[tuple[str, dict[str, Any]]]  # each row after its place, such as "line 3", for messages


def read_file(path: Path) -> Rows:
    readers = {".json": _json, ".csv": _csv, ".tsv": _csv, ".parquet": _parquet}
    try:
        yield from readers.get(path.suffix.lower(), _json_lines)(path)
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from None


def read_dataset(name: str, config: str | None) -> Rows:
    """Each row gains the name of its split. Training rows come last."""
    require_packages("datasets", "datasets")
    import datasets

    try:
        splits = datasets.load_dataset(name, config)
    except Exception as error:  # the hub, the cache and each format have errors of their own
        fix = "To choose one of a dataset's configs: --env_args.config NAME"
        raise UsageError(f"Cannot load hf:{name}: {error.__cause__ or error}\n{fix}") from None
    for split in sorted(splits, key=lambda split: split == "train"):
        batches = splits[split].with_format("arrow").iter(1024)  # as they are stored, so that no image is decoded
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            own = {column: cell for column, cell in row.items() if column.lower() != "split"}
            yield f"{split} row {number}", own | {"split": "" if list(splits) == ["train"] else str(split)}


def _json_lines(path: Path) -> Rows:
    return ((f"line {number}", row) for number, row in _jsonl.read(path, dict, as_stored=True))


def _json(path: Path) -> Rows:
    try:
        rows = json.loads(path.read_text("utf-8-sig"), **_jsonl.AS_STORED)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # JSON Lines, which `datasets` and others save under this suffix
            return _json_lines(path)
        raise UsageError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}).") from None
    except UnicodeError:
        raise
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None
    if isinstance(rows, dict) and len(rows) == 1:  # such as {"data": [...]}
        (rows,) = rows.values()
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise UsageError(f'{path} must hold a list of objects: [{{"question": "...", "answer": "..."}}, ...]')
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _csv(path: Path) -> Rows:
    delimiter, word = ("\t", "tabs") if path.suffix.lower() == ".tsv" else (",", "commas")
    csv.field_size_limit(2**31 - 1)
    header: list[str] = []
    with path.open(encoding="utf-8-sig") as file:  # this reads CRLF inside a cell as LF too
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        place = "line 1"
        try:
            for cells in reader:
                names = [cell.strip().lower() for cell in cells]
                if not header and any(names):
                    header, header_names = cells, names
                    if len(cells) == 1 and any(other in cells[0] for other in ",;|\t"):
                        raise csv.Error(f"the first row must name the columns, with {word} between them")
                    if len(set(filter(None, names))) < len(list(filter(None, names))):
                        raise csv.Error("a column's name appears twice")
                elif any(names) and names != header_names:  # the header again, where two files were joined
                    if any(names[len(header) :]):
                        raise csv.Error(f"it has more cells than the header. Put a cell that holds {word} in quotes")
                    yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
                place = f"line {reader.line_num + 1}"
        except csv.Error as error:
            raise UsageError(f"{path}, {place}: this is not a table of {word}: {error}.") from None


def _parquet(path: Path) -> Rows:
    require_packages("datasets", "pyarrow")
    from pyarrow import ArrowException, parquet

    try:
        rows = (row for batch in parquet.ParquetFile(path).iter_batches(1024) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except ArrowException as error:
        raise UsageError(f"Cannot read {path}: {error}") from None
