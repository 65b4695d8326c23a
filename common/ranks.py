"""The processes of a run. Under plain Python there is one, and every function here still works."""

import os
import sys
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from envs.redaction import printable

_T = TypeVar("_T")

RANK = int(os.environ.get("RANK", 0))
SIZE = int(os.environ.get("WORLD_SIZE", 1))
LOCAL_SIZE = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
_LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))
DEVICE = torch.device("cuda", _LOCAL_RANK) if torch.cuda.is_available() else torch.device("cpu")


def start() -> None:
    """Join the other ranks. This takes no GPU memory: NCCL starts with its first collective."""
    if SIZE > 1 and not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if DEVICE.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=6))  # ranks roll out at their own pace


def stop() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def abort(status: int) -> NoReturn:
    """Exit now. An orderly shutdown would wait for the other ranks, which may be waiting for this one."""
    if SIZE == 1:
        sys.exit(status)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def gather(value: _T, group: dist.ProcessGroup | None = None) -> list[_T]:
    """Every rank's value, in rank order, on every rank. All ranks must call it, or all of the `group`."""
    size = group.size() if group else SIZE
    if size == 1:
        return [value]
    values: list[Any] = [None] * size
    dist.all_gather_object(values, value, group)
    return values


def broadcast(value: _T) -> _T:
    """Rank 0's value, on every rank. All ranks must call it."""
    return gather(value if RANK == 0 else None)[0]  # type: ignore[return-value]


def barrier() -> None:
    gather(None)


def share(items: list[_T]) -> list[_T]:
    """This rank's part of a list. Parts are contiguous, so that a task's rollouts mostly share one prefix cache."""
    return items[len(items) * RANK // SIZE : len(items) * (RANK + 1) // SIZE]


def say(message: str) -> None:
    """Print once for the whole run."""
    if RANK == 0:
        print(printable(message), flush=True)
