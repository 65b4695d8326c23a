"""Runs many episodes side by side in one thread, so that none waits for another's turn.

An episode is a generator. It yields a future (a reply being sampled, or a step of the environment), and is sent the
result once there is one.
"""

import sys
import time
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

from tqdm import tqdm

from common import _interrupts, ranks
from common.sampling import Sampler
from envs.pool import Pool

_T = TypeVar("_T")
Job = Generator[Future[Any], Any, _T]

_PATIENCE = 0.25  # a CPU waits for the environment for at most this share of the sampler's last step
_BAR_AFTER = 30  # seconds. Only a long batch, such as an evaluation, gets a progress bar of its own


def run_jobs(start: Callable[[int, int], Job[_T]], count: int, slots: int, sampler: Sampler, pool: Pool) -> list[_T]:
    """The results of `start(number, slot)` for each number below `count`. Ranks share the work, and all get all.

    A slot names an instance of the environment and a cache of the sampler's, which one job uses at a time.
    """
    waiting = ranks.share(list(range(count)))[::-1]
    free = list(range(slots))[::-1]
    live: dict[int, tuple[int, Job[_T], Future[Any]]] = {}  # by slot: the job's number, the job, and what it waits for
    results: dict[int, _T] = {}
    ready: Future[None] = Future()
    ready.set_result(None)

    def advance() -> None:
        for slot, (number, job, future) in list(live.items()):
            try:
                while future.done():
                    error = future.exception()
                    future = job.throw(error) if error else job.send(future.result())
                live[slot] = number, job, future
            except StopIteration as end:
                results[number] = end.value
                del live[slot]
                free.append(slot)
                sampler.release(slot)

    quiet = ranks.RANK > 0 or not sys.stderr.isatty()
    with tqdm(total=len(waiting), unit="episode", leave=False, delay=_BAR_AFTER, disable=quiet) as bar:
        while (waiting or live) and not _interrupts.requested():
            while waiting and free:
                number, slot = waiting.pop(), free.pop()
                live[slot] = number, start(number, slot), ready
            advance()
            bar.update(len(results) - bar.n)
            started = time.monotonic()
            if not sampler.step() and not (waiting and free):
                wait([future for *_, future in live.values()], 1, FIRST_COMPLETED)
            elif ranks.DEVICE.type == "cpu":  # workers need these cores, and a quick answer joins the next step
                advance()
                pool.wait(_PATIENCE * (time.monotonic() - started))
    _interrupts.check()
    return [part[number] for part in ranks.gather(results) for number in sorted(part)]
