"""The table and figure of an experiment whose arms run once, and are paired by held-out task instead of by repeat.

Another CPU rounds its way to other weights. So a run's `n` says which copy of the start it comes from, and runs are
compared only within one copy. In a record, `wins` is the success rate of each task, by split.
"""

from pathlib import Path
from statistics import fmean

from lab.experiment import Claim, Experiment, Record
from lab.report import judged
from tools.summary import markdown, radius, shown

_NOTES = """
Intervals are 95% by Student's t over the tasks, and differences are paired by task. Each arm is trained once, so they
leave out the luck of training. Steps and minutes are of training on one core, without start-up and evaluation.
A claim *holds* if its mean meets the target and its interval lies above 0. It *does not hold* if its interval lies
below the target. Otherwise it is *unclear*."""


def join(experiment: Experiment, published: list[Record], new: list[Record]) -> list[Record]:
    """The new runs go into the copy whose start has their weights, or else they begin another."""
    copies = _copies(published)
    starts = {run["arm"]: run["model"] for run in new if not run["needs"]}
    same = [n for n, runs in copies.items() if all(runs[a]["model"] == starts[a] for a in starts.keys() & runs)]
    n = same[0] if same else max(copies, default=0) + 1
    copies[n] = copies.get(n, {}) | {run["arm"]: run | {"n": n} for run in new}
    return [runs[arm] for runs in copies.values() for arm in experiment.arms if arm in runs]


def table(experiment: Experiment, records: list[Record]) -> str:
    copies, lines = _copies(records), [f"# {experiment.title}"]
    for n, runs in copies.items():
        if len(copies) > 1:
            lines += ["", f"## Start {n}"]
        lines += _section(experiment, runs)
    ran = {run["arm"] for run in records}
    if missing := [arm.label for name, arm in experiment.arms.items() if arm.label and name not in ran]:
        lines += ["", f"Not run: {', '.join(missing)}."]
    if len(copies) > 1:
        lines += ["", "The starts were made by one command, but their weights differ. Each has its own comparisons."]
    return "\n".join([*lines, _NOTES]) + "\n"


def _section(experiment: Experiment, runs: dict[str, Record]) -> list[str]:
    splits = [*dict.fromkeys(split for run in runs.values() for split in run["wins"])]
    rows: list[list[object]] = []
    for label, name, key in _rows(experiment, runs):
        successes = runs[name][key]
        trained = runs[next(iter(experiment.needs(name)), name)]  # it evaluates its first need
        rates = [f"{100 * fmean(successes[split].values()):.1f}" for split in splits]
        costs = [trained["updates"], f"{trained['env_steps']:,}", f"{trained['seconds'] / 60:.0f}"]
        rows.append([label, shown([*_points(successes).values()], ".1f"), *rates, *costs])
    header = ["arm", "success, % (95% interval)", *splits, "updates", "environment steps", "minutes"]
    lines = ["", markdown(header, rows)]

    claims = [(claim, "wins") for claim in experiment.claims]  # with the key in the record of the arm `above`
    for _, name, key in _rows(experiment, runs):
        if key == "wins_no_memory":
            claims.append((Claim(f"{experiment.arms[name].label} gains from its memory", name, name), key))
    rows = []
    for claim, key in claims:
        if claim.arm in runs and claim.above in runs:
            ours, theirs = _points(runs[claim.arm]["wins"]), _points(runs[claim.above][key])
            differences = [ours[task] - theirs[task] for task in ours if task in theirs]
            rows.append([claim.text, len(differences), shown(differences, "+.1f"), *judged(claim, differences)])
    if rows:
        lines += ["", markdown(["claim", "tasks", "difference (95% interval)", "target", "verdict"], rows)]
    for run in runs.values():
        for need in (need for need, digest in run["needs"].items() if digest != runs[need]["model"]):
            lines += ["", f"**`{run['arm']}` began from other weights of `{need}`,** made by the same command."]
    return lines


def draw(experiment: Experiment, records: list[Record], path: Path) -> None:
    from matplotlib.figure import Figure

    copies = _copies(records)
    rows = [
        (label, n, [*_points(runs[name][key]).values()])
        for n, runs in copies.items()
        for label, name, key in _rows(experiment, runs)
    ]
    figure = Figure(figsize=(7, 1.2 + 0.35 * len(rows)), layout="constrained")
    axes = figure.add_subplot(title="Held-out success, and the 95% interval", xlabel="%", xlim=(0, 100))
    bars = {}
    for place, (_, n, points) in enumerate(rows):
        bars[f"start {n}"] = axes.errorbar(fmean(points), place, xerr=radius(points), fmt=f"oC{n - 1}", capsize=3)
    if len(copies) > 1:
        axes.legend(bars.values(), bars.keys())
    axes.set_yticks(range(len(rows)), [label for label, _, _ in rows])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def _copies(records: list[Record]) -> dict[int, dict[str, Record]]:
    """The runs by n, and then by arm."""
    return {n: {run["arm"]: run for run in records if run["n"] == n} for n in sorted({run["n"] for run in records})}


def _rows(experiment: Experiment, runs: dict[str, Record]) -> list[tuple[str, str, str]]:
    """(label, arm, key in its record). An agent with a memory gets a second row, without it."""
    rows = []
    for name, arm in experiment.arms.items():
        if arm.label and name in runs:
            rows.append((arm.label, name, "wins"))
            if runs[name].get("wins_no_memory"):
                rows.append((f"{arm.label}, with no memory", name, "wins_no_memory"))
    return rows


def _points(successes: dict[str, dict[str, float]]) -> dict[str, float]:
    return {task: 100 * success for split in successes.values() for task, success in split.items()}
