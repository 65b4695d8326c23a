"""Does OPD-Evolver's value V rank true notes above false ones? In chores, that can be checked.

A note is true if its body is a command that some chore of its world needs. `auc` is the chance that a true note has a
higher V than a false one, ties counting half, among the notes whose V is not 0. `auc_all` is among all notes, though
most are never retrieved. Removed notes count too, and trajectories do not. `rarest_tier` is the least share that any of
the four tiers has among the records with a value. `hindsight_lead` is the success that the executor's hindsight adds
to the run's student, which the slow loop's teacher must be able to read.

    python -m lab.notes --trained runs/evolver
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import envs
import opd_evolver
from common import ranks
from common.episodes import success_rate
from common.privileged import memory
from common.rollouts import Player
from common.run import Run, files, main
from common.settings import require


@dataclass
class Config(opd_evolver.Config):
    """Check the notes of a run against the world that it was trained in, which --env and --env_args must be."""

    updates: int = 0  # nothing is trained
    trained: str | None = None  # a run of opd_evolver.py


def auc(true: list[float], false: list[float]) -> float:
    ordered = np.sort(false)
    below = np.searchsorted(ordered, true, "left") + np.searchsorted(ordered, true, "right")
    return float(below.mean() / (2 * len(false)))


def hindsight_lead(cfg: Config, player: Player, trained: Path) -> float:
    state = opd_evolver.Evolver(opd_evolver.load_memory(cfg))
    state.restore(trained, round_number=1)
    decisions = opd_evolver.decisions(cfg, state.memory, state.log)["execute"][-96:]
    tasks = [decision.subject.task for decision in decisions]
    with_hindsight = player.play_each(tasks, "hindsight", hints=[decision.hindsight for decision in decisions])
    return success_rate(with_hindsight) - success_rate(player.play_each(tasks, "hindsight"))


def check(cfg: Config) -> None:
    require(cfg.trained and not cfg.updates, "Give --trained, and no --updates.")
    trained = Path(str(cfg.trained))
    tiers = list(opd_evolver.ALPHA)
    records = memory.read(trained / "memory.jsonl", tiers) + memory.read(trained / "archive.jsonl", tiers)
    notes = [record for record in records if record.tier != "trajectory"]
    world = files.read_config(trained)
    require((world["env"], world["env_args"]) == (cfg.env, cfg.env_args), f"{trained} has another --env or --env_args.")
    with Run(cfg, __file__) as run:
        require(envs.provides(run.env, "expert"), f"{cfg.env} has no expert to say what is true.")
        _, player = run.load()
        list(run.updates())  # records the settings, and evaluates
        needed = {turn.text for episode in player.demonstrate(run.splits["train"]) for turn in episode.turns}
        true = [note.value for note in notes if note.body in needed]
        false = [note.value for note in notes if note.body not in needed]
        valued_true = [value for value in true if value != 0]
        valued_false = [value for value in false if value != 0]
        require(valued_true and valued_false, "The run has too few notes with a value.")
        metrics = {"auc": auc(valued_true, valued_false), "auc_all": auc(true, false), "true": len(true) / len(notes)}
        metrics["valued"] = (len(valued_true) + len(valued_false)) / len(notes)
        valued_tiers = [record.tier for record in records if record.value != 0]
        metrics["rarest_tier"] = min(map(valued_tiers.count, tiers)) / len(valued_tiers)
        metrics["hindsight_lead"] = hindsight_lead(cfg, player, trained)
        ranks.say("\n".join(f"{name}: {value:.1%}" for name, value in metrics.items()))
        run.finish(**metrics)


if __name__ == "__main__":
    main(check, Config, opd_evolver.LAPTOP | {"updates": 0})
