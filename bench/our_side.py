"""Our side of `make bench`: baselines/grpo.py itself, or a distillation loop over `common`, under a clock."""

import json
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from baselines import grpo
from bench import cases, openings, synthetic
from common.episodes import Episode, flatten, turns_of
from common.logits import token_kl
from common.policy import Policy, Student
from common.rollouts import Player
from common.run import Run


def _distill(cfg: grpo.Config) -> None:
    """The loss of TRL's DistillationTrainer: reverse KL over the whole vocabulary. That of gats.py costs less."""
    with Run(cfg, __file__) as run:
        student, player = run.load()
        teacher = Policy(cases.TEACHER, cfg)
        _CLOCK.watch(teacher, "predict", "teacher")
        for update in run.updates():
            episodes = flatten(player.play(run.tasks(update), cfg.group_size, update))
            for minibatch in student.minibatches(episodes):
                for batch in minibatch:
                    kl = token_kl(teacher.predict(batch), student.predict(batch), "reverse")
                    student.backward(batch.token_mean(kl))
                student.step()
            run.log(episodes)


def _work(episodes: list[Episode]) -> dict[str, Any]:
    turns = turns_of(episodes)
    return {
        "first_prompts": sorted(episode.turns[0].prompt for episode in episodes),
        "turns": len(turns),
        "reply_tokens": sum(len(turn.reply) for turn in turns),
        "distinct_tokens": sum(map(len, synthetic.distinct_spans(episodes))),
        "replies": [(episode.task, [turn.text for turn in episode.turns]) for episode in episodes],
    }


def _main(job: cases.Job, out: str) -> None:
    case, episodes = cases.CASES[job.case], list[Episode]()
    roll_out, updates = Player.play, Run.updates

    def roll_out_and_reward(*arguments: Any) -> list[list[Episode]]:
        episodes[:] = flatten(groups := roll_out(*arguments))
        for member, episode in enumerate(episodes):
            episode.success = bool(cases.reward(member))
        return groups

    def timed_updates(run: Run) -> Iterator[int]:
        for update in updates(run):
            _CLOCK.start()
            yield update
            _CLOCK.stop(lambda: _work(episodes))

    for owner, name, stand_in in [
        (Player, "play", roll_out_and_reward),
        (Run, "updates", timed_updates),
        (Run, "tasks", lambda _, update: job.tasks[update - 1]),
    ]:
        setattr(owner, name, stand_in)
    _CLOCK.watch(Player, "play", "rollouts")
    _CLOCK.watch(Student, "step", "optimiser")
    cfg = grpo.Config(
        student=cases.STUDENT,
        env="alfworld" if case.turns > 1 else openings.__file__,
        env_args=cases.ENV_ARGS if case.turns > 1 else {"openings": job.openings},
        out=out,
        updates=len(job.tasks),
        group_size=cases.GROUP_SIZE,
        max_turns=case.turns,
        max_new_tokens=cases.NEW_TOKENS,
        history=case.history,
        lr=cases.LR,
        minibatch_turns=case.tasks * cases.GROUP_SIZE * case.turns,
        eval_tasks=0,
        save_every=0,
        precision=job.precision,
        engine="transformers",
        **job.settings,
    )
    (_distill if case.distill else grpo.train)(cfg)


_CLOCK = cases.Clock()

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        _main(cases.Job(**json.loads(sys.stdin.readline())), folder)
