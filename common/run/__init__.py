"""The bookkeeping around a method's loop. No paper depends on it, so it can be skipped.

command_line.py    `main` reads the flags and starts a script; _defaults.py gives what they leave out
loop.py            `Run`: start-up checks, the order of tasks, and what happens between two updates
_machine.py        what `auto` means here, and the checks of GPUs, threads and disk
budget.py          the memory and disk that a run needs, from configs alone
dry_run.py         a script's checks without its models, for --print_config and tools.plan
_evaluation.py     success on held-out tasks; metrics.py describes episodes
_logs.py           metrics and sample episodes; charts.py and report.py draw them, and health.py warns
folder.py          writing the run folder, and the rules for resuming; files.py reads it
checkpoint.py      saving and loading a run's state
export.py          writing trained models; adapters.py reads anyone's PEFT folder
places.py          paths in a project that has moved
saved.py           using a trained model from Python
stopping.py        signals, and ranks that die
stage.py           a teacher's own training
records.py         JSON Lines files that a person may edit
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Result", "Run", "Stream", "configure", "in_epochs", "main", "parse", "resolve"]

if TYPE_CHECKING:
    from common.run.adapters import resolve
    from common.run.command_line import configure, main, parse
    from common.run.loop import Result, Run, Stream, in_epochs
else:

    def __getattr__(name: str) -> Any:
        """These are imported at their first use, so that a tool which only reads run folders needs no torch."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        homes = {"configure": "command_line", "main": "command_line", "parse": "command_line", "resolve": "adapters"}
        return getattr(importlib.import_module(f"{__name__}.{homes.get(name, 'loop')}"), name)
