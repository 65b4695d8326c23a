"""Choosing privileged information for on-policy self-distillation (Zou et al., arXiv:2610.22512).

The *teacher* is the untrained student with a *hint* in a system message: a successful trajectory, say, or a summary of
one. Which hint teaches best? Three scores tell something of that before any training. Student and teacher score the
same rollouts, sampled without a hint, and each token has the log-ratio k = log pi_student - log pi_teacher. A *step* is
a turn, and a failure's *error steps* are the one or two most to blame, according to a *judge* model or a rule:

    utility   U = success with the hint in the prompt - success without
    shift     D = mean |k|
    contrast  E = mean of x[i, s] - b[s] over the error steps s of failed rollouts i
                  x[i, s] = the step's mean of max(k, 0), and b[s] = the mean of x[., s] over the task's rollouts

By default a task has one hint, its expert's trajectory. Given several *candidates*, it keeps one: --select shift or
contrast draws from the best three, and random from all. With rho = pi / pi_old and lam = --grpo_weight:

    A = lam * (R - group mean) - (1 - lam) * clamp(k, -20, 20)          R = success - 0.01 * invalid actions
    L = -mean(min(rho * A, clip(rho, 0.8, 1.2) * A))                    over all tokens; at lam = 0, without the clip

The five stages are collect, build candidates, score, select and train. The first four leave files in the run folder.

Where the paper is silent or we depart from it:
- Prompts are our own. D pools all tokens, as the paper's tables do. By default an update takes one optimiser step.
- ALFWorld lists the admissible commands, which the authors' code does not: --env_args '{"admissible": false}'.
- Trajectories are the expert's and the student writes the hints, where the paper has large hosted models for both.
- No advantage is divided by the std. The authors drop that only on ALFWorld: elsewhere, give --divide_by_std true.
- Nothing is sampled with top-k or top-p, and training's temperature is also that of the scores.
- Without a judge, the error steps are the first two that the environment calls mistakes or, if it has no such rule,
  invalid. A task's *pool*, the trajectories that its hints are made from, has no more failures than successes.
- The control `other_domain` is a trajectory from a game of guessing a number.
- A hint takes room in --max_context, which may cut a rollout short. So that this does not lower U, a success without
  the hint counts only if it would have fitted beside the hint too.
- A task without a hint learns from its rewards alone, so at lam = 0 it is left out.

    python pi_selection.py
    python pi_selection.py --pi action,summary,skill,mismatched --updates 0
    torchrun --nproc_per_node 8 pi_selection.py --student Qwen2.5-7B --pool mixed --select contrast
"""

import random
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from itertools import chain, cycle, product, zip_longest
from operator import attrgetter
from pathlib import Path
from statistics import fmean, mean, pstdev
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from common import model_names, models, ranks
from common.episodes import Episode, Turn, flatten, without_env_errors
from common.policy import Policy, Student
from common.privileged.writer import Writer
from common.rollouts import Player
from common.run import Result, Run, folder, main, records, resolve
from common.run.files import read_lines
from common.run.metrics import pass_at
from common.run.records import TaskId
from common.settings import OtherModels, Settings, require
from envs import Env, after_reasoning, provides
from envs.mix import action_in
from envs.passcode import Passcode

# The kinds of hint, for --pi
TRAJECTORIES = ("action", "action_obs", "action_thought", "action_obs_thought")  # those parts; experts have no thoughts
WRITTEN = ("summary", "skill", "checklist")  # by a model that has read trajectories
CONTROLS = ("padded", "mismatched", "other_domain")  # actions plus filler; another task's trajectory; another game's
PASSCODE = ("key_only", "trajectory_key", "trajectory_decoy", "mismatched_key")  # leak an answer: see envs/passcode.py
WITHOUT_TRAJECTORY = ("other_domain", "key_only")
KINDS = TRAJECTORIES + WRITTEN + CONTROLS + PASSCODE


