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


def save(path: Path, update: int, student: Student, states: tuple[Any, ...]) -> None:
    current = path / f"update-{update}"
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # it remarks on there being one process
        sharded.save(_tensors(student), checkpoint_id=current, no_dist=ranks.SIZE == 1)
    record = {"format": folder.FORMAT, "update": update, "states": [vars(state) for state in states]}
    folder.write(path / "state.json", json.dumps(record))
    if ranks.RANK == 0:
        for older in set(path.glob("update-*")) - {current}:
            shutil.rmtree(older)


def load(path: Path, student: Student, states: tuple[Any, ...]) -> int:
    """Restore the student and the states in place, and return the number of updates done."""
    if not (path / "state.json").exists():
        return 0
    record = json.loads((path / "state.json").read_bytes())
    require(record["format"] <= folder.FORMAT, f"{path} was written by a newer CleanOPD. Upgrade to continue it.")
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        sharded.load(_tensors(student), checkpoint_id=path / f"update-{record['update']}", no_dist=ranks.SIZE == 1)
    for state, values in zip(states, record["states"], strict=True):
        vars(state).update(values)
    return record["update"]


def _tensors(student: Student) -> dict[str, Any]:
    tensors = {}
    for name, weight in student.parameters.items():
        if not (moments := student.optimizer.state[weight]):  # AdamW makes these at its first step; loading needs them
            moments["step"] = torch.zeros((), device=ranks.DEVICE)
            moments["exp_avg"], moments["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
        tensors[name] = {"weight": weight.detach(), **moments}
    return tensors
