"""A training that must finish before this one starts, such as a teacher's. Its result is kept and reused."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from common import models, ranks
from common.run import _machine, folder, origins, records, stopping
from common.settings import Settings, require

_OF_EVALUATION = ("eval_tasks", "eval_samples", "eval_temperature")  # they do not change the weights


def train_stage(module: str, cfg: Settings, **changes: Any) -> Path:
    """Run `python -m module` on all ranks, with the shared settings of `cfg` and `changes`, and return its folder.

    Call it before `Run.load`. The stage gets processes of its own, since vLLM allows one sleeping engine in a process
    and destroys the process group when it shuts down.
    """
    settings = {setting.name: getattr(cfg, setting.name) for setting in fields(Settings)}
    settings |= {"max_env_steps": None} | changes  # that budget is the student's
    decisive = {name: value for name, value in settings.items() if name not in {*folder.FREE_SETTINGS, *_OF_EVALUATION}}
    if not decisive["chat_template_kwargs"]:  # at its default it is no part of the folder's name
        del decisive["chat_template_kwargs"]
    if origins.shipped_name(settings["student"]):
        decisive["student"] = origins.fingerprint(settings["student"])  # it may change with the package
    digest = records.digest([module, decisive])
    out = Path("runs", "stages", f"{Path(settings['student']).name}-{Path(cfg.env).stem}-{digest}")
    if ranks.gather((out / "result.json").is_file())[0]:
        ranks.say(f"Reusing {out}, which was trained with the same settings.")
        return out
    if ranks.gather((out / "config.yaml").is_file())[0]:  # it was stopped, and must end as it began
        settings |= {name: value for name, value in folder.read_config(out).items() if name in _OF_EVALUATION}
    models.load_model(cfg.student)  # only maps the file: a broken student should not come to light after the stage
    _check_disk_for_both(cfg, settings, out)
    ranks.say(
        f"An extra stage comes first: {module} trains {settings['student']} for {settings['updates']} updates. "
        f"The result is kept in {out} and reused."
    )
    flags = [f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in (settings | {"out": str(out)}).items()]
    stage = subprocess.Popen([sys.executable, "-m", module, *flags], env=_environment())
    try:
        status = stage.wait()
    finally:  # after a signal to this process, the stage stops too, and saves first
        stage.terminate()
        stage.wait()
    finished = status == 0 or (out / "result.json").is_file()
    require(finished, f"The stage in {out} ended with status {status}. The same command resumes it.")
    ranks.barrier()
    return out


def _check_disk_for_both(cfg: Settings, settings: dict[str, Any], out: Path) -> None:
    """What the stage keeps must leave room for the student, unless that is stored on another disk."""
    students_folder = Path(cfg.out or "runs").expanduser()
    if students_folder.exists() and students_folder.stat().st_dev != Path().stat().st_dev:
        return
    stage = Settings(**{setting.name: settings[setting.name] for setting in fields(Settings)})
    _, kept = _machine.disk_bytes(stage, _machine.count_parameters(stage.student))
    peak, _ = _machine.disk_bytes(cfg, _machine.count_parameters(cfg.student))
    _machine.check_disk(out, kept + peak)


def _environment() -> dict[str, str]:
    """The same ranks and imports, but another meeting place than torchrun's, which this process group is using."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), stopping.PARENT_VARIABLE: str(os.getpid())}
    if ranks.SIZE > 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            free_port = probe.getsockname()[1]
        environment |= {"MASTER_PORT": str(ranks.gather(free_port)[0]), "TORCHELASTIC_USE_AGENT_STORE": "False"}
    return environment
