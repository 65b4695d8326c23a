"""`python -m tools.evaluate MODEL_OR_RUN`: success, pass@k, every transcript and a report, also under torchrun.

A run folder, or a model in it, brings the run's own settings. Any setting of a training changes one of them, such as
--env, --env_args.KEY, --eval_tasks, --eval_samples, --eval_temperature or --out.
"""

import argparse
import json
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import opd_evolver
from common import ranks
from common.rollouts import Player
from common.run import Run, Stream, folder, parse, places, saved
from common.run.command_line import errors_as_messages
from common.settings import Settings, require

_NOT_TRAINING = {"updates": 0, "lora_rank": 0, "lr_schedule": None, "keep_models": "last", "best_split": None}


@dataclass
class Config(Settings):
    """Evaluate a model."""

    env: str = ""  # a name, a Python file, a table of questions, or hf:NAME (default: the run's)
    split: str | None = None  # one, or several with commas between (default: all held-out ones)
    memory: str | None = None  # for an OPD-Evolver run: a memory.jsonl to start from


def configure(model: str, flags: list[str]) -> Config:
    """The flags, over the settings of the model's run if it has one."""
    own = saved.config(Config, model, **_NOT_TRAINING, memory=None)
    own.eval_tasks = own.eval_tasks or Settings.eval_tasks
    cfg = parse(Config, asdict(own) if own.env else {}, [f"--student={own.student}", *flags], always=True)
    require(cfg.env, f"{model} is in no run folder, so give --env.")
    require(cfg.eval_tasks, "--eval_tasks must be at least 1.")
    return replace(cfg, **_NOT_TRAINING)  # type: ignore[arg-type]


def evaluate(cfg: Config, model: str) -> dict[str, Any]:
    """Returns the content of result.json, and its `folder`."""
    agent = memory_agent(model, cfg, cfg.memory)
    with Run(cfg, __file__, needs_reward=False) as run:
        known = [name for name, tasks in run.splits.items() if tasks]
        held_out = [name for name in known if name != "train"]
        splits = [name.strip() for name in cfg.split.split(",")] if cfg.split else held_out
        require(splits and set(splits) <= set(known), f"Give --split one of {', '.join(known)}.")
        player = run.load_frozen()
        return run.evaluate_only(splits, _stream(agent, player) if agent else None)


def memory_agent(model: str, cfg: Settings, memory: str | None) -> opd_evolver.Config | None:
    """For an OPD-Evolver run, its settings with the shared ones of `cfg`. `memory` is a file, or `trained`."""
    stored, run = places.settings_of(model), places.run_of(model)
    if not (run and "maintain_every" in stored and "eval_from_memory" in stored):
        require(not memory, f"--memory is for a run of opd_evolver.py, and {model} is none.")
        if run and (run / "result.json").is_file() and "final_no_memory" in folder.read_result(run):
            ranks.say(f"Note: this leaves out the memory of {run}, so compare it with `final_no_memory`.")
        return None
    if memory == "trained" or (not memory and stored["eval_from_memory"]):
        memory = str(run / "memory.jsonl") if (run / "memory.jsonl").is_file() else stored["memory"]
        require(memory or stored["eval_from_memory"], f"{run} has no memory.jsonl.")
    shared = {field.name: getattr(cfg, field.name) for field in fields(Settings)}
    return saved.config(opd_evolver.Config, model, **shared, memory=memory, eval_from_memory=True)


def _stream(agent: opd_evolver.Config, player: Player) -> Stream:
    return partial(opd_evolver.evaluate_stream, agent, player, opd_evolver.Evolver(opd_evolver.load_memory(agent)))


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.evaluate", description=__doc__, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL_OR_RUN", help="a run folder, a model's or an adapter's, or a hub id")
    parser.add_argument("--env", help="default: the run's")
    parser.add_argument("--split", help="one, or several with commas between (default: all held-out ones)")
    parser.add_argument("--out", type=Path, help="the folder for the result (default: a new one under runs/)")
    text = "OPD-Evolver starts from its trained memory, or from FILE (default: as in the run's own evaluation)"
    parser.add_argument("--memory", nargs="?", const="trained", metavar="FILE", help=text)
    given, others = parser.parse_known_args()
    named = {name: value for name, value in vars(given).items() if value and name != "model"}
    with errors_as_messages():
        require(not others or others[0].startswith("--"), f"Name one model, before the flags: {json.dumps(others)}")
        evaluate(configure(given.model, [*(f"--{k}={v}" for k, v in named.items()), *others]), given.model)


if __name__ == "__main__":
    _main()
