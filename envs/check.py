"""`python -m envs.check NAME`: tests an environment, shipped or your own, before you spend a training on it."""

import argparse
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from envs import Step, UsageError, provides, tasks_of
from envs.flags import parse_with_env_args
from envs.pool import EnvError, Pool, ReplyError
from envs.redaction import print_any_text, printable
from envs.tools import as_schemas

_ODD_REPLIES = ["", " ", "xyzzy", "go " * 500, "\n\t\x00", "é漢🙂", "{0} %s $(x) '\"\\", "<action>"]


@dataclass
class _Transcript:
    opening: str
    replies: list[str]
    steps: list[Step]
    traceback: str = ""  # if the last reply made the environment raise


def check(name: str, env_args: dict[str, object], tasks_per_split: int) -> bool:
    """Print a line for each check, and return whether all passed. Episodes run as they do in training."""
    with closing(Pool(name, env_args, workers=0)) as here, closing(Pool(name, env_args, 1, isolated=True)) as elsewhere:
        try:
            verdicts = list(_checks(here, elsewhere, tasks_per_split))
            return all(verdicts)
        except EnvError as error:
            return _report(False, str(error))


def _checks(here: Pool, elsewhere: Pool, tasks_per_split: int) -> Iterator[bool]:
    env = here.env
    splits = tasks_of(env)
    if env.notes_for_user():
        _say(env.notes_for_user())
    yield _report(all(splits.values()), "splits: " + ", ".join(f"{split} {len(ids)}" for split, ids in splits.items()))
    counts = Counter(task for ids in splits.values() for task in ids)
    repeated = [task for task, count in counts.items() if count > 1]
    yield _report(not repeated, f"tasks listed more than once, within or across splits: {repeated[:3] or 'none'}")
    tasks = [task for ids in splits.values() for task in random.Random(0).sample(ids, min(tasks_per_split, len(ids)))]
    if len(tasks) < len(counts):
        _say(f"The checks below take a sample of {len(tasks)} tasks.")
    for task in tasks:
        as_schemas(env.task_tools(task))  # refuses what is no schema
    if env.without_reward:
        _say(f"note no method that needs a reward can train here. {env.without_reward}")

    started = time.perf_counter()
    expert = {}
    if provides(env, "expert") and not env.without_reward:
        expert = {task: _roll_out(here, task, lambda _: here.call(0, "expert_reply").result()) for task in tasks}
        seconds = time.perf_counter() - started
        yield from _check_raising(expert, "the expert's action", "Training stops at that.")
        solved = _solved(expert)
        failed = [task for task in expert if task not in solved]
        text = f"the expert solves {len(solved)} of {len(expert)} tasks (80% are needed)"
        yield _report(len(failed) <= 0.2 * len(expert), text + (f"; it fails at {failed[:3]}" if failed else ""))

    idle = {task: _roll_out(here, task, lambda _: "") for task in tasks}
    odd = {task: _roll_out(here, task, partial(_odd_reply, number)) for number, task in enumerate(tasks)}
    if not expert:
        seconds = time.perf_counter() - started
    consequence = "Training counts that as a failure, and stops if a whole batch does it. Answer with valid=False."
    yield from _check_raising(idle | {task: odd[task] for task in odd if odd[task].traceback}, "odd text", consequence)
    yield _report(not _solved(idle), f"doing nothing solves {len(_solved(idle))} tasks")
    yield _report(not _solved(odd), f"odd text solves {len(_solved(odd))} tasks")

    # In another process and in another order, which shows up hash seeds and state that outlives a reset.
    differing = [task for task, first in reversed((expert or odd).items()) if _differs(elsewhere, task, first)]
    yield _report(not differing, f"replays that differ: {differing[:3] or 'none'}")
    if provides(env, "skills") and not env.without_reward:
        skilled = sum(bool(env.skills(task).strip()) for task in tasks)
        yield _report(skilled > 0, f"{skilled} of {len(tasks)} tasks have skills")
    timed = expert.values() or [*idle.values(), *odd.values()]
    steps = sum(len(transcript.steps) for transcript in timed)
    _say(f"{steps / seconds:.0f} steps a second in one process, resets included")


def _check_raising(transcripts: dict[str, _Transcript], cause: str, consequence: str) -> Iterator[bool]:
    raised = [task for task, transcript in transcripts.items() if transcript.traceback]
    if raised:
        traceback = transcripts[raised[0]].traceback.rstrip()
        yield _report(False, f"it raised on the task {raised[0]!r}, at {cause}. {consequence}\n{traceback}")


def _odd_reply(number: int, turn: int) -> str:
    """Each task begins with another, since it may have only one turn."""
    return _ODD_REPLIES[(number + turn) % len(_ODD_REPLIES)]


def _solved(transcripts: dict[str, _Transcript]) -> list[str]:
    return [task for task, transcript in transcripts.items() if any(step.success for step in transcript.steps)]


def _roll_out(pool: Pool, task: str, reply_at: Callable[[int], str | None]) -> _Transcript:
    transcript = _Transcript("", [], [])
    try:
        transcript.opening = pool.call(0, "reset", task).result()
        for turn in range(pool.env.max_turns):
            reply = reply_at(turn)
            if reply is None:
                break
            step = pool.act(0, reply).result()
            transcript.replies.append(reply)
            transcript.steps.append(step)
            if step.done or step.success:
                break
    except ReplyError as error:
        transcript.traceback = str(error)
    except EnvError as error:
        raise EnvError(f"it broke on the task {task!r}, so training would leave that episode out. {error}") from None
    return transcript


def _differs(pool: Pool, task: str, first: _Transcript) -> bool:
    replies = iter(first.replies)
    again = _roll_out(pool, task, lambda _: next(replies, None))
    return (again.opening, again.steps) != (first.opening, first.steps)


def _report(passed: bool, text: str) -> bool:
    _say(f"ok   {text}" if passed else f"FAIL {text}")
    return passed


def _say(text: str) -> None:
    print(printable(text), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m envs.check", description=__doc__)
    parser.add_argument("name", help="a shipped environment, a Python file or a table")
    parser.add_argument("--tasks", type=int, default=10, help="how many tasks of each split to roll out")
    arguments = parse_with_env_args(parser, sys.argv[1:])
    if arguments.tasks < 1:
        parser.error("--tasks must be at least 1")
    try:
        sys.exit(0 if check(arguments.name, arguments.env_args, arguments.tasks) else 1)
    except UsageError as error:
        parser.exit(2, printable(f"error: {error}\n"))


if __name__ == "__main__":
    print_any_text()
    main()
