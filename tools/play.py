"""`python -m tools.play ENV`: play an environment in the terminal, or with --student watch a saved model play it."""

import argparse
import json
import os
import random
import sys
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from common.run import places
from common.run.files import Record
from common.settings import Settings
from envs import Env, Step, UsageError, needs_of, tasks_of
from envs.flags import merged, parse_with_env_args
from envs.pool import EnvError, Pool
from envs.redaction import print_any_text, printable, withhold_key
from envs.tools import as_schemas

_Play = Callable[[str], str]  # plays a task, and returns how it ended


def _say(text: str) -> None:
    try:
        print(printable(text), flush=True)
    except BrokenPipeError:  # such as under `| head`; Python would flush, and complain, once more at its exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit()


def _show(step: Step) -> None:
    marks = [] if step.valid else ["invalid"]
    for name, value in [("score", step.score), ("reward", step.reward), *step.info.items()]:
        if value is not None:
            marks.append(f"{name} {value:g}")
    _say(step.observation + "".join(f" [{mark}]" for mark in marks))


def _read_reply() -> str:
    """A line that is not blank. One that ends in a backslash goes on in the next."""
    lines: list[str] = []
    while True:
        line = input("| " if lines else "> ")
        if not sys.stdin.isatty():
            _say(line)  # a terminal has shown it already
        if line.endswith("\\"):
            lines.append(line[:-1])
        elif lines or line.strip():
            return "\n".join([*lines, line])


def _by_hand(pool: Pool, max_turns: int, task: str) -> str:
    _say(pool.call(0, "reset", task).result())
    for _ in range(max_turns):
        step = pool.act(0, _read_reply()).result()
        _show(step)
        if step.done or step.success:
            return "success" if step.success else "failure"
    return "out of turns"


def _play_tasks(env: Env, play: _Play, given: argparse.Namespace, episodes: int | None) -> None:
    """Without a number of episodes, until the input ends."""
    tasks = _tasks(env, given)
    endings = []
    for text in filter(None, [env.notes_for_user(), env.instructions]):
        _say(text)
    try:
        for task in islice(cycle(tasks), episodes):
            _say(f"\n=== {task} ===")
            _show_context(env, task)
            endings.append(play(task))
            _say(f"=== {endings[-1]} ===")
    except EOFError:
        print()
    _say(f"\nSolved {endings.count('success')} of {len(endings)}.")


def _show_context(env: Env, task: str) -> None:
    """What a model sees before the initial observation."""
    for schema in as_schemas(env.task_tools(task)):
        _say(f"[tool] {json.dumps(schema['function'], ensure_ascii=False)}")
    for message in env.earlier_messages(task):
        calls = [json.dumps(call, ensure_ascii=False) for call in message.get("tool_calls") or []]
        _say(" ".join(filter(None, [f"[{message['role']}]", message.get("content"), *calls])))


def _tasks(env: Env, given: argparse.Namespace) -> list[str]:
    splits = {name: tasks for name, tasks in tasks_of(env).items() if tasks}
    if not splits:
        raise UsageError("The environment has no task. Check --env_args.")
    if given.split not in (None, *splits):
        raise UsageError(f"There is no split '{given.split}'. Give --split one of {', '.join(splits)}.")
    tasks = splits[given.split or min(splits, key=lambda name: name == "train")]  # the first held-out one
    if given.task is None:
        return random.Random(given.seed).sample(sorted(tasks), len(tasks))
    named = [task for ids in splits.values() for task in ids if str(task) == given.task]
    if not named:
        raise UsageError(f"There is no task '{given.task}'. Give --task an id such as '{tasks[0]}', or leave it out.")
    return named[:1]