@dataclass
class Config(Settings):
    """Score hints, choose one for each task, and distil from the same model with that hint in its prompt."""

    student: str = "tiny-reader"  # a hub id, a folder, a run folder, or a short name such as Qwen2.5-7B
    updates: int = 100  # 0 scores the hints and trains nothing
    lr: float = 1e-6  # AdamW's learning rate, as in the authors' ALFWorld runs
    tasks_per_update: int = 16  # over all ranks, as in those runs
    group_size: int = 8  # rollouts of each task, as in those runs
    max_new_tokens: int = 512  # in one reply; our choice (the authors' recipe for Qwen3-4B-Instruct has 8,000)
    max_turns: int | None = 30  # null is the environment's own limit
    max_context: int = 8192  # an episode ends when its next prompt and a full reply would not fit
    max_grad_norm: float = 0.5  # gradients are clipped to this norm
    minibatch_turns: int = 100_000  # about this many turns in an optimiser step: by default, one step an update
    eval_every: int = 10  # updates between evaluations; 0 evaluates only before and after
    eval_tasks: int = 140  # at most this many from each held-out split; 0 evaluates nothing
    eval_samples: int = 4  # episodes of each evaluation task
    eval_temperature: float = 0.7  # 0 is greedy

    pi: str | list[str] | None = None  # kinds of hint, with commas between (default: action_obs, or none with --hints)
    hints: str | None = None  # a JSON Lines file of your own candidates
    hint_role: Literal["system", "user"] = "system"  # user: a hint is prepended to the first message instead
    train_tasks: int = 1600  # at most this many of the training split are used
    pool: Literal["expert", "wins", "mixed"] = "expert"  # the trajectories that hints are made from; wins: successes
    pool_models: str | list[str] | None = None  # local models to roll out for wins or mixed (default: the student)
    pool_rollouts: int = 32  # of each task by each of them
    pool_size: int = 8  # at most this many successes of a task, and as many failures
    writer: str = "student"  # of summaries, skills and checklists: a model, or module:function
    writer_url: str | None = None  # an OpenAI-compatible endpoint that serves it; the key is OPENAI_API_KEY
    judge: str | None = None  # names the error steps; like --writer (default: the environment's rule)
    judge_url: str | None = None  # like --writer_url
    answer_tokens: int = 1024  # in a reply of the writer or the judge, reasoning included
    answer_timeout: float = 120  # seconds that an endpoint may take for one
    reuse: str | None = None  # another run's folder, whose files are copied where they were made from the same input

    score_tasks: int = 200  # tasks in the table of scores, or 0; to select by a score, D and E are found for all
    score_rollouts: int = 16  # of each task, for D and E
    judged_rollouts: int = 32  # at most this many failures of a task get error steps
    utility_rollouts: int = 4  # with each candidate, and without any; 0 leaves U out
    select: Literal["random", "shift", "contrast"] = "random"  # how a task's hint is chosen
    select_top: int = 3  # it is drawn from this many best

    grpo_weight: float = 0.0  # lam: 0 is pure self-distillation, and 1 is GRPO
    live_teacher: bool = False  # the teacher shares the student's present weights
    clip: float = 0.2  # how far the probability ratio may move before its gradient stops, if lam is above 0
    invalid_penalty: float = 0.01  # taken from the reward (1 for success) for each invalid action
    divide_by_std: bool = False  # the rewards' advantage, as in baselines/grpo.py
    loss_mean: Literal["token", "episode"] = "token"  # episode: over its tokens first, as in baselines/grpo.py
    epochs: int = 1  # passes over an update's episodes, all against the same old policy; at least 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "clip", "invalid_penalty", "score_tasks", "utility_rollouts")
        self.at_least(1, "train_tasks", "pool_rollouts", "pool_size", "answer_tokens", "select_top")
        self.at_least(1, "score_rollouts", "judged_rollouts", "epochs")
        self.at_least(0.01, "answer_timeout")
        require(0 <= self.grpo_weight <= 1, f"--grpo_weight must be from 0 to 1, not {self.grpo_weight}.")
        for kind in self.kinds:
            require(kind in KINDS, f"--pi has '{kind}', which is none of {', '.join(KINDS)}.")
        require(self.kinds or self.hints, "Give --pi or --hints.")
        require(self.judge or not self.judge_url, "--judge_url needs --judge, the name of the model there.")
        require(self.pool != "expert" or not self.pool_models, "--pool_models needs --pool wins or mixed.")

    @property
    def kinds(self) -> list[str]:
        if self.pi is None and not self.hints:
            return ["action_obs"]
        return list(dict.fromkeys(kind.lower() for kind in listed(self.pi)))

    @property
    def needs_trajectories(self) -> bool:
        return any(kind not in WITHOUT_TRAJECTORY for kind in self.kinds)

    def without_effect(self) -> dict[str, str]:
        writes = any(kind in WRITTEN for kind in self.kinds)
        pool_has_one = self.pool == "expert" or (self.pool == "wins" and self.pool_size == 1)
        one_candidate = not self.hints and len(self.kinds) == 1 and (pool_has_one or not self.needs_trajectories)
        scores_nothing = self.select == "random" and not self.score_tasks
        # At lam = 1, --pi, --pool and --score_tasks are let through, so that a sweep over lam can include GRPO.
        hint_flags = "hints hint_role pool_models pool_rollouts pool_size writer judge reuse score_rollouts"
        hint_flags += " judged_rollouts utility_rollouts select live_teacher"
        rules = [  # when, which flags, and why
            (not self.needs_trajectories, "pool pool_rollouts pool_size", "no hint is made from a trajectory."),
            (self.pool == "expert", "pool_rollouts pool_size", "--pool expert has one trajectory of each task."),
            (not writes, "writer writer_url", "--pi has no kind that is written."),
            (not (writes or self.judge), "answer_tokens", "no writer or judge is asked."),
            (not (self.writer_url or self.judge_url), "answer_timeout", "no endpoint is asked."),
            (scores_nothing, "judge judged_rollouts", "no hint is scored."),
            (scores_nothing and "checklist" not in self.kinds, "score_rollouts", "no hint is scored."),
            (not self.score_tasks, "utility_rollouts", "U is measured only for the --score_tasks."),
            (one_candidate, "select", "each task has one candidate. Give more kinds in --pi, or another --pool."),
            (self.select == "random", "select_top", "--select random draws from all candidates."),
            (self.grpo_weight == 0, "clip invalid_penalty divide_by_std", "--grpo_weight 0 uses no reward or clip."),
            (self.grpo_weight == 1 and self.updates, hint_flags, "--grpo_weight 1 uses no hint."),
        ]
        unused = {name: reason for applies, names, reason in rules if applies for name in names.split()}
        return super().without_effect() | unused

    def other_models(self) -> OtherModels:
        names = listed(self.pool_models)
        if any(kind in WRITTEN for kind in self.kinds) and not self.writer_url:
            names.append(self.student if self.writer == "student" else self.writer)
        if self.judge and not self.judge_url:
            names.append(self.student if self.judge == "student" else self.judge)
        others: OtherModels = [(name, "sampler") for name in names if ":" not in name]  # a function is no model
        if self.updates and self.grpo_weight < 1 and not self.live_teacher:
            others.append((self.student, "frozen"))
        return others


LAPTOP = {  # replaces the defaults above if the student is one of the tiny models, or was trained from one
    "env": "chores",
    "updates": 40,
    "tasks_per_update": 4,
    "max_turns": None,
    "max_new_tokens": 12,
    "max_context": 2048,
    "lr": 16e-4,
    "gradient_checkpointing": False,
    "parallel_episodes": 256,
    "eval_every": 5,
    "save_every": 50,
    "pi": None,  # listed so that a tiny model's settings.yaml can name the kind that it reads
    "writer": "lab.scripted:write",  # the tiny models know no English
}

ATTEMPT = "An earlier attempt at this task:\n"  # begins a hint that is a trajectory
ADVICE = "Advice for this task:\n"  # begins a written hint
SECTIONS = ("before_acting", "while_acting", "before_finishing", "pitfalls")
REQUESTS = {  # to the writer and the judge, after the task and its attempts
    "summary": "Sum up this attempt's key actions and its strategy in a few plain sentences. If it failed, say what it "
    "did achieve. Reply with the summary alone.",
    "skill": "Write a short skill for tasks like this one: why the attempt went as it did, which mistakes to avoid, "
    "and a workflow that can be used again. Do not give this task's literal solution. Reply with the skill alone.",
    "checklist": "Compare the two attempts, and write a checklist that would have turned the failure into a success. "
    f"Use the headings {', '.join(SECTIONS)}, each on a line of its own. Under each, give short orders, one a line. "
    "A section may be empty.",
    "judge": "Now review that attempt. Which of its numbered actions is most to blame for the failure? Name one, or at "
    "most two. Answer in plain words, in this form: Action N is most to blame, because ...",
}


# What the pipeline passes on. Each file in the run folder has one of these on a line.


@dataclass
class Move:  # one turn of a stored rollout
    reply: str
    observation: str
    mistake: bool = False  # by the environment's rule
    tokens: list[int] = field(default_factory=list)  # as sampled; if a user edits the reply, it is encoded anew


