"""A saved model that shows each reply and observation when it comes, not after the episode."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import fields
from itertools import count
from typing import Any

from common.episodes import Episode
from common.rollouts import Player
from common.run import saved
from common.settings import Settings
from envs import Step
from envs.pool import EnvError
from tools import evaluate


def config(student: str, settings: dict[str, Any]) -> Settings:
    """Prompts and sampling follow `settings`, which may be a method's. The precision suits this machine."""
    shared = {field.name for field in fields(Settings)} - {"student", "precision"}
    known = {name: value for name, value in settings.items() if name in shared}
    return saved.config(Settings, student, **known, precision="auto")


def show_calls(player: Player, say: Callable[[str], None], show: Callable[[Step], None]) -> None:
    """From now on, show what its sampler and its environment answer."""
    submit = player.sampler.submit
    call = player.pool.call

    def shown_submit(*arguments: Any) -> Future[Any]:
        future = submit(*arguments)
        future.add_done_callback(lambda done: say("> " + player.chat.decode(done.result()[0]).replace("\n", "\n| ")))
        return future

    def shown_call(slot: int, method: str, *arguments: Any) -> Future[Any]:
        future = call(slot, method, *arguments)
        if isinstance(future.exception(), EnvError):  # a training would go on, but here this episode is all there is
            raise RuntimeError(f"The environment broke. {future.exception()}")
        if method == "reset":
            say(future.result())
        else:
            show(future.result())
        return future

    vars(player.sampler)["submit"] = shown_submit
    vars(player.pool)["call"] = shown_call


def episodes(player: Player, student: str, memory: str | None, say: Callable[[str], None]) -> Callable[[str], Episode]:
    """A function that plays a task. With `memory`, OPD-Evolver selects notes before it, and writes some after it."""
    numbers = count()
    temperature = player.cfg.eval_temperature
    script = evaluate.script_with_memory(student, memory) if memory else None  # opd_evolver.py, or the run's fork
    if not script:
        return lambda task: player.play_each([task], next(numbers), temperature)[0]
    agent = evaluate.agent_config(script, student, player.cfg, memory)
    bank = script.load_memory(agent)
    say(f"The memory has {len(bank.records)} notes. The model selects among those found, then acts, then writes notes.")

    def play(task: str) -> Episode:
        log = script.Log()
        (wave,) = script.fast_loop(agent, player, bank, log, [task], str(next(numbers)), temperature)
        for label, (record, _) in script.labelled(bank, log.tasks[0]).items():
            say(f"{label} was {'used' if record.id in log.tasks[0].selected else 'found, but not used'}: {record}")
        return wave[0]

    return play
