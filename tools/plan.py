"""Will this command run, and fit its GPUs? It needs the models' configs, but no weights, no GPU and no vLLM.

    python -m tools.plan --gpus 8 --gpu_memory 80 gats.py --student Qwen2.5-7B

The status is 0 if it would, and 2 if not. The last line is JSON. docs/plan.md has the assumptions.
"""

import argparse
import importlib.util
import json
import math
import re
import runpy
import sys
from contextlib import nullcontext, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import envs
from common import models, vllm_sampler
from common.run import Run, budget, command_line, dry_run
from common.run.budget import GIB, Machine
from common.settings import Settings, require
from envs.redaction import print_any_text, printable

# The time of an update is for H100s, whatever --gpu_memory is.
PEAK_FLOPS = 989e12  # dense bf16
_SHARE_OF_PEAK = 0.35
_BANDWIDTH = 2.6e12  # bytes a second that a GPU reads of its own memory
_STEP_SECONDS = 0.002  # that vLLM adds to each token of a reply
_NO_RUN = "starts no `Run`, so there is nothing to plan or rehearse."
_CLOSE = 0.95  # a plan that fills more of a GPU than this could be wrong about fitting


def run_script(script: str, flags: list[str]) -> None:
    """As `python SCRIPT FLAGS` or `python -m SCRIPT FLAGS` would, except that bad input is raised."""
    file = script
    if not Path(script).is_file():
        with suppress(ImportError, ValueError, AttributeError):
            file = importlib.util.find_spec(script).origin or script  # type: ignore[union-attr]
    require(
        Path(file).is_file(), f"{script} is neither a file nor a module. Give one such as gats.py or baselines.opd."
    )
    is_method = re.search(rb"\bRun\(|\bmain\(\s*[\w.]+,", Path(file).read_bytes())  # any other would do its real work
    require(is_method, f"{script} {_NO_RUN}")
    with patch.object(sys, "argv", [script, *flags]), patch.object(command_line, "errors_as_messages", nullcontext):
        if file != script:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
            return
        with patch.object(sys, "path", [str(Path(script).resolve().parent), *sys.path]):
            runpy.run_path(script, run_name="__main__")


def check(script: str, flags: list[str], machine: Machine) -> tuple[Settings, str]:
    """The settings that the script gives its `Run`, as they are on a GPU with vLLM, and why checks were left out."""
    found = []
    real_init = Run.__init__

    def init(run: Run, cfg: Settings, *more: Any, **options: Any) -> None:
        found.append(replace(cfg, engine="vllm") if cfg.engine == "auto" else cfg)
        check_models(found[-1], machine)
        real_init(run, cfg, *more, **options)

    with patch.object(Run, "__init__", init):
        left_out = dry_run.check(lambda: run_script(script, flags))
    require(found, left_out or f"{script} {_NO_RUN}")
    return found[0], left_out


def check_models(cfg: Settings, machine: Machine) -> None:
    """The checks that need only configs, so that they are made even where the dry run ends early."""
    for name, use in [(cfg.student, "student"), *cfg.other_models()]:
        if use == "embedder":  # it need not be a causal model
            continue
        try:
            config = models.load_config(budget.base_of(name))
        except envs.UsageError as error:
            role = "the student" if use == "student" else "a further model of the script, such as its --teacher"
            raise envs.UsageError(
                f"{error}\nIt is {role}. For a plan, a folder with its config.json will do."
            ) from None
        require(
            use == "served" or not getattr(config, "quantization_config", None),
            f"{name} is quantised, and cannot be trained or score replies. Use its unquantised version.",
        )
        limit = models.context_limit(budget.base_of(name)) or math.inf
        require(
            cfg.max_context <= limit or use == "sampler",
            f"The context is {cfg.max_context} tokens, but {name} has {limit} positions. Lower --max_context to that.",
        )
    vllm_sampler.check_tensor_parallel(cfg, budget.shape_of(cfg.student).config, machine.local_gpus)


