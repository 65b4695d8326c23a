"""Reads the rows of a table: a file, a folder or a Hugging Face dataset. A cell's text stays as it was typed."""

import csv
import gzip
import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import dropwhile
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import charset_normalizer

from envs import NotInstalledError, UsageError, require_packages

Rows = Iterator[tuple[str, Any]]  # each row after its place, such as "line 3", for messages
SPREADSHEETS = (".csv", ".tsv", ".txt", ".xlsx")  # these hold a list as text
_ABOVE_HEADER = 50  # at most this many lines of titles and notes


def read(source: Path | str, config: str | None, names: list[str]) -> Rows:
    """The question's column has one of these `names`, by which the header is found. A bad table raises ValueError."""
    names = names + [name.partition(".")[0] for name in names]
    try:
        if isinstance(source, str) or source.is_dir():
            yield from _dataset(source, config)
        elif suffix_of(source) == ".parquet":
            require_packages("datasets", "pyarrow")
            from pyarrow import parquet

            yield from _numbered(_from_arrow(parquet.ParquetFile(source).iter_batches(1024)))
        elif suffix_of(source) == ".xlsx":
            yield from _workbook(source, names)
        elif suffix_of(source) in SPREADSHEETS:
            yield from _csv(_decoded(source).split("\n"), names, "\t,;|" if suffix_of(source) == ".tsv" else ",\t;|")
        else:
            yield from _json(_decoded(source), names)
    except (OSError, EOFError, zlib.error, BadZipFile) as error:
        raise ValueError(f"it cannot be read: {error}") from None


def suffix_of(source: Path | str) -> str:
    return Path(str(source).lower().removesuffix(".gz")).suffix


def as_text(cell: Any, name: str, needed: bool = True) -> str:
    """If the cell is not `needed`, it may be missing or empty."""
    if isinstance(cell, list | dict | bytes):
        raise ValueError(f'"{name}" must be a text or a number, not a list or an object.')
    is_missing = cell is None or (isinstance(cell, float) and math.isnan(cell))
    spelled = "" if is_missing else json.dumps(cell) if isinstance(cell, bool) else str(cell).strip()
    if needed and not spelled:
        raise ValueError(f'"{name}" is missing or empty.')
    return spelled.encode(errors="replace").decode()  # JSON can spell half a character, which no tokenizer takes


def _decoded(path: Path) -> str:
    data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    encodings = ["utf_8", "utf_16", "cp1252"]  # those that Excel and Notepad write
    match = charset_normalizer.from_bytes(data, cp_isolation=encodings, preemptive_behaviour=False).best()
    if match is None:
        raise ValueError("its text is in an unknown encoding. Save it as UTF-8.")
    return str(match).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _joined(parts: dict[str, Rows], are_splits: bool = False) -> Rows:
    """Several lists or sheets as one table. If one is called train or test, their names are the splits."""
    are_splits |= len(parts) > 1 and any(name.lower() in ("train", "test") for name in parts)
    for name, rows in parts.items():
        for place, row in rows:
            if are_splits and isinstance(row, dict):
                row = {column: cell for column, cell in row.items() if column.lower() != "split"} | {"split": name}
            yield f"{name} {place}".lstrip(), row