@dataclass
class Rollout:
    task: TaskId
    player: str  # the name of who acted: student, expert, or another model
    number: int  # among that model's rollouts of the task
    success: bool
    opening: str  # the initial observation
    turns: list[Move]


@dataclass
class Candidate:
    task: TaskId
    hint: str
    kind: str = "own"
    source: str = ""  # tells a task's candidates of one kind apart
    from_loss: bool = False  # made from a failure (a lost game, and not the objective)
    made_from: list[int] = field(default_factory=list)  # the student's rollouts that are left out of its score


@dataclass
class Errors:
    task: TaskId
    number: int  # of the student's rollout
    steps: list[int]  # counted from 1


@dataclass
class Score:
    task: TaskId
    kind: str
    source: str
    shift: float | None = None
    tokens: int = 0  # that the shift is a mean of
    contrast: float | None = None
    error_steps: int = 0  # that the contrast is a mean of
    utility: float | None = None
    env_errors: int = 0  # episodes that the utility leaves out


class Plan(NamedTuple):  # a candidate that is yet to be written
    task: str
    kind: str
    rollouts: list[Rollout]  # that it is made from


T = TypeVar("T", Rollout, Candidate, Errors, Score)
name_of = attrgetter("task", "kind", "source")  # joins a candidate to its score


def by_task(items: Iterable[T]) -> dict[str, list[T]]:
    """A task without items gives an empty list."""
    groups = defaultdict(list)
    for item in items:
        groups[item.task].append(item)
    return groups


def of_first_tasks(items: list[T], count: int) -> list[T]:
    return list(chain.from_iterable(list(by_task(items).values())[:count]))


def failures(rollouts: list[Rollout]) -> dict[str, list[Rollout]]:
    return by_task(rollout for rollout in rollouts if rollout.turns and not rollout.success)


# 1. Collect: the student's rollouts without a hint, and the trajectories that hints are made from


