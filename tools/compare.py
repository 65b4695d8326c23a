"""`python -m tools.compare RUN...` groups runs by the settings that differ, and compares the groups over seeds."""

import argparse
import csv
import hashlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from textwrap import fill, shorten

import numpy as np

from common.run.charts import COLOURS, Points, plain_text
from common.run.files import (
    FREE_SETTINGS,
    Record,
    has_own_reward,
    is_number,
    is_run,
    read_config,
    read_lines,
    read_origin,
)
from common.run.places import relocated
from common.settings import require
from envs import UsageError
from envs.redaction import print_any_text, printable, redact
from tools.summary import draw_mean, markdown, read_at, shown, spent

_HOW = FREE_SETTINGS | {"engine", "reuse", "writer_url", "judge_url", "answer_timeout"}  # how the work is done
_HOW |= {"keep_models", "best_split"}
_AXES = {"update": "updates", "env_steps": "environment steps", "seconds": "seconds"}
_LEFT_OUT = "episodes left out for environment errors"
# These tell curves apart in grey print. Five of them and six colours make thirty pairs.
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)), (0, (9, 2)))
# Publishers reject matplotlib's default Type 3 fonts.
_STYLE = {"pdf.fonttype": 42, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


@dataclass
class _Run:
    folder: Path
    finished: bool
    settings: dict[str, str]  # to group by. `script` is a hash, since an edited script is another method
    shown: dict[str, str]  # the same settings as they are shown, without secrets
    splits: dict[str, list[Record]]  # lines by update; those of `train` are metrics.jsonl
    label: str | None = None  # from --label. Runs with different labels are never in one group

    def key(self, names: list[str]) -> tuple[str | None, ...]:
        return self.label, *(self.settings.get(name) for name in names)

    def points(self, split: str, metric: str, axis: str) -> Points:
        """An evaluation is placed at the cost of all updates up to it. Success is in percent."""
        costs = spent(self.splits["train"], axis)
        scale = 100 if metric == "success" else 1
        return [
            (line["update"] if axis == "update" else costs[line["update"]], scale * line[metric])
            for line in self.splits.get(split, [])
            if is_number(line.get(metric)) and line["update"] in costs
        ]


def _read(folder: Path) -> _Run:
    script = folder / "script.py"
    digest = hashlib.sha256(script.read_bytes() if script.is_file() else b"").hexdigest()[:6]
    file_name = Path(read_origin(folder).get("script", "")).stem
    config = {name: relocated(value, folder) for name, value in read_config(folder).items()}
    splits = {"train": read_lines(folder / "metrics.jsonl")}
    for line in read_lines(folder / "evaluations.jsonl"):
        for split, metrics in line["splits"].items():
            splits.setdefault(split, []).append(metrics | {"update": line["update"]})
    for lines in splits.values():
        for line in lines:
            line.setdefault("reward", line.get("success"))  # a run that logged no reward had no other
    settings = _flat({"script": digest, **config})
    without_secrets = _flat({"script": file_name, **redact(config)})
    return _Run(folder, (folder / "result.json").is_file(), settings, without_secrets, splits)


def _flat(config: Record) -> dict[str, str]:
    """As texts, with each of `env_args` as a setting of its own."""
    config |= {f"env_args.{name}": value for name, value in (config.pop("env_args", None) or {}).items()}
    return {name: v if isinstance(v, str) else json.dumps(v, sort_keys=True) for name, v in config.items()}


def _read_all(paths: list[Path], labelled: list[list[str]]) -> list[_Run]:
    """Each of `labelled` is a label and its run folders."""
    labels: dict[Path, str] = {}
    for label, *folders in labelled:
        require(folders and not is_run(Path(label)), "--label takes a name and then its runs: --label GRPO runs/grpo-*")
        for folder in map(Path, folders):
            first = labels.setdefault(folder.expanduser().resolve(), label)
            require(first == label, f"{folder} has the labels '{first}' and '{label}'. Give it one.")
            paths = [*paths, folder]
    paths = list({path.expanduser().resolve(): path.expanduser() for path in paths}.values())
    for path in paths:
        require(path.exists(), f"{path} does not exist. Give run folders.")
    runs = [_read(path) for path in paths if is_run(path)]
    require(runs, "There is no run to compare. Give folders that hold a config.yaml, such as runs/*.")
    others = [str(path) for path in paths if not is_run(path)]  # `runs/*` also names logs
    if others:
        _say(f"Left out, as not a run folder: {shorten(', '.join(others), 300, placeholder=' ...')}")
    env_args = sorted({name for run in runs for name in run.settings if name.startswith("env_args.")})
    # Copies of one file share a name. The first release stored none.
    scripts = {run.settings["script"]: run.shown["script"] for run in runs if run.shown["script"]}
    for run in runs:
        run.label = labels.get(run.folder.resolve())
        for name in env_args:
            run.settings.setdefault(name, "default")
            run.shown.setdefault(name, "default")
        digest = run.settings["script"]
        name = scripts.get(digest, "script")
        run.shown["script"] = name if list(scripts.values()).count(name) == 1 else f"{name} #{digest}"
    return runs


def _choose_split(runs: list[_Run], metric: str, split: str | None) -> str:
    """By default the first held-out split that has the metric, or else `train`."""
    known: dict[str, dict[str, None]] = {}
    for run in runs:
        for name, lines in run.splits.items():
            known.setdefault(name, {}).update((key, None) for line in lines for key in line if is_number(line[key]))
    require(split in (None, *known), f"No run has a split '{split}'. Give --split one of {', '.join(known)}.")
    candidates = [split] if split else sorted(known, key=lambda name: name == "train")
    having = [name for name in candidates if metric in known[name]]
    names = ", ".join(sorted({key for name in candidates for key in known[name]} - {"update"}))
    require(having, f"No run has logged '{metric}'. " + (f"Give --metric one of {names}." if names else "Try later."))
    return having[0]


def _group(runs: list[_Run], ignore: list[str], keep: list[str]) -> tuple[list[str], list[list[_Run]]]:
    """The settings that differ, and the runs that agree in them. One that only some scripts have can agree too."""
    names = list(dict.fromkeys(name for run in runs for name in run.settings if name in keep or name not in _HOW))
    longest: dict[tuple[str | None, ...], _Run] = {}
    for run in sorted(runs, key=lambda run: -len(run.splits["train"])):
        first = longest.setdefault(run.key(names), run)
        if first is not run:
            _say(f"Left out {run.folder}: it repeats {first.folder}, seed included, and is no further evidence.")
    runs = [run for run in runs if longest[run.key(names)] is run]
    aside = {*ignore, "seed"} - {*keep}
    names = [name for name in names if name not in aside and name.partition(".")[0] not in aside]
    differing = [name for name in names if len({run.settings.get(name) for run in runs} - {None}) > 1]
    groups: dict[tuple[str | None, ...], list[_Run]] = {}
    for run in runs:
        groups.setdefault(run.key(differing), []).append(run)
    return differing, list(groups.values())


def _naming(differing: list[str], groups: list[list[_Run]]) -> list[str]:
    """Two methods can differ in a dozen settings. Then groups are named by those that it takes to tell them apart."""
    told_apart = [len({runs[0].key(differing[:count]) for runs in groups}) for count in range(len(differing) + 1)]
    needed = [name for i, name in enumerate(differing) if told_apart[i + 1] > told_apart[i]]
    return needed if len(differing) > 3 else differing


def _title(runs: list[_Run], names: list[str], groups: list[list[_Run]]) -> str:
    """A group's name: its settings, or its label with those that it takes to tell it from others of that label."""
    first = runs[0]
    if first.label is not None:
        namesakes = [other for other, *_ in groups if other.label == first.label]
        names = [name for name in names if len({other.settings.get(name) for other in namesakes}) > 1]
    parts = [first.label, *(f"{name}={first.shown[name]}" for name in names if name in first.shown)]
    return ", ".join(filter(None, parts))


def _errors(runs: list[_Run], split: str) -> int:
    return sum(line.get("env_faults") or 0 for run in runs for line in run.splits[split])


def _table(names: list[str], groups: list[list[_Run]], split: str, metric: str, axis: str) -> str:
    curves = [[run.points(split, metric, axis) for run in runs] for runs in groups]
    # Runs that only evaluate end at 0, and would leave nothing to compare the others at.
    shared = min((points[-1][0] for group in curves for points in group if points[-1][0]), default=0)
    form = ".1f" if metric == "success" else ".4g"
    header = [*names, "runs", "first", f"at {shared:,.0f} {_AXES[axis]}", "last", *_AXES.values()]
    if any(_errors(runs, split) for runs in groups):
        header.append(_LEFT_OUT)
    rows = []
    for runs, group in zip(groups, curves, strict=True):
        first = shown([points[0][1] for points in group], form)
        last = shown([points[-1][1] for points in group], form)
        covered = all(points[0][0] <= shared <= points[-1][0] for points in group)
        between = shown([float(read_at(points, [shared])[0]) for points in group], form) if covered else None
        costs = [f"{fmean(run.points(split, metric, cost)[-1][0] for run in runs):,.0f}" for cost in _AXES]
        row = [*map(runs[0].shown.get, names), len(runs), first, between, last, *costs, _errors(runs, split)]
        rows.append(row[: len(header)])
    if any(runs[0].label for runs in groups):
        header.insert(0, "label")
        rows = [[runs[0].label, *row] for runs, row in zip(groups, rows, strict=True)]
    return markdown(header, rows)


def _draw(curves: list[tuple[str, list[Points]]], measure: str, axis: str, path: Path) -> None:
    """Each group, with its label, over the stretch that all its runs cover. It is as wide as a paper's text."""
    from matplotlib.figure import Figure

    labels = [fill(printable(label), 85) for label, _ in curves]
    columns = min(max(85 // (max(map(len, labels)) + 8), 1), len(labels))  # of the legend, in 85 letters
    legend_lines = sum(label.count("\n") + 1 for label in labels) / columns
    figure = Figure(figsize=(5.5, 3.1 + 0.17 * legend_lines), layout="constrained")
    axes = figure.subplots()
    for i, (label, group) in enumerate(curves):
        start = max(points[0][0] for points in group)
        end = min(points[-1][0] for points in group)
        places = sorted({place for points in group for place, _ in points if start <= place <= end})
        places = np.linspace(start, end, 1001).tolist() if len(places) > 1001 else places
        if len(places) == 1:  # such as a model that was only evaluated: a level to compare with
            group = [[(0, float(read_at(points, places)[0]))] for points in group]
            places.append(max(points[-1][0] for _, other in curves for points in other) or 1)
        values = [read_at(points, places) for points in group]
        style = {"color": COLOURS[i % len(COLOURS)], "linestyle": _DASHES[i % len(_DASHES)]}
        draw_mean(axes, places, values, label=label, **style)
    axes.set(xlabel=_AXES[axis], ylabel=printable(measure), xmargin=0)
    axes.locator_params("x", integer=True, nbins=6, steps=[1, 2, 5, 10])
    axes.xaxis.set_major_formatter("{x:,.10g}")
    if measure.endswith(", %"):
        axes.set_ylim(-2, 102)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(axes.lines, labels, loc="outside lower center", ncols=columns, frameon=False, handlelength=2.6)
    figure.savefig(path, dpi=200)


def _write_csv(groups: list[list[_Run]], titles: list[str], settings: list[str], split: str, path: Path) -> None:
    """A row for each run and evaluation, with every number that was logged, and the training costs up to it."""
    rows = []
    for runs, title in zip(groups, titles, strict=True):
        for run in runs:
            about = {"group": title, "run": str(run.folder)} | {f"config.{n}": run.shown.get(n) for n in settings}
            costs = {cost: spent(run.splits["train"], cost) for cost in ("env_steps", "seconds")}
            for line in run.splits[split]:
                place = {"split": split, "update": line["update"]}
                place |= {cost: round(totals.get(line["update"], math.nan), 3) for cost, totals in costs.items()}
                numbers = {name: value for name, value in line.items() if is_number(value) and name not in place}
                rows.append(about | place | numbers)
    header = list(dict.fromkeys(name for row in rows for name in row))
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:  # Excel needs the mark
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, header))
        writer.writerows([_cell(row.get(name)) for name in header] for row in rows)


def _cell(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-[\d.]+(e-?\d+)?", text)
    return f"'{text}" if is_formula else text


def _save(path: Path, flag: str, write: Callable[[Path], None]) -> None:
    try:
        path.expanduser().parent.mkdir(parents=True, exist_ok=True)
        write(path.expanduser())
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Give another {flag}.") from None


def _compare(given: argparse.Namespace) -> None:
    require(given.out.suffix.lower() in (".png", ".pdf", ".svg"), "--out must end in .png, .pdf or .svg.")
    require(not given.csv or given.csv.suffix.lower() == ".csv", "--csv must end in .csv.")
    runs = _read_all(given.runs, given.label)
    is_real_valued = any(has_own_reward(lines) for run in runs for lines in run.splits.values())
    metric = given.metric or ("reward" if is_real_valued else "success")
    known = {"env_args", *(name for run in runs for name in run.settings)}
    for name in given.ignore + given.keep:
        require(name in known, f"No run has a setting '{name}'. They have {', '.join(sorted(known))}.")
    split = _choose_split(runs, metric, given.split)
    for run in list(runs):
        if len(run.points(split, metric, given.by)) < (1 if run.finished else 2):  # its start says nothing of its end
            _say(f"Left out {run.folder}: it has no {metric} on {split}{'' if run.finished else ' beyond its start'}.")
            runs.remove(run)
    require(runs, "No run is left. Give another --metric or --split, or try later.")
    differing, groups = _group(runs, given.ignore, given.keep)
    for run in (run for runs in groups for run in runs if not run.finished):
        _say(f"{run.folder} is unfinished, and counts as far as it has come.")
    measure = f"{split} success, %" if metric == "success" else f"{split} {metric}"
    _say(f"{measure}: the mean over runs (95% interval). Costs are means, up to the last value.\n")
    names = _naming(differing, groups)
    _say(_table(names, groups, split, metric, given.by))
    rest = [[name, *(runs[0].shown.get(name) for runs in groups)] for name in differing if name not in names]
    titles = [_title(runs, names, groups) for runs in groups]
    if rest:
        _say("\n" + markdown(["also different", *titles], rest))
    curves = []
    for runs, title in zip(groups, titles, strict=True):
        legend = [title] if title else []
        if not runs[0].label:
            legend.append("1 run" if len(runs) == 1 else f"{len(runs)} runs")
        if _errors(runs, split):
            legend.append(f"{_LEFT_OUT}: {_errors(runs, split)}")
        curves.append((", ".join(legend), [run.points(split, metric, given.by) for run in runs]))
    with plain_text(_STYLE):
        _save(given.out, "--out", partial(_draw, curves, measure, given.by))
    _say(f"\nThe plot is in {given.out}. A line is a group's mean, and its band the 95% interval.")
    if given.csv:
        ignored = [name for name in sorted(known - {"env_args"}) if {name, name.partition(".")[0]} & {*given.ignore}]
        settings = [*differing, *ignored, "seed"]
        _save(given.csv, "--csv", partial(_write_csv, groups, titles, settings, split))
        _say(f"Each run's values are in {given.csv}.")


def _say(text: str) -> None:
    print(printable(text))


def _main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.compare", description=__doc__)
    parser.add_argument("runs", type=Path, nargs="*", metavar="RUN", help="run folders, finished or not")
    text = "a name for the table and the legend, and then its run folders; repeatable"
    parser.add_argument("--label", nargs="+", action="append", default=[], metavar=("NAME", "RUN"), help=text)
    parser.add_argument("--by", choices=_AXES, default="update", help="what runs are compared at (default: update)")
    parser.add_argument("--metric", help="a name in the logs (default: success, or reward where that differs)")
    parser.add_argument("--split", help="a held-out split, or train for metrics.jsonl (default: the first held out)")
    repeatable: Record = {"action": "append", "default": [], "metavar": "SETTING"}
    parser.add_argument("--ignore", **repeatable, help="treat it like the seed; repeatable")
    parser.add_argument("--keep", **repeatable, help="group by it, though it says how work is done; repeatable")
    text = "the plot, as .png, .pdf or .svg (default: %(default)s)"
    parser.add_argument("--out", type=Path, default="runs/compare.png", help=text)
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write a row for each run and evaluation")
    try:
        _compare(parser.parse_args(arguments))
    except UsageError as error:
        parser.exit(2, printable(f"error: {error}\n"))


if __name__ == "__main__":
    print_any_text()
    _main()
