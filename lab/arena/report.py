"""From the arena's records to its choice of trials, its table and its figure. Success is in points."""

from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from lab.arena.protocol import Protocol
from lab.report import verdict
from tools.summary import draw_mean, markdown, radius, read_at, shown

Record = dict[str, Any]  # a line of runs.jsonl. Its `phase` is start, tuning, held_out or engines

_NOTES = """
Success is on the held-out games, at {budget:,} environment steps, on the line between the two nearest evaluations.
*Curve* is the mean of that line from step 0. Intervals are 95%, over seeds, and leave out the luck of tuning and of
pretraining. *Valid* actions and success in *unseen* rooms are of the last evaluation. Of the budget, OVCSD's teacher
and replays take the *extra* steps; the steps that made a hint come on top of it. The teacher's own training is in no
budget. A claim *holds* if its interval lies above 0, *does not hold* if it lies below, and is otherwise *unclear*."""


def runs_of(records: list[Record], start: str, arm: str, phase: str = "held_out") -> list[Record]:
    runs = [
        record for record in records if (record["phase"], record["start"], record.get("arm")) == (phase, start, arm)
    ]
    return sorted(runs, key=lambda run: run.get("seed", 0))


def curve(protocol: Protocol, run: Record, measure: str = "success") -> np.ndarray:
    """At 101 even places, from step 0 to the budget."""
    return 100 * read_at(zip(run["steps"], run[measure], strict=True), np.linspace(0, protocol.budget, 101))


def finals(protocol: Protocol, records: list[Record], start: str, arm: str) -> list[float]:
    return [float(curve(protocol, run)[-1]) for run in runs_of(records, start, arm)]


def averages(protocol: Protocol, records: list[Record], start: str, arm: str) -> list[float]:
    return [float(curve(protocol, run).mean()) for run in runs_of(records, start, arm)]


def best_trial(protocol: Protocol, records: list[Record], start: str, arm: str) -> int:
    """By mean success over the curve, on the tuning games alone. The first of equals."""
    family = protocol.arms[arm].family
    kin = [name for name, other in protocol.arms.items() if name == arm or (family and other.family == family)]
    runs = [run for name in kin for run in runs_of(records, start, name, "tuning")]

    def score(trial: int) -> float:
        return fmean(curve(protocol, run).mean() for run in runs if run["trial"] == trial)

    return max(range(len(protocol.trials)), key=score)


def over_starts(protocol: Protocol, records: list[Record], arm: str) -> list[float]:
    """For each seed, the mean success over the curve and the starts."""
    return np.mean([averages(protocol, records, start, arm) for start in protocol.starts], 0).tolist()


def table(protocol: Protocol, records: list[Record]) -> str:
    models = {name: digest for record in records for name, digest in record.get("models", {}).items()}
    parts = ["# The arena", f"Models: {', '.join(f'`{name}` {digest}' for name, digest in models.items())}."]
    parts += [_overview(protocol, records), "## Claims", _claims(protocol, records)]
    for name, start in protocol.starts.items():
        parts += [f"## From the start: {start.label}", *_of_start(protocol, records, name)]
    return "\n\n".join([*parts, _NOTES.format(budget=protocol.budget).strip()]) + "\n"


def _spread(values: list[float]) -> str:
    return f"{fmean(values):.1f} ± {radius(values):.1f}" if len(values) > 1 else f"{values[0]:.1f}"


def _overview(protocol: Protocol, records: list[Record]) -> str:
    first_arm = next(iter(protocol.arms))  # all have the same first evaluation
    before = [[100 * run["success"][0] for run in runs_of(records, start, first_arm)] for start in protocol.starts]
    rows: list[list[object]] = [["*the start*", *map(_spread, before), _spread(np.mean(before, 0).tolist())]]
    ranked = sorted(protocol.arms, key=lambda arm: -fmean(over_starts(protocol, records, arm)))
    for arm in [*ranked, "teacher"]:
        cells = [_spread(finals(protocol, records, start, arm)) for start in protocol.starts]
        label = protocol.arms[arm].label if arm in protocol.arms else "*the teacher*"
        rows.append([label, *cells, _spread(over_starts(protocol, records, arm))])
    return markdown(
        ["final success, %", *(start.label for start in protocol.starts.values()), "curve, all starts"], rows
    )


