"""The settings that every script has, and how they are read: defaults, laptop values, --config, then flags."""

import argparse
import inspect
import math
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_type_hints

from jsonargparse import ArgumentError, ArgumentParser

from common import ranks, stopping
from envs import UsageError, _default_settings

TINY_MODELS = ("tiny", "tiny-teacher", "tiny-reader", "tiny-evolver")  # the lab's, which are shipped


@dataclass
class Settings:
    """A method's dataclass extends this with its own fields and its paper's values. Comments are the --help text."""

    student: str = "tiny"  # a hub id, a folder, a run folder, `tiny`, or a short name such as Qwen2.5-7B
    env: str = "alfworld"  # a name, or the path of a Python file
    env_args: dict[str, Any] = field(default_factory=dict)  # JSON for the environment's constructor
    out: str | None = None  # the run folder; one that exists is continued (default: a new one under runs/)
    seed: int = 0  # decides the order of tasks and every sample

    updates: int = 150  # 0 only evaluates
    max_env_steps: int | None = None  # the run ends early, with the update that brings `env_steps` to this total
    tasks_per_update: int = 16  # over all ranks
    group_size: int = 8  # rollouts of each task
    max_turns: int | None = None  # default: the environment's own limit
    max_new_tokens: int = 512  # in one reply
    history: int | Literal["all"] = "all"  # earlier turns that a prompt keeps
    max_context: int = 4096  # an episode ends when its next prompt and a full reply would not fit
    temperature: float = 1.0  # of training samples, and of every log-probability

    lr: float = 1e-6  # AdamW's learning rate
    weight_decay: float = 0.01  # AdamW's
    max_grad_norm: float = 1.0  # gradients are clipped to this norm
    minibatch_turns: int = 256  # about this many turns in an optimiser step, over all ranks
    lora_rank: int = 0  # 0 trains all weights

    eval_every: int = 25  # updates between evaluations; 0 evaluates only before and after
    eval_tasks: int = 128  # at most this many from each held-out split; 0 evaluates nothing
    eval_samples: int = 3  # episodes of each evaluation task
    eval_temperature: float = 0.4  # 0 is greedy
    save_every: int = 10  # updates between checkpoints; 0 saves only at the end

    engine: Literal["auto", "vllm", "transformers"] = "auto"  # auto: vLLM where it is installed and has a GPU
    precision: Literal["auto", "bf16", "fp32"] = "auto"  # of the arithmetic; auto: bf16 on a GPU
    packing: Literal["auto", "tree", "rows"] = "auto"  # tree computes shared prefixes once; auto checks it first
    micro_batch_tokens: int = 8192  # in one forward pass on one rank; a longer row goes alone
    gradient_checkpointing: bool = True  # keep only each layer's input, and compute the rest again
    vllm_memory: float = 0.55  # the share of a GPU that vLLM takes while it is awake
    parallel_episodes: int = 64  # at most this many at once on one rank
    env_workers: int | None = None  # processes a rank for an isolated environment (default: by the cores, up to 8)
    env_timeout: float = 600  # seconds that such a process may take for one step, before it is replaced
    wandb: str | None = None  # also log to this Weights & Biases project
    tensorboard: bool = False  # also log to the run folder's tensorboard/

    def __post_init__(self) -> None:
        self.at_least(0, "updates", "history", "weight_decay", "lora_rank", "seed", "save_every")
        self.at_least(0, "eval_every", "eval_tasks", "eval_temperature")
        self.at_least(1, "tasks_per_update", "group_size", "max_turns", "max_new_tokens", "minibatch_turns")
        self.at_least(1, "eval_samples", "micro_batch_tokens", "parallel_episodes", "env_workers", "max_env_steps")
        self.at_least(0.01, "temperature")  # vLLM silently raises a lower one
        require(0 < self.env_timeout <= 1e6, f"--env_timeout must be above 0 and at most 1e6, not {self.env_timeout}.")
        require(not 0 < self.eval_temperature < 0.01, "--eval_temperature must be 0, or at least 0.01.")
        require(0 < self.lr < math.inf, f"--lr must be above 0, not {self.lr}.")
        require(self.max_grad_norm > 0, f"--max_grad_norm must be above 0, not {self.max_grad_norm}.")
        require(0 < self.vllm_memory < 1, f"--vllm_memory must be between 0 and 1, not {self.vllm_memory}.")
        require(self.max_context > self.max_new_tokens, "--max_context must be larger than --max_new_tokens.")

    def at_least(self, minimum: float, *names: str) -> None:
        """Refuse any of the named settings that is a number below `minimum`."""
        for name in names:
            if isinstance(value := getattr(self, name), int | float):
                require(minimum <= value < math.inf, f"--{name} must be at least {minimum}, not {value}.")


_S = TypeVar("_S", bound=Settings)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def parse(kind: type[_S], laptop: dict[str, Any], arguments: list[str] | None = None) -> _S:
    """Read the command line. With a tiny student, the values in `laptop` replace the dataclass's defaults."""
    settings = _read(kind, {}, arguments)
    defaults = laptop if settings["student"].lower() in TINY_MODELS else {}
    if (env := _read(kind, defaults, arguments)["env"]).lower() != defaults.get("env", kind.env):
        # The script's own were chosen for its default environment. A tiny model has no room for a longer context.
        defaults = (defaults or _default_settings(env, kind.max_context)) | {"env_args": {}, "max_turns": None}
    return kind(**_read(kind, defaults, arguments))


def main(train: Callable[[_S], None], kind: type[_S], laptop: dict[str, Any]) -> None:
    """Run a script. Bad input, a fault or a signal ends in a message; any other error keeps its traceback."""
    try:
        stopping.end_with_launcher()
        train(parse(kind, laptop))
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        ranks.abort(2)
    except stopping.RunFault as error:
        print(f"error: {error}", file=sys.stderr)
        ranks.abort(1)
    except stopping.Interrupted as stop:
        ranks.abort(128 + stop.number)
    except Exception:
        if ranks.SIZE == 1:
            raise
        traceback.print_exc()
        ranks.abort(1)


def _read(kind: type[Settings], defaults: dict[str, Any], arguments: list[str] | None) -> dict[str, Any]:
    source = "".join(inspect.getsource(base) for base in reversed(kind.__mro__[:-1]))
    comments = dict(re.findall(r"^    (\w+): .*?  # (.*)$", source, re.MULTILINE))
    parser = ArgumentParser(description=kind.__doc__, exit_on_error=False, allow_abbrev=False)
    parser.add_argument("--config", action="config", help="a YAML file of settings; flags override it")
    types, values = get_type_hints(kind), vars(kind()) | defaults
    for name in values:
        parser.add_argument(
            f"--{name}", type=types[name], default=values[name], help=comments.get(name, "").replace("%", "%%")
        )
    arguments = sys.argv[1:] if arguments is None else arguments
    # The parser applies arguments from left to right, so files go first, wherever they were typed.
    splitter = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    splitter.add_argument("--config", action="append", default=[])
    files, flags = splitter.parse_known_args(arguments)
    for file in files.config:
        require(Path(file).is_file() and Path(file).read_bytes().strip(), f"--config {file} is missing or empty.")
    try:
        parsed = parser.parse_args([f"--config={file}" for file in files.config] + flags)
    except ArgumentError as error:
        raise UsageError(f"{error}\nSee --help for the settings and their types.") from None
    for name in values:
        require(parsed[name] is not None or NoneType in get_args(types[name]), f"--{name} needs a value.")
    return {name: parsed[name] for name in values}
