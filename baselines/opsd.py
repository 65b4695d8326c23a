"""On-policy self-distillation: baselines/opd.py, where the teacher is the student itself, shown privileged text c.

    L = avg(KL(pi(. | prompt) || pi_teacher(. | c, prompt)))        over the sampled tokens of episodes that have a c

    OPSD (arXiv:2601.18734)   --context hint --teacher_weights frozen --kl jsd
    SDFT (arXiv:2601.19897)   --context hint --teacher_weights ema --ema_rate 0.01
    SDPO (arXiv:2601.20802)   --context feedback --teacher_weights ema, or --context success with --kl jsd

Departures from all three: c is prepended to the first message, in our words, and is never cut. From OPSD: no cap on
a vocabulary entry's term, and LoRA is optional. From SDFT: no reply's first tokens are masked. From SDPO: the whole
KL unless --top_k is given, a success or feedback but never both, and feedback comes with the actions that it
answers. No importance ratio corrects for the sampler, or for an update's earlier steps. docs/opsd.md has the rest.

    python -m baselines.opsd
    torchrun --nproc_per_node 8 -m baselines.opsd --student Qwen2.5-7B --env hf:openai/gsm8k --env_args.config main
"""

import math
from dataclasses import dataclass
from typing import Literal

from common import models, ranks
from common.ema import Ema
from common.episodes import Episode, flatten
from common.logits import token_kl
from common.policy import Policy
from common.privileged.skills import Skills
from common.rollouts import Player
from common.run import Result, Run, main
from common.settings import OtherModels, Settings, require
from common.teachers import agreement
from envs import after_reasoning


@dataclass
class Config(Settings):
    """Distil the student with privileged text into the student without it, on its own rollouts."""

    context: Literal["hint", "feedback", "success"] = "hint"  # what only the teacher is shown
    teacher_weights: Literal["frozen", "ema", "live"] = "frozen"  # the student's at the start, their average, or now
    ema_rate: float = 0.05  # how far the average moves towards the student after each optimiser step
    skills: str | None = None  # a YAML or JSON file of hints (default: the environment's skills, or a table's hints)
    kl: Literal["reverse", "forward", "jsd"] = "reverse"  # the divergence at each token
    top_k: int | None = None  # compare only the teacher's k likeliest tokens, and one bucket for all others

    lr: float = 1e-6  # AdamW's learning rate
    tasks_per_update: int = 32  # over all ranks
    group_size: int = 4  # rollouts of each task; only --context success needs more than one

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "top_k")
        require(0 < self.ema_rate <= 1, f"--ema_rate must be above 0 and at most 1, not {self.ema_rate}.")
        require(self.context != "success" or self.group_size > 1, "--context success needs --group_size 2 or more.")

    def without_effect(self) -> dict[str, str]:
        unused = {}
        if self.teacher_weights != "ema":
            unused["ema_rate"] = f"--teacher_weights is {self.teacher_weights}."
        if self.context != "hint":
            unused["skills"] = f"--context is {self.context}."
        return super().without_effect() | unused

    def other_models(self) -> OtherModels:
        return [] if self.teacher_weights == "live" else [(self.student, self.teacher_weights)]


LAPTOP = {
    "env": "chores",
    "updates": 40,
    "tasks_per_update": 8,
    "max_new_tokens": 6,
    "lr": 1e-3,
    "minibatch_turns": 1024,
    "gradient_checkpointing": False,
    "eval_every": 10,
    "eval_samples": 8,
    "save_every": 50,
}

FEEDBACK = "An earlier attempt at this task, with the feedback that it got:\n{}"
SUCCESS = "A successful attempt at this task:\n{}"


def transcript(episode: Episode) -> str:
    """Its replies without their reasoning, each followed by the environment's answer."""
    return "\n".join(f"{after_reasoning(turn.text)}\n{turn.observation}".strip() for turn in episode.turns)


def privileged_text(cfg: Config, episode: Episode, group: list[Episode], skills: Skills | None) -> str:
    """c, which is empty if there is nothing to show."""
    if skills:
        return skills(episode.task)
    if cfg.context == "feedback":
        has_feedback = any(turn.observation.strip() for turn in episode.turns)
        return FEEDBACK.format(transcript(episode)) if has_feedback else ""
    successes = [other for other in group if other.success and other is not episode]
    return SUCCESS.format(transcript(successes[0])) if successes else ""


def fits(episode: Episode, text: str, player: Player, limit: float) -> bool:
    """Whether the teacher can read all turns after `text`, which is never cut."""
    return all(len(turn.prompt) + len(turn.reply) <= limit for turn in player.retell(episode, text).turns)


def train(cfg: Config) -> Result:
    with Run(cfg, __file__, needs_reward=cfg.context == "success") as run:
        skills = Skills(run, cfg.skills) if cfg.context == "hint" else None
        limit = models.context_limit(run.start) or math.inf  # --max_context limits only the student's prompts
        student, player = run.load()
        teacher: Policy = student
        if cfg.teacher_weights == "frozen":
            teacher = run.reference()
        elif cfg.teacher_weights == "ema":
            teacher = Ema(student, player, cfg.ema_rate)
            run.remember_weights("ema", teacher.parameters)

        for update in run.updates():  # resumes, evaluates without privileged text, and saves
            groups = player.play(run.tasks(update), cfg.group_size, key=update)
            episodes = flatten(groups)
            texts = {episode: privileged_text(cfg, episode, group, skills) for group in groups for episode in group}
            shown = [episode for episode, text in texts.items() if text and fits(episode, text, player, limit)]
            hints = [texts[episode] for episode in shown]
            if shown:
                run.show(shown[0], teacher, hint=hints[0])
            else:
                ranks.say(f"Warning: update {update} trains nothing: --context {cfg.context} has nothing to show.")
            diagnostics = agreement(student, teacher, shown, hints)

            seen = teacher.view(shown, hints)  # the same replies, after prompts with c
            for minibatch in student.minibatches(shown):
                for batch in minibatch:
                    target = teacher.predict_instead(batch, seen)  # no gradient, even with live weights
                    loss = token_kl(target, student.predict(batch), cfg.kl, cfg.top_k)  # (reply tokens,)
                    student.backward(batch.token_mean(loss))
                student.step()
                if isinstance(teacher, Ema):
                    teacher.update()
            run.log(episodes, with_context=len(shown) / len(episodes), **diagnostics)
        return run.finish()


if __name__ == "__main__":
    main(train, Config, LAPTOP)
