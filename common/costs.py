"""Where an update's time and memory go. `run.log` writes it down, under names that begin with `perf/`."""

import resource
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from common import ranks

PHASES = ("weights", "rollouts", "scoring", "training", "optimizer", "other")

tokens: Counter[str] = Counter()  # those of this rank, `sampled` and `trained`
_seconds: dict[str, float] = defaultdict(float)
_gpu_bytes: dict[str, int] = defaultdict(int)  # the most that was in use at the end of each phase
_open = ["other"]  # the phases that have begun, the innermost last
_since = time.monotonic()


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Count the time inside towards `name`, less that of any phase within. It also serves as a decorator."""
    if name == _open[-1]:
        yield
        return
    _read_clock()
    _open.append(name)
    try:
        yield
        _read_clock()
        if ranks.DEVICE.type == "cuda":
            # torch's own statistics count a sleeping vLLM's memory, which is free. So ask the driver. torch keeps
            # what it has once taken until vLLM wakes, so the end of a phase still shows its peak.
            free, total = torch.cuda.mem_get_info(ranks.DEVICE)
            _gpu_bytes[name] = max(_gpu_bytes[name], total - free)
    finally:
        _open.pop()


def reset() -> None:
    """An update begins."""
    _read_clock()
    tokens.clear()
    _seconds.clear()
    _gpu_bytes.clear()


def metrics() -> dict[str, float | None]:
    """Since `reset`: this rank's seconds, all ranks' tokens, and the fullest rank's memory. All ranks must call it."""
    _read_clock()
    own_bytes = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)}
    if ranks.DEVICE.type == "cuda":
        own_bytes["train"] = max(_gpu_bytes[name] for name in ("scoring", "training", "optimizer"))
        own_bytes["rollout"] = _gpu_bytes["rollouts"]
    all_tokens, all_bytes = zip(*ranks.gather((tokens, own_bytes)), strict=True)

    found: dict[str, float | None] = {"seconds": round(sum(_seconds.values()), 3)}
    for name in PHASES:
        found[f"perf/{name}_seconds"] = round(_seconds[name], 3)
    for kind, name in [("sampled", "rollouts"), ("trained", "training")]:
        count = sum(of_rank[kind] for of_rank in all_tokens)
        found[f"perf/{kind}_tokens_per_second"] = round(count / _seconds[name], 1) if _seconds[name] else None
    for kind in own_bytes:
        found[f"perf/{kind}_gib"] = round(max(of_rank[kind] for of_rank in all_bytes) / 2**30, 2)
    return found


def _read_clock() -> None:
    """The time since the last reading goes to the innermost phase."""
    global _since
    if ranks.DEVICE.type == "cuda":
        torch.cuda.synchronize(ranks.DEVICE)  # or the kernels that are still queued would count towards the next phase
    now = time.monotonic()
    _seconds[_open[-1]] += now - _since
    _since = now