def _numbered(rows: Iterable[Any]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _has_question(columns: Any, names: list[str]) -> bool:
    return isinstance(columns, dict | list) and any(str(column).strip().lower() in names for column in columns)


# JSON


class _Number(float):
    """It prints as it was typed: an id 1.10 is not 1.1."""

    def __init__(self, typed: str) -> None:
        self._typed = typed

    def __str__(self) -> str:
        return self._typed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of a key with two values, `json` would silently keep the last."""
    row = dict(pairs)
    if len(row) < len(pairs):
        for key, value in pairs:
            if row[key] != value:
                raise ValueError(f'"{key:.80}" appears twice in one object')
    return row


_JSON = json.JSONDecoder(parse_float=_Number, parse_constant=lambda _: None, object_pairs_hook=_without_repeats)


def _json(text: str, names: list[str]) -> Rows:
    """One JSON value, or one on each line. Either is saved under .json and under .jsonl."""
    try:
        table = _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        if re.match(r"\s*(\[|\{\s*\n)", text):
            raise ValueError(f"this is not JSON ({error}).") from None
        return json_lines(text.split("\n"))
    if not isinstance(table, dict):
        return _numbered(table if isinstance(table, list) else [table])
    if _has_question(table, names) and all(isinstance(column, dict) for column in table.values()):  # pandas' default
        indices = next(iter(table.values()))
        return _numbered({name: column.get(index) for name, column in table.items()} for index in indices)
    lists = {name: rows for name, rows in table.items() if isinstance(rows, list) and rows}
    parts = {name: _numbered(rows) for name, rows in lists.items() if _has_question(rows[0], names)}
    return _joined(parts) if parts and not _has_question(table, names) else iter([("line 1", table)])


def json_lines(lines: Iterable[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        try:
            row = _JSON.decode(line.removeprefix("\ufeff")) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            raise ValueError(f"line {number}: this is not JSON ({getattr(error, 'msg', error)}).") from None
        if row != {}:
            yield f"line {number}", row


# Spreadsheets


def _csv(lines: list[str], names: list[str], separators: str) -> Rows:
    """The header is the first line that names the question's column, and its separator is the table's."""
    csv.field_size_limit(2**31 - 1)
    for start, line in enumerate(lines[:_ABOVE_HEADER]):
        for separator in separators:
            if _has_question(next(csv.reader([line], delimiter=separator, skipinitialspace=True)), names):
                return _under_header(_cells(lines[start:], start + 1, separator))
    raise _no_header(names, next((line for line in lines if line.strip(", ")), "nothing"))


def _cells(lines: list[str], first: int, separator: str) -> Rows:
    tabs = lines[0].count("\t")
    if separator == "\t" and tabs and all(line.count("\t") == tabs for line in lines if line.strip()):
        # Each line is a row. A plain TSV has no quoting, so a quote is text unless it encloses a whole cell.
        for number, line in enumerate(lines, first):
            yield f"line {number}", [_unquoted(cell) for cell in line.split("\t")]
        return
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=True)
    place = f"line {first}"
    try:
        for cells in reader:
            yield place, cells
            place = f"line {first + reader.line_num}"
    except csv.Error as error:
        raise ValueError(f"{place}: its quotes do not match ({error}). Double a quote inside a quoted cell.") from None


def _unquoted(cell: str) -> str:
    quoted = re.fullmatch(r' *"((?:[^"]|"")*)"', cell)
    return quoted[1].replace('""', '"') if quoted else cell


def _under_header(rows: Rows) -> Rows:
    place, header = next(rows)
    names = [cell.strip().lower() for cell in header]
    if any(name and names.count(name) > 1 for name in names):
        raise ValueError(f"{place}: a column's name appears twice.")
    for place, cells in rows:
        texts = [cell.strip().lower() for cell in cells]
        if any(texts[len(header) :]):
            raise ValueError(f"{place}: it has more cells than the header. Put a cell with a separator in quotes.")
        if "".join(texts) not in ("", "```") and texts != names:  # the header again, where two files were joined
            yield place, {column: cell for column, cell in zip(header, cells, strict=False) if column.strip()}


def _no_header(names: list[str], start: object) -> ValueError:
    fix = "To name another: --env_args.question COLUMN"
    return ValueError(f'no row names the column "{names[0]}". It begins with: {start!s:.200}\n{fix}')


def _workbook(path: Path, names: list[str]) -> Rows:
    """Every visible sheet that has the question's column."""
    require_packages("xlsx", "openpyxl")
    import openpyxl

    sheets = [sheet for sheet in openpyxl.load_workbook(path, data_only=True) if sheet.sheet_state == "visible"]
    parts = {}
    for sheet in sheets:
        rows = _numbered([_as_typed(cell) for cell in row] for row in sheet.values)
        from_header = list(dropwhile(lambda row: not _has_question(row[1], names), rows))
        if from_header:
            parts[sheet.title] = _under_header(iter(from_header))
    if not parts:
        raise _no_header(names, next(sheets[0].values, "nothing"))
    return _joined(parts)


def _as_typed(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:.15g}"  # Excel's own precision, at which 0.1 + 0.2 is 0.3
    if hasattr(cell, "year"):
        return str(cell).removesuffix(" 00:00:00")
    return "" if cell is None else str(cell)


# Arrow


def _dataset(source: Path | str, config: str | None) -> Rows:
    """hf:NAME, or a folder."""
    is_saved = isinstance(source, Path) and any((source / f).exists() for f in ("state.json", "dataset_dict.json"))
    if isinstance(source, Path) and not is_saved and not any(source.rglob("*.parquet")):
        raise ValueError("this folder holds neither Parquet files nor a dataset from `save_to_disk`.")
    require_packages("datasets", "datasets")
    import datasets

    name = source[len("hf:") :] if isinstance(source, str) else str(source)
    try:
        loaded = datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name, config)
    except Exception as error:  # the hub, the cache and each format have errors of their own
        fix = "To choose one of a dataset's configs: --env_args.config NAME"
        kind = NotInstalledError if isinstance(error, ConnectionError) else UsageError
        raise kind(f"Cannot load {source}: {error.__cause__ or error}\n{fix}") from None
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    # In Arrow's format no image is decoded.
    parts = {str(split): _numbered(_from_arrow(splits[split].with_format("arrow").iter(1024))) for split in splits}
    if list(parts) == ["train"]:  # which is the name of any table without splits
        return parts["train"] if isinstance(source, Path) else _joined({"": parts["train"]}, are_splits=True)
    return _joined(parts, are_splits=True)


def _from_arrow(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for index, field in enumerate(batch.schema):
            if field.type == "float32":  # through its shortest text, or 0.1 would become 0.10000000149
                batch = batch.set_column(index, field.name, batch[index].cast("string").cast("float64"))
        yield from batch.to_pylist()
