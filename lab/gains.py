"""An experiment at a glance: a row for each setting, with the premises that hold there and each method's gain."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from common.run.files import Record, read_lines
from lab import report
from lab.experiment import Experiment, read
from tools.summary import interval, markdown, shown

_LAB = Path(__file__).parent
_NOTE = """\
Each cell is a gain in points of final test success, with its 95% interval, paired by repeat. It is bold if the interval
leaves out 0. An empty cell was not run. In a row with *costs counted*, the baseline also gets the steps that a method
spends on its teacher, its search or its hints. [The premises](../{premises}/table.md) were measured before training."""


@dataclass
class Row:
    label: str
    premises: list[str]  # those that hold
    gains: dict[str, list[float]]  # by method, in points, for each repeat
    baseline: str | None = None  # its success before and after training


def premises_that_hold(name: str, setting: str) -> list[str]:
    """By the published runs of the shipped experiment `name`, in its setting of the same name."""
    experiment = read(_LAB / f"{name}.yaml")
    runs = report.runs_in(experiment, read_lines(_LAB / "results" / name / "runs.jsonl"), setting)
    holding = []
    for premise, conditions in experiment.premises.items():
        if all(report.check(condition, runs)[1] for condition in conditions):
            holding.append(premise)
    return holding


def rows_of(experiment: Experiment, records: list[Record]) -> list[Row]:
    assert experiment.gains
    rows = []
    for name, setting in experiment.settings.items():
        runs = report.runs_in(experiment, records, name)
        premises = premises_that_hold(experiment.gains.premises, name)
        before, final = (fmean(report.points(runs[experiment.gains.baseline], when)) for when in ("before", "final"))
        plain = Row(setting.label, premises, {}, f"{before:.0f}% to {final:.0f}%")
        counted = Row("the same, costs counted", premises, {})
        for label, method in experiment.gains.methods.items():
            if method.arm in runs:
                plain.gains[label] = report.differences(runs, method.arm, experiment.gains.baseline)
            if method.arm in runs and method.with_costs in runs:
                counted.gains[label] = report.differences(runs, method.arm, method.with_costs)
        rows += [plain, counted] if counted.gains else [plain]
    return rows


def _cell(gains: list[float] | None) -> str | None:
    if gains is None:
        return None
    _, low, high = interval(gains)
    return f"**{shown(gains, '+.1f')}**" if low > 0 or high < 0 else shown(gains, "+.1f")


def table(experiment: Experiment, records: list[Record]) -> str:
    assert experiment.gains
    baseline = experiment.arms[experiment.gains.baseline].label
    methods = list(experiment.gains.methods)
    rows = rows_of(experiment, records)
    lines: list[list[str | None]] = []
    for row in rows:
        cells = [_cell(row.gains.get(method)) for method in methods]
        lines.append([row.label, ", ".join(row.premises) or "none", row.baseline, *cells])
    means = []
    for method in methods:
        by_setting = [row.gains[method] for row in rows if row.baseline and method in row.gains]
        means.append(_cell(np.mean(by_setting, 0).tolist()))
    lines.append(["*the mean of its settings, costs not counted*", None, None, *means])
    header = ["setting", "premises that hold", f"{baseline}'s success", *methods]
    heading = f"## Each method's gain over {baseline}"
    return "\n\n".join([heading, markdown(header, lines), _NOTE.format(premises=experiment.gains.premises)])


def draw(experiment: Experiment, records: list[Record], path: Path) -> None:
    """The table as a figure: a band for each row, and in it a line for each method."""
    from matplotlib.figure import Figure

    assert experiment.gains
    methods = experiment.gains.methods
    colours = {label: f"C{number}" for number, label in enumerate(methods)}
    rows = rows_of(experiment, records)
    figure = Figure(figsize=(10, 1.3 + 0.22 * sum(len(row.gains) + 1 for row in rows)), layout="constrained")
    axes = figure.subplots()
    top, middles = 0, []
    for number, row in enumerate(rows):
        bottom = top + len(row.gains) + 1
        axes.axhspan(top, bottom, color="black", alpha=0.05 * (number % 2), linewidth=0)
        for height, (label, gains) in enumerate(row.gains.items(), top + 1):
            colour = colours[label]
            fill = colour if methods[label].premise in row.premises else "white"
            centre, low, high = interval(gains)
            axes.errorbar(centre, height, xerr=high - centre, fmt="o", color=colour, markerfacecolor=fill)
            place, side = (low, "right") if centre < 0 else (high, "left")  # away from the line at 0
            axes.text(place, height, f"  {label} {round(centre):+}  ", color=colour, ha=side, va="center", size=9)
        middles.append((top + bottom) / 2)
        top = bottom
    baseline = experiment.arms[experiment.gains.baseline].label
    labels = [f"{row.label}\n({baseline} goes from {row.baseline})" if row.baseline else row.label for row in rows]
    axes.set_yticks(middles, labels)
    axes.tick_params(axis="y", length=0)
    axes.axvline(0, color="black", linewidth=0.8)
    left, right = axes.get_xlim()
    margin = 0.2 * (right - left)  # room for the names
    axes.set(ylim=(top, 0), xlim=(left - margin, right + 2 * margin), title=experiment.title)
    axes.set_xlabel(
        f"gain over {baseline} in held-out success, in points, with its 95% interval\n"
        "A dot is filled where the paper's premise holds.\n"
        f"With costs counted, {baseline} also gets the method's extra steps."
    )
    figure.savefig(path, dpi=100)


def draw_curves(experiment: Experiment, records: list[Record], folder: Path) -> None:
    """ARM.png for each method with `plot`: its success beside the baseline's, with a panel for each setting."""
    from matplotlib.figure import Figure

    assert experiment.gains
    baseline = experiment.gains.baseline
    by_setting = {name: report.runs_in(experiment, records, name) for name in experiment.settings}
    for number, (label, method) in enumerate(experiment.gains.methods.items()):
        if not experiment.arms[method.arm].plot:
            continue
        settings = [name for name, runs in by_setting.items() if method.arm in runs]
        figure = Figure(figsize=(3.6 * len(settings), 3), layout="constrained")
        for name, axes in zip(settings, figure.subplots(1, len(settings), squeeze=False)[0], strict=True):
            runs = by_setting[name]
            has_memory = "stream" in runs[method.arm][0]
            lines = [(method.arm, label, f"C{number}"), (baseline, experiment.arms[baseline].label, "grey")]
            for arm, text, colour in lines:
                report.draw_curve(axes, experiment, runs[arm], False, has_memory, label=text, color=colour)
            axes.set_title(experiment.settings[name].label, fontsize="medium")
            axes.xaxis.get_major_locator().set_params(integer=True)
        figure.savefig(folder / f"{method.arm}.png", dpi=100)
