"""From an experiment's records to its choice of trials, its table and its figure. Success is on the test split."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import correlation, fmean, median
from typing import Any

import numpy as np

from common import model_names
from common.run import resolve
from common.run.files import Record
from common.settings import require
from lab.experiment import Condition, Experiment, GapTest
from tools.summary import draw_mean, interval, markdown, radius, read_at, shown

Runs = dict[str, list[Record]]  # of one setting: by arm, in the order of their repeats

_COSTS = {
    "rollouts": "rollouts",
    "env_steps": "environment steps",
    "search_steps": "of those, in OVCSD's search",
    "hint_steps": "further steps for hints",
    "optimizer_steps": "optimiser steps",
    "seconds": "seconds",
}
_CLAIMS_NOTE = """\
Differences are in points, paired by repeat. Seconds are of training on one core, without start-up and evaluation.
A claim *holds* if its mean meets the target and its interval lies above 0. It *does not hold* if its interval lies
below the target. Otherwise it is *unclear*."""
_BUDGET_NOTE = """\
Success is read at {budget:,} environment steps, a teacher's and replayed ones included, on the line between the two
nearest evaluations. The *average* is over that line from step 0. Rollouts and seconds are of the whole run, and
rollouts are the student's. *Steps saved* is the % of the budget that is left when an arm reaches the other's success
at the budget and stays there; it is 0 if it never does, and 100 if the other arm learned nothing."""
_AT_MOST_NOTE = """\
A claim of *at most* holds if its whole interval is at or below the target, and does not if it all lies above."""


# Measures and their statistics


def runs_in(experiment: Experiment, records: list[Record], setting: str, tuning: bool = False) -> Runs:
    runs = defaultdict(list)
    for run in sorted(records, key=lambda run: run["n"]):
        if run.get("setting", "") == setting and run.get("tuning", False) == tuning:
            if experiment.budget and experiment.is_compared(run["arm"]):
                run = _at_budget(run, experiment.budget)
            runs[run["arm"]].append(run)
    return dict(runs)


def _at_budget(run: Record, budget: int) -> Record:
    """`curve` becomes its test success over the steps, and `final` that curve's end. An untrained model's is level."""
    steps = run["evaluations"][-1][0]
    require(steps == 0 or steps >= budget, f"{run['arm']}-{run['n']} took {steps} steps of {budget}. Raise --updates.")
    curve = read_at(run["evaluations"], np.linspace(0, budget, 1001))
    return run | {"curve": 100 * curve, "final": float(curve[-1]), "average": float(curve.mean())}


def points(runs: list[Record], measure: str) -> list[float]:
    """Each run's measure, times 100."""
    found = []
    for run in runs:
        values = run if measure in ("before", "final", "average") else run["figures"]
        require(measure in values, f"The result.json of the arm {run['arm']} has no metric {measure}.")
        found.append(100 * values[measure])
    return found


def _trial_scores(experiment: Experiment, tuned: Runs, arm: str) -> list[float]:
    """For each trial, success on the tuning tasks: with a budget its average, and otherwise the final one."""
    scores = []
    for trial in range(len(experiment.arms[arm].trials)):
        runs = [run for run in tuned[arm] if run["trial"] == trial]
        scores.append(fmean(points(runs, "average" if experiment.budget else "final")))
    return scores


def best_trials(experiment: Experiment, records: list[Record]) -> dict[tuple[str, str], int]:
    """By setting and arm. The first of equals wins."""
    best = {}
    for setting in experiment.settings:
        tuned = runs_in(experiment, records, setting, tuning=True)
        families = {name: arm.family or name for name, arm in experiment.arms_in(setting).items() if arm.trials}
        for name, family in families.items():
            scores = [_trial_scores(experiment, tuned, other) for other in families if families[other] == family]
            best[setting, name] = int(np.mean(scores, 0).argmax())
    return best


