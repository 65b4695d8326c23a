"""`python -m tools.compare RUN...` groups runs by the settings that differ, and compares the groups over seeds."""

import argparse
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from textwrap import fill

import numpy as np

from common.folder import FREE_SETTINGS
from common.settings import require
from envs import UsageError
from tools._logs import Record, is_number, read_config, read_lines
from tools._text import visible
from tools.summary import draw_mean, markdown, read_at, shown, spent

_HOW = FREE_SETTINGS | {"engine", "reuse", "writer_url", "judge_url", "answer_timeout"}  # how the work is done
_AXES = {"update": "updates", "env_steps": "environment steps", "seconds": "seconds"}
_Points = list[tuple[float, float]]


@dataclass
class _Run:
    folder: Path
    settings: dict[str, str]  # as they are shown
    splits: dict[str, list[Record]]  # lines by update; those of `train` are metrics.jsonl

    def points(self, split: str, metric: str, axis: str) -> _Points:
        """An evaluation stands at the cost of all updates up to it. Success is in percent."""
        costs, scale = spent(self.splits["train"], axis), 100 if metric.endswith("success") else 1
        return [
            (line["update"] if axis == "update" else costs[line["update"]], scale * line[metric])
            for line in self.splits.get(split, [])
            if is_number(line.get(metric)) and line["update"] in costs
        ]


def _read(folder: Path) -> _Run:
    config = read_config(folder)
    require("student" in config, f"{folder / 'config.yaml'} is not a run's settings. Leave that folder out.")
    config |= {f"env_args.{name}": value for name, value in (config.pop("env_args", None) or {}).items()}
    settings = {name: v if isinstance(v, str) else json.dumps(v, sort_keys=True) for name, v in config.items()}
    splits = {"train": read_lines(folder / "metrics.jsonl")}
    for line in read_lines(folder / "evaluations.jsonl"):
        for split, figures in line["splits"].items():
            splits.setdefault(split, []).append(figures | {"update": line["update"]})
    return _Run(folder, {"script": _script(folder), **settings}, splits)


def _script(folder: Path) -> str:
    """The name that the script's docstring begins with, and a hash: an edited script is another method."""
    source = (folder / "script.py").read_text(encoding="utf-8-sig") if (folder / "script.py").is_file() else ""
    name = re.match(r'"""([\w -]{1,40})', source)
    return f"{name[1].strip() if name else 'script'} #{hashlib.sha256(source.encode()).hexdigest()[:6]}"


def _read_all(paths: list[Path]) -> list[_Run]:
    runs = []
    for path in {path.expanduser().resolve(): path.expanduser() for path in paths}.values():
        require(path.exists(), f"{path} does not exist. Give run folders.")
        if (path / "config.yaml").is_file():
            runs.append(_read(path))
        else:
            _say(f"Left out {path}: it is not a run folder.")  # `runs/*` also names logs and plots
    require(runs, "There is no run to compare. Give folders that hold a config.yaml, such as runs/*.")
    for name in sorted({name for run in runs for name in run.settings if name.startswith("env_args.")}):
        for run in runs:
            run.settings.setdefault(name, "default")
    if len(scripts := {run.settings["script"] for run in runs}) == len({s.split(" #")[0] for s in scripts}):
        for run in runs:
            run.settings["script"] = run.settings["script"].split(" #")[0]  # the names alone tell them apart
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


def _group(runs: list[_Run], ignore: Iterable[str], keep: Iterable[str]) -> tuple[list[str], list[list[_Run]]]:
    """The settings that differ, and the runs that agree in them. One that only some scripts have can agree too."""
    names = [
        name
        for name in dict.fromkeys(name for run in runs for name in run.settings)
        if name in keep or name not in _HOW
    ]
    distinct: dict[tuple[str | None, ...], _Run] = {}
    for run in sorted(runs, key=lambda run: -len(run.splits["train"])):
        if (first := distinct.setdefault(tuple(map(run.settings.get, names)), run)) is not run:
            _say(f"Left out {run.folder}: it repeats {first.folder}, seed included, and is no further evidence.")
    runs = [run for run in runs if run in distinct.values()]
    aside = {*ignore, "seed"} - {*keep}
    differing = [
        name
        for name in names
        if not aside & {name, name.partition(".")[0]} and len({run.settings.get(name) for run in runs} - {None}) > 1
    ]
    groups: dict[tuple[str | None, ...], list[_Run]] = {}
    for run in runs:
        groups.setdefault(tuple(map(run.settings.get, differing)), []).append(run)
    return differing, list(groups.values())


