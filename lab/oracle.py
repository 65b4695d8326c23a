"""OPD-Evolver's evaluation in chores, with a rule in place of the model's selector.

The oracle takes the candidates that hold no command but those that the chore needs. It knows the world, as no selector
can in a new one. So `--selector no_failures` shows what the notes' text alone allows: it takes all but failed attempts.

    python -m lab.oracle
"""

from dataclasses import dataclass
from typing import Literal
from unittest.mock import patch

import opd_evolver
from common.episodes import Episode
from common.privileged.memory import Memory, Record
from common.rollouts import Player
from common.run import Result, main
from common.settings import require
from lab.roles import commands_in


@dataclass
class Config(opd_evolver.Config):
    """Evaluate an agent with a memory, whose notes are selected by a rule."""

    updates: int = 0  # nothing is trained
    selector: Literal["oracle", "no_failures"] = "oracle"


def is_taken(selector: str, record: Record, needed: list[str]) -> bool:
    if selector == "no_failures":
        return not record.body.startswith("failed by ")
    return set(commands_in(record)) <= set(needed)


def select(
    cfg: Config, player: Player, memory: Memory, tasks: list[opd_evolver.Experience], key: str, temperature: float
) -> list[Episode]:
    """In place of `opd_evolver.select`. The expert says what a chore needs, and no model is asked."""
    for task, solution in zip(tasks, player.demonstrate([task.task for task in tasks]), strict=True):
        needed = [turn.text for turn in solution.turns]
        task.selected = [id for id, _ in task.retrieved if is_taken(cfg.selector, memory[id], needed)]
    return []


def evaluate(cfg: Config) -> Result:
    require(not (cfg.updates or cfg.select_all), "A rule selects, so give no --updates or --select_all.")
    with patch.object(opd_evolver, "select", select):
        return opd_evolver.train(cfg)


if __name__ == "__main__":
    main(evaluate, Config, opd_evolver.LAPTOP | {"updates": 0})
