"""A saved model as a `Player` that shows each reply and observation when it comes, not after the episode."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import fields
from itertools import count
from typing import Any

import opd_evolver
from common.chat import Chat
from common.episodes import Episode
from common.rollouts import Player
from common.run import saved
from common.settings import Settings
from envs import Step, UsageError
from envs.pool import Pool
from tools.evaluate import memory_agent


@contextmanager
def watched(
    student: str, settings: dict[str, Any], say: Callable[[str], None], show: Callable[[Step], None]
) -> Iterator[Player]:
    """Prompts and sampling follow `settings`, which may be a method's. The precision suits this machine."""

    class ShownChat(Chat):
        def decode(self, reply: list[int]) -> str:
            say("> " + (text := super().decode(reply)).replace("\n", "\n| "))
            return text

    class ShownPool(Pool):
        def call(self, slot: int, method: str, *arguments: str) -> Future[Any]:
            future = super().call(slot, method, *arguments)
            if error := future.exception():  # a training would leave the episode out; here it is all there is
                raise error if isinstance(error, UsageError) else RuntimeError(f"Environment error. {error}")
            (show if method == "step" else say)(future.result())
            return future

    known = {field.name: settings[field.name] for field in fields(Settings) if field.name in settings}
    known.pop("student", None)
    with saved.player(saved.config(Settings, student, **known | {"precision": "auto"}), ShownChat, ShownPool) as player:
        yield player


def episodes(player: Player, student: str, memory: str | None, say: Callable[[str], None]) -> Callable[[str], Episode]:
    """A function that plays a task. With `memory`, OPD-Evolver selects notes before it, and writes some after it."""
    numbers, temperature = count(), player.cfg.eval_temperature
    agent = memory_agent(student, player.cfg, memory) if memory else None
    if not agent:
        return lambda task: player.play([task], 1, next(numbers), temperature)[0][0]
    bank = opd_evolver.load_memory(agent)
    say(f"The memory has {len(bank.records)} notes. The model selects among those found, then acts, then writes notes.")

    def play(task: str) -> Episode:
        log = opd_evolver.Log()
        ((episode,),) = opd_evolver.fast_loop(agent, player, bank, log, [task], str(next(numbers)), temperature)
        for label, (record, _) in opd_evolver.labelled(bank, log.tasks[0]).items():
            say(f"{label} was {'used' if record.id in log.tasks[0].selected else 'found, but not used'}: {record}")
        return episode

    return play
