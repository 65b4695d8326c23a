"""Choosing privileged information for on-policy self-distillation (Zou et al., arXiv:2610.22512).

The *teacher* is the untrained student with a *hint* in a system message: a winning trajectory, say, or a summary of
one. Which hint teaches best? Three scores tell something of that before any training. Student and teacher score the
same rollouts, played without a hint, and for each sampled token k = log pi_student - log pi_teacher:

    utility   U = success with the hint in the prompt - success without
    shift     D = mean |k|
    contrast  E = mean of x[i, s] - b[s] over the error steps s of failed rollouts i
                  x[i, s] = the step's mean of max(k, 0), and b[s] = the mean of x[., s] over the task's rollouts

Each task then keeps one hint, drawn from its three best. With rho = pi / pi_old and lam = --grpo_weight:

    A = lam * (R - group mean) - (1 - lam) * clamp(k, -20, 20)          R = won - 0.01 * invalid actions
    L = -mean(min(rho * A, clip(rho, 0.8, 1.2) * A))                    over all tokens; at lam = 0, without the clip

The stages are collect, build candidates, score, select and train. Each leaves JSON Lines files in the run folder.

Where the paper is silent or we depart from it:
- Prompts are our own. D pools all tokens, as the paper's tables do. An update takes one optimiser step.
- ALFWorld lists the admissible commands, which the authors' code does not: --env_args '{"admissible": false}'.
- Nothing is sampled with top-k or top-p, and training's temperature is also that of the scores.
- Without a judge, the error steps are the first two that the environment calls mistakes or, if it has no such rule,
  invalid. A mixed pool has no more losses than wins. The other domain is a game of guessing a number.
- A task without a hint learns from its rewards alone, so at lam = 0 it is left out.

    python pi_selection.py
    python pi_selection.py --pi action,summary,skill,mismatched --updates 0
    torchrun --nproc_per_node 8 pi_selection.py --student Qwen2.5-7B --pool mixed --select contrast
"""

import math
import random
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from statistics import fmean, mean, pstdev
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from common import models, ranks
from common.episodes import Episode, Turn, flatten, success_rate, turns_of, without_faults
from common.policy import Policy, Student
from common.privileged.writer import Writer
from common.rollouts import Player
from common.run import Run, folder, main, records
from common.settings import Settings, require
from envs import Env, provides
from envs.passcode import Passcode

TRAJECTORIES = ("action", "action_obs", "action_thought", "action_obs_thought")
WRITTEN = ("summary", "skill", "checklist")
CONTROLS = ("padded", "mismatched", "other_domain")
PASSCODE = ("key_only", "trajectory_key", "trajectory_decoy", "mismatched_key")
WITHOUT_TRAJECTORY = ("other_domain", "key_only")
KINDS = TRAJECTORIES + WRITTEN + CONTROLS + PASSCODE


@dataclass
class Config(Settings):
    """Score hints, choose one for each task, and distil from the same model with that hint in its prompt."""

    student: str = "tiny-reader"  # a hub id, a folder, a run folder, or a short name such as Qwen2.5-7B
    updates: int = 100  # 0 scores the hints and trains nothing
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
    hint_role: Literal["system", "user"] = "system"  # user: a hint heads the first message instead
    train_tasks: int = 1600  # at most this many of the training split are used
    pool: Literal["expert", "wins", "mixed"] = "expert"  # the trajectories that hints are made from
    pool_models: str | list[str] | None = None  # these local models play for wins or mixed (default: the student)
    pool_rollouts: int = 32  # of each task by each of them
    pool_size: int = 8  # at most this many wins of a task, and as many losses
    writer: str = "student"  # of summaries, skills and checklists: a model, or module:function
    writer_url: str | None = None  # an OpenAI-compatible endpoint that serves it; the key is OPENAI_API_KEY
    judge: str | None = None  # names the error steps; like --writer (default: the environment's rule)
    judge_url: str | None = None  # like --writer_url
    answer_tokens: int = 1024  # in a reply of the writer or the judge, reasoning included
    answer_timeout: float = 120  # seconds that an endpoint may take for one
    reuse: str | None = None  # another run's folder, whose stages are copied where they fit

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

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "clip", "invalid_penalty", "score_tasks", "utility_rollouts")
        self.at_least(1, "train_tasks", "pool_rollouts", "pool_size", "answer_tokens", "select_top")
        self.at_least(1, "score_rollouts", "judged_rollouts")
        self.at_least(0.01, "answer_timeout")
        require(0 <= self.grpo_weight <= 1, f"--grpo_weight must be from 0 to 1, not {self.grpo_weight}.")
        for kind in self.kinds:
            require(kind in KINDS, f"--pi has '{kind}', which is none of {', '.join(KINDS)}.")
        require(self.kinds or self.hints, "Give --pi or --hints.")
        require(self.judge or not self.judge_url, "--judge_url needs --judge, the name of the model there.")
        require(self.pool != "expert" or not self.pool_models, "--pool_models needs --pool wins or mixed.")

    @property
    def kinds(self) -> list[str]:
        return listed(self.pi, str.lower) if self.pi is not None or self.hints else ["action_obs"]

    @property
    def world(self) -> list[Any]:
        """The settings that a rollout depends on. Not the seed: runs with several seeds can share their stages."""
        limits = [self.max_turns, self.max_new_tokens, self.max_context]
        return [self.env, self.env_args, *limits, self.history, self.temperature]


