"""Reading a run folder that may still be written to. A missing file is empty, and half a line is no record."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TypeGuard

import yaml

Record = dict[str, Any]
LONGEST_LINE = 16_000_000  # bytes, in a log that is only sampled
_END, _PROBE, _PROBES = 1_000_000, 200_000, 12


def is_number(value: object) -> TypeGuard[float]:
    """One that can be drawn and averaged: not null, NaN or about to overflow."""
    return isinstance(value, int | float) and abs(value) < 1e150


def read_config(folder: Path) -> Record:
    try:
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    return config if isinstance(config, dict) else {}


def read_json(path: Path) -> Record:
    try:
        return _parse(path.read_bytes())
    except FileNotFoundError:
        return {}


def read_lines(path: Path) -> list[Record]:
    if not path.is_file():
        return []
    with path.open("rb") as file:
        return _records(file)


def sample_lines(path: Path) -> list[Record]:
    """The records at both ends of a log and at a few places between. The cost does not grow with its length."""
    if not path.is_file():
        return []
    size = path.stat().st_size
    probes = [size * (i + 1) // (_PROBES + 1) for i in range(_PROBES)]
    with path.open("rb") as file:
        tail = max(size - _END, 0)
        while tail > max(size - 2 * LONGEST_LINE, 0) and not _records(_lines_from(file, tail, size)):
            tail = max(size - 2 * (size - tail), 0)  # the last whole line begins further back
        records, done = [], 0
        for start, stop in sorted([(0, _END), *((probe, probe + _PROBE) for probe in probes), (tail, size)]):
            if stop > done:
                records += _records(_lines_from(file, max(start, done), stop))
                done = stop
    return records


def _lines_from(file: IO[bytes], start: int, stop: int) -> Iterator[bytes]:
    """The lines that begin between two offsets."""
    file.seek(max(start - 1, 0))
    if start:
        file.readline(stop - start + 1)
    while file.tell() < stop and (line := file.readline(LONGEST_LINE)):
        yield line


def _records(lines: Iterable[bytes]) -> list[Record]:
    return [record for record in map(_parse, lines) if is_number(record.get("update"))]


def _parse(data: bytes) -> Record:
    try:
        record = json.loads(data)
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}


def has_own_reward(lines: list[Record]) -> bool:
    """Whether the reward in these metrics or episodes says more than their success does."""
    return any(is_number(line.get("reward")) and line["reward"] != line.get("success") for line in lines)
