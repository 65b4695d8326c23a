"""`make bench`: whole updates of ours and of TRL's, in turn, on the same work. docs/performance.md explains it."""

import json
import os
import random
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any, Literal

import torch
from jsonargparse import auto_cli

from bench import cases
from common.chat import first_message
from envs import UsageError, make

_Update = dict[str, Any]  # what `cases.Clock.stop` prints

# Each side's fastest settings on a CPU, ours within TRL's memory.
_SETTINGS: dict[str, dict[str, Any]] = {
    "ours": {"micro_batch_tokens": 2048, "gradient_checkpointing": False},
    "trl": {"per_device_train_batch_size": 4, "pad_to_multiple_of": None, "gradient_checkpointing": False},
}
_WARM_UP = 1  # updates. It makes the optimiser's state and grows the heap
_ENVIRONMENT = {
    # glibc gives each large tensor back to the system, and gets it again a page at a time. That can double TRL's time.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
    "THP_MEM_ALLOC_ENABLE": "1",
    "OMP_NUM_THREADS": str(torch.get_num_threads()),
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "TQDM_DISABLE": "1",
}


def _job(name: str, precision: Literal["bf16", "fp32"], updates: int) -> cases.Job:
    """Every update has games of its own, so that neither side can reuse what it did for another."""
    env, count = make("alfworld", cases.ENV_ARGS), cases.CASES[name].tasks
    games = sorted(env.splits()["seen"])
    tasks = random.Random(0).sample(games, len(games))[: count * (_WARM_UP + updates)]
    prompts = {task: first_message("", env.instructions, env.reset(task)) for task in tasks}
    if cases.CASES[name].group_size == 1:  # with the room first, even the instructions are no shared prefix
        prompts = {task: f"{env.reset(task)}\n\n{env.instructions}" for task in tasks}
    env.close()
    return cases.Job(name, precision, [tasks[i : i + count] for i in range(0, len(tasks), count)], prompts, {})


@contextmanager
def _side(python: str, module: str, job: cases.Job) -> Iterator[Iterator[_Update]]:
    """A process that does one more update whenever it is asked, and rests in between."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def updates(process: Any) -> Iterator[_Update]:
        print(json.dumps(asdict(job)), file=process.stdin, flush=True)
        for line in process.stdout:
            if line.startswith('{"seconds"'):
                yield json.loads(line)
                print(file=process.stdin, flush=True)
        raise RuntimeError(f"{module} ended with status {process.wait()}.")

    with subprocess.Popen([python, "-m", module], **pipes) as process:
        yield updates(process)
        process.communicate()


def _measure(name: str, trl: str, precision: Literal["bf16", "fp32"], updates: int) -> dict[str, list[_Update]]:
    job, results = _job(name, precision, updates), dict[str, list[_Update]](ours=[], trl=[])
    with ExitStack() as stack:
        sides = {}
        for side, python, module in [("ours", sys.executable, "bench.our_side"), ("trl", trl, "bench.trl_side")]:
            settings = _SETTINGS[side]
            if side == "ours" and name in ("multi_turn_history_2", "distill_one_sample"):  # or we take more than TRL
                settings = settings | {"micro_batch_tokens": 1024}
            sides[side] = stack.enter_context(_side(python, module, replace(job, settings=settings)))
        for update in range(1 - _WARM_UP, 1 + updates):
            pair = {side: next(process) for side, process in sides.items()}
            if pair["ours"]["first_prompts"] != pair["trl"]["first_prompts"]:
                raise RuntimeError("The two sides did not get the same prompts.")
            times = ", ".join(f"{side} {result['seconds']:.1f} s" for side, result in pair.items())
            print(f"{name}, {f'update {update}' if update > 0 else 'warm-up'}: {times}", file=sys.stderr)
            for side in pair if update > 0 else []:
                results[side].append(pair[side])
    return results


def _report(name: str, results: dict[str, list[_Update]]) -> float:
    """Print a case's table, and return how many times faster we are."""
    stages = ["rollouts", "teacher", "training", "optimiser"]
    print(f"\n| {name} | seconds | {' | '.join(stages)} | reply tokens | peak GB |\n|---|{'--:|' * 7}")
    for side, updates in results.items():
        seconds = [
            fmean(u["seconds"] for u in updates),
            *(fmean(u["stages"].get(s, 0) for u in updates) for s in stages),
        ]
        label = f"TRL {updates[0]['version']}" if side == "trl" else side
        tokens, peak = fmean(u["reply_tokens"] for u in updates), updates[-1]["peak"]
        print(f"| {label} | {' | '.join(f'{s:.1f}' for s in seconds)} | {tokens:.0f} | {peak / 1e9:.1f} |")
    ours, theirs = ([update["seconds"] for update in results[side]] for side in ("ours", "trl"))
    ratio, ratios = sum(theirs) / sum(ours), [b / a for a, b in zip(ours, theirs, strict=True)]
    print(
        f"\n{ratio:.1f}x TRL's speed ({min(ratios):.1f} to {max(ratios):.1f} by update) in "
        f"{results['ours'][-1]['peak'] / results['trl'][-1]['peak']:.0%} of its memory.",
        flush=True,
    )
    return ratio


def _main(
    trl_python: str,
    only: str | None = None,
    updates: Literal[1, 2, 3, 4, 5] = 3,
    precision: Literal["bf16", "fp32"] = "fp32",
) -> None:
    """Time whole updates against TRL's.

    Args:
        trl_python: the interpreter of an environment that has TRL
        only: one case, instead of all
        updates: how many are timed, after one to warm up
        precision: bf16 is faster on a CPU that has instructions for it, and otherwise many times slower
    """
    if only and only not in cases.CASES:
        raise UsageError(f"--only must be one of {', '.join(cases.CASES)}.")
    print(f"{cases.STUDENT}, {precision}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    os.environ.update(_ENVIRONMENT)  # for all processes that are timed
    ratios = {}
    for name in [only] if only else cases.CASES:
        results = _measure(name, trl_python, precision, updates)
        ratios[name] = round(_report(name, results), 2)
    print(json.dumps(ratios))


if __name__ == "__main__":
    try:
        auto_cli(_main)
    except UsageError as error:
        sys.exit(f"error: {error}")