def differences(runs: Runs, arm: str, above: str, measure: str = "final", against: str | None = None) -> list[float]:
    """In points, for each repeat that both arms have. `against` is the measure of `above`, if that is another."""
    count = min(len(runs[arm]), len(runs[above]))
    first, second = runs[arm][:count], runs[above][:count]
    if measure == "steps_saved":
        # The share of the first curve, from its end backwards, that never falls below where the second one ends.
        is_above = [ours["curve"][::-1] >= other["curve"][-1] for ours, other in zip(first, second, strict=True)]
        return (100 * np.cumprod(is_above, 1).mean(1)).tolist()
    return np.subtract(points(first, measure), points(second, against or measure)).tolist()


def verdict(found: list[float], by: float | None, at_most: float | None = None) -> str:
    centre, low, high = interval(found)
    if at_most is not None:
        holds, fails = high <= at_most, low > at_most
    elif by is not None:
        holds, fails = centre >= by and low > 0, high < by
    else:
        return "as measured"
    if holds:
        return "**holds**"
    return "**does not hold**" if fails else "**unclear**"


def _gap_points(test: GapTest, runs: Runs) -> tuple[np.ndarray, np.ndarray]:
    """The teacher's lead over each checkpoint, and what distilling from it gained: (checkpoints, repeats) each."""
    count = min(len(runs[arm]) for pair in test.pairs for arm in [test.teacher, *pair])
    teacher = points(runs[test.teacher][:count], "final")
    before = [points(runs[arm][:count], "before") for arm, _ in test.pairs]
    with_teacher = [points(runs[arm][:count], "final") for arm, _ in test.pairs]
    alone = [points(runs[arm][:count], "final") for _, arm in test.pairs]
    return np.subtract(teacher, before), np.subtract(with_teacher, alone)


def rank_correlation(first: list[float], second: list[float]) -> float:
    """Spearman's. Ties share the mean of their ranks, and a constant has no correlation."""
    if len(set(first)) == 1 or len(set(second)) == 1:
        return 0.0

    def ranks(values: list[float]) -> list[float]:
        return [sum(other < value for other in values) + values.count(value) / 2 for value in values]

    return correlation(ranks(first), ranks(second))


def _correlations(runs: Runs, arms: list[str], score: str) -> list[float]:
    """Of the score with final success, for each repeat that all these arms have."""
    repeats = [list(repeat) for repeat in zip(*(runs[arm] for arm in arms), strict=False)]
    return [rank_correlation(points(repeat, score), points(repeat, "final")) for repeat in repeats]


# The table


def table(experiment: Experiment, records: list[Record], summary: str = "") -> str:
    """A `summary` comes first, in place of the overview of the settings."""
    by_setting = {setting: runs_in(experiment, records, setting) for setting in experiment.settings}
    parts = [f"# {experiment.title}", summary, _provenance(records)]
    for name, conditions in experiment.premises.items():
        parts += [f"## {name}", _premise_table(experiment, conditions, by_setting)]
    if not summary and len(by_setting) > 1 and any(arm.label for arm in experiment.arms.values()):
        parts.append(_overview(experiment, by_setting))
    for setting, runs in by_setting.items():
        tuned = runs_in(experiment, records, setting, tuning=True)
        tables = [_arms_table(experiment, runs, tuned), *_further_tables(experiment, runs)]
        if setting and any(tables):
            parts.append(f"## {experiment.settings[setting].label}")
        parts += tables
    if experiment.claims or experiment.gap_test:
        parts.append(_CLAIMS_NOTE)
    if experiment.budget:
        parts.append(_BUDGET_NOTE.format(budget=experiment.budget))
    if any(claim.at_most is not None for claim in experiment.claims):
        parts.append(_AT_MOST_NOTE)
    return "\n\n".join(part for part in parts if part) + "\n"


def _provenance(records: list[Record]) -> str:
    used = sorted({pair for record in records for pair in record["models"].items()})
    lines = ["Started from " + " and ".join(f"`{name}` {digest}" for name, digest in used) + "."] if used else []
    for name, digest in used:
        present = model_names.fingerprint(resolve(name))
        if digest != present:
            lines.append(f"**Made with an older `{name}`:** the one that is shipped now is {present}.")
    return "\n".join(lines)


