"""GATS: gap-adaptive teacher scheduling (Huang et al., arXiv:2609.37898).

GRPO learns nothing while every rollout fails. GATS adds on-policy distillation from a frozen teacher, which may be
smaller than the student, fades it out as the student's success nears the teacher's, and then drops the teacher for
good, so that the student can pass it. R is 1 for a completed task and 0 otherwise, pi_old is the student before the
update's first step, and for each sampled token rho = pi / pi_old:

    A      = (R - group mean) / (group std + 1e-6)
    g      = log pi_teacher - log pi_old
    lambda = 1 - M_S / M_T, and 0 for ever once M_S >= M_T
    L      = -avg(min(rho * A, clip(rho, 0.8, 1.2) * A)) - lambda * avg(rho * g)
                                                                avg: over an episode's tokens, then over episodes

M_S is the student's mean success over its last 5 training batches. M_T is a constant: the same mean at the end of the
teacher's own training. A turn is one reply and the environment's answer to it, and updates count from 1.

--schedule gives the paper's baselines: a fixed or timed lambda, SOD (arXiv:2605.07725) and ATOD (arXiv:2606.27814).

Where the paper is silent or we depart from it:
- The teacher is withdrawn only once M_S is a mean of 5 batches. Before that, a lucky batch only pauses it.
- All of g is a constant. Differentiating its student term would add only noise of mean zero.
- The std is the population's. Gradients are clipped to norm 1. There is no reference KL or entropy bonus, and by
  default no penalty for invalid actions. All log-probabilities, the teacher's too, are at --temperature.
- A base teacher trains for --teacher_updates with the student's other settings. It may instead train by SFT on the
  environment's expert; M_T is then measured on training tasks afterwards.
- The prompt is our own chat, with the last two turns and their reasoning. In place of the limit of 2048 prompt
  tokens, an episode that outgrows --max_context counts as a failure. A minibatch holds whole episodes, unshuffled:
  at 256 turns, a step sees one or two tasks.
- SOD and ATOD use the settings of their own papers.

    python gats.py
    torchrun --nproc_per_node 8 gats.py --student Qwen2.5-7B
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, pstdev
from typing import Any, Literal

import torch
from torch import Tensor

from common import ranks, teachers
from common.episodes import Episode, Turn, flatten, success_rate
from common.policy import Student
from common.run import Result, Run, files, folder, main, resolve, saved
from common.run.stage import train_stage
from common.settings import OF_PROMPTS, OtherModels, Settings, require


@dataclass
class Config(Settings):
    """GRPO, plus distillation from a teacher that is withdrawn once the student has caught up."""

    updates: int = 150  # 0 only evaluates
    lr: float = 1e-6  # AdamW's learning rate
    tasks_per_update: int = 16  # over all ranks
    group_size: int = 8  # rollouts of each task
    minibatch_turns: int = 256  # about this many turns in an optimiser step
    max_new_tokens: int = 512  # in one reply
    history: int | Literal["all"] = 2  # earlier turns that a prompt keeps
    clip: float = 0.2  # how far the probability ratio may move before its gradient stops
    invalid_penalty: float = 0.0  # taken from the reward (1 for success) for each invalid action

    teacher: str = "Qwen2.5-1.5B"  # a run folder is used as it is, and a model is first trained
    teacher_url: str | None = None  # a vLLM server that runs --teacher, which is then used as it is
    teacher_score: float | None = None  # M_T, its success in training. A model with one is used as it is
    teacher_updates: int = 150  # how long a base model is trained; 0 uses it as it is
    teacher_tasks_per_update: int | None = None  # on how many tasks at a time (default: --tasks_per_update)
    teacher_lr: float | None = None  # and at which learning rate (default: --lr)
    teacher_training: Literal["grpo", "sft"] = "grpo"  # how: as in the paper, or by SFT on the environment's expert
    schedule: Literal["gap", "fixed", "linear", "cosine", "step", "sod", "atod"] = "gap"  # GATS, or a baseline
    window: int = 5  # K: the training batches over which M_S and M_T are averaged
    schedule_updates: int = 80  # N: where linear, cosine, step and atod end
    epochs: int = 1  # passes over an update's episodes, all against the same old policy

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "clip", "invalid_penalty", "teacher_updates")
        self.at_least(1, "epochs", "teacher_tasks_per_update", "window", "schedule_updates")
        require(self.teacher_lr is None or self.teacher_lr > 0, "--teacher_lr must be above 0.")
        require(0 <= (self.teacher_score or 0) <= 1, "--teacher_score is a success rate: at most 1, and not negative.")

    @property
    def trains_teacher(self) -> bool:
        is_run = files.is_run(Path(self.teacher).expanduser())
        return not (is_run or self.teacher_url) and self.teacher_score is None and self.teacher_updates > 0

    def without_effect(self) -> dict[str, str]:
        unused = super().without_effect()
        if not self.trains_teacher:
            names = ["teacher_tasks_per_update", "teacher_lr", "teacher_training"]
            if self.teacher_updates:
                names.append("teacher_updates")
            unused |= dict.fromkeys(names, "this teacher is used as it is.")
        if self.schedule != "gap":
            unused["window"] = "it is for --schedule gap."
        if self.schedule in ("gap", "fixed", "sod"):
            unused["schedule_updates"] = f"--schedule {self.schedule} does not depend on time."
        return unused

    def other_models(self) -> OtherModels:
        if not self.updates:
            return []
        return [(self.teacher, "served" if self.teacher_url else "trained" if self.trains_teacher else "frozen")]


# These replace the defaults above when the student is a tiny model, as it is without --student.
LAPTOP = {
    "env": "chores",
    "updates": 100,
    "tasks_per_update": 4,
    "max_new_tokens": 6,
    "history": "all",
    "lr": 8e-4,
    "minibatch_turns": 1024,
    "gradient_checkpointing": False,
    "parallel_episodes": 256,
    "eval_every": 10,
    "eval_samples": 8,
    "save_every": 50,
    "schedule_updates": 50,
    "teacher": "tiny-teacher",
    "teacher_updates": 50,  # a teacher helps only while it is well ahead
    "teacher_tasks_per_update": 24,
    "teacher_lr": 4e-4,
}

SCHEDULE = "Under GATS the teacher's weight falls as the student's success nears the teacher's, and then stays at 0."


@dataclass
class Progress:
    """The schedule's memory, saved with each checkpoint."""

    teacher: str | None = None  # where its weights are
    teacher_score: float = 0.0  # M_T, or 0 if the schedule needs none and none is known
    recent_success: list[float] = field(default_factory=list)  # of the last K training batches
    withdrawn_at: int | None = None  # the first update without the teacher

    def record(self, success: float, window: int) -> None:
        self.recent_success = [*self.recent_success, success][-window:]


