"""`python -m lab.reproduce gats`: runs the arms of lab/gats.yaml, then writes table.md, figure.png and runs.jsonl."""

import argparse
import json
import shutil
import sys
from pathlib import Path

from common.run import folder
from common.run.files import Record, read_lines
from common.settings import require
from envs import UsageError
from envs.redaction import print_any_text
from lab import gains, report, runner
from lab.experiment import Experiment, Job, read

_LAB = Path(__file__).parent
_NAMES = sorted(path.stem for path in _LAB.glob("*.yaml"))


def reproduce(
    name: str,
    out: Path | None = None,
    jobs: int = 2,
    repeats: int | None = None,
    redraw: bool = False,
    arms: list[str] | None = None,
    stale_ok: bool = False,
) -> Path:
    """Returns the folder with the table. With `redraw`, and outside any `arms`, the published runs are taken."""
    path = _LAB / f"{name.lower()}.yaml" if name.lower() in _NAMES else Path(name)
    require(path.is_file(), f"No experiment '{name}'. Give one of {', '.join(_NAMES)}, or the path of a YAML file.")
    experiment = read(path)
    out = out or Path("runs", "lab", path.stem)
    unknown = [arm for arm in arms or [] if arm not in experiment.arms]
    require(not unknown, f"{path} has no arm {', '.join(unknown)}. It has {', '.join(experiment.arms)}.")
    chosen = set() if redraw else _with_family_and_needs(experiment, arms or list(experiment.arms))
    others = [arm for arm in experiment.arms if arm not in chosen]
    published = read_lines(_LAB / "results" / path.stem / "runs.jsonl")

    def records_of(wanted: list[Job], to_run: list[Job]) -> list[Record]:
        records = _fitting(experiment, wanted, published)
        to_run = experiment.with_needs(to_run)
        missing = ", ".join(dict.fromkeys(job.arm for job in wanted if job not in records and job not in to_run))
        require(not missing, f"No published runs fit the arms {missing}. Leave out --redraw and --arms.")
        records |= runner.run_all(experiment, to_run, path.parent, out, jobs, stale_ok)
        return [records[job] for job in wanted]

    if others:
        print(f"Note: these arms are as published, and show no edit of yours to the code: {', '.join(others)}.")
    with folder.lock(out):
        trials = experiment.tuning_jobs()
        skipped = _fitting(experiment, trials, published) if repeats else {}  # a quick look does not tune again
        records = records_of(trials, [job for job in trials if job.arm in chosen and job not in skipped])

        finals = experiment.final_jobs(report.best_trials(experiment, records))
        if repeats:
            finals = [job for job in finals if job.n <= repeats or job.arm not in chosen]
        records += records_of(finals, [job for job in finals if job.arm in chosen])

        folder.write(out / "runs.jsonl", "".join(json.dumps(run, separators=(",", ":")) + "\n" for run in records))
        summary = gains.table(experiment, records) if experiment.gains else ""
        folder.write(out / "table.md", report.table(experiment, records, summary))
        if experiment.gains:
            gains.draw(experiment, records, out / "figure.png")
            gains.draw_curves(experiment, records, out)
        elif any(arm.label for arm in experiment.arms.values()):
            report.draw(experiment, records, out / "figure.png")
    return out


def _with_family_and_needs(experiment: Experiment, arms: list[str]) -> set[str]:
    """These arms, those that are tuned together with them, and those that they build on."""
    families = {experiment.arms[name].family for name in arms} - {None}
    jobs = experiment.tuning_jobs() + experiment.final_jobs({})
    jobs = [job for job in jobs if job.arm in arms or experiment.arms[job.arm].family in families]
    return {job.arm for job in experiment.with_needs(jobs)}


def _fitting(experiment: Experiment, jobs: list[Job], published: list[Record]) -> dict[Job, Record]:
    """The published record of each job, unless its command, or that of a run that it needs, has changed since."""
    by_job = {Job(**{key: run[key] for key in Job._fields if key in run}): run for run in published}
    fitting: dict[Job, Record] = {}
    for job in experiment.with_needs(jobs):
        is_same = job in by_job and by_job[job]["command"] == experiment.command(job)
        if is_same and all(need in fitting for need in experiment.needs(job).values()):
            fitting[job] = by_job[job]
    return fitting


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m lab.reproduce", description=__doc__)
    parser.add_argument("name", help="a shipped experiment, such as gats or arena, or the path of a YAML file")
    parser.add_argument("--out", type=Path, help="default: runs/lab/NAME; finished runs in it are not repeated")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, on one core each")
    parser.add_argument("--repeats", type=int, help="at most this many of each arm, for a quick look")
    parser.add_argument("--arms", nargs="+", help="run only these and what they need; the others are as published")
    parser.add_argument("--redraw", action="store_true", help="train nothing, and use the published runs")
    parser.add_argument("--stale_ok", action="store_true", help="take finished runs though the code has changed since")
    parser.add_argument("--publish", action="store_true", help="also replace the files in lab/results/NAME")
    given = parser.parse_args()
    if given.jobs < 1 or (given.repeats is not None and given.repeats < 1):
        parser.error("--jobs and --repeats must be at least 1")
    if given.repeats and (given.publish or given.redraw):
        parser.error("--publish and --redraw take every run, so leave out --repeats")
    if given.publish and given.name.lower() not in _NAMES:
        parser.error("--publish takes the name of an experiment in lab/, not a path")
    try:
        out = reproduce(given.name, given.out, given.jobs, given.repeats, given.redraw, given.arms, given.stale_ok)
    except UsageError as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes.")
    print((out / "table.md").read_text(encoding="utf-8"))
    if given.publish:
        published = _LAB / "results" / given.name.lower()
        published.mkdir(parents=True, exist_ok=True)
        for file in [out / "runs.jsonl", out / "table.md", *out.glob("*.png")]:
            shutil.copyfile(file, published / file.name)
    print(f"The table is in {out / 'table.md'}, beside any figure.")


if __name__ == "__main__":
    print_any_text()
    main()