def _measured(runs: Runs, figure: str) -> list[float]:
    """ARM.KEY in each repeat, times 100. It is empty where that was not measured."""
    arm, _, key = figure.rpartition(".")
    return points([run for run in runs.get(arm, []) if key in run["figures"]], key)


def check(condition: Condition, runs: Runs) -> tuple[str | None, bool]:
    """The condition's cell, and whether its mean is within the bounds. What was not measured does not hold."""
    values = _measured(runs, condition.figure)
    if condition.minus:
        values = [value - other for value, other in zip(values, _measured(runs, condition.minus), strict=False)]
    if not values:
        return None, False
    low = -math.inf if condition.at_least is None else condition.at_least
    high = math.inf if condition.at_most is None else condition.at_most
    holds = low <= fmean(values) <= high
    return f"{shown(values, '.1f')}: {'yes' if holds else '**no**'}", holds


def _premise_table(experiment: Experiment, conditions: list[Condition], by_setting: dict[str, Runs]) -> str:
    """A row for each condition, and a column for each setting in which any was measured."""
    bounds = [{"at least": condition.at_least, "at most": condition.at_most} for condition in conditions]
    targets = [", ".join(f"{word} {x:g}" for word, x in pair.items() if x is not None) for pair in bounds]
    columns: list[list[str | None]] = [["condition, in % or points", *(c.text for c in conditions), "**the premise**"]]
    columns.append(["target", *targets, None])
    for setting, runs in by_setting.items():
        cells, holding = zip(*(check(condition, runs) for condition in conditions), strict=True)
        if any(cells):
            columns.append([experiment.settings[setting].label, *cells, "**holds**" if all(holding) else "**fails**"])
    header, *rows = zip(*columns, strict=True)
    return markdown(header, rows)


def _overview(experiment: Experiment, by_setting: dict[str, Runs]) -> str:
    """A column for each setting. The last has the mean over all of them, for the arms that ran in all."""
    overall = "average" if experiment.budget else "final"
    lines = [(arm.label, name, "final", overall) for name, arm in experiment.arms.items() if arm.label]
    lines.insert(0, ("*before training*", lines[0][1], "before", "before"))
    rows = []
    for label, name, measure, overall_measure in lines:
        cells = [shown(points(runs[name], measure), ".1f") if name in runs else None for runs in by_setting.values()]
        if all(cells):
            means = np.mean([points(runs[name], overall_measure) for runs in by_setting.values()], 0)
            rows.append([label, *cells, shown(means.tolist(), ".1f")])
        else:
            rows.append([label, *cells, None])
    labels = [setting.label for setting in experiment.settings.values()]
    return markdown(["test success, % (95% interval)", *labels, f"{overall}, over all settings"], rows)


def _arms_table(experiment: Experiment, runs: Runs, tuned: Runs) -> str:
    labels = {name: arm.label for name, arm in experiment.arms.items() if arm.label and name in runs}
    every_run = [run for name in labels for run in runs[name]]
    rows = []
    for name, label in labels.items():
        row: dict[str, object] = {"arm": label, "runs": len(runs[name])}
        row["test success, % (95% interval)"] = shown(points(runs[name], "final"), ".1f")
        if experiment.budget:
            row["average"] = shown(points(runs[name], "average"), ".1f")
        for key, heading in experiment.columns.items():
            known = [run for run in runs[name] if key in run["figures"]]
            row[heading] = f"{fmean(points(known, key)):.1f}" if known else None
        for key, heading in _COSTS.items():
            if all(key in run for run in every_run) and any(run[key] for run in every_run):
                row[heading] = f"{fmean(run[key] for run in runs[name]):,.0f}"
        if all("events" in run for run in every_run):
            row["events"] = _events(runs[name])
        if tuned:
            scores = [f"{score:.0f}" for score in _trial_scores(experiment, tuned, name)]
            if scores:
                kept = runs[name][0]["trial"]
                scores[kept] = f"**{scores[kept]}**"
            row["trials in tuning"] = ", ".join(scores)
        rows.append(row)
    return markdown(list(rows[0]), [list(row.values()) for row in rows]) if rows else ""


