"""GRPO (Shao et al., arXiv:2402.03300): the file to fork for a new method that uses a reward.

Roll out each task several times, and push up the episodes that did better than their group. If a whole group fails,
there is nothing to learn from it. With rho = pi / pi_old for each sampled token:

    A = (R - group mean) / (group std + 1e-6)
    L = -avg(min(rho * A, clip(rho, 0.8, 1.2) * A))        avg: over an episode's tokens, then over episodes

This is the form that the GATS paper trains and compares with, with its settings: the population standard deviation,
equal weight for each episode, and no reference KL or entropy bonus.

    python -m baselines.grpo
    torchrun --nproc_per_node 8 -m baselines.grpo --student Qwen2.5-7B
"""

from dataclasses import dataclass
from statistics import mean, pstdev
from typing import Literal

import torch
from torch import Tensor

from common.episodes import Episode, Turn, flatten
from common.run import Result, Run, main
from common.settings import Settings


@dataclass
class Config(Settings):
    """Group-relative policy optimisation."""

    updates: int = 150  # 0 only evaluates
    lr: float = 1e-6  # AdamW's learning rate
    tasks_per_update: int = 16  # over all ranks
    group_size: int = 8  # rollouts of each task
    max_new_tokens: int = 512  # in one reply
    history: int | Literal["all"] = 2  # earlier turns that a prompt keeps
    clip: float = 0.2  # how far the probability ratio may move before its gradient stops
    invalid_penalty: float = 0.0  # taken from the reward (1 for success) for each invalid action
    epochs: int = 1  # passes over an update's episodes, all against the same old policy

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "clip", "invalid_penalty")
        self.at_least(1, "epochs")


LAPTOP = {
    "env": "chores",
    "updates": 100,
    "tasks_per_update": 4,
    "max_new_tokens": 6,
    "history": "all",
    "lr": 4e-4,
    "minibatch_turns": 1024,
    "gradient_checkpointing": False,
    "parallel_episodes": 256,
    "eval_every": 10,
    "eval_samples": 8,
    "save_every": 50,
}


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


def train(cfg: Config) -> Result:
    with Run(cfg, __file__) as run:
        student, player = run.load()
        for update in run.updates():  # resumes, evaluates, saves, draws the progress bar
            groups = player.play(run.tasks(update), cfg.group_size, update)
            episodes = flatten(groups)
            advantages = group_advantages(groups, cfg.invalid_penalty)

            # Turns of advantage 0 are in no batch. If you add a term such as a KL, remove `skip_where_zero`.
            for minibatch in student.minibatches(episodes, skip_where_zero=advantages, epochs=cfg.epochs):
                for batch in minibatch:  # one optimiser step, split over all ranks and packed
                    logprobs, old_logprobs = student.new_and_old_logprobs(batch)  # (reply tokens,)
                    ratio = (logprobs - old_logprobs).exp()
                    loss = grpo_loss(ratio, batch.per_token(advantages), cfg.clip)
                    clipped = (ratio - 1).abs() > cfg.clip
                    student.backward(batch.episode_mean(loss), clip_fraction=batch.token_mean(clipped))
                student.step()

            run.log(episodes)
        return run.finish()


if __name__ == "__main__":
    main(train, Config, LAPTOP)