def teacher_weight(cfg: Config, progress: Progress, update: int) -> float:
    """Lambda, from earlier updates only. Marks `progress` when the teacher is withdrawn for good."""
    if progress.withdrawn_at is not None:
        return 0.0
    if cfg.schedule == "gap":  # GATS
        student_score = mean(progress.recent_success or [0.0])  # M_S
        weight = 1 - student_score / progress.teacher_score
    else:
        elapsed = min(update / cfg.schedule_updates, 1.0)
        weight = {
            "fixed": 1.0,
            "linear": 1 - elapsed,
            "cosine": (1 + math.cos(math.pi * elapsed)) / 2,
            "step": 1.0 if update <= cfg.schedule_updates else 0.0,
            "sod": 1.0,
            "atod": 1 - 0.9 * elapsed,
        }[cfg.schedule]
    if weight >= 1e-9:  # the margin allows for rounding, so that a student who equals the teacher has caught up
        return weight
    if cfg.schedule != "gap" or len(progress.recent_success) >= cfg.window:  # not after one lucky batch
        progress.withdrawn_at = update
    return 0.0


def group_advantages(groups: list[list[Episode]], invalid_penalty: float) -> dict[Turn, float]:
    """Every turn gets its episode's advantage. `statistics` is exact, so equal rewards give exactly zero."""
    advantages: dict[Turn, float] = {}
    for group in groups:
        rewards = [episode.reward - invalid_penalty * sum(not t.valid for t in episode.turns) for episode in group]
        centre, spread = mean(rewards), pstdev(rewards)
        for episode, reward in zip(group, rewards, strict=True):
            advantages |= dict.fromkeys(episode.turns, (reward - centre) / (spread + 1e-6))
    return advantages


