"""Everything needed to continue a run: trained weights, the optimiser and the method's own state.

Each rank writes its shards into `update-N/`. Only then is `state.json` replaced, so a kill at any moment leaves one
whole checkpoint. No random state is saved, because none exists: every draw is seeded by what it is for.
"""

import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as sharded

from common import folder, ranks
from common.policy import Student
from common.settings import require


def save(path: Path, update: int, student: Student, states: list[Any]) -> None:
    current = path / f"update-{update}"
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # it remarks on there being one process
        sharded.save(_tensors(student), checkpoint_id=current, no_dist=ranks.SIZE == 1)
    record = {"format": folder.FORMAT, "update": update, "states": {type(s).__name__: vars(s) for s in states}}
    folder.write(path / "state.json", json.dumps(record))
    if ranks.RANK == 0:
        for older in set(path.glob("update-*")) - {current}:
            shutil.rmtree(older)


def load(path: Path, student: Student) -> int:
    """Restore the student in place, and return the number of updates done."""
    if not (record := _record(path)):
        return 0
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        sharded.load(_tensors(student), checkpoint_id=path / f"update-{record['update']}", no_dist=ranks.SIZE == 1)
    return record["update"]


def saved_update(path: Path) -> int:
    return (_record(path) or {"update": 0})["update"]


def restore(path: Path, state: Any) -> None:
    """Restore one of the method's own objects in place. They are stored under the names of their classes."""
    if record := _record(path):
        name = type(state).__name__
        require(name in record["states"], f"{path.parent} holds a run of another script. Give another --out.")
        vars(state).update(record["states"][name])


def _record(path: Path) -> dict[str, Any] | None:
    if not (path / "state.json").exists():
        return None
    record = json.loads((path / "state.json").read_bytes())
    require(record["format"] <= folder.FORMAT, f"{path} was written by a newer CleanOPD. Upgrade to continue it.")
    return record


def _tensors(student: Student) -> dict[str, Any]:
    tensors = {}
    for name, weight in student.parameters.items():
        if not (moments := student.optimizer.state[weight]):  # AdamW makes these at its first step; loading needs them
            moments["step"] = torch.zeros((), device=ranks.DEVICE)
            moments["exp_avg"], moments["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
        tensors[name] = {"weight": weight.detach(), **moments}
    return tensors
