"""Runs an experiment's jobs, each in a process on one core, and reads a record of each from its run folder."""

import ast
import gc
import importlib.util
import json
import multiprocessing
import multiprocessing.connection
import os
import runpy
import shlex
import sys
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from string import Template
from typing import Any

from common import model_names
from common.run.files import Record, read_config, read_json, read_lines
from common.settings import require
from envs import UsageError
from lab.experiment import Experiment, Job
from tools.summary import spent

_ROOT = Path(__file__).resolve().parent.parent
# Importing torch and transformers takes half as long as a lab run, so it is done once, and each run is forked off.
_PROCESSES: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
_IMPORTED_ONCE = ["lab.runner", "common.run.loop", "matplotlib.figure", "transformers.models.qwen3.modeling_qwen3"]


def run_all(
    experiment: Experiment, jobs: list[Job], here: Path, out: Path, cores: int, stale_ok: bool
) -> dict[Job, Record]:
    """Run what is not finished in `out`. A failure stops only the runs that need it. `here` holds the YAML file."""
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")  # for the runs: one CPU core each
    _PROCESSES.set_forkserver_preload(_IMPORTED_ONCE)
    _check_code({job: _words(experiment, job, here, {}) for job in jobs}, out, stale_ok)

    waiting = list(jobs)
    running: dict[Job, Any] = {}
    records: dict[Job, Record] = {}
    problems = []
    while True:
        ended = [job for job, process in running.items() if process.exitcode is not None]
        ready = [job for job in waiting if all(need in records for need in experiment.needs(job).values())]
        try:
            if ended:
                job = ended[0]
                _check_status(out / job.name, running.pop(job).exitcode)
                records[job] = _record(experiment, job, out / job.name, records)
            elif ready and len(running) < cores:
                job = ready[0]
                waiting.remove(job)
                folders = {name: out / need.name for name, need in experiment.needs(job).items()}
                _check_origin(out / job.name, experiment.command(job), folders)
                if (out / job.name / "result.json").is_file():
                    records[job] = _record(experiment, job, out / job.name, records)
                else:
                    running[job] = _launch(_words(experiment, job, here, folders), out / job.name)
            elif running:
                multiprocessing.connection.wait([process.sentinel for process in running.values()])
            else:
                break
        except UsageError as error:
            problems.append(str(error))
    require(not problems, "\n".join([*problems, "Finished runs are kept."]))
    return records


def _words(experiment: Experiment, job: Job, here: Path, folders: dict[str, Path]) -> list[str]:
    """What follows `python -m`. `folders` holds those of the runs that it needs."""
    words = shlex.split(experiment.command(job))
    return [Template(word).safe_substitute(folders, n=job.n, here=os.path.relpath(here)) for word in words]


def _launch(command: list[str], run: Path) -> Any:
    arguments = [*command, "--out", str(run)]
    print(shlex.join(["python", "-m", *arguments]), flush=True)
    process = _PROCESSES.Process(target=_python_m, args=(arguments, f"{run}.log"))
    process.start()
    return process


