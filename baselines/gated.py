"""A gated teacher: GATS's fading teacher, dropped on the tokens where it conflicts with the reward.

A better teacher can make a student worse, since what it rightly says of one state reaches others through the shared
weights. So each token is judged in weight space, by the sign gate of Dr. OPD (Wang et al., arXiv:2609.38025). With A,
g, lambda, rho and avg as in gats.py, and every gradient taken at pi_old:

    r    = the gradient of avg(A * log pi)                     the reward's alone, in this update
    m    = the running mean of r in earlier updates, and v that of r^2 up to this one
    d(x) = <gradient of log pi(token), x / (sqrt(v) + 1e-8)>   how an Adam step along x would move the token
    keep = 0 if g * d(m) < 0 and g * d(r) < 0, and else 1
    L    = L_grpo - lambda * avg(rho * keep * g)

Dr. OPD's gate asks only m. A few groups give a noisy gradient, which alone rejects half of a good teacher's tokens,
and lets one lucky episode overrule the teacher long after. So we drop a token only if r, from other rollouts, agrees.
An update whose advantages are all 0 is GATS's, and leaves m and v alone. The first other one is GATS's too: m is 0.

    python -m baselines.gated
    python -m baselines.gated --student tiny-alfworld-early --teacher tiny-alfworld-teacher --max_env_steps 10000
    torchrun --nproc_per_node 8 -m baselines.gated --student Qwen2.5-7B
"""

import random
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

import gats
from common import ranks
from common.episodes import Episode, Turn, flatten, success_rate, turns_of
from common.policy import Student
from common.run import Result, Run, main
from common.settings import OtherModels, require

Weights = dict[str, Tensor]  # in the form of `student.parameters`


@dataclass
class Config(gats.Config):
    """GATS, without the teacher on the tokens where it conflicts with the gradient of the reward."""

    schedule: Literal["gap", "fixed", "linear", "cosine", "step"] = "gap"  # how the teacher fades; gap is GATS's
    gate: Literal["reward", "random"] = "reward"  # random is a control: it keeps half of the tokens, by chance
    gradient_decay: float = 0.9  # the share of the running gradient m that an update keeps

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.gradient_decay < 1, "--gradient_decay must be at least 0 and below 1.")

    def without_effect(self) -> dict[str, str]:
        unused = super().without_effect()
        if self.gate == "random":
            unused["gradient_decay"] = "--gate random uses no gradient."
        return unused

    def other_models(self) -> OtherModels:
        return [*super().other_models(), (self.student, "state"), (self.student, "state")]  # m and v


LAPTOP = gats.LAPTOP | {"minibatch_turns": 150}

# How far the finite difference moves the log-probabilities, in nats. It must stand clear of the rounding noise.
PROBE_NATS = {"fp32": 0.01, "bf16": 1.0}


def reward_gradient(student: Student, episodes: list[Episode], advantages: dict[Turn, float]) -> Weights:
    """r, over the whole update. An overflow counts as 0, or it would stay in m and v for good."""
    minibatches = list(student.minibatches(episodes, skip_where_zero=advantages))
    for minibatch in minibatches:
        for batch in minibatch:
            objective = batch.episode_mean(batch.per_token(advantages) * student.logprobs(batch))
            student.backward(objective / len(minibatches))
    return {name: r.nan_to_num_(0, 0, 0) for name, r in student.take_gradient().items()}