def stages_of(cfg: Settings, machine: Machine) -> list[Settings]:
    """For each model that is trained first, the settings that `train_stage` shares with it."""
    stages = []
    shared = Settings(**{field.name: getattr(cfg, field.name) for field in fields(Settings)})
    for name, use in cfg.other_models():
        if use == "trained":
            stage = replace(shared, student=name, keep_models="last")
            stages.append(replace(stage, tensor_parallel=budget.smallest_engine(stage, machine)))
    return stages


def update_seconds(cfg: Settings, machine: Machine, plan: budget.Plan) -> tuple[dict[str, float], str]:
    """A rough time by phase, and what it assumes: half of the limit on turns, and a quarter of those on tokens."""
    turns = math.ceil((cfg.max_turns or envs.class_of(cfg.env).max_turns) / 2)
    reply = math.ceil(cfg.max_new_tokens / 4)
    prompt = (plan.longest_turn - cfg.max_new_tokens) // 4
    if cfg.history == "all":  # all turns are one row, which the context must hold
        turns = min(turns, 1 + prompt // reply)
    episodes = cfg.tasks_per_update * cfg.group_size
    tokens = episodes * (1 if cfg.history == "all" else turns) * (prompt + reply)

    def forward(shape: budget.Shape) -> float:
        flops = shape.flops(tokens, episodes * turns * reply, tokens * (prompt + reply) / 2)
        return flops / (machine.gpus * PEAK_FLOPS * _SHARE_OF_PEAK)

    student = budget.shape_of(cfg.student)
    of_engine = math.ceil(episodes * cfg.tensor_parallel / machine.gpus)
    room = max(plan.cached_tokens // (prompt + reply), 1) if cfg.engine == "vllm" else of_engine
    at_once = min(of_engine, cfg.parallel_episodes * cfg.tensor_parallel, room)
    step_bytes = 2 * (student.parameters + at_once * (prompt + reply / 2) * student.kv_cache) / cfg.tensor_parallel
    steps = math.ceil(of_engine / at_once) * turns * reply
    scorers = [shape for _, use, shape in budget.other_shapes(cfg) if use in ("frozen", "trained", "ema")]
    seconds = {
        "rolling out": forward(student) + steps * (step_bytes / _BANDWIDTH + _STEP_SECONDS),
        "scoring": max(map(forward, scorers), default=0),  # a turn has one teacher
        "training": (2 if cfg.lora_rank else 3) * forward(student),
    }
    return seconds, f"{episodes} episodes of {turns} turn(s), with prompts of {prompt} tokens and replies of {reply}"


def report(cfg: Settings, machine: Machine) -> dict[str, Any]:
    """Print the plan. Returns its summary, in which `error` says why the run does not fit."""
    plan = budget.estimate(cfg, machine)
    print(f"GiB on each of {machine.gpus} GPUs of {machine.gpu_bytes / GIB:.1f}, with {budget.as_flags(plan.chosen)}:")
    always = plan.held | {"the runtime's reserve (assumed)": machine.reserve}
    for title, items in {"always": always, "to train": plan.training, "to roll out": plan.rollout}.items():
        for number, (item, size) in enumerate(pair for pair in items.items() if pair[1] >= 0.05 * GIB):
            print(f"  {'' if number else title:12}{size / GIB:6.1f}  {item}")

    summary = {f"{phase}_gib": plan.needs[phase].needed / GIB for phase in ("train", "rollout", "host")}
    disk, _ = budget.disk_bytes(cfg)
    errors = [budget.refusal(cfg, machine, plan.shortfalls())] if plan.shortfalls() else []
    for stage in stages_of(cfg, machine):
        first = budget.estimate(stage, machine)
        print(f"First, {stage.student} is trained. The peaks below are the larger of the two runs'.")
        for phase in ("train", "rollout", "host"):
            summary[f"{phase}_gib"] = max(summary[f"{phase}_gib"], first.needs[phase].needed / GIB)
        peak, kept = budget.disk_bytes(stage)
        disk = max(peak, kept + disk)
        if first.shortfalls():
            errors.append(f"The teacher is trained first. {budget.refusal(stage, machine, first.shortfalls())}")
    summary = {name: round(value, 1) for name, value in (summary | {"disk_gib": disk / GIB}).items()}

    print(f"A GPU needs {summary['train_gib']} GiB to train and {summary['rollout_gib']} GiB to roll out.", end=" ")
    print(f"That is for turns of up to {plan.longest_turn} tokens, and its tensors may be off by {budget.ERROR:.0%}.")
    if cfg.engine == "vllm":
        print(f"Each vLLM engine caches {plan.cached_tokens:,} tokens.")
    print(f"A node needs {summary['host_gib']} GiB of RAM, beside what the environment takes.")
    print(f"Checkpoints and trained models need {summary['disk_gib']} GiB of disk, beside the downloaded models.")
    if cfg.updates and not errors:
        seconds, assumed = update_seconds(cfg, machine, plan)
        parts = ", ".join(f"{value:.0f} s {phase}" for phase, value in seconds.items() if value)
        print(f"On H100s at {_SHARE_OF_PEAK:.0%} of their peak, an update takes roughly: {parts}.")
        summary["update_seconds"] = round(sum(seconds.values()))
        print(f"The student's {cfg.updates} updates take {cfg.updates * sum(seconds.values()) / 3600:.1f} hours.")
        print(f"That assumes {assumed}, and no wait for the environment or a server.")
    return summary | plan.chosen | {"error": "\n".join(errors) or None}


def main(arguments: list[str] | None = None) -> int:
    description, formatter = __doc__, argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "python -m tools.plan", description=description, formatter_class=formatter, allow_abbrev=False
    )
    parser.add_argument("--gpus", type=int, required=True, metavar="N", help="over all nodes")
    parser.add_argument("--gpu_memory", type=float, required=True, metavar="GB", help="of one, as it is sold: 80")
    parser.add_argument("--gpus_per_node", type=int, default=8, metavar="N", help="default: 8")
    parser.add_argument("--host_memory", type=float, default=math.inf, metavar="GB", help="a node's RAM, to check it")
    parser.add_argument("-m", action="store_true", help="may stand before a module, as with torchrun")
    parser.add_argument("script", metavar="SCRIPT", help="a file such as gats.py, or a module such as baselines.opd")
    parser.add_argument("flags", nargs=argparse.REMAINDER, metavar="FLAGS", help="the script's own")
    given = parser.parse_args(arguments)

    summary: dict[str, Any] = dict.fromkeys(["train_gib", "rollout_gib", "host_gib", "disk_gib"])
    try:
        sizes = [given.gpus, given.gpus_per_node, given.gpu_memory, given.host_memory]
        is_positive = all(size > 0 for size in sizes) and given.gpu_memory < math.inf
        require(is_positive, "--gpus, --gpus_per_node, --gpu_memory and --host_memory must be numbers above 0.")
        # A card that is sold as 80 GB offers 79.2 GiB.
        machine = Machine(given.gpus, 0.99 * given.gpu_memory * GIB, given.gpus_per_node, given.host_memory * GIB)
        require(given.gpus % machine.local_gpus == 0, "--gpus must fill whole nodes. Give the right --gpus_per_node.")
        require(not {"-h", "--help", "--print_config"} & set(given.flags), "Give that flag to the script itself.")
        cfg, left_out = check(given.script, given.flags, machine)
        summary = report(cfg, machine)
    except envs.UsageError as error:
        summary["error"] = str(error)
    if summary["error"]:
        print(f"error: {printable(summary['error'])}", file=sys.stderr)
    else:
        is_close = max(summary["train_gib"], summary["rollout_gib"]) > _CLOSE * machine.gpu_bytes / GIB
        print("It barely fits, so rehearse it first." if is_close else "It fits.", printable(left_out))
    print(printable(json.dumps(summary)))
    return 2 if summary["error"] else 0


if __name__ == "__main__":
    print_any_text()
    sys.exit(main())