def _settings(given: argparse.Namespace) -> Record:
    """The flags, over the settings of the student's run if it has one."""
    stored = places.settings_of(given.student) if given.student else {}
    env = given.env or stored.get("env")
    if not env:
        raise UsageError("Name an environment, such as chores, or give --student a run folder.")
    if stored.get("env") not in (env, env.lower(), str(Path(env).resolve())):
        stored |= {"env_args": {}, "max_turns": None}  # these two were meant for the run's environment
        context, whole_history = needs_of(env, given.env_args)
        stored["max_context"] = max(context, stored.get("max_context", Settings.max_context))
        if whole_history:
            stored["history"] = "all"
    flags = {
        "eval_temperature": given.temperature,
        "max_turns": given.max_turns,
        "max_new_tokens": given.max_new_tokens,
    }
    settings = stored | {name: value for name, value in flags.items() if value is not None}
    return settings | {"env": env, "env_args": merged(stored.get("env_args", {}), given.env_args), "seed": given.seed}


def _by_person(given: argparse.Namespace, settings: Record) -> None:
    with closing(Pool(settings["env"], settings["env_args"], workers=0)) as pool:
        if sys.stdin.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401  it gives `input` a history and arrow keys
            _say("Type one action a line. Ctrl-D ends.\n")
        play = partial(_by_hand, pool, given.max_turns or pool.env.max_turns)
        _play_tasks(pool.env, play, given, given.episodes)


def _by_model(given: argparse.Namespace, settings: Record) -> None:
    from common.run import saved  # these import torch, which a person who plays need not wait for
    from tools import _watch

    cfg = _watch.config(given.student, settings)
    withhold_key(places.settings_of(given.student), named=given.env_args)
    with saved.player(cfg) as player:
        _watch.show_calls(player, _say, _show)
        episode_of = _watch.episodes(player, given.student, given.memory, _say)

        def play(task: str) -> str:
            episode = episode_of(task)
            limits = {"turn_limit": "out of turns", "context_limit": "out of context"}
            return "success" if episode.success else limits.get(episode.ending, "failure")

        _play_tasks(player.pool.env, play, given, given.episodes or 1)


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.play", description=__doc__, allow_abbrev=False)
    parser.add_argument("env", nargs="?", metavar="ENV", help="a name or a file (default: that of the student's run)")
    parser.add_argument("--student", help="a run folder, or any model that a training takes (default: you play)")
    parser.add_argument("--split", help="where tasks come from (default: the first held-out split)")
    parser.add_argument("--task", help="play only this one")
    parser.add_argument("--episodes", type=int, help="default: 1 for a model; you play until Ctrl-D")
    parser.add_argument("--seed", type=int, default=0, help="decides the order of tasks and every sample")
    parser.add_argument("--max_turns", type=int, help="default: the run's, or the environment's")
    parser.add_argument("--max_new_tokens", type=int, help="in one reply of a model (default: the run's, or 512)")
    parser.add_argument("--temperature", type=float, help="0 is greedy (default: the run's for evaluation, or 0.4)")
    text = "a run of OPD-Evolver uses its trained memory, or FILE"
    parser.add_argument("--memory", nargs="?", const="trained", metavar="FILE", help=text)
    given = parse_with_env_args(parser, sys.argv[1:] if arguments is None else arguments)
    if any(value is not None and value < 1 for value in (given.episodes, given.max_turns, given.max_new_tokens)):
        parser.error("--episodes, --max_turns and --max_new_tokens must be at least 1")
    if not (given.temperature in (None, 0) or 0.01 <= given.temperature < float("inf")):
        parser.error("--temperature must be 0, or at least 0.01")
    if not given.student and (given.temperature is not None or given.max_new_tokens or given.memory):
        parser.error("--memory, --temperature and --max_new_tokens are for a model, so give --student too")
    return given


def _main(arguments: list[str] | None = None) -> int:
    given = _parse(arguments)
    try:
        settings = _settings(given)
        if given.student:
            _by_model(given, settings)
        else:
            _by_person(given, settings)
    except UsageError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2
    except EnvError as error:
        print(printable(f"error: the environment broke. {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped.", file=sys.stderr)
        return 130
    except Exception:  # an environment's error may quote a model
        print(printable(traceback.format_exc()), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace", newline=None)  # type: ignore[union-attr]
    print_any_text()
    sys.exit(_main())
