"""A training that must finish before this one starts, such as a teacher's. Its result is kept and reused."""

import importlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from common import models, ranks
from common.run import _machine, budget, files, folder, records, stopping
from common.run.command_line import errors_as_messages
from common.settings import Settings, require
from envs import make, tasks_of

_OF_EVALUATION = ("eval_tasks", "eval_samples", "eval_temperature")  # a stage may differ in these


def train_stage(module: str, cfg: Settings, **changes: Any) -> Path:
    """Train with `module` on all ranks, with the shared settings of `cfg` and `changes`, and return its folder.

    Call it before `Run.load`. The stage gets processes of its own, since vLLM allows one sleeping engine in a process
    and destroys the process group when it shuts down.
    """
    require(
        not cfg.env.startswith("class:"),
        f"Another process trains the teacher, and cannot import {cfg.env}. Save the class in a .py file.",
    )
    cfg = _machine.settled(cfg)
    models.map_model(cfg.student)  # a broken student should not show after the stage
    settings = {setting.name: getattr(cfg, setting.name) for setting in fields(Settings)}
    settings |= {"max_env_steps": None, "keep_models": "last", "best_split": None}  # those are the student's
    settings = folder.plain(settings | changes, finite=False)
    if not settings["eval_tasks"]:
        settings["eval_env"] = None

    name = ranks.broadcast(_name(module, settings) if ranks.RANK == 0 else "")
    out = Path("runs", "stages", name)
    with _alone_with(Path("runs", ".stages", name)):
        if ranks.broadcast((out / "result.json").is_file()):
            ranks.say(f"Reusing {out}, which was trained with the same settings.")
        else:
            _train(module, cfg, settings, out)
    return out


def _name(module: str, settings: dict[str, Any]) -> str:
    """It is the same for two stages that would give the same weights, wherever their files are."""
    with closing(make(settings["env"], settings["env_args"])) as env:
        tasks = records.digest_of_tasks(tasks_of(env))
    decisive = {name: value for name, value in settings.items() if name not in {*files.FREE_SETTINGS, *_OF_EVALUATION}}
    decisive["eval_env"] = Settings(eval_env=settings["eval_env"]).eval_envs  # their tasks are not trained on
    digest = records.digest([module, folder.by_content(decisive), tasks])
    return f"{Path(settings['student']).name}-{Path(settings['env']).stem}-{digest}"


@contextmanager
def _alone_with(file: Path) -> Iterator[None]:
    """Runs of a sweep that need the same stage take turns: the first trains it, and the others then find it."""
    lock = FileLock(file)

    def is_ours(seconds: float) -> bool:
        if ranks.RANK == 0:
            with suppress(Timeout):
                lock.acquire(seconds)
        return ranks.broadcast(lock.is_locked)

    if not is_ours(0):
        ranks.say("Another run is training the same teacher. Waiting for it.")
        while not is_ours(60):  # the other ranks would time out in one long wait
            pass
    try:
        yield
    finally:
        lock.release()


def _train(module: str, cfg: Settings, settings: dict[str, Any], out: Path) -> None:
    if ranks.broadcast(files.is_run(out)):  # it was stopped, and must end as it began
        settings |= {name: value for name, value in files.read_config(out).items() if name in _OF_EVALUATION}
    shared = Settings(**{field.name: settings[field.name] for field in fields(Settings)})
    machine = _machine.here()
    settings["tensor_parallel"] = budget.smallest_engine(shared, machine) if machine else 1  # its model is another
    students_folder = Path(cfg.out or "runs").expanduser()
    if not students_folder.exists() or students_folder.stat().st_dev == Path().stat().st_dev:
        _, kept = budget.disk_bytes(shared)
        peak, _ = budget.disk_bytes(cfg)
        _machine.check_disk(out, kept + peak)  # what the stage keeps must leave room for the student

    work = f"trains {settings['student']} for {settings['updates']} updates"
    if not settings["updates"]:
        work = f"measures {settings['student']}"
    ranks.say(f"An extra stage comes first: {module} {work}. It is kept in {out} and reused.")
    command = [sys.executable, "-m", __name__, module, json.dumps(settings | {"out": str(out)})]
    stage = subprocess.Popen(command, env=_environment())
    try:
        status = stage.wait()
    finally:  # after a signal to this process, the stage stops too, and saves first
        stage.terminate()
        stage.wait()
    finished = status == 0 or (out / "result.json").is_file()
    require(finished, f"The stage in {out} ended with status {status}. The same command resumes it.")
    ranks.barrier()


def _environment() -> dict[str, str]:
    """The same ranks and imports, but another meeting place than torchrun's, which this process group is using."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), stopping.PARENT_VARIABLE: str(os.getpid())}
    if ranks.SIZE > 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            free_port = probe.getsockname()[1]
        environment |= {"MASTER_PORT": str(ranks.broadcast(free_port)), "TORCHELASTIC_USE_AGENT_STORE": "False"}
    return environment


if __name__ == "__main__":  # the stage's own process, which takes exactly these settings and no defaults
    with errors_as_messages():
        method = importlib.import_module(sys.argv[1])
        method.train(method.Config(**json.loads(sys.argv[2])))
