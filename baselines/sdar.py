"""SDAR: self-distilled agentic reinforcement learning (arXiv:2605.15155), OVCSD's strongest baseline.

The student's own replies are scored again with skills in the prompt. A token that the skills make likelier is pushed
up, and one that they make less likely is left nearly alone. The teacher is never rolled out, and nothing is verified.
For each sampled token, with rho = pi / pi_old, and g the teacher-student log-ratio:

    g = log pi_old(with skills) - log pi
    L = L_grpo + 0.01 * L_ref + 0.01 * mean(stopgrad(sigmoid(5 * g)) * g)        mean: over all reply tokens

L_grpo is that of baselines/grpo.py, and L_ref = exp(x) - x - 1 with x = log pi_ref - log pi has the same average.
Its paper's GRPO + OPSD is `--gate_sharpness 0`, and its OPSD is `--grpo_weight 0`. The other settings are those of
ovcsd.py, but every term here covers the whole reply, reasoning included. Prompts and skills are our own. Skills are
never cut: --max_context limits the student's prompts, and the teacher's are longer by the skills.

    python -m baselines.sdar
    torchrun --nproc_per_node 8 -m baselines.sdar --student Qwen2.5-7B
"""

from dataclasses import dataclass
from statistics import mean, pstdev
from typing import Literal

import torch
from torch import Tensor

from common.episodes import Episode, Turn, flatten
from common.logits import sampled_kl
from common.privileged.skills import Skills
from common.run import Result, Run, main
from common.settings import OtherModels, Settings


@dataclass
class Config(Settings):
    """GRPO, plus gated distillation from the same model with skills in its prompt."""

    updates: int = 100  # 0 only evaluates
    lr: float = 1e-6  # AdamW's learning rate, as in both OVCSD's and SDAR's code
    tasks_per_update: int = 8  # over all ranks, as in OVCSD's code; SDAR's own has 16
    group_size: int = 8  # rollouts of each task, as in both OVCSD's and SDAR's code
    max_new_tokens: int = 512  # in one reply, as both have for ALFWorld
    history: int | Literal["all"] = 4  # earlier turns that a prompt keeps
    max_context: int = 4608  # an episode ends when its next prompt and a full reply would not fit
    minibatch_turns: int = 100_000  # about this many turns in an optimiser step: by default, one step an update
    clip: float = 0.2  # how far the probability ratio may move before its gradient stops
    reference_weight: float = 0.01  # of the KL to the student before training; 0 loads no copy of it

    skills: str | None = None  # a YAML or JSON file (default: the environment's own)
    skill_check_tasks: int = 64  # training tasks rolled out with and without skills, at the start; 0 checks nothing
    grpo_weight: float = 1.0  # of L_grpo
    distill_weight: float = 0.01  # of the gated term
    gate_sharpness: float = 5.0  # 0 holds the gate at 0.5
    epochs: int = 1  # passes over an update's episodes, all against the same old policy

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "clip", "reference_weight", "skill_check_tasks")
        self.at_least(0, "grpo_weight", "distill_weight", "gate_sharpness")
        self.at_least(1, "epochs")

    def without_effect(self) -> dict[str, str]:
        unused = {}
        if not self.distill_weight:
            unused["gate_sharpness"] = "--distill_weight 0 drops the gated term."
        if not self.grpo_weight:
            unused["clip"] = "--grpo_weight 0 drops the clipped term."
        return super().without_effect() | unused

    def other_models(self) -> OtherModels:
        return [(self.student, "frozen")] if self.updates and self.reference_weight else []


LAPTOP = {
    "env": "chores",
    "tasks_per_update": 4,
    "max_new_tokens": 6,
    "history": "all",
    "max_context": 4096,
    "lr": 4e-4,
    "gradient_checkpointing": False,
    "parallel_episodes": 256,
    "eval_every": 10,
    "eval_samples": 8,
    "save_every": 50,
}


def group_advantages(groups: list[list[Episode]]) -> dict[Turn, float]:
    """Every turn gets its episode's advantage."""
    advantages: dict[Turn, float] = {}
    for group in groups:
        rewards = [episode.reward for episode in group]
        centre, spread = mean(rewards), pstdev(rewards)
        for episode, reward in zip(group, rewards, strict=True):
            advantages |= dict.fromkeys(episode.turns, (reward - centre) / (spread + 1e-6))
    return advantages


def grpo_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """All tensors are (reply tokens,)."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def gated_loss(log_ratio: Tensor, sharpness: float) -> Tensor:
    """`log_ratio` is g, as (reply tokens,). Its gradient is that of -log pi."""
    gate = torch.sigmoid(sharpness * log_ratio.detach())  # near 1 where the skills make a token likelier, else near 0
    return gate * log_ratio


def train(cfg: Config) -> Result:
    with Run(cfg, __file__) as run:
        skills = Skills(run, cfg.skills)
        student, player = run.load()
        reference = run.reference() if cfg.updates and cfg.reference_weight else None
        skill_metrics = skills.check(player, cfg.skill_check_tasks)

        for update in run.updates():  # resumes, evaluates without skills, saves, draws the progress bar
            groups = player.play(run.tasks(update), cfg.group_size, update)
            episodes = flatten(groups)
            advantages = group_advantages(groups)

            # Both targets are fixed before the first step, for all epochs. The gate is not: g holds the present pi.
            hints = [skills(episode.task) for episode in episodes]
            teacher_logprobs = student.score(episodes, hints=hints)  # the same replies, after prompts with skills
            run.show(episodes[0], student, hint=hints[0])
            reference_logprobs = reference.score(episodes) if reference else {}

            # No turn is skipped: one of advantage 0 still has the other two terms.
            for minibatch in student.minibatches(episodes, epochs=cfg.epochs):
                for batch in minibatch:
                    logprobs, old_logprobs = student.new_and_old_logprobs(batch)  # (reply tokens,)
                    ratio = (logprobs - old_logprobs).exp()
                    l_grpo = batch.episode_mean(grpo_loss(ratio, batch.per_token(advantages), cfg.clip))
                    l_ref = logprobs.new_zeros(())
                    if reference:
                        l_ref = batch.episode_mean(sampled_kl(logprobs, batch.per_token(reference_logprobs)))
                    log_ratio = batch.per_token(teacher_logprobs) - logprobs  # g
                    l_gated = batch.token_mean(gated_loss(log_ratio, cfg.gate_sharpness))
                    loss = cfg.grpo_weight * l_grpo + cfg.reference_weight * l_ref + cfg.distill_weight * l_gated

                    clip_fraction = batch.token_mean((ratio - 1).abs() > cfg.clip)
                    student.backward(loss, clip_fraction=clip_fraction, reference_kl=l_ref, gated_gain=l_gated)
                student.step()

            run.log(episodes)
        return run.finish(**skill_metrics)


if __name__ == "__main__":
    main(train, Config, LAPTOP)
