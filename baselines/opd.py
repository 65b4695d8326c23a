"""Plain on-policy distillation (Agarwal et al., arXiv:2306.13649): the first file to read.

The student rolls out episodes, and a frozen teacher says at each of their tokens what it would have written there.
So the student is corrected in the states that it reaches itself. No reward is used, and the teacher is not trained.
With pi and pi_teacher the two distributions of the next token, and avg over all sampled tokens:

    --kl reverse    L = avg(KL(pi || pi_teacher))       seeks the teacher's modes
    --kl forward    L = avg(KL(pi_teacher || pi))       covers all that the teacher might write
    --kl jsd        L = avg(Jensen-Shannon divergence)  between the two, and bounded
    --kl sampled    reverse KL, estimated from the sampled token alone, as in gats.py

No gradient flows through the sampling of earlier tokens. Both models must have the same tokenizer.

    python -m baselines.opd
    torchrun --nproc_per_node 8 -m baselines.opd --student Qwen2.5-1.5B --teacher Qwen2.5-7B --env alfworld
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from common import models, ranks
from common.episodes import Episode, flatten, turns_of
from common.logits import token_kl
from common.packing import Batch
from common.policy import Policy, Student
from common.run import Run, main
from common.settings import Settings, require


@dataclass
class Config(Settings):
    """Distil a frozen teacher into the student, on the student's own rollouts."""

    teacher: str = "Qwen2.5-7B"  # a hub id, a folder, a run folder or a short name; it is used as it is
    kl: Literal["sampled", "reverse", "forward", "jsd"] = "reverse"  # the divergence at each token
    top_k: int | None = None  # compare only the teacher's k likeliest tokens, and one bucket for all others

    lr: float = 1e-6  # AdamW's learning rate
    tasks_per_update: int = 128  # over all ranks
    group_size: int = 1  # rollouts of each task; nothing is compared within a group
    max_new_tokens: int = 512  # in one reply

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "top_k")
        require(self.top_k is None or self.kl != "sampled", "--kl sampled looks at one token. Leave out --top_k.")


# These replace the defaults above when the student is a tiny model, as it is without --student.
LAPTOP = {
    "env": "chores",
    "teacher": "tiny-expert",
    "updates": 40,
    "tasks_per_update": 32,
    "max_new_tokens": 6,
    "lr": 1e-3,
    "minibatch_turns": 1024,
    "gradient_checkpointing": False,
    "eval_every": 5,
    "eval_samples": 8,
    "save_every": 50,
}


def distillation_loss(cfg: Config, student: Student, teacher: Policy, batch: Batch) -> Tensor:
    """One number for each token that the student sampled: (reply tokens,)."""
    if cfg.kl == "sampled":
        # The ratio is 1 until the update's first step, and its gradient is that of log pi.
        logprobs, old_logprobs = student.new_and_old_logprobs(batch)
        ratio = (logprobs - old_logprobs).exp()
        return ratio * (old_logprobs - teacher.logprobs(batch))
    return token_kl(teacher.predict(batch), student.predict(batch), cfg.kl, cfg.top_k)


def train(cfg: Config) -> None:
    with Run(cfg, __file__) as run:
        teacher_name = models.resolve(cfg.teacher)
        models.check_teacher(teacher_name, cfg.student)
        student, player = run.load()  # the player rolls out the student in the environment
        teacher = Policy(teacher_name, cfg)

        for update in run.updates(measures={"teacher_kl": partial(mean_kl, student, teacher)}):  # evaluates, saves
            episodes = flatten(player.play(run.tasks(update), cfg.group_size, update))  # the student's own rollouts
            run.show(episodes[0], teacher)  # for report.html
            for minibatch in student.minibatches(episodes):  # split over all ranks; one optimiser step each
                for batch in minibatch:  # as many tokens as fit in one forward pass
                    loss = distillation_loss(cfg, student, teacher, batch)  # KL(student || teacher) at each token
                    student.backward(batch.token_mean(loss))
                student.step()
            run.log(episodes)
        run.finish(teacher=teacher_name)


@torch.no_grad()
def mean_kl(student: Student, teacher: Policy, episodes: list[Episode]) -> float:
    """For evaluations: the exact KL(student || teacher) of a token, in nats, whatever --kl and --top_k are."""
    own_part = 0.0
    for batch in student.batches(turns_of(episodes)):
        own_part += batch.token_mean(token_kl(teacher.predict(batch), student.predict(batch), "reverse")).item()
    return sum(ranks.gather(own_part))


if __name__ == "__main__":
    main(train, Config, LAPTOP)
