"""A script's own checks, for --print_config and tools.plan: it runs until it would first need a model's weights.

No check is written twice, so those of a fork count too. What would read weights or write files is swapped out.
"""

import re
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn
from unittest.mock import patch

from common import models, ranks, teachers
from common.rollouts import Player
from common.run import _machine, adapters, budget, folder
from common.run.loop import Run
from envs import NotInstalledError, UsageError


class _End(BaseException):
    """The checks are over. It is no `Exception`, which the script might catch."""


def _end(*_: object, **__: object) -> NoReturn:
    raise _End


class _Absent:
    """Stands in for a model. Its first use ends the dry run."""

    __getattr__ = _end


def check(script: Callable[[], object]) -> str:
    """Raise the `UsageError` that the script would. Returns why checks were left out, if any were."""
    enter = Run.__enter__
    load_tokenizer = models.load_tokenizer

    def enter_elsewhere(run: Run) -> Run:
        enter(run)  # this compares the settings and tasks with those of a run that is to be resumed
        run.folder = Path(scratch)
        return run

    def tokenizer_if_here(name: str) -> Any:
        if Path(name).is_dir() and not any([*Path(name).glob("tokenizer*"), *Path(name).glob("vocab*")]):
            raise NotInstalledError(f"{name} has no tokenizer.")
        try:
            return load_tokenizer(name)
        except UsageError as error:
            is_hub_id = re.fullmatch(r"[\w.-]+/[\w.-]+", name) and not Path(name).parent.exists()
            raise NotInstalledError(str(error)) if is_hub_id else error from None

    with (
        TemporaryDirectory() as scratch,
        patch.multiple(ranks, RANK=0, SIZE=1),
        patch.multiple(Run, __enter__=enter_elsewhere, load=_load, load_frozen=_end),
        patch.multiple(Run, unchanged=lambda run, role, model: model, start_digest=""),
        patch.multiple(models, load_model=_end, load_tokenizer=tokenizer_if_here),
        patch.multiple(_machine, checked=lambda *_: nullcontext({}), require_packages=lambda *_: None),
        patch.object(adapters, "_merged", lambda adapter: Path(budget.base_of(str(adapter)))),
        patch.object(folder, "lock", lambda _: nullcontext()),
        patch.object(teachers, "Server", _end),
    ):
        try:
            script()
        except _End:
            pass
        except NotInstalledError as error:
            return f"Checks of the tasks, prompts or teacher were left out: {str(error).splitlines()[0]}"
    return ""


def _load(run: Run) -> tuple[_Absent, _Absent]:
    """A script loads its teachers next, and `load_teacher` begins with checks."""
    if not any(use in ("frozen", "served") and name != run.cfg.student for name, use in run.cfg.other_models()):
        _end()
    absent: Any = _Absent()
    run._player = Player(run.cfg, run.chat, run._pool, absent, absent)
    return absent, absent