LAPTOP = {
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
    "writer": "lab.scripted:write",  # the tiny models know no English
}

ATTEMPT = "An earlier attempt at this task:\n"
ADVICE = "Advice for this task:\n"
SECTIONS = ("before_acting", "while_acting", "before_finishing", "pitfalls")
REQUESTS = {  # each follows the task and its attempts
    "summary": "Sum up this attempt's key actions and its strategy in a few plain sentences. If it failed, say what it "
    "did achieve. Reply with the summary alone.",
    "skill": "Write a short skill for tasks like this one: why the attempt went as it did, which mistakes to avoid, "
    "and a workflow that can be used again. Do not give this task's literal solution. Reply with the skill alone.",
    "checklist": "Compare the two attempts, and write a checklist that would have turned the failure into a success. "
    f"Use the headings {', '.join(SECTIONS)}, each on a line of its own. Under each, give short orders, one a line. "
    "A section may be empty.",
    "judge": "Which steps are most to blame for the failure? Name one or two by their actions' numbers. End with "
    "a line such as:\nSteps: 2, 5",
}


# A line of each stage's file


@dataclass
class Move:
    reply: str
    observation: str
    mistake: bool = False  # by the environment's rule
    tokens: list[int] = field(default_factory=list)  # as sampled; they count only while they spell the reply


@dataclass
class Rollout:
    task: str
    player: str  # student, expert, or another model
    number: int  # among that player's rollouts of the task
    success: bool
    opening: str
    turns: list[Move]


@dataclass
class Candidate:
    task: str
    hint: str
    kind: str = "own"
    source: str = ""  # tells a task's candidates of one kind apart
    from_loss: bool = False
    made_from: list[int] = field(default_factory=list)  # the student's rollouts that are left out of its score


@dataclass
class Errors:
    task: str
    number: int  # of the student's rollout
    steps: list[int]  # counted from 1


@dataclass
class Score:
    task: str
    kind: str
    source: str
    shift: float | None = None
    tokens: int = 0  # that the shift is a mean of
    contrast: float | None = None
    error_steps: int = 0  # that the contrast is a mean of
    utility: float | None = None


class Plan(NamedTuple):
    """A candidate to be, and the rollouts that it is made from."""

    task: str
    kind: str
    rollouts: list[Rollout]


SCORES = ("utility", "shift", "contrast")
T = TypeVar("T", Rollout, Candidate, Errors, Score)


def by_task(items: Iterable[T]) -> dict[str, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.task].append(item)
    return groups


def name_of(item: Candidate | Score) -> tuple[str, str, str]:
    return item.task, item.kind, item.source


def listed(names: str | list[str] | None, spell: Callable[[str], str] = str) -> list[str]:
    parts = names if isinstance(names, list) else (names or "").split(",")
    return list(dict.fromkeys(spell(part.strip()) for part in parts if part.strip()))


# The paper's equations. A rollout's k is a list over its steps, of tensors over a step's tokens.


def utility(with_hint: list[float], without: list[float]) -> float:
    """From each task's success rates."""
    return fmean(told - blind for told, blind in zip(with_hint, without, strict=True))


def shift(rollouts: list[list[Tensor]]) -> float | None:
    steps = [k for rollout in rollouts for k in rollout]
    return torch.cat(steps).abs().mean().item() if steps else None


def contrast(rollouts: list[list[Tensor]], error_steps: list[list[int]]) -> float | None:
    """For one task. Each rollout has a list of its error steps, counted from 1."""
    x = [[k.clamp(min=0).mean().item() for k in rollout] for rollout in rollouts]
    b = [fmean(steps[s] for steps in x if len(steps) > s) for s in range(max(map(len, x), default=0))]
    gaps = [steps[s - 1] - b[s - 1] for steps, errors in zip(x, error_steps, strict=True) for s in errors]
    return fmean(gaps) if gaps else None


def select(values: list[float | None], rule: str, top: int, seed: str) -> int:
    """Which of a task's candidates it keeps, given their scores under `rule`. Ties go to the earlier one."""
    ranked = sorted((-value, i) for i, value in enumerate(values) if value is not None)
    if rule == "random" or not ranked:
        return random.Random(f"{seed}/random").randrange(len(values))
    return random.Random(f"{seed}/{rule}").choice(ranked[:top])[1]


def group_advantages(groups: list[list[Episode]], invalid_penalty: float, divide_by_std: bool) -> dict[Turn, float]:
    """Every turn gets its episode's advantage."""
    advantages: dict[Turn, float] = {}
    for group in groups:
        rewards = [episode.success - invalid_penalty * sum(not t.valid for t in episode.turns) for episode in group]
        centre, scale = mean(rewards), pstdev(rewards) + 1e-6 if divide_by_std else 1
        for episode, reward in zip(group, rewards, strict=True):
            advantages |= dict.fromkeys(episode.turns, (reward - centre) / scale)
    return advantages