def _claims(protocol: Protocol, records: list[Record]) -> str:
    rows = []
    for text, arm, other in protocol.claims:
        row = [text]
        for start in protocol.starts:
            pairs = zip(finals(protocol, records, start, arm), finals(protocol, records, start, other), strict=False)
            differences = [ours - theirs for ours, theirs in pairs]
            row.append(f"{shown(differences, '+.1f')}: **{verdict(differences, 0)}**")
        rows.append(row)
    return markdown(["claim", *(start.label for start in protocol.starts.values())], rows)


def _of_start(protocol: Protocol, records: list[Record], start: str) -> list[str]:
    (facts,) = (record for record in records if (record["phase"], record["start"]) == ("start", start))
    text = (
        f"On training games at temperature 1, it solves {facts['success_without_skills']:.0%}, or "
        f"{facts['success_with_skills']:.0%} with skills, and the teacher {facts['teacher_score']:.0%}. "
        f"{facts['all_fail']:.0%} of its groups fail throughout."
    )
    valid = fmean(run["valid"][0] for run in runs_of(records, start, next(iter(protocol.arms))))
    text += f" {valid:.0%} of its held-out actions are valid."
    for check in (record for record in records if (record["phase"], record["start"]) == ("engines", start)):
        text += (
            f" A final model of {protocol.arms[check['arm']].label} solves {check['python']} of {check['games']} games "
            f"on the Python engine and {check['upstream']} on the authors', with {check['equal']} equal transcripts."
        )
    rows = []
    for name, arm in protocol.arms.items():
        runs = runs_of(records, start, name)
        row = [arm.label, len(runs), _spread(finals(protocol, records, start, name))]
        row += [_spread(averages(protocol, records, start, name)), f"{100 * fmean(r['valid'][-1] for r in runs):.0f}"]
        row += [f"{100 * fmean(run['unseen'] for run in runs):.0f}"]
        costs = ("optimizer_steps", "not_the_students", "for_hints")
        row += [f"{fmean(run[cost] for run in runs):,.0f}" for cost in costs]
        trials = [f"{curve(protocol, run).mean():.0f}" for run in runs_of(records, start, name, "tuning")]
        trials[runs[0]["trial"]] = f"**{trials[runs[0]['trial']]}**"
        rows.append([*row, ", ".join(trials)])
    header = ["arm", "seeds", "final", "curve", "valid", "unseen", "optimiser steps", "extra steps", "for hints"]
    return [text, markdown([*header, "curves of the trials, on tuning games"], rows)]


def draw(protocol: Protocol, records: list[Record], path: Path) -> None:
    """A column for each start: success and valid actions over the steps, and final success with its interval."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6 * len(protocol.starts), 10), layout="constrained")
    grid = figure.subplots(3, len(protocol.starts), squeeze=False, height_ratios=[3, 2, 3])
    steps = np.linspace(0, protocol.budget, 101)
    colours = [*colormaps["tab20"](range(0, 20, 2)), *colormaps["tab20"](range(1, 20, 2))]
    for (name, start), (success, valid, final) in zip(protocol.starts.items(), grid.T, strict=True):
        for row, arm in enumerate(protocol.arms):
            runs, colour = runs_of(records, name, arm), colours[row % len(colours)]
            draw_mean(success, steps, [curve(protocol, run) for run in runs], color=colour)
            draw_mean(valid, steps, [curve(protocol, run, "valid") for run in runs], color=colour)
            values = finals(protocol, records, name, arm)
            final.errorbar(fmean(values), row, xerr=radius(values), fmt="o", color=colour, capsize=3)
        teacher = fmean(finals(protocol, records, name, "teacher"))
        success.axhline(teacher, color="black", linestyle="--", linewidth=1, label="the teacher")
        final.axvline(teacher, color="black", linestyle="--", linewidth=1)
        final.axvline(100 * fmean(run["success"][0] for run in runs), color="grey", linestyle=":", label="the start")
        success.set(title=start.label, ylabel="held-out success, %")
        valid.set(xlabel="environment steps", ylabel="valid actions, %")
        final.set(xlabel="final success, %, with its 95% interval")
        final.set_yticks(range(len(protocol.arms)), [arm.label for arm in protocol.arms.values()], fontsize="small")
        final.invert_yaxis()
    grid[0, 0].legend(fontsize="small")
    grid[2, 0].legend(fontsize="small")
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=90)