def slopes(student: Student, episodes: list[Episode], x: Weights, v: Weights, nats: float) -> dict[Turn, Tensor]:
    """d(x), up to a positive factor, by a central difference.

    A move that suits one model is lost in another's rounding. So we try longer and longer moves on a few episodes,
    until one changes their log-probabilities by `nats`.
    """
    direction = {name: x[name] / (v[name].sqrt() + 1e-8) for name in x}

    def change(chosen: list[Episode], distance: float) -> dict[Turn, Tensor]:
        ahead = student.score_moved(chosen, direction, distance)
        behind = student.score_moved(chosen, direction, -distance)
        return {turn: ahead[turn] - behind[turn] for turn in ahead}

    sample = [episode for episode in episodes if episode.turns][:: len(episodes) // 4 + 1]
    for distance in (1e-7 * 4**power for power in range(12)):
        size = torch.cat(list(change(sample, distance).values())).square().mean().sqrt().item()
        if size >= nats:
            return change(episodes, distance * nats / size)
    return change(episodes, distance)  # x is 0, or nearly so


def reward_gate(
    cfg: Config, student: Student, episodes: list[Episode], g: dict[Turn, Tensor], r: Weights, m: Weights, v: Weights
) -> dict[Turn, Tensor]:
    """`keep`, for each turn's tokens. It also adds r to m and v. Only signs count, so they need no bias correction."""
    for name in r:
        v[name].lerp_(r[name] ** 2, 0.001)
    earlier = slopes(student, episodes, m, v, PROBE_NATS[cfg.precision])
    present = slopes(student, episodes, r, v, PROBE_NATS[cfg.precision])
    for name in r:
        m[name].lerp_(r[name], 1 - cfg.gradient_decay)
    return {turn: (g[turn] * earlier[turn] >= 0) | (g[turn] * present[turn] >= 0) for turn in g}


def random_gate(episodes: list[Episode], seed: str) -> dict[Turn, Tensor]:
    """The control, which is the same on all ranks."""
    draw = random.Random(seed)
    return {turn: torch.tensor([draw.random() < 0.5 for _ in turn.reply]) for turn in turns_of(episodes)}


def teacher_metrics(g: dict[Turn, Tensor], gated_g: dict[Turn, Tensor]) -> dict[str, float | None]:
    if not g:
        return {"teacher_kl": None, "kept_share": None}
    whole, kept = torch.cat(list(g.values())), torch.cat(list(gated_g.values()))
    share = (kept.abs().sum() / whole.abs().sum()).nan_to_num(1.0)  # 0 / 0 if the teacher is the student
    return {"teacher_kl": -whole.mean().item(), "kept_share": share.item()}


def train(cfg: Config) -> Result:
    with Run(cfg, __file__, free=["teacher_url"]) as run:
        progress = run.remember(gats.Progress())
        if cfg.updates and not progress.teacher:
            progress.teacher, progress.teacher_score = gats.prepare_teacher(run.cfg)
        student, player = run.load()
        teacher = None
        if progress.teacher and not progress.withdrawn_at:
            teacher = run.load_teacher(progress.teacher, url=cfg.teacher_url)
        m = {name: torch.zeros_like(weight) for name, weight in student.parameters.items()}
        v = {name: torch.zeros_like(weight) for name, weight in student.parameters.items()}
        run.remember_weights("m", m)
        run.remember_weights("v", v)

        for update in run.updates():  # resumes, evaluates, saves, draws the progress bar
            weight = gats.teacher_weight(cfg, progress, update)  # lambda. This may set `progress.withdrawn_at`
            event = None
            if teacher and progress.withdrawn_at:
                teacher.unload()
                teacher = None
                event = "teacher withdrawn"
                ranks.say(f"The teacher is withdrawn from update {update} on.")

            groups = player.play(run.tasks(update), cfg.group_size, update)
            episodes = flatten(groups)
            advantages = gats.group_advantages(groups, cfg.invalid_penalty)
            before, g, gated_g = {}, {}, {}
            if teacher:
                run.show(episodes[0], teacher)  # for report.html
                before = student.score(episodes)  # log pi_old
                g = {turn: logprobs - before[turn] for turn, logprobs in teacher.score(episodes).items()}
                if cfg.gate == "random":
                    keep = random_gate(episodes, f"{cfg.seed}/{update}")
                elif any(advantages.values()):
                    r = reward_gradient(student, episodes, advantages)
                    keep = reward_gate(run.cfg, student, episodes, g, r, m, v)
                    del r  # it is as large as the weights
                else:  # the rewards say nothing, so nothing conflicts with them
                    keep = dict.fromkeys(g, torch.tensor(True))
                gated_g = {turn: keep[turn] * g[turn] for turn in g}

            skippable = None if teacher else advantages
            for minibatch in student.minibatches(episodes, skippable, cfg.epochs, before):  # one optimiser step each
                for batch in minibatch:
                    logprobs, old_logprobs = student.new_and_old_logprobs(batch)  # (reply tokens,)
                    ratio = (logprobs - old_logprobs).exp()
                    loss = gats.grpo_loss(ratio, batch.per_token(advantages), cfg.clip)
                    if teacher:
                        loss = loss + weight * gats.opd_loss(ratio, batch.per_token(gated_g))
                    clipped = (ratio - 1).abs() > cfg.clip
                    student.backward(batch.episode_mean(loss), clip_fraction=batch.token_mean(clipped))
                student.step()

            progress.record(success_rate(episodes), cfg.window)
            run.picture("The schedule", gats.SCHEDULE, curves=["teacher_weight", "success", "teacher_success"])
            metrics = {"teacher_weight": weight, "teacher_success": progress.teacher_score or None}
            run.log(episodes, event, **metrics, **teacher_metrics(g, gated_g))
        return run.finish(
            teacher=progress.teacher, teacher_score=progress.teacher_score, withdrawn_at=progress.withdrawn_at
        )


if __name__ == "__main__":
    main(train, Config, LAPTOP)