def mixed_advantage(grpo_weight: float, reward_advantage: Tensor, k: Tensor) -> Tensor:
    """All tensors are (reply tokens,), here and below."""
    return grpo_weight * reward_advantage - (1 - grpo_weight) * k.clamp(-20, 20)


def token_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def pass_at(k: int, tasks_by_wins: list[int]) -> float | None:
    """The chance that any of k episodes wins, without bias. `tasks_by_wins[w]` tasks won w of their episodes."""
    if (n := len(tasks_by_wins) - 1) < k or not any(tasks_by_wins):
        return None
    return fmean([1 - math.comb(n - wins, k) / math.comb(n, k) for wins in range(n + 1)], tasks_by_wins)


def best_window(scores: list[float]) -> int | None:
    """Where the three consecutive evaluations with the highest mean begin; the earliest if several tie."""
    return max(range(len(scores) - 2), key=lambda start: round(sum(scores[start : start + 3]), 9), default=None)


# Hints


def trajectory(env: Env, turns: list[Move], kind: str = "action_obs_thought", numbered: bool = False) -> str:
    lines = []
    for number, turn in enumerate(turns, 1):
        action = env.parse(turn.reply)
        before = turn.reply.rpartition(action if action and action in turn.reply else "</think>")[0]
        if "thought" in kind and (thought := re.sub("(?i)</?think>|<action>", "", before).strip()):
            lines.append(f"Thought: {thought}")
        lines.append(f"Action {number}: {action}" if numbered else f"Action: {action}")
        if "obs" in kind:
            lines.append(f"Observation: {turn.observation}")
    return "\n".join(lines)


