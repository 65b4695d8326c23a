"""The table and figure of an experiment whose arms run once, and are paired by held-out task instead of by repeat."""

from pathlib import Path
from statistics import fmean

from lab.experiment import Experiment, Record
from lab.report import judged
from tools.summary import markdown, radius, shown

_NOTES = """
Intervals are 95% by Student's t over the tasks, and differences are paired by task. Each arm is trained once, so they
leave out the luck of training. Steps and minutes are of training on one core, without start-up and evaluation.
A claim *holds* if its mean meets the target and its interval lies above 0. It *does not hold* if its interval lies
below the target. Otherwise it is *unclear*."""


def table(experiment: Experiment, records: list[Record]) -> str:
    runs, splits = {run["arm"]: run for run in records}, [*dict.fromkeys(s for run in records for s in run["wins"])]
    rows: list[list[object]] = []
    for label, name, key in _rows(experiment, runs):
        if name not in runs:
            rows.append([label, "not run", *[None] * (len(splits) + 3)])
            continue
        wins, trained = runs[name][key], runs[next(iter(experiment.needs(name)), name)]  # it evaluates its first need
        rates = [f"{100 * fmean(wins[split].values()):.1f}" for split in splits]
        costs = [trained["updates"], f"{trained['env_steps']:,}", f"{trained['seconds'] / 60:.0f}"]
        rows.append([label, shown([*_points(wins).values()], ".1f"), *rates, *costs])
    header = ["arm", "success, % (95% interval)", *splits, "updates", "environment steps", "minutes"]
    lines = [f"# {experiment.title}", "", markdown(header, rows)]

    rows = []
    for claim in experiment.claims:
        if claim.arm in runs and claim.above in runs:
            ours, theirs = (_points(runs[name]["wins"]) for name in (claim.arm, claim.above))
            differences = [ours[task] - theirs[task] for task in ours if task in theirs]
            rows.append([claim.text, len(differences), shown(differences, "+.1f"), *judged(claim, differences)])
    if rows:
        lines += ["", markdown(["claim", "tasks", "difference (95% interval)", "target", "verdict"], rows)]
    for run in records:
        for need in (need for need, digest in run["needs"].items() if digest != runs[need]["model"]):
            lines += ["", f"**`{run['arm']}` began from other weights of `{need}`,** made by the same command."]
    return "\n".join([*lines, _NOTES]) + "\n"


def draw(experiment: Experiment, records: list[Record], path: Path) -> None:
    from matplotlib.figure import Figure

    runs = {run["arm"]: run for run in records}
    rows = [
        (label, [*_points(runs[name][key]).values()]) for label, name, key in _rows(experiment, runs) if name in runs
    ]
    figure = Figure(figsize=(7, 1.2 + 0.35 * len(rows)), layout="constrained")
    axes = figure.add_subplot(title="Held-out success, and the 95% interval", xlabel="%", xlim=(0, 100))
    for place, (_, points) in enumerate(rows):
        axes.errorbar(fmean(points), place, xerr=radius(points), fmt="o", capsize=3)
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def _rows(experiment: Experiment, runs: dict[str, Record]) -> list[tuple[str, str, str]]:
    """(label, arm, key in its record). An agent with a memory gets a second row, without it."""
    rows = []
    for name, arm in experiment.arms.items():
        if arm.label:
            rows.append((arm.label, name, "wins"))
            if runs.get(name, {}).get("wins_no_memory"):
                rows.append((f"{arm.label}, with no memory", name, "wins_no_memory"))
    return rows


def _points(wins: dict[str, dict[str, float]]) -> dict[str, float]:
    return {task: 100 * success for split in wins.values() for task, success in split.items()}
