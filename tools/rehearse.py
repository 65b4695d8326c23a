"""Run a job for one update at its longest, on the machines that it is meant for, and say what that took.

    torchrun --nproc_per_node 8 -m tools.rehearse gats.py --student Qwen2.5-7B

The script runs as it is, with its own models, environment and loss. But no reply stops before --max_new_tokens, an
environment that ends is started again until the episode has all its turns, and prompts are filled up to the longest
that the plan expects. Every other episode counts as a success, so that no turn is skipped. Then the run is saved,
loaded and exported, in a folder beside --out that is removed afterwards. The last line of the output is JSON.
"""

import argparse
import io
import json
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from functools import partialmethod
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from common import costs, ranks
from common._scheduler import Job
from common.episodes import Episode, Turn, shared_length, turns_of
from common.packing import split_minibatches
from common.policy import Student
from common.rollouts import Player
from common.run import Result, Run, _machine, budget, checkpoint, command_line, files, parse, stage
from common.settings import Settings, require
from envs import UsageError
from tools.plan import PEAK_FLOPS, run_script

_ENDING = 16  # tokens of a prompt that stay at its end, since they ask for the reply
_real_init = Run.__init__
_real_prompt = Player._prompt
_real_episode = Player._episode


def shortened(cfg: Settings, out: Path) -> Settings:
    """One update, with as little as possible before it. A setting that the script lacks is passed over."""
    changes = {"out": str(out), "updates": 1, "wandb": None, "tensorboard": False}
    changes |= {"eval_tasks": 0, "eval_env": None, "keep_models": "last", "best_split": None}
    changes |= {"teacher_score": 1.0}  # with a score, a teacher is neither trained nor measured
    changes |= {"skill_check_tasks": 0, "score_tasks": 1, "select": "random", "utility_rollouts": 0}
    changes |= {"rounds": 1, "stream_tasks": getattr(cfg, "maintain_every", 0)}
    if not getattr(cfg, "hints", None):  # a file of hints names its own tasks
        changes["train_tasks"] = cfg.tasks_per_update
    return replace(cfg, **{name: value for name, value in changes.items() if hasattr(cfg, name)})  # type: ignore[arg-type]


# Episodes at their longest


def _turn_limit(player: Player) -> int:
    return player.cfg.max_turns or player.pool.env.max_turns


def _full_prompt(player: Player, episode: Episode, hint: str, longest: int) -> list[int]:
    """A prompt that no later one extends is filled up with the episode's own text, so that its turn is `longest`.

    One that would exceed the context is cut, where a real run would end the episode.
    """
    cfg = player.cfg
    prompt = _real_prompt(player, episode, hint)
    room = cfg.max_context - cfg.max_new_tokens
    if cfg.history == "all" and episode.turns and len(episode.turns[-1].prompt) == room:
        return prompt  # the chat has filled the context, so it does end here
    is_last = len(episode.turns) + 1 == _turn_limit(player)
    filler = []
    if is_last or (cfg.history != "all" and len(episode.turns) >= cfg.history):
        text = player.chat.encode(f"{episode.last_reply}\n{episode.opening}\n")
        filler = list(islice(cycle(text), max(longest - cfg.max_new_tokens - len(prompt), 0)))
    ending = prompt[-min(_ENDING, room) :]
    return (prompt[: -len(ending)] + filler)[: room - len(ending)] + ending


def _long_episode(
    player: Player, episode: Episode, hint: str, name: str, temperature: float | None, slot: int, reset: bool = True
) -> Job[Episode]:
    episode = yield from _real_episode(player, episode, hint, name, temperature, slot, reset)
    while episode.ending in ("done", "raised") and len(episode.turns) < _turn_limit(player):
        episode.ending = "turn_limit"
        episode = yield from _real_episode(player, episode, hint, name, temperature, slot)  # which resets it
    if episode.ending != "fault":
        episode.ending = "done"
        episode.success = not name.endswith(tuple("13579"))  # a name ends with the episode's number in its batch
        episode.reward = episode.success
    return episode


def needed_flops(cfg: Settings, turns: list[Turn]) -> float:
    """Of a forward and a backward pass that compute each prefix once, and nothing again for checkpointing."""
    sequences = sorted(turn.prompt + turn.reply[:-1] for turn in turns)
    spans = [range(shared_length(before, tokens), len(tokens)) for before, tokens in pairwise([[], *sequences])]
    pairs = sum(sum(span) + len(span) for span in spans)  # a token attends to itself and to all before it
    forward = budget.shape_of(cfg.student).flops(sum(map(len, spans)), sum(len(turn.reply) for turn in turns), pairs)
    return (2 if cfg.lora_rank else 3) * forward  # frozen weights need no gradient


# The rehearsal


