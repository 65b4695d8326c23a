"""Plain on-policy distillation (Agarwal et al., arXiv:2306.13649): the first file to read.

The student rolls out episodes, and a frozen teacher gives its own next-token distribution at each of their tokens.
So the student is corrected in the states that it reaches itself. No reward is used, and the teacher is not trained.
With pi and pi_teacher the two distributions, both at --temperature, and avg over a minibatch's sampled tokens:

    --kl reverse    L = avg(KL(pi || pi_teacher))       seeks the teacher's modes
    --kl forward    L = avg(KL(pi_teacher || pi))       covers all that the teacher might write
    --kl jsd        L = avg(Jensen-Shannon divergence)  between the two, and bounded
    --kl sampled    reverse KL, estimated from the sampled token alone, as in gats.py

No gradient flows through the sampling of earlier tokens. The teacher may be of any family: see docs/teachers.md.

    python -m baselines.opd
    torchrun --nproc_per_node 8 -m baselines.opd --student Qwen2.5-1.5B --teacher Qwen2.5-7B --env alfworld
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from common import ranks
from common.episodes import Episode, flatten, turns_of
from common.logits import token_kl
from common.packing import Batch
from common.policy import Policy, Student
from common.run import Result, Run, main
from common.settings import OtherModels, Settings, require
from common.teachers import agreement


@dataclass
class Config(Settings):
    """Distil a frozen teacher into the student, on the student's own rollouts."""

    teacher: str = "Qwen2.5-7B"  # a hub id, a folder, a run folder or a short name; it is used as it is
    teacher_url: str | None = None  # a vLLM server that runs --teacher, which is then not loaded here
    teachers: dict[str, str] = field(default_factory=dict)  # JSON: a model by type of task; --teacher takes the rest
    kl: Literal["sampled", "reverse", "forward", "jsd"] = "reverse"  # the divergence at each token
    top_k: int | None = None  # compare only the teacher's k likeliest tokens, and one bucket for all others

    lr: float = 1e-6  # AdamW's learning rate
    tasks_per_update: int = 128  # over all ranks
    group_size: int = 1  # rollouts of each task; nothing is compared within a group
    max_new_tokens: int = 512  # in one reply
    minibatch_turns: int = 256  # about this many turns in an optimiser step, so an update may take several

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "top_k")
        require(self.top_k is None or self.kl != "sampled", "--kl sampled looks at one token. Leave out --top_k.")

    def other_models(self) -> OtherModels:
        """For tools.plan, and for the sizes that a run chooses to fit its GPUs."""
        by_type: OtherModels = [(name, "frozen") for name in self.teachers.values()]
        return [*by_type, (self.teacher, "served" if self.teacher_url else "frozen")]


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
    if cfg.kl != "sampled":
        return token_kl(
            teacher=teacher.predict(batch), student=student.predict(batch), direction=cfg.kl, top_k=cfg.top_k
        )
    # An unclipped policy gradient. pi_old is the student before the update's first step, as the trainer scores it.
    logprobs, old_logprobs = student.new_and_old_logprobs(batch)
    advantage = teacher.logprobs(batch) - old_logprobs  # a constant
    return -(logprobs - old_logprobs).exp() * advantage


def train(cfg: Config) -> Result:
    with Run(cfg, __file__, free=["teacher_url"], needs_reward=False) as run:
        student, player = run.load()  # the player is the rollout worker
        teacher = run.load_teacher(cfg.teacher, url=cfg.teacher_url, by_type=cfg.teachers, kl=cfg.kl, top_k=cfg.top_k)
        if teacher.gives == "sampled":  # it has another tokenizer, or is on a server
            cfg = replace(cfg, kl="sampled")
        measures = {"teacher_kl": partial(mean_kl, student, teacher)} if teacher.gives == "all" else {}

        for update in run.updates(measures=measures):  # resumes, evaluates and saves
            groups = player.play(run.tasks(update), cfg.group_size, key=update)  # rolls out the newest weights
            episodes = flatten(groups)
            run.show(episodes[0], teacher)  # now and then scores one episode, for report.html
            for minibatch in student.minibatches(episodes):  # one optimiser step each
                for batch in minibatch:  # this rank's micro-batches
                    loss = distillation_loss(cfg, student, teacher, batch)  # by default KL(student || teacher) a token
                    student.backward(batch.token_mean(loss))  # divides by the minibatch's reply tokens, on all ranks
                student.step()
            run.log(episodes, **agreement(student, teacher, episodes))
        return run.finish()


@torch.no_grad()
def mean_kl(student: Student, teacher: Policy, episodes: list[Episode]) -> float:
    """For evaluations: the exact KL(student || teacher) of a token, in nats, whatever --kl and --top_k are."""
    own_part = 0.0
    for batch in student.batches(turns_of(episodes), episodes):
        own_part += batch.token_mean(token_kl(teacher.predict(batch), student.predict(batch), "reverse")).item()
    return sum(ranks.gather(own_part))


if __name__ == "__main__":
    main(train, Config, LAPTOP)