def _python_m(arguments: list[str], log: str) -> None:
    """What `python -m ARGUMENTS > LOG 2>&1` does."""
    with open(log, "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    gc.freeze()  # or every full collection would go through all of torch and transformers
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


def _check_status(run: Path, status: int) -> None:
    log = Path(f"{run}.log")
    cause = [line for line in log.read_text(errors="replace").splitlines() if line.startswith("error:")]
    require(status == 0, " ".join([f"{run} ended with status {status}. See {log}.", *cause]))


def _check_origin(run: Path, command: str, needs: dict[str, Path]) -> None:
    """Note what a run is made from, so that it is not taken for current after its command or its teacher changed."""
    origin = json.dumps([command, {name: model_names.fingerprint(path / "model") for name, path in needs.items()}])
    note = Path(f"{run}.origin")
    if not run.exists():
        note.write_text(origin)
    is_same = note.is_file() and note.read_text() == origin
    require(is_same, f"{run} was made by another command or from other runs. Delete it, or give another --out.")


def _check_code(commands: dict[Job, list[str]], out: Path, stale_ok: bool) -> None:
    """Note the code that each new run is made with, and refuse to pass off a run of other code as this code's."""
    shared_files = [*_ROOT.glob("common/**/*.py"), *_ROOT.glob("envs/**/*.py")] if commands else []
    shared = {str(file.relative_to(_ROOT)): _hash(file.read_bytes()) for file in shared_files}
    stale = []
    changed = set()
    for job, command in commands.items():
        present = shared | {name: _hash(file.read_bytes()) for name, file in _named_files(command).items()}
        note = out / f"{job.name}.code"
        if not (out / job.name).exists():
            note.write_text(json.dumps(present))
        noted = read_json(note) if note.is_file() else {}
        if noted != present:
            stale.append(job.name)
            changed |= {name for name in noted | present if noted.get(name) != present.get(name)}
    problem = (
        f"{', '.join(sorted(changed)[:8])} changed after {len(stale)} runs in {out} began: {', '.join(stale[:8])}."
    )
    require(stale_ok or not stale, f"{problem}\nDelete them, give another --out, or take them anyway with --stale_ok.")
    if stale:
        print(f"Warning: {problem}", flush=True)


def _named_files(command: list[str]) -> dict[str, Path]:
    """A command's script, and the files that it names."""
    names = [word.rpartition("=")[2] for word in command[1:]]
    files = {name: Path(name) for name in names if os.path.isfile(name)}
    with suppress(ImportError, ValueError):  # the run itself will say that there is no such script
        spec = importlib.util.find_spec(command[0])
        if spec and spec.origin:
            files[command[0]] = Path(spec.origin)
    return files


@cache
def _hash(content: bytes) -> str:
    """In Python code, comments and layout do not count."""
    with suppress(SyntaxError, ValueError):
        content = ast.unparse(ast.parse(content)).encode()
    return sha256(content).hexdigest()[:12]


def _record(experiment: Experiment, job: Job, run: Path, earlier: dict[Job, Record]) -> Record:
    """A line of runs.jsonl: all that the table and the figure may need of a finished run."""
    config = read_config(run)
    result = read_json(run / "result.json")
    models: dict[str, str] = {}  # the shipped models that it started from, directly or through another run
    for need in experiment.needs(job).values():
        models |= earlier[need]["models"]
    if (run / "start").is_dir():
        models[config["student"]] = model_names.fingerprint(run / "start")
    figures = dict(result)
    for key, value in result.items():
        if isinstance(value, dict):
            figures |= {f"{key}/{split}": value[split] for split in value}
    record = job._asdict() | {"command": experiment.command(job), "models": models}
    if "final/test" not in figures:
        require(not experiment.is_compared(job.arm), f"{run} was not evaluated on a split named test.")
        return record | {"figures": _rounded(figures)}

    metrics = read_lines(run / "metrics.jsonl")
    steps = spent(metrics, "env_steps")
    tests = {line["update"]: line["splits"]["test"] for line in read_lines(run / "evaluations.jsonl")}
    last_test = tests[max(tests)]
    hint_rollouts = read_lines(run / "rollouts.jsonl") + read_lines(run / "trajectories.jsonl")  # of pi_selection.py

    def total(key: str) -> float:
        return sum(line.get(key, 0) for line in metrics)

    record |= {
        "before": result["before"]["test"],
        "final": result["final"]["test"],
        "rollouts": result.get("rollouts", result["updates"] * config["tasks_per_update"] * config["group_size"]),
        "seconds": round(total("seconds"), 1),
        "env_steps": total("env_steps"),
        "optimizer_steps": total("optimizer_steps"),
        "search_steps": total("teacher_steps") + total("replayed_steps"),  # of ovcsd.py; they are among `env_steps`
        "hint_steps": sum(len(rollout["turns"]) for rollout in hint_rollouts),  # these are not
        "events": {line["event"]: line["update"] for line in metrics if line["event"]},
        "curve": [round(100 * (line["success"] or 0)) for line in metrics],  # training success, in points
        "evaluations": [[steps[update], round(test["success"], 4)] for update, test in tests.items()],
        "evaluated_at": list(tests),  # the updates of those evaluations
        "figures": _rounded(figures),
    }
    if last_test.get("along_stream"):
        record["stream"] = [round(100 * success) for success in last_test["along_stream"] if success is not None]
    return record


def _rounded(figures: Record) -> dict[str, float]:
    return {key: round(value, 4) for key, value in figures.items() if isinstance(value, float)}