def rehearse(train: Callable[[Any], object], cfg: Settings) -> dict[str, Any]:
    """What the update logged, and what else was measured. All ranks must call it."""
    require(cfg.updates, "This command trains nothing, so there is nothing to rehearse.")
    found: dict[str, Any] = {}
    minibatches: list[list[Turn]] = []
    started = time.monotonic()
    real_updates, real_finish, real_minibatches = Run.updates, Run.finish, Student.minibatches

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        ranks.barrier()
        found[f"{name}_seconds"] = time.monotonic() - start

    def noted_minibatches(student: Student, episodes: list[Episode], *more: Any, **options: Any) -> Iterator[Any]:
        parts = cycle(split_minibatches(episodes, cfg.minibatch_turns))  # once for each epoch
        for minibatch in real_minibatches(student, episodes, *more, **options):
            minibatches.append(turns_of(next(parts)))
            yield minibatch

    def one_update(run: Run, *more: Any, **options: Any) -> Iterator[int]:
        student, player = run._student, run._player
        full_prompt = partialmethod(_full_prompt, longest=budget.longest_turn(run.cfg))
        for update in real_updates(run, *more, **options):
            _make_moments(student)
            found["start_seconds"] = time.monotonic() - started
            costs.reset()
            with (
                patch.multiple(Player, _prompt=full_prompt, _episode=_long_episode),
                patch.object(player.sampler, "stop_ids", []),
                patch.object(Student, "minibatches", noted_minibatches),
            ):
                yield update
            with player.awake():  # from now on the sampler must fit beside what training has left
                pass
        with timed("load"):
            checkpoint.load(run.folder / "checkpoint", student, run._weights)

    def finish(run: Run, **own: Any) -> Result:
        require(minibatches, "The script trained on nothing, so the rehearsal shows nothing. See its warnings above.")
        with timed("export"), redirect_stdout(io.StringIO()):  # it would point to files that do not stay
            result = real_finish(run, **own)
        found.update(files.read_lines(run.folder / "metrics.jsonl")[-1] if ranks.RANK == 0 else {})
        turns = [turn for minibatch in minibatches for turn in minibatch]
        found["turns"] = len(set(turns))
        found["longest_turn"] = max(len(turn.prompt) + len(turn.reply) for turn in turns)
        found["flops"] = sum(needed_flops(run.cfg, minibatch) for minibatch in minibatches)
        machine = _machine.here()
        if machine:
            needs = budget.estimate(run.cfg, machine).needs
            found.update({f"planned_{name}_gib": needs[name].needed / 2**30 for name in ("train", "rollout")})
        return result

    def refuse_stage(module: str, *_: object) -> None:
        raise UsageError(f"The script would first run {module}. For a rehearsal, give it a teacher to use as it is.")

    ranks.start()
    beside = Path(cfg.out).expanduser().resolve().parent if cfg.out else Path("runs")  # the same disk, on all nodes
    out = beside / ranks.broadcast(f"rehearsal-{uuid.uuid4().hex[:8]}")
    with ExitStack() as stack:
        if ranks.RANK == 0:
            stack.callback(shutil.rmtree, out, ignore_errors=True)
        stack.enter_context(patch.multiple(Run, __init__=_real_init, updates=one_update, finish=finish))
        stack.enter_context(patch.object(checkpoint, "save", timed("save")(checkpoint.save)))
        stack.enter_context(patch.object(stage, "_train", refuse_stage))
        train(shortened(cfg, out))
    return {name.removeprefix("perf/"): value for name, value in found.items()}


def _make_moments(student: Student) -> None:
    """AdamW makes them at its first step, so without this the first update would take less memory than the others."""
    for weight in student.parameters.values():
        weight.grad = torch.zeros_like(weight)
    student.optimizer.step()
    student.optimizer.zero_grad()


def report(found: dict[str, Any], peak_tflops: float) -> str:
    lines = [f"\nThe update trained on {found['turns']} turns. The longest had {found['longest_turn']} tokens.\n"]
    lines.append(f"{'seconds':>10}")
    lines += [f"{found[f'{name}_seconds']:10.1f}  {name}" for name in costs.PHASES]
    lines.append(f"{found['seconds']:10.1f}  the whole update")
    lines += [f"{found[f'{name}_seconds']:10.1f}  {name}" for name in ("start", "save", "load", "export")]
    lines.append(f"\n{'peak GiB':>10}")
    for name, doing in [("train", "training"), ("rollout", "rolling out")]:
        if f"{name}_gib" in found:
            planned = found[f"planned_{name}_gib"]
            lines.append(f"{found[f'{name}_gib']:10.1f}  on a GPU while {doing} (planned: {planned:.1f})")
    lines.append(f"{found['host_gib']:10.1f}  of the host's memory, in one rank\n")

    share = found["flops"] / found["training_seconds"] / (ranks.SIZE * peak_tflops * 1e12)
    rates = {kind: found[f"{kind}_tokens_per_second"] or 0 for kind in ("sampled", "trained")}
    lines.append(f"Tokens a second: {rates['sampled']:,.0f} sampled, and {rates['trained']:,.0f} trained.")
    lines.append(f"Share of peak FLOPs in training: {share:.1%} of {ranks.SIZE} x {peak_tflops:g} TFLOP/s.")
    gap = found["logprob_gap"]
    lines.append(f"logprob_gap: {gap:.2g}" if gap is not None else "logprob_gap: none, since nothing was sampled.")
    return "\n".join([*lines, json.dumps(found | {"share_of_peak": share})])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    text = "one GPU's, in bf16 (default: an H100 SXM's)"
    parser.add_argument("--peak_tflops", type=float, default=PEAK_FLOPS / 1e12, help=text)
    parser.add_argument("script", help="a file such as gats.py, or a module such as baselines.opd")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the script's own")
    given = parser.parse_args(arguments)
    problem = f"{given.script} does not start with `main(train, Config, LAPTOP)`, as baselines/grpo.py does."
    found: dict[str, Any] = {}

    def in_place_of_main(train: Callable[[Any], object], kind: type[Settings], laptop: dict[str, Any]) -> None:
        found.update(rehearse(train, parse(kind, laptop)))

    with (
        command_line.errors_as_messages(),
        patch.object(command_line, "main", in_place_of_main),
        patch.object(Run, "__init__", side_effect=UsageError(problem)),  # outside `rehearse`, it would be the real job
    ):
        require(0 < given.peak_tflops < 1e9, f"--peak_tflops must be above 0, not {given.peak_tflops}.")
        run_script(given.script, given.flags)
        require(found, problem)
    if ranks.RANK == 0:
        print(report(found, given.peak_tflops))


if __name__ == "__main__":
    main()
