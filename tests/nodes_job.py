"""What test_ranks.py runs on one rank, and on two nodes of two ranks each."""

import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from ranks_job import every_loss
from support import SMALL, lines, recorded_gradients

from baselines import opsd
from common import ranks
from common.policy import Student
from common.settings import Settings


def with_an_average(student, out, updates, **changes):
    """The gradients of these updates, if the teacher is the student's moving average."""
    settings = SMALL | {"teacher_weights": "ema", "ema_rate": 0.5, "updates": updates, "group_size": 2} | changes
    with recorded_gradients() as steps, patch("common.run.charts.Curves.save"):
        opsd.train(opsd.Config(**settings, student=student, out=str(out)))
    return steps


def scenarios(student, teacher, folder):
    by_node = {"sharding": "node", "micro_batch_tokens": 1}
    lengths = [1, 2, 3, 4, 5, 60]
    with patch("common.placement.REPLICATE_UP_TO", 0):
        results = {
            "full": every_loss(student, teacher, lengths, **by_node),
            "lora": every_loss(teacher, student, lengths, lora_rank=2, **by_node),
        }
    results["steps"] = with_an_average(student, folder / "run", 1, sharding="node")
    if ranks.RANK == 0:
        shutil.copytree(folder / "run", folder / "copy")
    results["steps"] += with_an_average(student, folder / "run", 2, sharding="all")
    results["steps"] += with_an_average(student, folder / "run", 3, sharding="node")
    results["episodes"] = lines(folder / "run/episodes.jsonl")
    return results


def own_rows(student, sharding):
    """Of the embedding."""
    return len(Student(Settings(student, sharding=sharding)).parameters["model.embed_tokens.weight"].to_local())


if __name__ == "__main__":
    student, teacher, folder = (argument.partition("=")[2] for argument in sys.argv[1:])
    ranks.start()
    ranks.stop = lambda: None  # one process group serves all the runs
    results = scenarios(student, teacher, Path(folder))
    results["rows"] = {sharding: own_rows(student, sharding) for sharding in ("node", "all")}
    results["interface"] = os.environ["GLOO_SOCKET_IFNAME"]
    torch.save(results, Path(folder, f"rank{ranks.RANK}.pt"))
    ranks.barrier()
