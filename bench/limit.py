"""The arithmetic limit of an update: each distinct token once, at the rates of plain transformers at one shape."""

import time
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F

from bench import cases
from common import models
from envs import alfworld

_ROWS, _LENGTH, _REPLIES = 2, 512, 256


def _seconds(work: Callable[[], Any]) -> float:
    """The best of three, after one to warm up."""
    times = []
    for _ in range(4):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def faster_precision() -> Literal["bf16", "fp32"]:
    """A CPU without instructions for bf16 is many times slower in it."""
    single = torch.randn(512, 512)
    half = single.bfloat16()
    return "bf16" if _seconds(lambda: half @ half.T) < _seconds(lambda: single @ single.T) else "fp32"


def limits(case: cases.Case, precision: str, updates: list[dict[str, Any]]) -> list[float]:
    """Seconds for each of our updates."""
    cost = _costs(case, precision)
    return [_limit(case, cost, work) for work in updates]


def _costs(case: cases.Case, precision: str) -> dict[str, float]:
    """Seconds for one token of each kind, and for one optimiser step."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    ids, episodes = torch.randint(1000, (_ROWS, _LENGTH)), case.tasks * case.group_size
    seconds = {"teacher": 0.0, "teacher_head": 0.0}

    def head(model: Any) -> torch.Tensor:
        hidden = torch.randn(_REPLIES, model.config.hidden_size, dtype=dtype, requires_grad=True)
        return F.cross_entropy(model.lm_head(hidden).float(), ids[0, :_REPLIES])

    with torch.no_grad():
        if case.distill:
            model = models.load_model(cases.TEACHER, dtype)
            seconds["teacher"] = _seconds(lambda: model.model(ids, use_cache=False)) / ids.numel()
            seconds["teacher_head"] = _seconds(lambda: head(model)) / _REPLIES
        model = models.load_model(cases.STUDENT, dtype)
        seconds["prefill"] = _seconds(lambda: model.model(ids, use_cache=False)) / ids.numel()
        # One token of each episode, with no past to attend to: no sampler can read its cache in less time.
        seconds["decode"] = _seconds(lambda: model(ids[0, :episodes, None], use_cache=False)) / episodes

    model = models.load_model(cases.STUDENT, torch.float32).requires_grad_()
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16")
    body = autocast(lambda: model.model(ids, use_cache=False).last_hidden_state.sum())
    seconds["train"] = _seconds(lambda: body().backward()) / ids.numel()
    seconds["train_head"] = _seconds(lambda: autocast(head)(model).backward()) / _REPLIES
    optimizer = torch.optim.AdamW(model.parameters(), cases.LR, fused=True)
    seconds["optimiser"] = _seconds(lambda: (torch.nn.utils.clip_grad_norm_(model.parameters(), 1), optimizer.step()))
    return seconds


def _limit(case: cases.Case, cost: dict[str, float], work: dict[str, Any]) -> float:
    distinct, replies = work["distinct_tokens"], work["reply_tokens"]
    sampling = (distinct - replies) * cost["prefill"] + replies * cost["decode"]
    training = distinct * (cost["train"] + cost["teacher"]) + replies * (cost["train_head"] + cost["teacher_head"])
    return sampling + training + cost["optimiser"] + (_replay(work["replies"]) if case.turns > 1 else 0)


def _replay(episodes: list[tuple[str, list[str]]]) -> float:
    """The environment's own time for these episodes, if it were spread evenly over the cores."""
    env = alfworld.Alfworld(**cases.ENV_ARGS)  # type: ignore[arg-type]
    # Loads the engine, which happens once a run. The timed games are of another split, so none is cached by this.
    env.reset(env.splits()["unseen"][0])
    started = time.perf_counter()
    for task, replies in episodes:
        env.reset(task)
        for reply in replies:
            env.step(env.parse(reply))
    env.close()
    return (time.perf_counter() - started) / torch.get_num_threads()
