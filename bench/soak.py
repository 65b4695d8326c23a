"""`python -m bench.soak kills` kills lab runs at random moments. `python -m bench.soak long` watches one's memory."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

_SHORT = "--updates 8 --save_every 1 --eval_every 3 --eval_tasks 4 --eval_samples 2"
_METHODS = {
    "gats": "--teacher_score 0.9",
    "ovcsd": "--skill_check_tasks 8 --tree_every 2",
    "pi_selection": "--score_tasks 8 --score_rollouts 4 --utility_rollouts 2",
    "opd_evolver": "--rounds 2 --stream_tasks 96 --tasks_per_update 2 --eval_every 0",
}
_COMPARED = ["model/model.safetensors", "result.json", "evaluations.jsonl", "episodes.jsonl", "memory.jsonl"]
_TORCHRUN = "-m torch.distributed.run --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:0 --local_addr 127.0.0.1"


def _start(arguments: str, out: Path, ranks: int = 1) -> psutil.Popen:
    """Returns once the run has locked its folder, which is after its imports."""
    launcher = f"{_TORCHRUN} --nproc_per_node {ranks}" if ranks > 1 else ""
    lock, command = out / ".lock", [sys.executable, *f"{launcher} -m {arguments} --out".split(), str(out)]
    lock.unlink(missing_ok=True)
    with out.with_suffix(".log").open("a") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
    _wait(process, lock.exists)
    return process


def _wait(process: psutil.Popen, condition: Callable[[], bool]) -> None:
    while process.poll() is None and not condition():
        time.sleep(0.005)


def _outcome(process: psutil.Popen, out: Path) -> list[object]:
    if process.wait() != 0:
        sys.exit(f"A run that was left alone failed:\n{out.with_suffix('.log').read_text()[-3000:]}")
    metrics = [json.loads(line) | {"seconds": 0} for line in (out / "metrics.jsonl").read_bytes().splitlines()]
    return [metrics, *((out / name).read_bytes() for name in _COMPARED if (out / name).exists())]


def _is_saving(out: Path) -> bool:
    """There are shards that state.json does not count, new or old."""
    return len([*out.glob("checkpoint/update-*")]) > (out / "checkpoint" / "state.json").exists()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _kill(process: psutil.Popen, draw: random.Random) -> float:
    """Kill one process of the run, which may be torchrun, and return the seconds until the last has gone."""
    everyone, started = [process, *process.children(recursive=True)], time.monotonic()
    with suppress(psutil.NoSuchProcess):
        draw.choice(everyone).kill()
    while any(map(_is_alive, everyone)):
        time.sleep(0.05)
    process.wait()
    return time.monotonic() - started


def _row(method: str, ranks: int, kills: int, scratch: Path) -> bool:
    arguments, draw = f"{method} {_SHORT} {_METHODS[method]}", random.Random(f"{method}/{ranks}")
    process = _start(arguments, out := scratch / f"{method}-{ranks}", ranks)
    started = time.monotonic()
    _wait(process, (out / "result.json").exists)
    seconds, wanted = time.monotonic() - started, _outcome(process, out)

    exits, in_saves, equal = list[float](), 0, list[bool]()
    while len(exits) < kills:
        out = scratch / f"{method}-{ranks}-{len(equal)}"
        process = _start(arguments, out, ranks)
        while len(exits) < kills:
            time.sleep(draw.uniform(0, seconds / 2))
            if len(exits) % 2:  # every second kill waits for a save
                _wait(process, lambda: not _is_saving(out))  # noqa: B023
                _wait(process, lambda: _is_saving(out))  # noqa: B023
            if process.poll() is not None or (out / "result.json").exists():
                break
            in_saves += _is_saving(out)
            exits.append(_kill(process, draw))
            process = _start(arguments, out, ranks)
        equal.append(_outcome(process, out) == wanted)
    cells = [method, ranks, kills, in_saves, f"{sum(equal)} of {len(equal)}", f"{max(exits):.1f}"]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return all(equal)


def _kills(count: int, scratch: Path) -> bool:
    print("| method | ranks | kills | in a save | runs equal to an unbroken one | seconds until all have exited |")
    print("|---|--:|--:|--:|--:|--:|")
    pairs = [(method, ranks) for ranks in (1, 2) for method in _METHODS]
    shares = [len(range(place, count, len(pairs))) for place in range(len(pairs))]
    return all([_row(*pair, share, scratch) for pair, share in zip(pairs, shares, strict=True) if share])


def _long(arguments: str, scratch: Path) -> bool:
    process, samples = _start(arguments, out := scratch / "long"), []
    while process.poll() is None:
        with suppress(psutil.Error, FileNotFoundError):
            update = (out / "metrics.jsonl").read_bytes().count(b"\n")
            samples.append((update, process.memory_info().rss / 2**20, process.num_fds()))
        time.sleep(1)
    _outcome(process, out)
    last, peaks = samples[-1][0], []
    print("| updates | peak memory, MiB | open files |\n|---|--:|--:|")
    for low, high in [(last * fifth // 5, last * (fifth + 1) // 5) for fifth in range(5)]:
        _, memory, files = zip(*(sample for sample in samples if low < sample[0] <= high), strict=True)
        peaks.append(max(memory))
        print(f"| {low + 1} to {high} | {max(memory):.0f} | {max(files)} |")
    print(f"report.html takes {(out / 'report.html').stat().st_size / 1e6:.2f} MB.")
    return peaks[-1] < 1.05 * max(peaks[:2])


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("test", choices=["kills", "long"])
    parser.add_argument("--kills", type=int, default=100, help="over four methods, on one and two ranks")
    parser.add_argument("--command", default="gats --updates 1000", help="the long run: a module and its flags")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        passed = _kills(given.kills, Path(scratch)) if given.test == "kills" else _long(given.command, Path(scratch))
    sys.exit(0 if passed else "FAIL: a run ended otherwise than the unbroken one, or its memory grew by over 5%.")


if __name__ == "__main__":
    _main()