def grpo_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """All tensors are (reply tokens,)."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def opd_loss(ratio: Tensor, g: Tensor) -> Tensor:
    """On-policy distillation, not clipped. At a ratio of 1, its expected gradient is that of KL(student || teacher)."""
    return -ratio * g


def teacher_kl(teacher_logprobs: dict[Turn, Tensor]) -> float | None:
    """For the logs: KL(student || teacher) of a token, estimated from the sampler's own log-probabilities."""
    estimates = [torch.tensor(turn.logprobs) - logprobs for turn, logprobs in teacher_logprobs.items()]
    return torch.cat(estimates).mean().item() if estimates else None


def train(cfg: Config) -> Result:
    with Run(cfg, __file__, free=["teacher_url"]) as run:
        progress = run.remember(Progress())
        if cfg.updates and not progress.teacher:
            progress.teacher, progress.teacher_score = prepare_teacher(run.cfg)
        student, player = run.load()  # the player is the rollout worker
        teacher = None
        if progress.teacher and not progress.withdrawn_at:
            teacher = run.load_teacher(progress.teacher, url=cfg.teacher_url)
        g_in_advantage = cfg.schedule in ("sod", "atod")  # these two baselines have no second loss

        for update in run.updates():  # resumes, evaluates, saves, draws the progress bar
            weight = teacher_weight(cfg, progress, update)  # lambda. This may set `progress.withdrawn_at`
            event = None
            if teacher and progress.withdrawn_at:
                teacher.unload()
                teacher = None
                event = "teacher withdrawn"
                ranks.say(f"The teacher is withdrawn from update {update} on.")

            groups = player.play(run.tasks(update), cfg.group_size, update)
            episodes = flatten(groups)
            advantages = group_advantages(groups, cfg.invalid_penalty)
            teacher_logprobs = {}
            if teacher:
                teacher_logprobs = teacher.score(episodes)
                run.show(episodes[0], teacher)  # for report.html
            if g_in_advantage:
                advantages = baseline_advantages(cfg, update, weight, student, episodes, advantages, teacher_logprobs)

            # Without a teacher, turns of advantage 0 have no gradient, and are skipped. If you add a term, pass None.
            skippable = None if teacher else advantages
            for minibatch in student.minibatches(episodes, skippable, cfg.epochs):  # one optimiser step each
                for batch in minibatch:  # this rank's micro-batches
                    logprobs, old_logprobs = student.new_and_old_logprobs(batch)  # (reply tokens,)
                    ratio = (logprobs - old_logprobs).exp()
                    loss = grpo_loss(ratio, batch.per_token(advantages), cfg.clip)
                    if teacher and not g_in_advantage:
                        loss = loss + weight * opd_loss(ratio, batch.per_token(teacher_logprobs) - old_logprobs)
                    clipped = (ratio - 1).abs() > cfg.clip
                    student.backward(batch.episode_mean(loss), clip_fraction=batch.token_mean(clipped))
                student.step()

            progress.record(success_rate(episodes), cfg.window)  # only now: the weight lags by one update
            run.picture("The schedule", SCHEDULE, curves=["teacher_weight", "success", "teacher_success"])
            metrics = {"teacher_kl": teacher_kl(teacher_logprobs), "teacher_success": progress.teacher_score or None}
            run.log(episodes, event, teacher_weight=weight, **metrics, **teachers.agreement(student, teacher, episodes))
        return run.finish(
            teacher=progress.teacher, teacher_score=progress.teacher_score, withdrawn_at=progress.withdrawn_at
        )


# GATS ends here. The rest can be skipped: the baselines SOD and ATOD, and how the teacher is found or trained.


