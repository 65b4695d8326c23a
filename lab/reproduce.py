"""`python -m lab.reproduce gats`: runs the arms of lab/gats.yaml, then writes table.md, figure.png and runs.jsonl."""

import argparse
import json
import shutil
import sys
from pathlib import Path

from common import folder
from common.settings import require
from envs import UsageError
from lab import experiment, report

_LAB = Path(__file__).parent
_SHIPPED = {path.stem: path for path in sorted(_LAB.glob("*.yaml"))}
_FILES = ("runs.jsonl", "table.md", "figure.png")


def reproduce(
    name: str, out: Path | None = None, jobs: int = 2, repeats: int | None = None, redraw: bool = False
) -> Path:
    """Run the experiment, or with `redraw` take its published records. Returns the folder with the table."""
    path = _SHIPPED.get(name.lower(), Path(name))
    require(path.is_file(), f"No experiment '{name}'. Give one of {', '.join(_SHIPPED)}, or the path of a YAML file.")
    plan, out = experiment.read(path), out or Path("runs", "lab", path.stem)
    with folder.lock(out):
        if redraw:
            records = folder.read_lines(_LAB / "results" / path.stem / "runs.jsonl")
            published = {(record["arm"], record["n"], record["command"]) for record in records}
            missing = [key for key, arm in plan.arms.items() if (key, arm.repeats, plan.command(key)) not in published]
            require(not missing, f"No published runs fit the arms {', '.join(missing)}. Leave out --redraw.")
        else:
            records = experiment.run_all(plan, out, jobs, repeats)
        folder.write(out / "runs.jsonl", "".join(json.dumps(run, separators=(",", ":")) + "\n" for run in records))
        folder.write(out / "table.md", report.table(plan, records))
        report.draw(plan, records, out / "figure.png")
    return out


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m lab.reproduce", description=__doc__)
    parser.add_argument("name", help="a shipped experiment, such as gats, or the path of a YAML file")
    parser.add_argument("--out", type=Path, help="default: runs/lab/NAME; finished runs in it are not repeated")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, on one core each")
    parser.add_argument("--repeats", type=int, help="at most this many of each arm, for a quick look")
    parser.add_argument("--redraw", action="store_true", help="train nothing, and use the published runs")
    parser.add_argument("--publish", action="store_true", help="also replace the files in lab/results/NAME")
    given = parser.parse_args()
    if given.jobs < 1 or (given.repeats is not None and given.repeats < 1):
        parser.error("--jobs and --repeats must be at least 1")
    if given.repeats and (given.publish or given.redraw):
        parser.error("--publish and --redraw take every run, so leave out --repeats")
    if given.publish and given.name.lower() not in _SHIPPED:
        parser.error("--publish takes the name of an experiment in lab/, not a path")
    try:
        out = reproduce(given.name, given.out, given.jobs, given.repeats, given.redraw)
    except UsageError as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command continues.")
    print((out / "table.md").read_text(encoding="utf-8"))
    if given.publish:
        published = _LAB / "results" / given.name.lower()
        published.mkdir(parents=True, exist_ok=True)
        for file in _FILES:
            shutil.copyfile(out / file, published / file)
    print(f"The table is in {out / 'table.md'}, and the figure in {out / 'figure.png'}.")


if __name__ == "__main__":
    main()