def _events(runs: list[Record]) -> str:
    texts = []
    for event in sorted({event for run in runs for event in run["events"]}):
        updates = [run["events"][event] for run in runs if event in run["events"]]
        texts.append(f"{event} in {len(updates)}, at update {median(updates):g} (median)")
    return "; ".join(texts)


def _further_tables(experiment: Experiment, runs: Runs) -> list[str]:
    """Claims, correlations, the gap test and single metrics, each where its arms ran."""
    claims, correlations, gaps, metrics = [], [], [], []
    for claim in experiment.claims:
        if claim.arm in runs and claim.above in runs:
            found = differences(runs, claim.arm, claim.above, claim.measure, claim.against)
            target = None if claim.by is None else f"{claim.by:g}"
            if claim.at_most is not None:
                target = f"at most {claim.at_most:g}"
            outcome = verdict(found, claim.by, claim.at_most)
            claims.append([claim.text, len(found), shown(found, "+.1f"), target, outcome])
    if experiment.gap_test:
        leads, gains = _gap_points(experiment.gap_test, runs)
        slopes = [float(np.polyfit(x, y, 1)[0]) if np.ptp(x) else 0.0 for x, y in zip(leads.T, gains.T, strict=True)]
        text = f"{experiment.gap_test.text} (the slope of gain against lead)"
        claims.append([text, len(slopes), shown(slopes, "+.2f"), "0", verdict(slopes, by=0)])
        for number, (lead, gain) in enumerate(zip(leads.tolist(), gains.tolist(), strict=True), 1):
            gaps.append([number, shown(lead, "+.1f"), shown(gain, "+.1f")])
    scores = experiment.correlation.scores if experiment.correlation else []
    if experiment.correlation:
        for name, arms in experiment.correlation.over.items():
            by_score = [_correlations(runs, arms, score) for score in scores]
            correlations.append([name, len(by_score[0]), *(shown(found, "+.2f") for found in by_score)])
    for figure, text in experiment.figures.items():
        arm, _, key = figure.rpartition(".")
        if arm in runs:
            metrics.append([text, len(runs[arm]), shown(points(runs[arm], key), ".1f")])
    tables = [
        (["claim", "pairs", "difference (95% interval)", "target", "verdict"], claims),
        (["rank correlation with test success", "runs", *(experiment.columns[s] for s in scores)], correlations),
        (["checkpoint", "the teacher's lead", "gain from the teacher"], gaps),
        (["metric", "runs", "% or points (95% interval)"], metrics),
    ]
    return [markdown(header, rows) for header, rows in tables if rows]


# The figure


