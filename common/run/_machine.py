"""What a run's settings mean on this machine, and whether its GPUs and disk suit the run."""

import importlib.util
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

import torch

from common import models, ranks, vllm_sampler
from common.run import budget
from common.run.adapters import resolve
from common.settings import Settings, require
from envs import UsageError, name_of, require_packages

_S = TypeVar("_S", bound=Settings)
_TINY = 1e7  # parameters. Below this, threads wait for each other more than they work
_LARGE = 1e9  # above this, nobody means to train on the CPU beside an idle GPU


def settled(given: _S) -> _S:
    """A copy in which each name and `auto` is replaced by what it means here. The extras must be installed."""
    cfg = deepcopy(given)
    cfg.student = resolve(str(cfg.student))
    if cfg.chat_template:
        file = Path(cfg.chat_template).expanduser()
        cfg.chat_template = str(file.resolve()) if file.is_file() else resolve(cfg.chat_template)
    cfg.env = name_of(cfg.env)
    if Path(cfg.env).is_file():
        cfg.env = str(Path(cfg.env).resolve())
    elif cfg.env.isidentifier():
        cfg.env = cfg.env.lower()
    cfg.precision = "bf16" if models.compute_dtype(cfg) == torch.bfloat16 else "fp32"
    if cfg.engine == "auto":
        cfg.engine = "vllm" if ranks.DEVICE.type == "cuda" and importlib.util.find_spec("vllm") else "transformers"
        if ranks.DEVICE.type == "cuda" and cfg.engine != "vllm":
            ranks.say('Sampling with transformers. On a GPU, use vLLM instead: pip install ".[vllm]"')
    if cfg.engine == "vllm":
        require_packages("vllm", "vllm")
    if cfg.lora_rank:
        require_packages("lora", "peft")
    if cfg.wandb:
        require_packages("wandb", "wandb")
    if cfg.tensorboard:
        require_packages("tensorboard", "tensorboard")
    return cfg


def worker_count() -> int:
    """Processes a rank for an isolated environment."""
    return min(max((os.cpu_count() or 1) // ranks.LOCAL_SIZE, 1), 8)


def here() -> budget.Machine | None:
    """The run's GPUs, as the smallest of them, or None on a CPU. All ranks must call it."""
    if ranks.DEVICE.type != "cuda":
        return None
    gpu_bytes = min(ranks.gather(torch.cuda.get_device_properties(ranks.DEVICE).total_memory))
    host_bytes = min(ranks.gather(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")))
    return budget.Machine(ranks.SIZE, gpu_bytes, ranks.LOCAL_SIZE, host_bytes)


@contextmanager
def checked(cfg: Settings, folder: Path, done: int) -> Iterator[dict[str, Any]]:
    """Check the driver, the memory and the disk, and give the settings that suit this machine.

    A tiny model runs on one thread, unless the user has chosen.
    """
    student = budget.shape_of(cfg.student)
    _check_driver(student.parameters)
    vllm_sampler.check_tensor_parallel(cfg, student.config, ranks.LOCAL_SIZE)
    chosen = _check_memory(cfg)
    if done < cfg.updates:
        check_disk(folder, budget.disk_bytes(cfg)[0])
    threads = torch.get_num_threads()
    if student.parameters < _TINY and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    on_gpu = ranks.DEVICE.type == "cuda"
    device = torch.cuda.get_device_name(ranks.DEVICE) if on_gpu else f"CPU. Threads a rank: {torch.get_num_threads()}"
    ranks.say(f"Device: {device}. Engine: {cfg.engine}. Precision: {cfg.precision}. Ranks: {ranks.SIZE}.")
    try:
        yield chosen
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def _check_memory(cfg: Settings) -> dict[str, Any]:
    """Refuse a run that cannot fit its GPUs, whatever the plan's error. Returns what the plan has chosen."""
    machine = here()
    if machine is None:
        return {"sharding": "node"} if cfg.sharding == "auto" else {}
    plan = ranks.broadcast(budget.estimate(cfg, machine))  # a rank may have failed to read a teacher's config
    if plan.shortfalls(beyond_error=True):
        raise UsageError(budget.refusal(cfg, machine, plan.shortfalls()))
    if plan.shortfalls():
        ranks.say(f"Warning: this estimate may be too high. {budget.refusal(cfg, machine, plan.shortfalls())}")
    peaks = [f"{plan.needs[phase].needed / budget.GIB:.0f} GiB" for phase in ("train", "rollout")]
    ranks.say(f"With {budget.as_flags(plan.chosen)}, a GPU needs about {peaks[0]} to train and {peaks[1]} to roll out.")
    return plan.chosen


def _check_driver(parameters: int) -> None:
    """torch counts GPUs through the driver's own library, so it also sees those that its CUDA version cannot use."""
    if ranks.DEVICE.type == "cuda" or not torch.cuda.device_count():
        return
    problem = (
        f"This machine has a GPU, but torch, built for CUDA {torch.version.cuda}, cannot use it. Update the NVIDIA "
        'driver (nvidia-smi shows its CUDA version), or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
    )
    require(parameters < _LARGE, problem)
    ranks.say(f"Warning: {problem}")


def check_disk(folder: Path, needed: int) -> None:
    """Refuse a run that would fill the disk. What it has stored already counts towards `needed`."""
    existing = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    usage = shutil.disk_usage(existing)
    needed -= sum(file.stat().st_size for file in folder.glob("*/update-*/*"))
    enough = needed <= usage.free or not usage.total  # some network file systems report nothing
    require(
        ranks.broadcast(enough),
        f"This run needs {needed / 1e9:.1f} GB for checkpoints, but {existing} has {usage.free / 1e9:.1f} GB free. "
        "Make room, give another --out, or save less, with --save_every 0 or --lora_rank.",
    )