def in_chunks(
    player: Player, tasks: list[str], count: int, key: str, hints: dict[str, str] | None = None
) -> Iterator[list[Episode]]:
    """Each task's group, about a thousand episodes at a time: the prompts of all would not fit in memory."""
    size = max(1024 // count, 1)
    for start in range(0, len(tasks), size):
        yield from player.play(tasks[start : start + size], count, key, hint=hints.__getitem__ if hints else None)


def stored(groups: Iterable[list[Episode]], model: str) -> list[Rollout]:
    """A model's episodes without their prompts."""
    rollouts = []
    for group in groups:
        for number, episode in enumerate(group):
            moves = []
            for turn in episode.turns:
                mistake = not turn.valid if turn.mistake is None else bool(turn.mistake)
                tokens = list(turn.reply) if model == "student" else []  # only the student's replies are ever scored
                moves.append(Move(turn.text, turn.observation, mistake, tokens))
            rollouts.append(Rollout(episode.task, model, number, episode.success, episode.opening, moves))
    return rollouts


def roll_out_student(player: Player, tasks: list[str], count: int, key: str = "collect") -> list[Rollout]:
    return stored(in_chunks(player, tasks, count, key), "student")


def collect_trajectories(cfg: Config, run: Run, player: Player, tasks: list[str]) -> list[Rollout]:
    """Those of the --pool_models, or else of the environment's expert."""
    if not cfg.pool_models:
        return stored([[episode] for episode in without_env_errors(player.demonstrate(tasks))], "expert")
    rollouts = []
    for name in listed(cfg.pool_models):
        rollouts += stored(in_chunks(run.auxiliary(resolve(name)), tasks, cfg.pool_rollouts, "collect"), name)
    return rollouts


# 2. Build candidates: a hint of each kind from each trajectory in a task's pool


def pool_of(cfg: Config, rollouts: list[Rollout]) -> list[Rollout]:
    """One task's successes and, in a mixed pool, up to as many failures. The models take turns to give one."""

    def with_outcome(success: bool) -> list[Rollout]:
        by_model = defaultdict(list)
        for rollout in rollouts:
            if rollout.success == success and rollout.turns and rollout.number < cfg.pool_rollouts:
                by_model[rollout.player].append(rollout)
        return [rollout for one_of_each in zip_longest(*by_model.values()) for rollout in one_of_each if rollout]

    succeeded = with_outcome(True)[: cfg.pool_size]
    failed = with_outcome(False)[: len(succeeded)] if cfg.pool == "mixed" else []
    return succeeded + failed


def plan_candidates(
    cfg: Config, env: Env, tasks: list[str], trajectories: list[Rollout], rollouts: list[Rollout]
) -> list[Plan]:
    """Pools are taken from `trajectories`. A checklist also needs a failure among the student's `rollouts`."""
    trajectories_of = by_task(trajectories)
    student_failures = failures(rollouts)
    pools = {task: pool_of(cfg, trajectories_of[task]) for task in tasks}
    solved = {task: env.task_type(task) for task in tasks if pools[task]}  # with its type

    plans = []
    for task, kind in product(tasks, cfg.kinds):
        if kind in WITHOUT_TRAJECTORY:
            plans.append(Plan(task, kind, []))
        elif kind.startswith("mismatched"):  # the first success of another task, of the same type if there is one
            task_type = env.task_type(task)
            others = [other for other in solved if other != task]
            others = [other for other in others if solved[other] == task_type] or others
            if others:
                plans.append(Plan(task, kind, pools[random.Random(f"{cfg.seed}/{task}").choice(others)][:1]))
        elif kind == "checklist":  # each success beside a failure; failures repeat if there are fewer
            succeeded = [rollout for rollout in pools[task] if rollout.success]
            plans += [Plan(task, kind, list(pair)) for pair in zip(succeeded, cycle(student_failures[task]))]
        else:
            plans += [Plan(task, kind, [rollout]) for rollout in pools[task]]
    return plans


def build_candidates(
    cfg: Config, run: Run, writer: Writer | None, plans: list[Plan], own_hints: list[Candidate]
) -> list[Candidate]:
    """Each plan's hint, unless the writer gave none or it is too long, and then the user's own."""
    to_write = [plan for plan in plans if plan.kind in WRITTEN]
    prompts = [request(plan.kind, run.env, plan.rollouts) for plan in to_write]
    written = iter(writer.ask(prompts, lambda i, reply: written_hint(to_write[i].kind, reply)) if writer else [])

    candidates = []
    for task, kind, rollouts in plans:
        first = rollouts[0] if rollouts else None
        hint = next(written) if kind in WRITTEN else copied_hint(kind, run.env, task, first, run.chat.encode)
        if not hint:
            continue
        candidate = Candidate(task, hint, kind)
        if first:
            candidate.source = f"{first.player} {first.number}" + (f" of {first.task}" if first.task != task else "")
            candidate.from_loss = not first.success
            candidate.made_from = [r.number for r in rollouts if r.player == "student" and r.task == task]
        candidates.append(candidate)

    fitting = [c for c in candidates if run.chat.fits(c.hint, cfg.max_context - cfg.max_new_tokens)]
    if len(fitting) < len(candidates):
        ranks.say(f"Warning: {len(candidates) - len(fitting)} hints leave no room in --max_context, and are left out.")
    return fitting + own_hints


# 3. Score. A rollout's k is a list over its steps (turns), of tensors of shape (the step's tokens,).


def utility(with_hint: list[float], without: list[float]) -> float:
    """U, from each task's success rates."""
    return fmean(rate - baseline for rate, baseline in zip(with_hint, without, strict=True))


def shift(rollouts: list[list[Tensor]]) -> float | None:
    """D, over all tokens alike."""
    steps = list(chain.from_iterable(rollouts))
    return torch.cat(steps).abs().mean().item() if steps else None


def contrast(rollouts: list[list[Tensor]], error_steps: list[list[int]]) -> float | None:
    """E, for one task. Each rollout has a list of its error steps, counted from 1."""
    x = []  # x[i][s]: how much the teacher objects to step s of rollout i
    for rollout in rollouts:
        x.append([k.clamp(min=0).mean().item() for k in rollout])
    gaps = []
    for x_i, errors in zip(x, error_steps, strict=True):
        for step in errors:
            s = step - 1
            b = fmean(x_j[s] for x_j in x if len(x_j) > s)  # over all rollouts that reach this step, i included
            gaps.append(x_i[s] - b)
    return fmean(gaps) if gaps else None


def find_errors(cfg: Config, env: Env, judge: Writer | None, rollouts: list[Rollout]) -> list[Errors]:
    """The error steps of the student's failures. All candidates share these, and the judge sees no hint."""
    failed = [rollout for of_task in failures(rollouts).values() for rollout in of_task[: cfg.judged_rollouts]]
    if judge:
        prompts = [request("judge", env, [rollout]) for rollout in failed]
        verdicts = judge.ask(prompts, lambda i, reply: judged_steps(reply, len(failed[i].turns)))
    else:
        verdicts = [[step for step, turn in enumerate(rollout.turns, 1) if turn.mistake][:2] for rollout in failed]
    judged = zip(failed, verdicts, strict=True)
    return [Errors(rollout.task, rollout.number, steps) for rollout, steps in judged if steps]


def replay(player: Player, rollout: Rollout, hint: str = "") -> Episode:
    """A stored rollout of the student's, in its prompts with a hint or without one."""
    chat = player.chat
    turns = []
    for move in rollout.turns:
        unedited = move.tokens and chat.decode(move.tokens) == move.reply
        reply = move.tokens if unedited else chat.encode_reply(move.reply)
        turns.append(Turn(prompt=[], reply=reply, logprobs=[], text=move.reply, observation=move.observation))
    return player.retell(Episode(rollout.task, rollout.opening, turns), hint)  # which fills in each turn's prompt


def measure_shifts(
    student: Policy, player: Player, candidates: list[Candidate], rollouts: list[Rollout], errors: list[Errors]
) -> list[Score]:
    """D and E, on the student's rollouts without a hint. It is still untrained, and so is its own teacher."""
    rollouts_of = by_task(rollouts)
    flagged = {(error.task, error.number): error.steps for error in errors}
    scores = []
    for task, of_task in by_task(candidates).items():
        episodes = {rollout.number: replay(player, rollout) for rollout in rollouts_of[task]}
        student_logprobs = student.score(list(episodes.values()))
        for candidate in of_task:
            # A teacher must not have read the very rollout that it scores.
            kept = {number: episode for number, episode in episodes.items() if number not in candidate.made_from}
            teacher_logprobs = student.score(list(kept.values()), hints=[candidate.hint] * len(kept))
            k = [[student_logprobs[turn] - teacher_logprobs[turn] for turn in e.turns] for e in kept.values()]
            error_steps = [flagged.get((task, number), []) for number in kept]
            score = Score(*name_of(candidate), shift=shift(k), contrast=contrast(k, error_steps))
            score.tokens = sum(map(len, teacher_logprobs.values()))
            score.error_steps = sum(map(len, error_steps))
            scores.append(score)
    return scores


def fits(cfg: Config, player: Player, rollout: Rollout, hint: str) -> bool:
    """Whether all of a rollout's turns would have had room in --max_context, had the hint been in its prompts."""
    return all(len(turn.prompt) + cfg.max_new_tokens <= cfg.max_context for turn in replay(player, rollout, hint).turns)


def measure_utilities(cfg: Config, player: Player, candidates: list[Candidate], scores: list[Score]) -> None:
    """Add U to the scores. Roll out every task without a hint, then with its first candidate, its second, and so on."""
    candidates_of = by_task(candidates)
    score_of = {name_of(score): score for score in scores}
    without_hint = by_task(roll_out_student(player, list(candidates_of), cfg.utility_rollouts, "utility"))

    for index in range(max(map(len, candidates_of.values()), default=0)):
        hints = {task: of_task[index].hint for task, of_task in candidates_of.items() if index < len(of_task)}
        groups = in_chunks(player, list(hints), cfg.utility_rollouts, "utility", hints)
        with_hint = {group[0].task: [episode.success for episode in group] for group in groups}
        for task, hint in hints.items():
            successes = with_hint.get(task, [])
            baseline = [rollout.success and fits(cfg, player, rollout, hint) for rollout in without_hint[task]]
            score = score_of[name_of(candidates_of[task][index])]
            score.utility = utility([fmean(successes)], [fmean(baseline)]) if successes and baseline else None
            score.env_errors = cfg.utility_rollouts - len(successes)
            if index == 0:  # a task's candidates share their baseline
                score.env_errors += cfg.utility_rollouts - len(baseline)


def measure(
    cfg: Config, model: Policy, player: Player, to_score: list[Candidate], rollouts: list[Rollout], errors: list[Errors]
) -> list[Score]:
    """D and E for all candidates. U takes new rollouts and selects nothing, so only the --score_tasks get it."""
    scores = measure_shifts(model, player, to_score, rollouts, errors)
    if cfg.utility_rollouts:
        measure_utilities(cfg, player, of_first_tasks(to_score, cfg.score_tasks), scores)
    return scores


# 4. Select


def select(values: list[float | None], rule: str, top: int, seed: str) -> int:
    """Which of a task's candidates it keeps, given their scores under `rule`. Ties go to the earlier one."""
    best_first = sorted((-value, index) for index, value in enumerate(values) if value is not None)
    if rule == "random" or not best_first:
        return random.Random(f"{seed}/random").randrange(len(values))
    _, chosen = random.Random(f"{seed}/{rule}").choice(best_first[:top])
    return chosen


def choose_hints(cfg: Config, candidates: list[Candidate], scores: list[Score]) -> list[Candidate]:
    """One for each task, which it keeps for the whole run."""
    value_of = {name_of(score): getattr(score, cfg.select, None) for score in scores}  # None under --select random
    chosen = []
    for task, of_task in by_task(candidates).items():
        values = [value_of.get(name_of(candidate)) for candidate in of_task]
        index = select(values, cfg.select, cfg.select_top, seed=f"{cfg.seed}/{task}")
        chosen.append(of_task[index])
    return chosen


# 5. Train


def group_advantages(groups: list[list[Episode]], invalid_penalty: float, divide_by_std: bool) -> dict[Turn, float]:
    """Every turn gets its episode's advantage."""
    advantages: dict[Turn, float] = {}
    for group in groups:
        rewards = []
        for episode in group:
            invalid_actions = sum(not turn.valid for turn in episode.turns)
            rewards.append(episode.reward - invalid_penalty * invalid_actions)
        centre = mean(rewards)
        scale = pstdev(rewards) + 1e-6 if divide_by_std else 1
        for episode, reward in zip(group, rewards, strict=True):
            advantages |= dict.fromkeys(episode.turns, (reward - centre) / scale)
    return advantages


def mixed_advantage(grpo_weight: float, reward_advantage: Tensor, k: Tensor) -> Tensor:
    """All tensors are (reply tokens,), here and below."""
    return grpo_weight * reward_advantage - (1 - grpo_weight) * k.clamp(-20, 20)


def token_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def learn(cfg: Config, student: Student, teacher_logprobs: dict[Turn, Tensor], groups: list[list[Episode]]) -> None:
    """One update. The teacher has scored the turns whose task has a hint."""
    reward_advantages = group_advantages(groups, cfg.invalid_penalty, cfg.divide_by_std)

    # A turn with neither a hint nor a reward advantage has A = 0. It is skipped, even by a loss term that you add.
    has_signal = {turn: turn in teacher_logprobs or advantage != 0 for turn, advantage in reward_advantages.items()}
    for minibatch in student.minibatches(flatten(groups), skip_where_zero=has_signal, epochs=cfg.epochs):
        for batch in minibatch:  # one optimiser step, split over all ranks and packed
            logprobs, old_logprobs = student.new_and_old_logprobs(batch)  # (reply tokens,)
            # k is a constant. In a turn without a hint, the old policy stands in for the teacher, so k = 0.
            k = old_logprobs - batch.per_token(batch.by_turn(old_logprobs.cpu()) | teacher_logprobs)
            ratio = (logprobs - old_logprobs).exp()
            advantage = mixed_advantage(cfg.grpo_weight, batch.per_token(reward_advantages), k)
            if cfg.grpo_weight > 0:
                loss = token_loss(ratio, advantage, cfg.clip)
                clipped = (ratio - 1).abs() > cfg.clip
            else:  # pure self-distillation is not clipped
                loss = -ratio * advantage
                clipped = torch.zeros_like(ratio)
            mean_loss = batch.token_mean(loss) if cfg.loss_mean == "token" else batch.episode_mean(loss)
            student.backward(mean_loss, clip_fraction=batch.token_mean(clipped), teacher_kl=batch.token_mean(k))
        student.step()


# The stages together


class Inputs(NamedTuple):  # what the user gave, once it is checked
    tasks: list[str]  # at most --train_tasks, the same for every seed
    own_hints: list[Candidate]
    writer: Writer | None
    judge: Writer | None
    stages: records.Stages


@dataclass
class Selection:  # saved with each checkpoint
    digest: str | None = None  # of the hints
    report: dict[str, Any] = field(default_factory=dict)  # for result.json


def prepare(cfg: Config, run: Run, student: Student, player: Player, given: Inputs) -> dict[str, Any]:
    """Stages 1 to 4, which end in selection.jsonl. Returns what goes into result.json.

    Read `cached(NAME, function, *arguments)` as a call of that function of this file. Its result is kept in NAME.jsonl,
    where a user may edit it, until the function's code or input changes.
    """
    run.create()
    cached = given.stages.get
    tasks = given.tasks if cfg.kinds else given.tasks[: len(by_task(given.own_hints))]  # those of --hints come first
    scored_tasks = tasks[: cfg.score_tasks] if cfg.select == "random" else tasks

    # 1. Collect the student's rollouts, and the trajectories that hints are made from, which may be the same.
    if cfg.needs_trajectories and cfg.pool != "expert" and not cfg.pool_models:
        rollouts = cached("rollouts", roll_out_student, player, tasks, max(cfg.score_rollouts, cfg.pool_rollouts))
        trajectories = rollouts
    else:
        needed = tasks if "checklist" in cfg.kinds else scored_tasks  # a checklist takes a failure of the student's
        rollouts = cached("rollouts", roll_out_student, player, needed, cfg.score_rollouts)
        trajectories = []
        if cfg.needs_trajectories:
            trajectories = cached("trajectories", collect_trajectories, cfg, run, player, tasks)

    # 2. Build candidates.
    plans = plan_candidates(cfg, run.env, tasks, trajectories, rollouts)
    candidates = cached("candidates", build_candidates, cfg, run, given.writer, plans, given.own_hints)
    require(candidates, "No task has a hint. If no rollout succeeded, raise --pool_rollouts or --max_turns. See above.")

    # 3. Score them.
    candidates_of = by_task(candidates)
    to_score = [candidate for task in scored_tasks for candidate in candidates_of[task]]
    hinted = set(by_task(to_score))
    score_on = [rollout for rollout in rollouts if rollout.task in hinted and rollout.number < cfg.score_rollouts]
    errors = cached("errors", find_errors, cfg, run.env, given.judge, score_on)
    check_errors(errors, score_on)
    scores = cached("scores", measure, cfg, student, player, to_score, score_on, errors)

    # 4. Select one for each task.
    chosen = cached("selection", choose_hints, cfg, candidates, scores)
    return report_scores(cfg, run, candidates, scores) | report_selection(cfg, given.tasks, scores, chosen)


def train(cfg: Config) -> Result:
    may_change_on_resume = ["reuse", "writer_url", "judge_url", "answer_timeout"]
    with Run(cfg, __file__, free=may_change_on_resume) as run:
        given = check_inputs(cfg, run)
        selection = run.remember(Selection())
        student, player = run.load()
        player.hint_role = cfg.hint_role

        hints: dict[str, str] = {}  # by task
        file = run.folder / "selection.jsonl"
        if cfg.grpo_weight < 1 or not cfg.updates:  # pure GRPO needs none
            if not selection.digest:  # a run that resumes from a checkpoint has selected already
                selection.report = prepare(cfg, run, student, player, given)
            hints = {c.task: c.hint for c in records.read(file, Candidate, hint_check(run, attrgetter("task")))}
        if not cfg.updates:
            return run.finish(**selection.report)
        require(hints or cfg.grpo_weight, f"{file} holds no hint. Delete it to select anew.")
        require(selection.digest in (None, records.digest(hints)), f"{file} has changed since training began.")
        selection.digest = records.digest(hints)

        teacher = run.reference() if hints and not cfg.live_teacher else student  # reference: the untrained student
        tasks = sorted({*given.tasks, *hints}) if cfg.grpo_weight > 0 else sorted(hints)
        for update in run.updates():  # resumes, evaluates without hints, saves, draws the progress bar
            groups = player.play(run.tasks(update, tasks), cfg.group_size, update)  # the student sees no hint
            episodes = flatten(groups)

            # The teacher scores the same replies, after prompts that hold the task's hint.
            hinted = [episode for episode in episodes if episode.task in hints]
            teacher_logprobs = teacher.score(hinted, hints=[hints[episode.task] for episode in hinted])
            if hinted:
                run.show(hinted[0], teacher, hint=hints[hinted[0].task])  # draws its tokens' k in report.html

            learn(cfg, student, teacher_logprobs, groups)
            run.log(episodes)
        return run.finish(**headline(run), **selection.report)


# The method ends here. The rest can be skipped: the text of each kind of hint, checks of the input, and reports.


def trajectory(env: Env, turns: list[Move], kind: str = "action_obs_thought", numbered: bool = False) -> str:
    """A rollout as text, with the parts that `kind` names."""
    lines = []
    for number, turn in enumerate(turns, 1):
        action = action_in(env, turn.reply)
        thought = _thought(turn.reply, action) if "thought" in kind else ""
        if thought:
            lines.append(f"Thought: {thought}")
        lines.append(f"Action {number}: {action}" if numbered else f"Action: {action}")
        if "obs" in kind:
            lines.append(f"Observation: {turn.observation}")
    return "\n".join(lines)


def _thought(reply: str, action: str) -> str:
    """What a reply says before its action, without markup. A reply that ends inside its reasoning has no thought."""
    answer = after_reasoning(reply)
    if not answer:
        return ""
    if answer in reply:  # more reasoning may follow it, and name the action again
        reply = reply[: reply.rindex(answer) + len(answer)]
    before, _, _ = reply.rpartition(action if action and action in reply else answer)
    tags = r"(?i)</?think(?:ing)?>|<action>|<\|(?:start|channel|constrain)\|>[^<]*|<\|(?:message|end)\|>"
    return re.sub(tags, "", before).strip()


def copied_hint(kind: str, env: Env, task: str, rollout: Rollout | None, encode: Callable[[str], Sized]) -> str:
    """Any kind that no model writes. For the mismatched kinds, `rollout` is another task's."""
    turns = rollout.turns if rollout else []
    if isinstance(env, Passcode) and kind in PASSCODE:
        return _passcode_hint(env, task, rollout, decoy=kind == "trajectory_decoy")
    if kind == "other_domain":
        return _guessing_game_hint(task)
    full = ATTEMPT + trajectory(env, turns)
    if kind == "padded":  # the actions, and the fewest filler lines that give them as many tokens as `full` has
        actions = ATTEMPT + trajectory(env, turns, "action")
        length = len(encode(full))
        fewest = bisect_left(range(length), length, key=lambda lines: len(encode(actions + "\n-" * lines)))
        return actions + "\n-" * fewest
    return full if kind == "mismatched" else ATTEMPT + trajectory(env, turns, kind)


def _passcode_hint(env: Passcode, task: str, rollout: Rollout | None, decoy: bool) -> str:
    """The trajectory, if there is one, with this task's key or its decoy in place of the key that it revealed."""
    if not rollout:
        return env.reveal(task)
    without_submission = [turn for turn in rollout.turns if env.submitted(env.parse(turn.reply)) is None]
    steps = trajectory(env, without_submission)
    steps = steps.replace("\n" + env.reveal(rollout.task), "")
    steps = steps.replace(env.key(rollout.task), env.key(task, decoy))  # a thought may have repeated it
    return f"{ATTEMPT}{steps}\n{env.reveal(task, decoy)}"


def _guessing_game_hint(task: str) -> str:
    """A successful trajectory that has nothing to do with the task: a binary search for a number."""
    secret = random.Random(task).randint(1, 100)
    low, high = 1, 100
    guess = 50
    hint = ATTEMPT
    while guess != secret:
        if guess < secret:
            hint += f"Action: guess {guess}\nObservation: Higher.\n"
            low = guess + 1
        else:
            hint += f"Action: guess {guess}\nObservation: Lower.\n"
            high = guess - 1
        guess = (low + high) // 2
    return hint + f"Action: guess {guess}\nObservation: That is the number."


def request(kind: str, env: Env, rollouts: list[Rollout]) -> str:
    """The prompt for a writer or the judge."""
    paragraphs = [f"An agent was given this task:\n{env.instructions}\n{rollouts[0].opening}"]
    for rollout in rollouts:
        outcome = "succeeded" if rollout.success else "failed"
        steps = trajectory(env, rollout.turns, numbered=kind == "judge")
        paragraphs.append(f"This attempt {outcome}:\n{steps}")
    paragraphs.append(REQUESTS[kind])
    return "\n\n".join(paragraphs)


def written_hint(kind: str, reply: str) -> str | None:
    """The hint in a writer's reply. A checklist needs at least one order under a heading."""
    if kind != "checklist":
        return ADVICE + reply

    # A heading starts a line, perhaps in Markdown, and ends with a colon or with the line: "## Before Acting".
    headings = "|".join(section.replace("_", "[_ ]") for section in SECTIONS)
    parts = re.split(rf"(?im)^[^\w\n]*({headings})[^\w\n]*?(?::[*_]*|$)", reply)  # preamble, heading, text, heading...
    orders: dict[str, list[str]] = {section: [] for section in SECTIONS}
    for heading, text in zip(parts[1::2], parts[2::2], strict=True):
        section = heading.lower().replace(" ", "_")
        orders[section] += [line.strip(" \t-*") for line in text.splitlines() if re.search(r"\w", line)]
    if not any(orders.values()):
        return None
    return ADVICE + "\n".join("\n- ".join([f"{section}:", *orders[section]]) for section in SECTIONS)


def judged_steps(reply: str, length: int) -> list[int] | None:
    """The one or two steps of a judge's last verdict, if a rollout of this length has them.

    A verdict is a line such as "Steps: 2, 5", or else a sentence that blames actions by their numbers.
    """
    reply = re.sub(r"\(.*?\)", "", reply)  # "Steps: 3 (go to desk 1)" names one step
    verdicts = re.findall(r"(?i)steps?\W*:\W*((?:\d+(?:[ ,&*#]|and|steps?|actions?)*)+)", reply)
    if not verdicts:
        for clause in re.split(r"(?i)[.!\n]|because", reply):
            named = re.findall(r"(?i)\b(?:action|step)s?[ *#]+(\d+(?:[ ,&*]+(?:and )?\d+)*)", clause)
            if named and "blame" in clause.lower() and not re.search(r"(?i)\bnot\b|n't", clause):
                verdicts.append(" ".join(named))
    steps = sorted({int(number) for number in re.findall(r"\d{1,9}", verdicts[-1])}) if verdicts else []
    return steps if 1 <= len(steps) <= 2 and steps[0] >= 1 and steps[-1] <= length else None


def listed(names: str | list[str] | None) -> list[str]:
    """A flag's names, in order and without repeats."""
    parts = names if isinstance(names, list) else (names or "").split(",")
    return list(dict.fromkeys(part.strip() for part in parts if part.strip()))


def check_inputs(cfg: Config, run: Run) -> Inputs:
    """What the user gave, checked before any model is loaded."""
    kinds = set(cfg.kinds)
    if cfg.hint_role == "system":
        run.chat.opening("", "A hint.")  # rejects a template that has no system message
    require(run.splits.get("train"), f"{cfg.env} has no tasks in a split named 'train'.")
    require(isinstance(run.env, Passcode) or kinds.isdisjoint(PASSCODE), "Hints with a key need --env passcode.")
    has_pool = provides(run.env, "expert") or cfg.pool != "expert" or not cfg.needs_trajectories
    require(has_pool, f"{cfg.env} has no expert. Give --pool wins, --pool mixed, or only --hints FILE.")
    for name in listed(cfg.pool_models):
        models.load_tokenizer(resolve(name))  # rejects a model that cannot be loaded

    own_hints = records.read(Path(cfg.hints).expanduser(), Candidate, hint_check(run, name_of)) if cfg.hints else []
    own_tasks = by_task(own_hints)
    require(own_hints or not cfg.hints, f"{cfg.hints} holds no hint.")
    require(kinds.isdisjoint(c.kind for c in own_hints), f"{cfg.hints} has a kind of --pi. Rename it in the file.")
    require(len(own_tasks) <= cfg.train_tasks, f"{cfg.hints} has {len(own_tasks)} tasks. Raise --train_tasks.")
    tasks = run.sample_tasks("train", len(run.splits["train"]))
    tasks.sort(key=lambda task: task not in own_tasks)  # those of --hints come first, so that none is left out

    reuse = Path(cfg.reuse).expanduser() if cfg.reuse else None
    answering = cfg.answer_tokens, cfg.answer_timeout
    writer = Writer(run, cfg.writer, cfg.writer_url, *answering, reuse) if kinds.intersection(WRITTEN) else None
    judge = Writer(run, cfg.judge, cfg.judge_url, *answering, reuse) if cfg.judge else None

    # For each stage's file: what a line is, what no two lines share, and the models that it depends on. The seed is
    # not among those, so that runs with several seeds can share rollouts and scores.
    env = [folder.by_content(folder.plain([run.cfg.env, run.cfg.env_args])), records.digest_of_tasks(run.splits)]
    limits = [cfg.max_turns, cfg.max_new_tokens, cfg.max_context, cfg.history]
    sampling = [env, limits, cfg.temperature, folder.by_content(run.cfg.chat_template), cfg.chat_template_kwargs]
    others = [model_names.identity(resolve(name)) for name in listed(cfg.pool_models)]
    files = {
        "rollouts": (Rollout, attrgetter("task", "player", "number"), [run.start_digest, sampling]),
        "trajectories": (Rollout, attrgetter("task", "player", "number"), [others, sampling]),
        "candidates": (Candidate, hint_check(run, name_of), writer and [writer.identity, cfg.answer_tokens]),
        "errors": (Errors, attrgetter("task", "number"), judge and [judge.identity, cfg.answer_tokens]),
        "scores": (Score, name_of, [run.start_digest, sampling, cfg.hint_role]),
        "selection": (Candidate, hint_check(run, attrgetter("task")), None),
    }
    stages = records.Stages(run.folder, run.cfg, __file__, files, reuse)
    return Inputs(tasks[: cfg.train_tasks], own_hints, writer, judge, stages)


def hint_check(run: Run, identify: Callable[[Candidate], Hashable]) -> Callable[[Candidate], Hashable]:
    """For the lines of any file of hints. A task's letter case does not matter."""
    tasks = run.splits["train"]
    spelling = {str(task).lower(): task for task in tasks}
    spelling |= {str(task): task for task in tasks}  # an exact match comes first
    room = run.cfg.max_context - run.cfg.max_new_tokens

    def check(candidate: Candidate) -> Hashable:
        named = str(candidate.task)  # an id may be a number, in the file or in the environment
        task = spelling.get(named, spelling.get(named.strip().lower()))
        if task is None:
            raise ValueError(f"'{named[:200]}' is no training task. One that is: '{tasks[0]}'.")
        if not candidate.hint.strip():
            raise ValueError("the hint is empty. Leave the line out if the task has none.")
        if not run.chat.fits(candidate.hint, room):
            raise ValueError(f"the hint has {room} tokens or more. Shorten it, or raise --max_context.")
        candidate.task = task
        candidate.kind = candidate.kind.strip().lower()
        return identify(candidate)

    return check


def check_errors(errors: list[Errors], rollouts: list[Rollout]) -> None:
    lengths = {(rollout.task, rollout.number): len(rollout.turns) for rollout in rollouts if not rollout.success}
    for line in errors:
        valid = all(1 <= step <= lengths.get((line.task, line.number), 0) for step in line.steps)
        require(valid, f"errors.jsonl has {vars(line)}: these are not steps of a scored failure. Steps count from 1.")


SCORES = {"utility": None, "shift": "tokens", "contrast": "error_steps"}  # each with its weight; U weighs tasks alike


def pooled(scores: list[Score]) -> dict[str, Any]:
    """Each score over many candidates, with a 95% bootstrap interval that draws whole tasks."""
    metrics: dict[str, Any] = {"tasks": len(by_task(scores))}
    for name, weight in SCORES.items():
        rows = []  # for each task, the weighted sum and the weight
        for of_task in by_task(score for score in scores if getattr(score, name) is not None).values():
            weights = [getattr(score, weight) if weight else 1 / len(of_task) for score in of_task]
            rows.append((np.dot(weights, [getattr(score, name) for score in of_task]), sum(weights)))
        sums = np.array([row for row in rows if row[1]])  # (tasks, 2)
        metrics[name] = float(sums[:, 0].sum() / sums[:, 1].sum()) if len(sums) else None
        metrics[f"{name}_interval"] = None
        if len(sums) > 1:
            drawn = sums[np.random.default_rng(0).integers(len(sums), size=(1000, len(sums)))].sum(1)  # (draws, 2)
            metrics[f"{name}_interval"] = np.quantile(drawn[:, 0] / drawn[:, 1], [0.025, 0.975]).tolist()
    return metrics


def score_table(candidates: list[Candidate], scores: list[Score]) -> dict[str, dict[str, Any]]:
    """A row for each kind, on the tasks that all kinds cover, so that all are scored on the same rollouts."""
    from_failures = {name_of(candidate) for candidate in candidates if candidate.from_loss}  # get rows of their own
    rows = defaultdict(list)
    for score in scores:
        rows[f"{score.kind} (from losses)" if name_of(score) in from_failures else score.kind].append(score)
    all_tasks = set(by_task(scores))
    shared = all_tasks.intersection(*(by_task(row) for row in rows.values()))
    if all_tasks and not shared:
        ranks.say("No task has every kind of hint, so the table's rows are scored on different tasks.")
    return {label: pooled([s for s in row if s.task in (shared or all_tasks)]) for label, row in rows.items()}


def report_scores(cfg: Config, run: Run, candidates: list[Candidate], scores: list[Score]) -> dict[str, Any]:
    """Print the table of scores, and put it into report.html. Returns it for result.json."""
    scores = of_first_tasks(scores, cfg.score_tasks)
    table = score_table(candidates, scores)
    writer = cfg.writer if any(kind in WRITTEN for kind in cfg.kinds) else None
    if table:
        cells = [["hint", "tasks", "utility U", "shift D", "contrast E"]]
        for label, row in table.items():
            cells.append([label, str(row["tasks"])])
            for name in SCORES:
                interval = " ({:+.3f} to {:+.3f})".format(*row[f"{name}_interval"]) if row[f"{name}_interval"] else ""
                cells[-1].append("-" if row[name] is None else f"{row[name]:+.3f}{interval}")
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
        judge = f"the judge {cfg.judge}" if cfg.judge else "the environment's rule (invalid actions, if it has none)"
        caption = f"Before training, with 95% intervals over tasks. Error steps are by {judge}."
        env_errors = sum(score.env_errors for score in scores)
        caption += f" U leaves out {env_errors} episodes for environment errors." if env_errors else ""
        ranks.say("\n".join([*lines, caption]))
        run.picture("Scores of hints", caption, table=cells)
    return {"scores": table, "error_steps_by": cfg.judge or "rule", "written_by": writer}


def report_selection(cfg: Config, tasks: list[str], scores: list[Score], chosen: list[Candidate]) -> dict[str, Any]:
    """Print how many tasks have a hint. Returns that for result.json, with the scores of those hints."""
    hinted = set(by_task(chosen))
    unhinted = set(tasks) - hinted
    unranked = hinted - {score.task for score in scores if getattr(score, cfg.select, None) is not None}
    ranks.say(f"Tasks: {len(hinted)} with a hint, {len(unhinted)} with no hint.")
    if unranked and cfg.select != "random":
        ranks.say(f"{len(unranked)} have no {cfg.select} to select by, and draw from all their candidates.")
    names = {name_of(candidate) for candidate in chosen}
    selected = pooled([score for score in scores if name_of(score) in names])
    return {
        "tasks_without_hint": len(unhinted),
        "selected_at_random": len(unranked),
        "selected_from_losses": fmean(candidate.from_loss for candidate in chosen) if chosen else 0.0,  # from failures
        **{f"selected_{name}": selected[name] for name in SCORES},
    }


def best_window(scores: list[float]) -> int | None:
    """Where the three consecutive evaluations with the highest mean begin; the earliest if several tie."""
    totals = [round(sum(scores[start : start + 3]), 9) for start in range(len(scores) - 2)]  # noise breaks no tie
    return totals.index(max(totals)) if totals else None


def headline(run: Run) -> dict[str, Any]:
    """pass@1 and pass@4 over all held-out tasks: at the end, and in the window where pass@1 was best."""
    evaluations = [line for line in read_lines(run.folder / "evaluations.jsonl") if line["splits"]]
    histograms = []  # for each evaluation, how many tasks had 0, 1, 2... successes
    for evaluation in evaluations:
        by_split = [split["tasks_by_wins"] for split in evaluation["splits"].values()]
        histograms.append(np.sum(by_split, axis=0).tolist())

    # The first evaluation is before training, so no window holds it.
    start = best_window([pass_at(1, histogram) or 0 for histogram in histograms[1:]])
    window = slice(0, 0) if start is None else slice(start + 1, start + 4)

    metrics: dict[str, Any] = {}
    for k in (1, 4):
        values = [pass_at(k, histogram) for histogram in histograms]
        curve = [value for value in values if value is not None]
        metrics[f"pass@{k}"] = curve[-1] if curve else None
        metrics[f"best_window_pass@{k}"] = fmean(curve[window]) if curve[window] else None
    metrics["best_window_updates"] = [evaluation["update"] for evaluation in evaluations[window]]
    return metrics


if __name__ == "__main__":
    main(train, Config, LAPTOP)