def draw(experiment: Experiment, records: list[Record], path: Path) -> None:
    """A row for each setting: curves, each run's final success, any gap test, and the scores of any correlation."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    arms = {name: arm for name, arm in experiment.arms.items() if arm.label}
    palette = [*colormaps["tab20"](range(0, 20, 2)), *colormaps["tab20"](range(1, 20, 2))]  # strong ones first
    colours = {name: palette[number % 20] for number, name in enumerate(arms)}
    scores = experiment.correlation.scores if experiment.correlation else []
    panels = ["curves"] if any(arm.plot for arm in arms.values()) else []
    panels += ["finals", "gap"] if experiment.gap_test else ["finals"]
    panels += scores
    size = (1 + 4.5 * len(panels), max(4, 0.22 * len(arms)) * len(experiment.settings))
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(experiment.settings), len(panels), squeeze=False)
    for setting, row in zip(experiment.settings, grid, strict=True):
        axes = dict(zip(panels, row, strict=True))
        runs = runs_in(experiment, records, setting)
        names = [name for name in arms if name in runs]
        held_out = all(len(runs[name][0].get("evaluated_at", [])) > 2 for name in names if arms[name].plot)
        for height, name in enumerate(names):
            finals = points(runs[name], "final")
            axes["finals"].plot(finals, [height] * len(finals), ".", color=colours[name], alpha=0.4)
            axes["finals"].errorbar(fmean(finals), height, xerr=radius(finals), fmt="o", color=colours[name], capsize=3)
            if arms[name].plot:
                style = {"color": colours[name], "label": arms[name].label}
                draw_curve(axes["curves"], experiment, runs[name], held_out, experiment.along_stream, **style)
        axes["finals"].set(xlabel="final test success, %: each run, and the 95% interval", xlim=(0, 100))
        axes["finals"].set_yticks(range(len(names)), [arms[name].label for name in names], fontsize="small")
        axes["finals"].invert_yaxis()
        if experiment.gap_test:
            _draw_gap_test(axes["gap"], *_gap_points(experiment.gap_test, runs))
        for score in scores:
            _draw_score(axes[score], experiment, runs, score, colours)
        row[0].set_title(experiment.settings[setting].label)
    for panel in figure.axes:
        panel.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def draw_curve(
    axes: Any, experiment: Experiment, runs: list[Record], held_out: bool, along_stream: bool, **style: Any
) -> None:
    """The mean over an arm's runs. `held_out` says that all arms were evaluated between their ends."""
    if along_stream:
        axes.set(xlabel="task of the stream", ylabel="test success, %")
        if "stream" in runs[0]:
            curve = np.mean([run["stream"] for run in runs], 0)
            parts = np.array_split(np.arange(len(curve)), min(8, len(curve)))
            axes.plot([part.mean() + 1 for part in parts], [curve[part].mean() for part in parts], ".-", **style)
        else:  # without a memory, the order of tasks does not matter
            axes.axhline(fmean(points(runs, "final")), linestyle="--", **style)
    elif experiment.budget:
        axes.set(xlabel="environment steps", ylabel="test success, %")
        steps = np.linspace(0, experiment.budget, len(runs[0]["curve"]))
        draw_mean(axes, steps, [run["curve"] for run in runs], **style)
    elif held_out:
        axes.set(xlabel="update", ylabel="test success, %")
        updates = min((run["evaluated_at"] for run in runs), key=max)
        curves = [zip(run["evaluated_at"], (rate for _, rate in run["evaluations"]), strict=True) for run in runs]
        draw_mean(axes, updates, [100 * read_at(curve, updates) for curve in curves], **style)
    else:
        axes.set(xlabel="update", ylabel="training success, %")
        count = min(len(run["curve"]) for run in runs)
        draw_mean(axes, range(1, count + 1), [run["curve"][:count] for run in runs], **style)
    axes.set_ylim(0, 100)
    axes.legend(fontsize="small")


def _draw_gap_test(axes: Any, leads: np.ndarray, gains: np.ndarray) -> None:
    axes.axhline(0, color="black", linewidth=0.8)
    axes.plot(leads.ravel(), gains.ravel(), ".", color="C0", alpha=0.4)
    axes.errorbar(leads.mean(1), gains.mean(1), [radius(row) for row in gains.tolist()], fmt="o-", capsize=3)
    axes.set(xlabel="the teacher's lead, points", ylabel="gain from the teacher, points", title="The gap test")
    axes.invert_xaxis()  # training goes from left to right


def _draw_score(axes: Any, experiment: Experiment, runs: Runs, score: str, colours: dict[str, Any]) -> None:
    """Final success against a score. An arm has the colour of its row in the panel of final success."""
    assert experiment.correlation
    *_, arms = experiment.correlation.over.values()
    for name in arms:
        x, y = points(runs[name], score), points(runs[name], "final")
        axes.plot(x, y, ".", color=colours.get(name, "black"), alpha=0.3)
        axes.plot(fmean(x), fmean(y), "o", color=colours.get(name, "black"))
    title = f"Rank correlation {fmean(_correlations(runs, arms, score)):+.2f}"
    axes.set(xlabel=experiment.columns[score], ylabel="final test success, %", ylim=(-5, 105), title=title)
