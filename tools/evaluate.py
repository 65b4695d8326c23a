"""`python -m tools.evaluate MODEL_OR_RUN`: success, pass@k, every transcript and a report, also under torchrun.

A run folder, or a model in it, brings the run's own settings. A flag changes one of them, such as
--env, --env_args.KEY, --eval_tasks, --eval_samples, --eval_temperature or --out.
"""

import argparse
import filecmp
import hashlib
import importlib
import math
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from common import ranks
from common.run import Run, folder, parse, places, saved
from common.run.command_line import errors_as_messages
from common.settings import Settings, require
from envs import import_file, is_table

_NOT_TRAINING = {"updates": 0, "lora_rank": 0, "lr_schedule": None, "keep_models": "last", "best_split": None}
_OF_TRAINING = (*_NOT_TRAINING, "lr", "warmup_updates", "weight_decay", "max_grad_norm", "minibatch_turns")
_OF_TRAINING += ("tasks_per_update", "group_size", "max_env_steps", "eval_every", "save_every")
_ALL = 10**9  # tasks
# By the start of their SHA-256, the released scripts with a memory. Their runs get the present ones.
_RELEASED = {
    "opd_evolver": ("9bacf8dfbf95", "a3889eb12d97"),
    "baselines.reasoning_bank": ("da7e16707458", "ddf3e83ca898"),
    "baselines.mem_evolve": ("623057506fb1", "6b9bf5538002"),
}


@dataclass
class Config(Settings):
    """Evaluate a model."""

    env: str = ""  # a name, a Python file, a table of questions, or hf:NAME (default: the run's)
    split: str | None = None  # one, or several with commas between (default: all held-out ones)
    memory: str | None = None  # for an OPD-Evolver run: a memory.jsonl to start from

    def without_effect(self) -> dict[str, str]:
        return super().without_effect() | dict.fromkeys(_OF_TRAINING, "nothing is trained.")


def configure(model: str, flags: list[str]) -> Config:
    """The flags, over the settings of the model's run if it has one."""
    own = saved.config(Config, model, **_NOT_TRAINING, memory=None)
    own.eval_tasks = own.eval_tasks or Settings.eval_tasks
    # The run may have had more GPUs.
    own.tensor_parallel = math.gcd(own.tensor_parallel, ranks.LOCAL_SIZE) if own.engine == "vllm" else 1
    cfg = parse(Config, {}, [f"--student={own.student}", *flags], inherited=asdict(own) if own.env else None)
    require(cfg.env, f"{model} is in no run folder, so give --env.")
    is_limited = any(flag.startswith("--eval_tasks") for flag in flags) or cfg.eval_tasks != own.eval_tasks
    if is_table(cfg.env) and not is_limited and not _was_trained_on(model, cfg.env):
        cfg.eval_tasks = _ALL
    require(cfg.eval_tasks, "--eval_tasks must be at least 1.")
    return replace(cfg, **_NOT_TRAINING)  # type: ignore[arg-type]


def evaluate(cfg: Config, model: str) -> dict[str, Any]:
    """Returns the content of result.json, and its `folder`."""
    script = script_with_memory(model, cfg.memory)
    with Run(cfg, __file__, needs_reward=False) as run:
        agent = agent_config(script, model, run.cfg, cfg.memory) if script else None
        if not _was_trained_on(model, run.cfg.env):  # so a table that names no splits is evaluated whole
            run.splits |= run.env.evaluation_splits()
        known = [name for name, tasks in run.splits.items() if tasks]
        splits = [name.strip() for name in cfg.split.split(",")] if cfg.split else run.held_out
        require(splits and set(splits) <= set(known), f"Give --split one of {', '.join(known)}.")
        player = run.load_frozen()
        memory_folder = None if cfg.memory else places.run_of(model)
        return run.evaluate_only(splits, script.evaluation_agent(agent, player, memory_folder) if script else None)


def _was_trained_on(model: str, env: str) -> bool:
    """A table's file is known by its content. Anything else, and a file that is gone, is known by its name."""
    own = Path(places.settings_of(model).get("env", ""))
    if own.is_file() and Path(env).is_file():
        return filecmp.cmp(own, env, shallow=False)
    return own.name == Path(env).name


def script_with_memory(model: str, memory: str | None) -> ModuleType | None:
    """The script that made `model`, if its agent has a memory. A fork is imported from the run's copy of it."""
    takes_memory = "eval_from_memory" in places.settings_of(model)
    require(takes_memory or not memory, f"--memory is for a run of opd_evolver.py, and {model} is none.")
    run = places.run_of(model)
    if not run:
        return None
    source = (run / "script.py").read_bytes()
    for module, digests in _RELEASED.items():
        if hashlib.sha256(source).hexdigest()[:12] in digests:
            return importlib.import_module(module)
    if b"\ndef evaluation_agent(" in source:
        ranks.say(f"The agent is that of {run / 'script.py'}.")
        return import_file(run / "script.py")
    finished = folder.read_result(run) if (run / "result.json").is_file() else {}
    require(
        not takes_memory and "final_no_memory" not in finished,
        f"The agent of {run} has a memory, but {run / 'script.py'} does not say how to make it. "
        "Give that file a function `evaluation_agent`, as opd_evolver.py has.",
    )
    return None


def agent_config(script: ModuleType, model: str, cfg: Settings, memory: str | None) -> Any:
    """The run's settings, with the shared ones of `cfg`. `memory` is a file to start from, or `trained`."""
    changes = {field.name: getattr(cfg, field.name) for field in fields(Settings)}
    if memory:
        if memory == "trained":
            trained = Path(str(places.run_of(model)), "memory.jsonl")
            memory = str(trained) if trained.is_file() else places.settings_of(model)["memory"]
            require(memory, f"{trained} is missing.")
        changes |= {"memory": memory, "eval_from_memory": True}
    return saved.config(script.Config, model, **changes)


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
        require(not others or others[0].startswith("--"), f"Name one model, before the flags: {others}")
        evaluate(configure(given.model, [*(f"--{k}={v}" for k, v in named.items()), *others]), given.model)


if __name__ == "__main__":
    _main()