def copied_hint(kind: str, env: Env, task: str, rollout: Rollout | None, encode: Callable[[str], Sized]) -> str:
    """Any kind that no model writes. For the mismatched kinds, `rollout` is another task's."""
    turns = rollout.turns if rollout else []
    if isinstance(env, Passcode) and kind in PASSCODE:
        decoy = kind == "trajectory_decoy"
        if not rollout:
            return env.reveal(task)
        steps = trajectory(env, [turn for turn in turns if env.submitted(env.parse(turn.reply)) is None])
        steps = steps.replace("\n" + env.reveal(rollout.task), "")
        steps = steps.replace(env.key(rollout.task), env.key(task, decoy))  # a thought may have repeated it
        return f"{ATTEMPT}{steps}\n{env.reveal(task, decoy)}"
    if kind == "other_domain":
        secret, low, high, lines = random.Random(task).randint(1, 100), 1, 100, []
        while (guess := (low + high) // 2) != secret:
            lines.append(f"Action: guess {guess}\nObservation: {'Higher' if guess < secret else 'Lower'}.")
            low, high = (guess + 1, high) if guess < secret else (low, guess - 1)
        return ATTEMPT + "\n".join([*lines, f"Action: guess {secret}\nObservation: That is the number."])
    if kind == "padded":
        actions, full = ATTEMPT + trajectory(env, turns, "action"), len(encode(ATTEMPT + trajectory(env, turns)))
        fewest = bisect_left(range(full), full, key=lambda n: len(encode(actions + "\n-" * n)))  # that make it as long
        return actions + "\n-" * fewest
    return ATTEMPT + trajectory(env, turns, kind if kind in TRAJECTORIES else "action_obs_thought")


def request(kind: str, env: Env, rollouts: list[Rollout]) -> str:
    """The prompt for a writer or the judge."""
    attempts = [
        f"This attempt {'succeeded' if rollout.success else 'failed'}:\n"
        + trajectory(env, rollout.turns, numbered=kind == "judge")
        for rollout in rollouts
    ]
    task = f"An agent was given this task:\n{env.instructions}\n{rollouts[0].opening}"
    return "\n\n".join([task, *attempts, REQUESTS[kind]])


def written_hint(kind: str, reply: str) -> str | None:
    """The hint in a writer's reply. A checklist needs at least one order under a heading."""
    if kind != "checklist":
        return ADVICE + reply
    headings = "|".join(section.replace("_", "[_ ]") for section in SECTIONS)
    _, *parts = re.split(rf"(?im)^[^\w\n]*({headings})[^\w\n]*?(?::[*_]*|$)", reply)
    orders = {section: list[str]() for section in SECTIONS}
    for heading, text in zip(parts[::2], parts[1::2], strict=True):
        lines = [line.strip(" \t-*") for line in text.splitlines() if re.search(r"\w", line)]
        orders[heading.lower().replace(" ", "_")] += lines
    sections = ["\n- ".join([f"{section}:", *lines]) for section, lines in orders.items()]
    return ADVICE + "\n".join(sections) if any(orders.values()) else None


def judged_steps(reply: str, length: int) -> list[int] | None:
    """The one or two steps of a judge's verdict, if the rollout has them."""
    verdicts = re.findall(r"(?i)steps?\W*:\W*((?:\d+(?:[ ,&*#]|and|steps?|actions?)*)+)", re.sub(r"\(.*?\)", "", reply))
    steps = sorted({int(number) for number in re.findall(r"\d{1,9}", verdicts[-1])}) if verdicts else []
    return steps if 1 <= len(steps) <= 2 and steps[0] >= 1 and steps[-1] <= length else None


# The stages


def in_chunks(
    player: Player, tasks: list[str], count: int, key: str, hints: dict[str, str] | None = None
) -> Iterator[list[Episode]]:
    """Each task's group, played about a thousand episodes at a time: the prompts of all would not fit in memory."""
    size = max(1024 // count, 1)
    for start in range(0, len(tasks), size):
        yield from player.play(tasks[start : start + size], count, key, hint=hints.__getitem__ if hints else None)


def keep(groups: Iterable[list[Episode]], player: str) -> list[Rollout]:
    def move(turn: Turn) -> Move:
        mistake = not turn.valid if turn.mistake is None else bool(turn.mistake)
        return Move(turn.text, turn.observation, mistake, turn.reply if player == "student" else [])

    return [
        Rollout(episode.task, player, number, episode.success, episode.opening, [move(t) for t in episode.turns])
        for group in groups
        for number, episode in enumerate(group)
    ]


def replay(player: Player, rollout: Rollout, hint: str = "") -> Episode:
    """A kept rollout of the student's, in its prompts under a hint or under none."""
    chat, turns = player.chat, []
    for move in rollout.turns:
        unedited = move.tokens and chat.decode(move.tokens) == move.reply
        reply = move.tokens if unedited else [*chat.encode(move.reply), chat.end_of_reply]
        turns.append(Turn([], reply, [], move.reply, move.observation))
    return player.retell(Episode(rollout.task, rollout.opening, turns), hint)


def pool_of(cfg: Config, rollouts: list[Rollout]) -> list[Rollout]:
    """One task's wins and losses. Several players take turns: each gives its first win before any gives a second."""

    def first(success: bool, count: int) -> list[Rollout]:
        players = defaultdict(list)
        for rollout in rollouts:
            if rollout.success == success and rollout.turns:
                players[rollout.player].append(rollout)
        return [rollout for in_turn in zip_longest(*players.values()) for rollout in in_turn if rollout][:count]

    wins = first(True, cfg.pool_size)
    return wins + first(False, len(wins) if cfg.pool == "mixed" else 0)


def failures(rollouts: list[Rollout]) -> dict[str, list[Rollout]]:
    return by_task(rollout for rollout in rollouts if rollout.turns and not rollout.success)


def plan_candidates(
    cfg: Config, env: Env, tasks: list[str], sources: list[Rollout], blind: list[Rollout]
) -> list[Plan]:
    played, failed = by_task(sources), failures(blind)
    pools = {task: pool_of(cfg, played[task]) for task in tasks}
    solved = [task for task in tasks if pools[task]]
    alike = defaultdict(list)
    for task in solved:
        alike[env.task_type(task)].append(task)

    def options(task: str, kind: str) -> list[list[Rollout]]:
        if kind in WITHOUT_TRAJECTORY:
            return [[]]
        if kind.startswith("mismatched"):  # of the same type, if there is one
            others = [t for t in alike[env.task_type(task)] if t != task] or [t for t in solved if t != task]
            return [pools[random.Random(f"{cfg.seed}/{task}").choice(others)][:1]] if others else []
        if kind == "checklist":
            wins, losses = [rollout for rollout in pools[task] if rollout.success], failed[task]
            return [[win, losses[i % len(losses)]] for i, win in enumerate(wins) if losses]
        return [[rollout] for rollout in pools[task]]

    return [Plan(task, kind, rollouts) for task in tasks for kind in cfg.kinds for rollouts in options(task, kind)]


def build_candidates(player: Player, writer: Writer | None, plans: list[Plan]) -> list[Candidate]:
    env, asked = player.pool.env, [plan for plan in plans if plan.kind in WRITTEN]
    prompts = [request(plan.kind, env, plan.rollouts) for plan in asked]
    written = iter(writer.ask(prompts, lambda i, reply: written_hint(asked[i].kind, reply)) if writer else [])
    candidates = []
    for task, kind, rollouts in plans:
        first = rollouts[0] if rollouts else None
        hint = next(written) if kind in WRITTEN else copied_hint(kind, env, task, first, player.chat.encode)
        source = f"{first.player} {first.number}{f' of {first.task}' * (first.task != task)}" if first else ""
        made_from = [rollout.number for rollout in rollouts if (rollout.player, rollout.task) == ("student", task)]
        if hint:
            candidates.append(Candidate(task, hint, kind, source, bool(first and not first.success), made_from))
    with_thought = [c for c in candidates if "thought" in c.kind]
    if with_thought and not any("\nThought: " in c.hint for c in with_thought):
        ranks.say("Warning: no trajectory holds a thought, so the kinds with thoughts equal those without.")
    fitting = [c for c in candidates if player.chat.fits(c.hint, player.cfg.max_context - player.cfg.max_new_tokens)]
    if dropped := len(candidates) - len(fitting):
        ranks.say(f"Warning: {dropped} hints leave no room in --max_context. None is cut, so they are left out.")
    return fitting


def find_errors(cfg: Config, env: Env, judge: Writer | None, blind: list[Rollout]) -> list[Errors]:
    """All candidates share these. The judge sees no hint."""
    failed = [rollout for group in failures(blind).values() for rollout in group[: cfg.judged_rollouts]]
    found: list[Any] = [[s for s, turn in enumerate(rollout.turns, 1) if turn.mistake][:2] for rollout in failed]
    if judge:
        prompts = [request("judge", env, [rollout]) for rollout in failed]
        found = judge.ask(prompts, lambda i, reply: judged_steps(reply, len(failed[i].turns)))
    return [Errors(rollout.task, rollout.number, steps) for rollout, steps in zip(failed, found, strict=True) if steps]


def measure_utilities(cfg: Config, player: Player, candidates: list[Candidate]) -> dict[tuple[str, str, str], float]:
    """Every task plays without a hint, then with its first candidate, then with its second, and so on."""
    pools, count, utilities, overflows = by_task(candidates), cfg.utility_rollouts, {}, 0
    without = {group[0].task: success_rate(group) for group in in_chunks(player, list(pools), count, "utility")}
    for place in range(max(map(len, pools.values()), default=0)):
        told = {task: pool[place] for task, pool in pools.items() if place < len(pool)}
        for group in in_chunks(player, list(told), count, "utility", {task: c.hint for task, c in told.items()}):
            if (task := group[0].task) in without:  # unless the environment broke
                utilities[name_of(told[task])] = utility([success_rate(group)], [without[task]])
            overflows += sum(episode.ending == "context_limit" for episode in group)
    if overflows:
        ranks.say(f"Warning: {overflows} episodes with a hint outgrew --max_context and lost, which lowers U.")
    return utilities


def measure_shifts(
    student: Policy, player: Player, candidates: list[Candidate], blind: list[Rollout], errors: list[Errors]
) -> list[Score]:
    """D and E, while the student is still untrained and so is its own teacher."""
    rollouts, flagged = by_task(blind), {(error.task, error.number): error.steps for error in errors}

    def logprobs(pairs: list[tuple[str, str]]) -> list[list[list[Tensor]]]:
        """By (task, hint), rollout and step."""
        episodes = [[replay(player, rollout, hint) for rollout in rollouts[task]] for task, hint in pairs]
        scored = student.score(flatten(episodes))
        return [[[scored[turn] for turn in episode.turns] for episode in group] for group in episodes]

    scores, unhinted = [], dict[str, list[list[Tensor]]]()
    for start in range(0, len(candidates), 32):  # a few at a time: all their prompts would not fit in memory
        some = candidates[start : start + 32]
        new = [task for task in by_task(some) if task not in unhinted]
        unhinted |= zip(new, logprobs([(task, "") for task in new]), strict=True)
        for c, told in zip(some, logprobs([(c.task, c.hint) for c in some]), strict=True):
            kept = {i: rollout for i, rollout in enumerate(rollouts[c.task]) if rollout.number not in c.made_from}
            k = [[ours - theirs for ours, theirs in zip(unhinted[c.task][i], told[i], strict=True)] for i in kept]
            steps = [flagged.get((c.task, rollout.number), []) for rollout in kept.values()]
            tokens = sum(len(step) for rollout in k for step in rollout)
            scores.append(Score(*name_of(c), shift(k), tokens, contrast(k, steps), sum(map(len, steps))))
    return scores


def choose_hints(cfg: Config, candidates: list[Candidate], scores: list[Score]) -> list[Candidate]:
    values = {name_of(score): getattr(score, cfg.select, None) for score in scores}
    return [
        pool[select([values.get(name_of(c)) for c in pool], cfg.select, cfg.select_top, f"{cfg.seed}/{task}")]
        for task, pool in by_task(candidates).items()
    ]


@dataclass
class Inputs:
    """What the user gave, checked before any model is loaded."""

    stages: records.Stages
    own_hints: list[Candidate]
    players: dict[str, str]  # of --pool_models: by name, where the weights are
    writer: Writer | None
    judge: Writer | None


def check_inputs(cfg: Config, run: Run) -> Inputs:
    kinds, reuse = set(cfg.kinds), Path(cfg.reuse).expanduser() if cfg.reuse else None
    if cfg.hint_role == "system":
        run.chat.opening("", "A hint.")  # refuses a template that has no system message
    require(run.splits.get("train"), f"{cfg.env} has no tasks in a split named 'train'.")
    require(isinstance(run.env, Passcode) or not kinds & {*PASSCODE}, "Hints with a key need --env passcode.")
    has_pool = provides(run.env, "expert") or cfg.pool != "expert" or kinds <= {*WITHOUT_TRAJECTORY}
    require(has_pool, f"{cfg.env} has no expert. Give --pool wins, --pool mixed, or only --hints FILE.")
    own = records.read(Path(cfg.hints).expanduser(), Candidate, candidate_check(run)) if cfg.hints else []
    require(own or not cfg.hints, f"{cfg.hints} holds no hint.")
    require(not kinds & {c.kind for c in own}, f"{cfg.hints} and --pi have a kind in common. Rename it in the file.")
    players = {name: models.resolve(name) for name in listed(cfg.pool_models)}
    for model in players.values():
        models.load_tokenizer(model)
    asking = cfg.answer_tokens, cfg.answer_timeout, reuse
    writer = Writer(run, cfg.writer, cfg.writer_url, *asking) if kinds & {*WRITTEN} else None
    judge = Writer(run, cfg.judge, cfg.judge_url, *asking) if cfg.judge else None
    return Inputs(records.Stages(run.folder, reuse), own, players, writer, judge)


def candidate_check(run: Run) -> Callable[[Candidate], tuple[str, str, str]]:
    """For the lines of any file of hints. A task's letter case does not matter."""
    spelling = {task.lower(): task for task in run.splits["train"]} | {task: task for task in run.splits["train"]}
    room = run.cfg.max_context - run.cfg.max_new_tokens

    def check(candidate: Candidate) -> tuple[str, str, str]:
        if not (task := spelling.get(candidate.task) or spelling.get(candidate.task.strip().lower())):
            raise ValueError(f"'{candidate.task[:200]}' is no training task. One that is: '{run.splits['train'][0]}'.")
        if not candidate.hint.strip():
            raise ValueError("the hint is empty. Leave the line out if the task has none.")
        if not run.chat.fits(candidate.hint, room):
            raise ValueError(f"the hint has {room} tokens or more. Shorten it, or raise --max_context.")
        candidate.task, candidate.kind = task, candidate.kind.strip().lower()
        return name_of(candidate)

    return check


def collect(
    cfg: Config, run: Run, player: Player, given: Inputs, tasks: list[str], scored: list[str]
) -> tuple[list[Rollout], list[Rollout]]:
    """The student's *blind* rollouts, played without a hint, and the trajectories that hints are made from."""
    needed = bool(set(cfg.kinds) - {*WITHOUT_TRAJECTORY})
    from_student = needed and cfg.pool != "expert" and not given.players
    played = tasks if from_student or "checklist" in cfg.kinds else scored
    count = max(cfg.score_rollouts, cfg.pool_rollouts * from_student)

    def stage(name: str, inputs: list[Any], make: Callable[[], list[Rollout]]) -> list[Rollout]:
        return given.stages.get(name, Rollout, [cfg.world, inputs], make, lambda r: (r.task, r.player, r.number))

    def play(who: Player, name: str, tasks: list[str], count: int) -> list[Rollout]:
        return keep(in_chunks(who, tasks, count, "collect"), name)

    def others() -> list[Rollout]:
        if not given.players:
            return keep([[episode] for episode in without_faults(player.demonstrate(tasks))], "expert")
        return [r for name, at in given.players.items() for r in play(run.guest(at), name, tasks, cfg.pool_rollouts)]

    blind = stage("rollouts", [run.origin, played, count], lambda: play(player, "student", played, count))
    if from_student or not needed:
        return blind, blind if needed else []
    players = [(models.identity(model), cfg.pool_rollouts) for model in given.players.values()]
    return blind, stage("trajectories", [players, tasks], others)


def score_candidates(
    cfg: Config,
    student: Student,
    player: Player,
    given: Inputs,
    candidates: list[Candidate],
    blind: list[Rollout],
    origin: str,
) -> list[Score]:
    """D and E of all these candidates, and U of those that go into the table. `origin` names the student's weights."""
    tasks = by_task(candidates)
    tabled = set(list(tasks)[: cfg.score_tasks])
    blind = [rollout for rollout in blind if rollout.task in tasks and rollout.number < cfg.score_rollouts]
    lengths = {(rollout.task, rollout.number): len(rollout.turns) for rollout in blind if not rollout.success}

    def check(errors: Errors) -> tuple[str, int]:
        if not all(1 <= step <= lengths.get((errors.task, errors.number), 0) for step in errors.steps):
            raise ValueError("these are not steps of a failed rollout that is scored. Steps count from 1.")
        return errors.task, errors.number

    def measure() -> list[Score]:
        scores = measure_shifts(student, player, candidates, blind, errors)
        played = [c for c in candidates if c.task in tabled]
        utilities = measure_utilities(cfg, player, played) if cfg.utility_rollouts else {}
        return [replace(score, utility=utilities.get(name_of(score))) for score in scores]

    judging = given.judge and [given.judge.identity, cfg.answer_tokens, REQUESTS["judge"]]
    inputs: list[Any] = [blind, cfg.judged_rollouts, judging]
    env = player.pool.env
    errors = given.stages.get("errors", Errors, inputs, lambda: find_errors(cfg, env, given.judge, blind), check)
    inputs = [origin, candidates, blind, errors, sorted(tabled), cfg.utility_rollouts, cfg.hint_role, cfg.world]
    return given.stages.get("scores", Score, inputs, measure, name_of)


def prepare(cfg: Config, run: Run, student: Student, player: Player, given: Inputs, tasks: list[str]) -> dict[str, Any]:
    """The stages before training, which end in selection.jsonl. Returns what goes into result.json."""
    own_hints, check = by_task(given.own_hints), candidate_check(run)
    hintable = tasks if cfg.kinds else [task for task in tasks if task in own_hints]
    scored = set(hintable[: cfg.score_tasks] if cfg.select == "random" else hintable)
    run.claim()
    blind, sources = collect(cfg, run, player, given, hintable, [task for task in hintable if task in scored])
    plans = plan_candidates(cfg, run.env, hintable, sources, blind)

    def build() -> list[Candidate]:
        pools = by_task([*build_candidates(player, given.writer, plans), *given.own_hints])
        return [candidate for task in hintable for candidate in pools[task]]

    writing = given.writer and [given.writer.identity, cfg.answer_tokens, REQUESTS, ADVICE]
    candidates = given.stages.get("candidates", Candidate, [plans, given.own_hints, ATTEMPT, writing], build, check)
    require(candidates, "No task has a hint. Did anyone win? Raise --pool_rollouts or --max_turns, and see above.")
    scores = score_candidates(
        cfg, student, player, given, [c for c in candidates if c.task in scored], blind, run.origin
    )
    inputs = [candidates, scores, cfg.select, cfg.select_top, cfg.seed]
    chosen = given.stages.get(
        "selection", Candidate, inputs, lambda: choose_hints(cfg, candidates, scores), lambda c: check(c)[0]
    )
    report = describe(cfg, tasks, candidates, scores, chosen)
    if report["scores"]:
        run.picture("Scores of hints", "Before training, with 95% intervals over tasks.", table=cells(report["scores"]))
    return report


def learn(cfg: Config, student: Student, taught: dict[Turn, Tensor], groups: list[list[Episode]]) -> None:
    """`taught` has the teacher's log-probabilities, for the turns whose task has a hint."""
    reward_advantages = group_advantages(groups, cfg.invalid_penalty, cfg.divide_by_std)
    hinted = {turn: float(turn in taught) for turn in reward_advantages}
    teacher_logprobs: dict[Turn, Any] = defaultdict(float, taught)
    has_gradient = {turn: hinted[turn] or cfg.grpo_weight * advantage for turn, advantage in reward_advantages.items()}

    for minibatch in student.minibatches(flatten(groups), has_gradient):  # split over ranks; one optimiser step each
        for batch in minibatch:
            logprobs, old_logprobs = student.new_and_old_logprobs(batch)  # (reply tokens,)
            k = batch.per_token(hinted) * (old_logprobs - batch.per_token(teacher_logprobs))
            ratio = (logprobs - old_logprobs).exp()
            advantage = mixed_advantage(cfg.grpo_weight, batch.per_token(reward_advantages), k)
            loss = token_loss(ratio, advantage, cfg.clip) if cfg.grpo_weight else -ratio * advantage
            average = batch.token_mean if cfg.loss_mean == "token" else batch.episode_mean
            clipped = batch.token_mean((ratio - 1).abs() > cfg.clip) * (cfg.grpo_weight > 0)
            student.backward(average(loss), clip_fraction=clipped, teacher_kl=batch.token_mean(k))
        student.step()


# What a person looks at


def pooled(scores: list[Score]) -> dict[str, Any]:
    """Each score over many candidates, with a bootstrap interval that draws whole tasks."""

    def sums(name: str, own: list[Score]) -> tuple[float, float]:
        """A task's weighted sum, and its weight: U counts tasks, D tokens, and E error steps."""
        weights = [{"utility": 1 / len(own), "shift": s.tokens, "contrast": s.error_steps}[name] for s in own]
        return sum(weight * getattr(s, name) for weight, s in zip(weights, own, strict=True)), sum(weights)

    figures: dict[str, Any] = {"tasks": len(by_task(scores))}
    for name in SCORES:
        tasks = by_task(score for score in scores if getattr(score, name) is not None)
        parts = np.array([part for own in tasks.values() if (part := sums(name, own))[1]])  # (tasks, 2)
        figures[name] = float(parts[:, 0].sum() / parts[:, 1].sum()) if len(parts) else None
        figures[f"{name}_interval"] = None
        if len(parts) > 1:
            drawn = parts[np.random.default_rng(0).integers(len(parts), size=(1000, len(parts)))].sum(1)  # (draws, 2)
            figures[f"{name}_interval"] = np.quantile(drawn[:, 0] / drawn[:, 1], [0.025, 0.975]).tolist()
    return figures


def score_table(candidates: list[Candidate], scores: list[Score]) -> dict[str, dict[str, Any]]:
    """A row for each kind, on the tasks that all kinds cover, so that all are scored on the same rollouts."""
    names, rows = {name_of(c): c.kind + " (from losses)" * c.from_loss for c in candidates}, defaultdict(list)
    for score in scores:
        rows[names.get(name_of(score), score.kind)].append(score)
    shared = set.intersection(*(set(by_task(row)) for row in rows.values())) if rows else set()
    if len(rows) > 1 and not shared:
        ranks.say("Warning: no task has every kind of hint, so the rows are scored on different tasks.")
    elif len(shared) < len(by_task(scores)):
        ranks.say(f"The table keeps to the {len(shared)} of {len(by_task(scores))} tasks that have every kind of hint.")
    return {name: pooled([score for score in row if score.task in shared or not shared]) for name, row in rows.items()}


def describe(
    cfg: Config, tasks: list[str], candidates: list[Candidate], scores: list[Score], chosen: list[Candidate]
) -> dict[str, Any]:
    """Print the table of scores and what was selected. Returns the same for result.json."""
    tabled, writer = set(list(by_task(scores))[: cfg.score_tasks]), cfg.writer if {*cfg.kinds} & {*WRITTEN} else None
    if table := score_table(candidates, [score for score in scores if score.task in tabled]):
        judge = f"the judge {cfg.judge}" if cfg.judge else "the environment's rule (invalid actions, if it has none)"
        ranks.say(f"{draw_table(table)}\nIntervals are 95%, over tasks. Error steps are by {judge}.")
    if writer:
        ranks.say(f"Hints are written by {writer}.")
    hinted, names = by_task(chosen), {name_of(candidate) for candidate in chosen}
    unhinted = sum(task not in hinted for task in tasks)
    ranks.say(f"Selected by {cfg.select}: hints for {len(hinted)} tasks. {unhinted} of {len(tasks)} tasks have none.")
    ranked = by_task(score for score in scores if getattr(score, cfg.select, None) is not None)
    at_random = sum(task not in ranked for task in hinted)
    if at_random and cfg.select != "random":
        ranks.say(f"{at_random} tasks have no {cfg.select}, so their hints are drawn at random.")
    selected = pooled([score for score in scores if name_of(score) in names])
    return {
        "scores": table,
        "error_steps_by": cfg.judge or "rule",
        "written_by": writer,
        "tasks_without_hint": unhinted,
        "selected_at_random": at_random,
        "selected_from_losses": fmean([c.from_loss for c in chosen] or [0]),
        **{f"selected_{name}": selected[name] for name in SCORES},
    }


def cells(table: dict[str, dict[str, Any]]) -> list[list[str]]:
    def cell(row: dict[str, Any], name: str) -> str:
        interval = " ({:+.3f} to {:+.3f})".format(*row[f"{name}_interval"]) if row[f"{name}_interval"] else ""
        return "-" if row[name] is None else f"{row[name]:+.3f}{interval}"

    header = ["hint", "tasks", "utility U", "shift D", "contrast E"]
    return [header, *([kind, str(row["tasks"]), *(cell(row, name) for name in SCORES)] for kind, row in table.items())]


def draw_table(table: dict[str, dict[str, Any]]) -> str:
    lines = cells(table)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def headline(run: Run) -> dict[str, Any]:
    """pass@1 and pass@4 over all held-out tasks: at the end, and in the window where pass@1 was best."""
    lines = [line for line in folder.read_lines(run.folder / "evaluations.jsonl") if line["splits"]]
    wins = [np.sum([split["tasks_by_wins"] for split in line["splits"].values()], 0).tolist() for line in lines]
    start, figures = best_window([pass_at(1, counts) or 0 for counts in wins[1:]]), dict[str, Any]()
    window = slice(0) if start is None else slice(start + 1, start + 4)  # the evaluation before training is left out
    for k in (1, 4):
        curve = [value for counts in wins if (value := pass_at(k, counts)) is not None]
        figures[f"pass@{k}"] = curve[-1] if curve else None
        figures[f"best_window_pass@{k}"] = fmean(curve[window]) if curve[window] else None
        if curve:
            best = f" (best window, chosen on these tasks: {fmean(curve[window]):.1%})" if curve[window] else ""
            ranks.say(f"pass@{k}: {curve[-1]:.1%}{best}")
    return figures | {"best_window_updates": [line["update"] for line in lines[window]]}


@dataclass
class Selection:
    """Saved with each checkpoint."""

    digest: str | None = None  # of the hints
    report: dict[str, Any] = field(default_factory=dict)


def train(cfg: Config) -> None:
    with Run(cfg, __file__, free=["reuse", "writer_url", "judge_url", "answer_timeout"]) as run:
        given, selection = check_inputs(cfg, run), run.remember(Selection())
        tasks, own_hints = run.sample_tasks("train", len(run.splits["train"])), by_task(given.own_hints)
        tasks = sorted(tasks, key=lambda task: task not in own_hints)[: cfg.train_tasks]
        require(len(own_hints) <= cfg.train_tasks, f"{cfg.hints} has {len(own_hints)} tasks. Raise --train_tasks.")
        student, player = run.load()
        player.hint_role = cfg.hint_role

        hints, file = {}, run.folder / "selection.jsonl"
        if cfg.grpo_weight < 1 or not cfg.updates:
            if not selection.digest:  # once there is a checkpoint, the stages are over
                selection.report = prepare(cfg, run, student, player, given, tasks)
            hints = {c.task: c.hint for c in records.read(file, Candidate, candidate_check(run))}
        if not cfg.updates:
            return run.finish(**selection.report)
        require(hints or cfg.grpo_weight, f"{file} holds no hint. Delete it to select anew.")
        require(selection.digest in (None, records.digest(hints)), f"{file} has changed since training began.")
        selection.digest = records.digest(hints)
        teacher = run.reference() if hints and not cfg.live_teacher else student
        tasks = sorted({*tasks, *hints} if cfg.grpo_weight else hints)

        for update in run.updates():  # resumes, evaluates without hints, saves, draws the progress bar
            groups = player.play(run.tasks(update, tasks), cfg.group_size, update)
            blind = [episode for episode in flatten(groups) if episode.task in hints]
            told = [player.retell(episode, hints[episode.task]) for episode in blind]
            scored = teacher.score(told)
            if told:
                run.show(blind[0], teacher, told[0], hints[blind[0].task])
            learn(cfg, student, {a: scored[b] for a, b in zip(turns_of(blind), turns_of(told), strict=True)}, groups)
            run.log(flatten(groups))
        run.finish(**headline(run), **selection.report)


if __name__ == "__main__":
    main(train, Config, LAPTOP)
