"""Reading a run folder, which may be of an earlier release, or still being written. Nothing here imports torch."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeGuard

import yaml

from envs import UsageError, upgraded_args

Record = dict[str, Any]
FORMAT = 1
# These say how the work is done or watched, so a run may resume with other values.
FREE_SETTINGS = frozenset(
    {"out", "eval_every", "save_every", "packing", "micro_batch_tokens", "gradient_checkpointing", "vllm_memory"}
    | {"tensor_parallel", "sharding", "parallel_episodes", "env_workers", "env_timeout", "wandb", "tensorboard"}
)
_REMOVED_SETTINGS: tuple[str, ...] = ("maintainer_cue",)  # CHANGELOG.md says why


def upgrade(config: Record, run: Path | None = None) -> Record:
    """Settings that any release stored, as this one reads them. `run` is the folder that they are from."""
    config = {name: value for name, value in config.items() if name not in _REMOVED_SETTINGS}
    if run and "env_args" in config and "env_revision" not in read_origin(run):
        config["env_args"] = upgraded_args(str(config.get("env")), config["env_args"])
    return config


class _StrictLoader(yaml.SafeLoader):
    """PyYAML would silently keep only the last value of a repeated key."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        mapping = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in mapping.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key '{key.value}'")
            seen.add(str(key.value))
        return mapping


def load_yaml(text: str | bytes) -> Any:
    """`yaml.safe_load`, for which a repeated key is a `YAMLError` too."""
    return yaml.load(text, _StrictLoader)


def is_run(path: Path) -> bool:
    return (path / "config.yaml").is_file()


def read_config(run: Path) -> Record:
    with suppress(OSError, yaml.YAMLError):
        config = load_yaml((run / "config.yaml").read_bytes())
        if isinstance(config, dict) and "student" in config:
            return upgrade(config, run)
    raise UsageError(f"{run / 'config.yaml'} is missing, or is not a run's settings.")


def read_origin(run: Path) -> Record:
    """The name of a run's script, and what it relies on. The first release wrote no such file."""
    return read_json(run / "origin.json") if (run / "origin.json").is_file() else {}


def read_json(path: Path) -> Record:
    with suppress(FileNotFoundError, ValueError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict):
            return content
    raise UsageError(f"{path} is missing, empty or damaged. Restore it from a copy.")


def read_lines(path: Path) -> list[Record]:
    """The records of a JSON Lines log. A missing file has none."""
    return [record for record, _ in stream_lines(path)]


def stream_lines(path: Path, start: int = 0) -> Iterator[tuple[Record, int]]:
    """Each record of a log, and the byte at which its line ends. A kill can leave half a last line, which is none.

    With `start`, only the lines that begin at that byte or later.
    """
    if not path.exists():
        return
    with path.open("rb") as file:
        if start:
            file.seek(start - 1)
            file.readline()
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
            except ValueError:
                if not line.strip() or not line.endswith(b"\n"):
                    continue
                record = None
            if not isinstance(record, dict):
                where = f"line {number} after byte {start}" if start else f"line {number}"
                raise UsageError(f"{path}, {where}, is damaged. Restore the file, or delete that line.")
            yield record, file.tell()


def splits_of(evaluation: dict[str, Record]) -> dict[str, Record]:
    """An evaluation's metrics by split. Those of an agent without its memory count as a further split."""
    splits = {}
    for split, metrics in evaluation.items():
        splits[split] = metrics
        if "no_memory" in metrics:
            splits[f"{split}, with no memory"] = metrics["no_memory"]
    return splits


def is_number(value: object) -> TypeGuard[float]:
    """One that can be drawn and averaged: not null, NaN or about to overflow."""
    return isinstance(value, int | float) and abs(value) < 1e150


def has_own_reward(lines: list[Record]) -> bool:
    """Whether the reward in these metrics or episodes says more than their success does."""
    return any(is_number(line.get("reward")) and line["reward"] != line.get("success") for line in lines)
