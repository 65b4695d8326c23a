"""SFT, or behaviour cloning: supervised training on demonstrations.

Those are a table's own replies or solutions, as they are written, or else the successes of an environment's expert.
With --teacher they are that model's own rollouts: its successes, or all where the environment cannot judge them.
Only their text is used, so the teacher may have any tokenizer and chat template.

    L = -mean(log pi(demonstrated token))

It gives a student a warm start, or makes a teacher: the run ends by measuring its own success on training tasks, at
the training temperature, and stores that in result.json as `train_success`. With --skills, the environment's skills
are prepended to every prompt that is trained on, so the model learns to read them. Success is measured without them.

    python -m baselines.sft
    python -m baselines.sft --teacher tiny-expert
    torchrun --nproc_per_node 8 -m baselines.sft --student Qwen2.5-1.5B
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

from common import ranks
from common.episodes import Episode, flatten, success_rate, without_env_errors
from common.rollouts import Player
from common.run import Result, Run, main, resolve
from common.run.metrics import counted
from common.settings import OtherModels, Settings, require
from envs import Env, provides
from envs.tools import as_schemas


@dataclass
class Config(Settings):
    """Supervised training on a table's demonstrations, an environment's expert, or a teacher's samples."""

    teacher: str | None = None  # a model whose samples are the demonstrations, by any name that --student takes
    updates: int = 150  # by default the learning rate falls linearly over them
    tasks_per_update: int = 64  # over all ranks; failed demonstrations are left out
    group_size: int = 1  # the teacher's rollouts of each task
    history: int | Literal["all"] = 2  # earlier turns that a prompt keeps; a teacher needs its student's
    lr: float = 1e-5  # at the first update
    skills: bool = False  # put the environment's skills in the prompts that are trained on
    score_tasks: int = 128  # training tasks on which `train_success` is measured

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "score_tasks")
        self.lr_schedule = self.lr_schedule or "linear"

    def without_effect(self) -> dict[str, str]:
        if self.teacher:
            return super().without_effect()
        return super().without_effect() | {"group_size": "without --teacher, each task has one demonstration."}

    def other_models(self) -> OtherModels:
        return [(self.teacher, "sampler")] if self.teacher else []


LAPTOP = {
    "env": "chores",
    "updates": 60,
    "tasks_per_update": 16,
    "max_new_tokens": 6,
    "history": "all",
    "lr": 1e-3,
    "gradient_checkpointing": False,
    "eval_samples": 8,
    "save_every": 50,
}


def as_student(episode: Episode, player: Player, env: Env, hint: str) -> Episode:
    """A teacher's episode as if the student had given its replies: in the student's tokens, after its prompts."""
    chat = player.chat.with_tools(as_schemas(env.task_tools(episode.task)))
    turns = []
    for turn in episode.turns:
        reply = chat.encode_reply(turn.text)
        if turn.cut_off:  # it has not ended, so it gets no stop token, and it may break off inside a character
            reply = chat.encode_reply(turn.text.rstrip("\N{REPLACEMENT CHARACTER}"))[:-1]
        turns.append(replace(turn, reply=reply))
    episode = player.retell(replace(episode, turns=turns), hint)
    if any(len(turn.prompt) + len(turn.reply) > player.cfg.max_context for turn in episode.turns):
        return replace(episode, success=False, ending="context_limit")
    return episode


def is_kept(episode: Episode, env: Env) -> bool:
    """A success, or where tasks cannot be judged, a whole episode with no known mistake."""
    if episode.success or not env.without_reward:
        return episode.success
    return episode.ending in ("done", "turn_limit") and not any(turn.mistake for turn in episode.turns)


def train(cfg: Config) -> Result:
    with Run(cfg, __file__, free=cfg.without_effect(), needs_reward=False) as run:
        has_demonstrations = cfg.teacher or provides(run.env, "expert") or provides(run.env, "demonstrated_chat")
        fix = "Give its class an `expert` method, or give a --teacher."
        require(has_demonstrations or not cfg.updates, f"{cfg.env} has no expert to learn from. {fix}")
        require(provides(run.env, "skills") or not cfg.skills, f"{cfg.env} has no skills. Leave out --skills.")
        student, player = run.load()
        teacher = run.auxiliary(run.unchanged("teacher", resolve(cfg.teacher))) if cfg.teacher else None
        hint = run.env.skills if cfg.skills else lambda task: ""
        demonstrations: dict[str, Episode] = {}  # the expert does each task only once

        for update in run.updates():
            tasks = run.tasks(update)
            metrics: dict[str, Any]
            if teacher:
                samples = flatten(teacher.play(tasks, cfg.group_size, key=update))
                episodes = [as_student(episode, player, run.env, hint(episode.task)) for episode in samples]
                kept = [episode for episode in episodes if is_kept(episode, run.env)]
                metrics = {"kept": len(kept) / len(episodes), "env_faults": len(tasks) * cfg.group_size - len(samples)}
            else:
                fresh = player.demonstrate(sorted(set(tasks) - set(demonstrations)), hint)
                demonstrations |= {episode.task: episode for episode in without_env_errors(fresh)}
                episodes = [demonstrations[task] for task in tasks if task in demonstrations]
                kept = [episode for episode in dict.fromkeys(episodes) if episode.success]
                metrics = {"expert_success": success_rate(episodes)}
            if not kept:
                limits = "--max_turns, --max_new_tokens or --max_context"
                ranks.say(f"Warning: update {update} has no demonstration. Each failed, or exceeded {limits}.")

            for minibatch in student.minibatches(kept):
                for batch in minibatch:
                    student.backward(batch.token_mean(-student.logprobs(batch)))
                student.step()
            run.log(episodes, **metrics)

        if run.env.without_reward:
            return run.finish()
        tasks = run.sample_tasks("train", cfg.score_tasks)
        episodes = flatten(player.play(tasks, 1, "train_success"))
        count = counted(len(episodes), "episodes", left_out=len(tasks) - len(episodes))
        ranks.say(f"train: success {success_rate(episodes):.1%} ({count})")
        return run.finish(train_success=success_rate(episodes), train_episodes=len(episodes))


if __name__ == "__main__":
    main(train, Config, LAPTOP)