def baseline_advantages(
    cfg: Config,
    update: int,
    weight: float,
    student: Student,
    episodes: list[Episode],
    advantages: dict[Turn, float],
    teacher_logprobs: dict[Turn, Tensor],
) -> dict[Turn, Any]:
    """SOD's or ATOD's advantage of each token: the reward's, plus g with a weight for each turn. Both get clipped."""
    old_logprobs = student.score(episodes)
    reward_weight = 1 + min(update / cfg.schedule_updates, 1.0) if cfg.schedule == "atod" else 1.0
    combined = {}
    for turns in (episode.turns for episode in episodes if episode.turns):
        log_ratios = [teacher_logprobs[turn] - old_logprobs[turn] for turn in turns]  # g
        divergence = torch.stack([log_ratio.abs().mean() for log_ratio in log_ratios])  # (turns,)
        if cfg.schedule == "sod":  # trust the teacher less as the episode drifts from it
            turn_weights = ((divergence[0] + 1e-6) / (divergence + 1e-6)).clamp(max=1.2)
        else:  # teach most where the student disagrees or is unsure
            entropy = torch.stack([-old_logprobs[turn].mean() for turn in turns])
            turn_weights = 1 - (1 - _from_0_to_1(divergence)) * (1 - _from_0_to_1(entropy))
        for turn, turn_weight, log_ratio in zip(turns, turn_weights, log_ratios, strict=True):
            combined[turn] = reward_weight * advantages[turn] + weight * (turn_weight * log_ratio)
    return combined


def _from_0_to_1(values: Tensor) -> Tensor:
    spread = values.max() - values.min()
    return (values - values.min()) / spread if spread >= 1e-8 else torch.full_like(values, 0.5)


def prepare_teacher(cfg: Config) -> tuple[str, float]:
    """The teacher's weights and its score M_T. A base model is first trained, in processes of its own."""
    model = resolve(cfg.teacher)
    trained = Path(cfg.teacher).expanduser()
    if cfg.trains_teacher:
        changes = {"student": model, "updates": cfg.teacher_updates, "lr": cfg.teacher_lr or cfg.lr}
        changes["chat_template"] = teachers.template_for(model, cfg)
        changes["tasks_per_update"] = cfg.teacher_tasks_per_update or cfg.tasks_per_update
        if cfg.teacher_training == "grpo":
            changes |= {"clip": cfg.clip, "invalid_penalty": cfg.invalid_penalty, "epochs": cfg.epochs}
        trained = train_stage(f"baselines.{cfg.teacher_training}", cfg, **changes)
        model = resolve(str(trained))

    score = cfg.teacher_score
    if score is None and (cfg.schedule == "gap" or _has_comparable_score(trained, cfg)):
        score = stored_score(trained, cfg) if files.is_run(trained) else _measure(model, cfg)
    require(
        score or cfg.schedule != "gap",
        f"The score of the teacher {trained} is 0: it has nothing to teach, and the weight 1 - M_S / M_T is undefined. "
        "Train it for longer (--teacher_updates), or by SFT on the environment's expert (--teacher_training sft). "
        "Where there are rewards but no successes, give --schedule linear.",
    )
    ranks.say(f"The teacher is {model}, with a score of {score:.3f}." if score else f"The teacher is {model}.")
    return model, score or 0.0


def stored_score(trained: Path, cfg: Config) -> float:
    """M_T from a run folder. One from other settings would not compare with M_S, so it is measured again."""
    if not _has_comparable_score(trained, cfg):
        return _measure(resolve(saved.config(Settings, trained).student), cfg)
    measured = folder.read_result(trained).get("train_success")  # SFT makes no training rollouts
    if measured is not None:
        return measured
    return mean(line["success"] for line in files.read_lines(trained / "metrics.jsonl")[-cfg.window :])


def _has_comparable_score(trained: Path, cfg: Config) -> bool:
    if not files.is_run(trained):
        return False
    stored = vars(Settings()) | files.read_config(trained)
    present = folder.settings_of(cfg)
    if not all(folder.is_same(stored[name], present[name]) for name in (*OF_PROMPTS, "max_context", "temperature")):
        return False
    if "train_success" in folder.read_result(trained):
        return True
    # Other scripts log the success of another agent, such as one with a hint or a memory.
    is_plain = files.read_origin(trained).get("script", "grpo.py") in ("grpo.py", "gats.py", "opd.py")
    return is_plain and bool(files.read_lines(trained / "metrics.jsonl"))


def _measure(model: str, cfg: Config) -> float:
    """SFT ends by rolling out training tasks, and with no updates it does nothing else."""
    require(not cfg.teacher_url, "A teacher on a server cannot be measured here. Give its --teacher_score.")
    template = teachers.template_for(model, cfg)
    measured = train_stage("baselines.sft", cfg, student=model, chat_template=template, updates=0, eval_tasks=0)
    return folder.read_result(measured)["train_success"]


if __name__ == "__main__":
    main(train, Config, LAPTOP)