def _table(differing: list[str], groups: list[list[_Run]], split: str, metric: str, axis: str) -> str:
    curves = [[run.points(split, metric, axis) for run in runs] for runs in groups]
    # Runs that only evaluate end at 0, and would leave nothing to compare the others at.
    shared = min((points[-1][0] for group in curves for points in group if points[-1][0]), default=0)
    form, rows = ".1f" if metric.endswith("success") else ".4g", []
    for runs, group in zip(groups, curves, strict=True):
        covered = all(points[0][0] <= shared <= points[-1][0] for points in group)
        first, last = (shown([points[i][1] for points in group], form) for i in (0, -1))
        between = shown([float(read_at(points, [shared])[0]) for points in group], form) if covered else None
        costs = [f"{fmean(run.points(split, metric, cost)[-1][0] for run in runs):,.0f}" for cost in _AXES]
        settings = [text.replace("\n", " ") if (text := runs[0].settings.get(name)) else None for name in differing]
        rows.append([*settings, len(runs), first, between, last, *costs])
    return markdown([*differing, "runs", "first", f"at {shared:,.0f} {_AXES[axis]}", "last", *_AXES.values()], rows)


def _draw(curves: dict[str, list[_Points]], measure: str, axis: str, path: Path) -> None:
    """Each group over the stretch that all its runs cover."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5 + 0.2 * sum(label.count("\n") + 1 for label in curves)), layout="constrained")
    axes = figure.subplots()
    for i, (label, group) in enumerate(curves.items()):
        start, end = max(points[0][0] for points in group), min(points[-1][0] for points in group)
        places = sorted({place for points in group for place, _ in points if start <= place <= end})
        places = np.linspace(start, end, 1001).tolist() if len(places) > 1001 else places
        values = [read_at(points, places) for points in group]
        style = {"color": f"C{i}", "linestyle": ["-", "-.", ":"][i // 10 % 3], "label": label.replace("$", r"\$")}
        if len(places) == 1:  # such as a model that was only evaluated: a level to compare with
            places = [places[0], max(points[-1][0] for other in curves.values() for points in other) or 1]
            values, style["linestyle"] = [value.repeat(2) for value in values], "--"
        draw_mean(axes, places, values, band=True, **style)
    axes.set(xlabel=_AXES[axis], ylabel=measure, title="Mean over runs, and its 95% interval")
    if measure.endswith("%"):
        axes.set_ylim(-2, 102)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower left", fontsize="small", frameon=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Give another --out.") from None


def _compare(given: argparse.Namespace) -> None:
    require(given.out.suffix.lower() in (".png", ".pdf", ".svg"), "--out must end in .png, .pdf or .svg.")
    runs, metric = _read_all(given.runs), given.metric
    known = {part for run in runs for name in run.settings for part in (name, name.partition(".")[0])} | {"env_args"}
    for name in given.ignore + given.keep:
        require(name in known, f"No run has a setting '{name}'. They have {', '.join(sorted(known))}.")
    split = _choose_split(runs, metric, given.split)
    for run in [run for run in runs if not run.points(split, metric, given.by)]:
        _say(f"Left out {run.folder}: it has no {metric} on {split}.")
        runs.remove(run)
    require(runs, "No run is left. Give another --metric or --split.")
    differing, groups = _group(runs, given.ignore, given.keep)
    for run in (run for runs in groups for run in runs if not (run.folder / "result.json").is_file()):
        _say(f"{run.folder} is unfinished, and counts as far as it has come.")
    measure = f"{split} {metric}{', %' * metric.endswith('success')}"
    _say(f"{measure}: the mean over runs (95% interval). Costs are means, up to the last value.\n")
    _say(_table(differing, groups, split, metric, given.by))
    curves = {}
    for runs in groups:
        label = [f"{name}={runs[0].settings[name]}" for name in differing if name in runs[0].settings]
        label.append(f"{len(runs)} run{'s' * (len(runs) > 1)}")
        curves[fill(visible(", ".join(label)), 110)] = [run.points(split, metric, given.by) for run in runs]
    _draw(curves, measure, given.by, given.out.expanduser())
    _say(f"\nThe plot is in {given.out}.")


def _say(text: str) -> None:
    print(visible(text))


def _main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.compare", description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="run folders, finished or not")
    parser.add_argument("--by", choices=_AXES, default="update", help="what runs are compared at (default: update)")
    parser.add_argument("--metric", default="success", help="a name in the logs (default: success)")
    parser.add_argument("--split", help="a held-out split, or train for metrics.jsonl (default: the first held out)")
    names = {"action": "append", "default": [], "metavar": "SETTING"}
    parser.add_argument("--ignore", **names, help="treat it like the seed, such as env_args.world; repeatable")  # type: ignore[arg-type]
    parser.add_argument("--keep", **names, help="group by it after all, such as engine; repeatable")  # type: ignore[arg-type]
    parser.add_argument("--out", type=Path, default="runs/compare.png", help="the plot (default: %(default)s)")
    try:
        _compare(parser.parse_args(arguments))
    except UsageError as error:
        parser.exit(2, visible(f"error: {error}\n"))


if __name__ == "__main__":
    _main()
