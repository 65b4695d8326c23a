"""Runs many episodes side by side in one thread, so that none waits for another's turn.

An episode is a generator. It yields a future (a reply being sampled, or a step of the environment), and is sent the
result once there is one.
"""

import copyreg
import io
import pickle
import sys
import time
from array import array
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from tqdm import tqdm

from common import _interrupts, ranks
from common.episodes import Turn, shared_length
from common.sampling import Sampler
from envs.pool import Pool

_T = TypeVar("_T")
Job = Generator[Future[Any], Any, _T]

_PATIENCE = 0.25  # a CPU waits for the environment for at most this share of the sampler's last step
_IDLE = 0.01  # seconds between steps of a sampler without work: a rank that shares its engine may bring some
_BAR_AFTER = 30  # seconds. Only a long batch, such as an evaluation, gets a progress bar of its own


@dataclass
class _Running:
    number: int
    job: Job[Any]
    waits_for: Future[Any]


def run_jobs(jobs: Sequence[Callable[[int], Job[_T]]], slots: int, sampler: Sampler, pool: Pool) -> list[_T]:
    """The result of each `job(slot)`. Ranks share the work, and all get all results.

    A slot names an instance of the environment and a cache of the sampler's, which one job uses at a time.
    """
    waiting = ranks.share(list(range(len(jobs))))[::-1]
    free = list(range(slots))[::-1]
    live: dict[int, _Running] = {}  # by slot
    results: dict[int, _T] = {}
    ready: Future[None] = Future()
    ready.set_result(None)

    def advance() -> None:
        for slot, running in list(live.items()):
            try:
                while running.waits_for.done():
                    error = running.waits_for.exception()
                    if error:
                        running.waits_for = running.job.throw(error)
                    else:
                        running.waits_for = running.job.send(running.waits_for.result())
            except StopIteration as end:
                results[running.number] = end.value
                del live[slot]
                free.append(slot)
                sampler.release(slot)

    quiet = ranks.RANK > 0 or not sys.stderr.isatty()
    with tqdm(total=len(waiting), unit="episode", leave=False, delay=_BAR_AFTER, disable=quiet) as bar:
        while (waiting or live) and not _interrupts.requested():
            while waiting and free:
                number = waiting.pop()
                slot = free.pop()
                live[slot] = _Running(number, jobs[number](slot), ready)
            advance()
            bar.update(len(results) - bar.n)
            started = time.monotonic()
            if not sampler.step() and not (waiting and free):
                wait([running.waits_for for running in live.values()], _IDLE, FIRST_COMPLETED)
            elif ranks.DEVICE.type == "cpu":  # workers need these cores, and a quick answer joins the next step
                advance()
                pool.wait(_PATIENCE * (time.monotonic() - started))
    sampler.serve_others()
    _interrupts.check()
    if ranks.SIZE > 1:
        for rank, packed in enumerate(ranks.gather(_packed(results))):
            if rank != ranks.RANK:
                results |= pickle.loads(packed)
    return [results[number] for number in range(len(jobs))]


def _packed(results: Any) -> bytes:
    """Pickled for other ranks. A prompt mostly repeats that of the turn before it, so only the rest is sent."""
    previous = Turn([], [], [])

    def reduce(turn: Turn) -> tuple[Any, ...]:
        nonlocal previous
        shared = shared_length(previous.prompt, turn.prompt)
        others = {name: value for name, value in vars(turn).items() if name != "prompt"}
        arguments = (previous if shared else None, shared, array("I", turn.prompt[shared:]), others)
        previous = turn  # pickle has it from now on, and only refers to it
        return _unpacked, arguments

    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.dispatch_table = {**copyreg.dispatch_table, Turn: reduce}
    pickler.dump(results)
    return buffer.getvalue()


def _unpacked(previous: Turn | None, shared: int, rest: "array[int]", others: dict[str, Any]) -> Turn:
    start = previous.prompt[:shared] if previous else []
    turn = Turn(start + rest.tolist(), [], [])
    vars(turn).update(others)
    return turn
