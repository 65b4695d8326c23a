"""For lab/premises.yaml: what GATS, OVCSD and the hints assume of a student and its teachers. Nothing is trained.

The student rolls out one update's groups. Everything is at the training temperature, on training games, and for the
teachers' leads also on the tuning games.
"""

import random
from collections.abc import Generator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from statistics import fmean

import ovcsd
import pi_selection as pi
from common import models
from common.episodes import Episode, flatten, success_rate
from common.privileged.writer import Writer
from common.rollouts import Branch, Player
from common.run import Result, Run, files, main, resolve
from common.settings import require
from envs import alfworld_rules
from lab.arena import games, judge

_SAMPLES = 2  # of a task by a teacher, with a hint, or from an error step
_TUNING_SAMPLES = 4  # there are few tuning games


@dataclass
class Config(ovcsd.Config):
    """Measure the premises of three papers in the arena."""

    teacher: str = "tiny-alfworld-teacher"  # a model or a run folder. It is also the strong source of hints
    small_teacher: str | None = None  # a second one
    judge: str | None = None  # as in pi_selection.py (default: error steps are invalid actions)


def success(player: Player, tasks: list[str], samples: int) -> float:
    return success_rate(flatten(player.play(tasks, samples, "premises")))


def teacher_metrics(run: Run, name: str, tasks: list[str], on_training: float, on_tuning: float) -> dict[str, float]:
    """Its lead over the student, whose success is given, what GRPO on this task added to it, and its relative size."""
    teacher = run.auxiliary(resolve(name))
    score = success(teacher, tasks, _SAMPLES)
    gain = 0.0
    if files.is_run(Path(name)) and files.read_origin(Path(name))["script"] == "grpo.py":
        gain = score - success(run.auxiliary(str(Path(name, "start"))), tasks, _SAMPLES)
    return {
        "success": score,
        "lead": score - on_training,
        "tuning_lead": success(teacher, run.splits["test"], _TUNING_SAMPLES) - on_tuning,
        "from_grpo": gain,
        "size": models.load_model(resolve(name)).num_parameters() / models.load_model(run.start).num_parameters(),
    }


def rescue_metrics(cfg: Config, player: Player, groups: list[list[Episode]]) -> dict[str, float]:
    """Of OVCSD's own search."""
    attempts = ovcsd.attempt_rescues(cfg, player, groups, player.pool.env.skills, 0)
    rescued = [attempt.accepted for attempt in chain(*attempts.values())]
    return {"all_fail": len(attempts) / len(groups), "rescued": fmean(rescued or [0])}


def utility(player: Player, episodes: list[Episode], shown: dict[str, Episode]) -> float:
    """U, if each task's hint is the trajectory `shown` for it. `episodes` are the student's without a hint."""
    env, hinted = player.pool.env, replace(player, hint_role="system")
    rollouts = pi.stored([[episode] for episode in shown.values()], "source")
    hints = [pi.ATTEMPT + pi.trajectory(env, rollout.turns, "action_obs") for rollout in rollouts]
    with_hint = [success_rate(group) for group in hinted.play(list(shown), _SAMPLES, "utility", hint=hints)]
    return pi.utility(with_hint, [success_rate([e for e in episodes if e.task == task]) for task in shown])


def hint_metrics(player: Player, episodes: list[Episode], of_teacher: list[Episode]) -> dict[str, float]:
    strong = {episode.task: episode for episode in of_teacher if episode.success}
    mismatched = {}
    for task in strong:
        task_type = player.pool.env.task_type(task)
        others = [other for other in strong if other != task and player.pool.env.task_type(other) == task_type]
        if others:
            mismatched[task] = strong[random.Random(task).choice(others)]
    return {
        "strong": utility(player, episodes, strong),
        "mismatched": utility(player, episodes, mismatched),
        "weak": utility(player, episodes, {episode.task: episode for episode in episodes if episode.success}),
        "failed": utility(player, episodes, {episode.task: episode for episode in episodes if not episode.success}),
    }


def corrected(player: Player, episode: Episode, step: int) -> Episode:
    """The episode up to this step, with the careful player's command there, if it has one."""
    *before, turn = episode.turns[:step]
    game, careful = judge.follow(alfworld_rules.read(games.file_of(episode.task)), [turn.text for turn in before])
    command = careful.choose() or turn.text
    game.act(command)
    turn = replace(turn, reply=player.chat.encode_reply(command), text=command, observation=game.feedback)
    return replace(episode, turns=[*before, turn], success=game.solved)


def success_after(player: Player, beginnings: list[Episode]) -> float:
    """The student's, when it goes on from each of these."""
    searches = [_branch(episode) for episode in beginnings for _ in range(_SAMPLES)]
    return fmean(player.explore(searches, "corrections") or [0])


def _branch(episode: Episode) -> Generator[Branch, Episode, bool]:
    return episode.success or (yield Branch(episode, depth=len(episode.turns))).success


def error_metrics(cfg: Config, run: Run, player: Player, groups: list[list[Episode]]) -> dict[str, float]:
    """An error is real if the student does better without it. This takes two failures of each group."""
    failed = flatten([[episode for episode in group if not episode.success][:2] for group in groups])
    writer = Writer(run, cfg.judge, None, tokens=1, timeout=1) if cfg.judge else None
    errors = pi.find_errors(pi.Config(), run.env, writer, pi.stored([failed], "student"))
    first_errors = [(failed[error.number], error.steps[0]) for error in errors]
    as_it_was = [replace(episode, turns=episode.turns[:step]) for episode, step in first_errors]
    put_right = [corrected(player, episode, step) for episode, step in first_errors]
    gain = success_after(player, put_right) - success_after(player, as_it_was)
    return {"blamed": len(errors) / len(failed), "correction": gain}


def measure(cfg: Config) -> Result:
    require(not cfg.updates and cfg.env_args.get("test") == "tuning", "Give --updates 0 and --env_args.test tuning.")
    with Run(cfg, __file__) as run:
        _, player = run.load()
        list(run.updates())  # records the settings
        groups = player.play(run.tasks(1), cfg.group_size, "premises")
        episodes, tasks = flatten(groups), sorted(set(run.tasks(1)))
        student = success_rate(episodes), success(player, run.splits["test"], _TUNING_SAMPLES)
        teachers = {"teacher": cfg.teacher, "small": cfg.small_teacher}
        of_teacher = flatten(run.auxiliary(resolve(cfg.teacher)).play(tasks, _SAMPLES, "hints"))
        return run.finish(
            success=student[0],
            **{role: teacher_metrics(run, name, tasks, *student) for role, name in teachers.items() if name},
            **rescue_metrics(cfg, player, groups),
            utility=hint_metrics(player, episodes, of_teacher),
            **error_metrics(cfg, run, player, groups),
        )


if __name__ == "__main__":
    main(measure, Config, ovcsd.LAPTOP)
