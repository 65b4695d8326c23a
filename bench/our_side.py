"""Our side of `make bench`: baselines/grpo.py or baselines/opd.py itself, under a clock."""

import json
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from baselines import grpo, opd
from bench import cases, openings
from common.episodes import Episode, flatten, turns_of
from common.policy import Policy, Student
from common.rollouts import Player
from common.run import Run


def _work(episodes: list[Episode]) -> dict[str, Any]:
    return {
        "first_prompts": sorted(episode.turns[0].prompt for episode in episodes),
        "reply_tokens": sum(len(turn.reply) for turn in turns_of(episodes)),
    }


def _main(job: cases.Job, out: str) -> None:
    case, episodes = cases.CASES[job.case], list[Episode]()
    roll_out, updates = Player.play, Run.updates

    def roll_out_and_reward(player: Player, *arguments: Any, **options: Any) -> list[list[Episode]]:
        if not case.may_stop:
            player.sampler.stop_ids = []
        groups = roll_out(player, *arguments, **options)
        episodes[:] = flatten(groups)
        for member, episode in enumerate(episodes):
            episode.success = bool(cases.reward(member))
        return groups

    def timed_updates(run: Run, **_: Any) -> Iterator[int]:
        for update in updates(run):
            _CLOCK.start()
            yield update
            _CLOCK.stop(lambda: _work(episodes))

    for owner, name, stand_in in [
        (Run, "show", lambda *_: None),  # it scores one episode for the report, now and then
        (Player, "play", roll_out_and_reward),
        (Run, "updates", timed_updates),
        (Run, "tasks", lambda _, update: job.tasks[update - 1]),
    ]:
        setattr(owner, name, stand_in)
    _CLOCK.watch(Player, "play", "rollouts")
    _CLOCK.watch(Student, "step", "optimiser")
    _CLOCK.watch(Policy, "predict", "teacher", only=lambda policy, *_: not isinstance(policy, Student))
    settings: dict[str, Any] = dict(
        student=cases.STUDENT,
        env="alfworld" if case.turns > 1 else openings.__file__,
        env_args=cases.ENV_ARGS if case.turns > 1 else {"openings": job.openings},
        out=out,
        updates=len(job.tasks),
        group_size=case.group_size,
        max_turns=case.turns,
        max_new_tokens=case.new_tokens,
        history=case.history,
        lr=cases.LR,
        minibatch_turns=case.tasks * case.group_size * case.turns,
        eval_tasks=0,
        save_every=0,
        precision=job.precision,
        engine="transformers",
        **job.settings,
    )
    if case.distill:  # reverse KL over the whole vocabulary, as in TRL's DistillationTrainer
        opd.train(opd.Config(**settings, teacher=cases.TEACHER, kl="reverse"))
    else:
        grpo.train(grpo.Config(**settings))


_CLOCK = cases.Clock()

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        _main(cases.Job(**json.loads(sys.stdin.readline())), folder)
