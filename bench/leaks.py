"""`python -m bench.leaks NAME`: what an environment holds over 200 episodes, and what is left when it is closed."""

import argparse
import json
import os
import random
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import psutil

from envs import provides
from envs.pool import Pool

_SLOTS = 4


def _roll_out(pool: Pool, slot: int, task: str, turns: int) -> None:
    """The expert's first steps, and then nonsense. Many episodes are thus left unfinished, as in training."""
    pool.call(slot, "reset", task).result()
    for _ in range(min(turns, pool.env.max_turns - 1) if provides(pool.env, "expert") else 0):
        action = pool.call(slot, "expert").result()
        if action is None or pool.call(slot, "step", pool.env.parse(pool.env.reply(action))).result().done:
            return
    pool.call(slot, "step", "xyzzy").result()


def _held(processes: list[psutil.Process], scratch: Path) -> list[int]:
    memory = files = 0
    for process in processes:
        with suppress(psutil.Error):
            memory, files = memory + process.memory_info().rss, files + process.num_fds()
    return [memory // 2**20, files, sum(1 for _ in scratch.rglob("*")), len(processes) - 1]


def _measure(name: str, env_args: dict[str, object], episodes: int, turns: int, scratch: Path) -> bool:
    ours, seen, rows = psutil.Process(), set[psutil.Process](), []
    print("| episodes | memory, MiB | open files | temporary files | child processes |\n|--:|--:|--:|--:|--:|")
    with closing(Pool(name, env_args, workers=1)) as pool:
        tasks, draw = [task for split in pool.env.splits().values() for task in split], random.Random(0)
        for episode in range(1, episodes + 1):
            _roll_out(pool, episode % _SLOTS, draw.choice(tasks), turns)
            seen |= set(children := ours.children(recursive=True))
            if episode % (episodes // 4) == 0:
                rows.append(_held([ours, *children], scratch))
                print("|", " | ".join(map(str, [episode, *rows[-1]])), "|", flush=True)
    _, alive = psutil.wait_procs(seen, timeout=10)
    left = [path.name for path in scratch.iterdir()]
    print(f"After closing: {len(alive)} processes, and these temporary files: {left or 'none'}.")
    level = all(last <= 1.1 * max(earlier) for *earlier, last in zip(*rows, strict=True))
    return level and not alive and not left


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.leaks", description=__doc__)
    parser.add_argument("name", help="a shipped environment, or the path of a file")
    parser.add_argument("--env_args", type=json.loads, default={}, help="JSON for the environment's constructor")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--turns", type=int, default=8, help="the expert's, at most, in an episode")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TMPDIR"] = tempfile.tempdir = scratch
        passed = _measure(given.name, given.env_args, max(given.episodes, 4), given.turns, Path(scratch))
    sys.exit(0 if passed else "FAIL: something grew by over a tenth in the last quarter, or was left behind.")


if __name__ == "__main__":
    _main()
