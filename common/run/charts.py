"""A run's curves: which are drawn, for curve.png and the report alike, and Weights & Biases or TensorBoard."""

import json
import math
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common.run.files import Record, has_own_reward, is_number, read_json, read_lines, splits_of
from common.settings import Settings
from envs.redaction import printable, redact

Points = list[tuple[float, float]]  # (update, value)
# What any run logs, beside success and reward. Every other metric is the method's or the environment's own.
STANDARD = (
    *("score", "valid_actions", "reply_length", "cut_off_replies", "context_overflows", "reply_errors", "env_faults"),
    *("entropy", "logprob_gap", "loss", "clip_fraction", "gradient_norm", "lr", "optimizer_steps", "skipped_steps"),
    *("env_steps", "seconds"),
)
_MOST_POINTS, _MOST_CURVES, _MOST_EVENTS, _MOST_CHARTS = 250, 12, 12, 45
# Okabe and Ito's colours, which the colour-blind can tell apart. The report replaces some on a dark page.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#1b1f24")
_SOFT, _GRID = "#565f69", "#d8dde3"
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 12,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": _GRID,
    "xtick.labelcolor": _SOFT,
    "ytick.labelcolor": _SOFT,
    "xtick.bottom": False,
    "ytick.left": False,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
}
_WIDTH, _LINE = 1040, 18  # of a figure, and of a line of its text, in the report's pixels


@dataclass
class Chart:
    title: str
    curves: dict[str, Points]
    is_wide: bool = False
    is_rate: bool = False  # its axis goes from 0 to 1


class Curves:
    """The charts of a run, from its logs."""

    def __init__(self, folder: Path) -> None:
        self.metrics = read_lines(folder / "metrics.jsonl")
        self.evaluations = read_lines(folder / "evaluations.jsonl")
        picture = folder / "picture.json"
        self.sections = read_json(picture).get("sections", []) if picture.exists() else []
        self._by_split: dict[str, list[Record]] = {}
        for evaluation in self.evaluations:
            for split, metrics in splits_of(evaluation["splits"]).items():
                label = "training, evaluated" if split == "training" else split
                self._by_split.setdefault(label, []).append(metrics | {"update": evaluation["update"]})
        self._held_out = [line for lines in self._by_split.values() for line in lines]
        self._last = max([1, *(line["update"] for line in self.metrics + self.evaluations)])
        self._events = [line for line in self.metrics if line.get("event")]

    def main(self) -> list[Chart]:
        """Success, the reward if it says more, and the method's and the environment's own metrics."""
        lines = self.metrics + self._held_out
        errors = sum(line.get("env_faults") or 0 for line in lines)
        title = f"success (episodes left out for environment errors: {errors:,})" if errors else "success"
        charts = [Chart(title, self.of("success").curves, is_wide=True, is_rate=True)]
        if has_own_reward(lines):
            charts.insert(0, Chart("reward", self.of("reward").curves, is_wide=True))
        names = {name for line in self.metrics for name in line}
        names |= {name for line in self._held_out for name in line if name.startswith("info/")}
        own = names - {"update", "event", "success", "reward", *STANDARD}
        return charts + [self.of(name) for name in sorted(own) if not name.startswith("perf/")]

    def of(self, name: str) -> Chart:
        """One metric, in training and on each split."""
        curves = {"training": _points(self.metrics, name)}
        if name != "env_steps":  # an evaluation's are no cost of training
            curves |= {split: _points(lines, name) for split, lines in self._by_split.items()}
        return Chart(name, curves)

    def together(self, names: list[str], title: str = "") -> Chart:
        """Training's metrics in one chart, as a method asks for with `run.picture(curves=...)`."""
        return Chart(title, {name: _points(self.metrics, name) for name in names}, is_wide=True)

    def save(self, charts: list[Chart], file: Any, **options: Any) -> None:
        """As one figure, in which a wide chart has a row and the others come three to a row."""
        from matplotlib.figure import Figure

        charts = [chart for chart in charts if any(chart.curves.values())]
        small = [chart for chart in charts[:_MOST_CHARTS] if not chart.is_wide]
        rows = [[chart] for chart in charts[:_MOST_CHARTS] if chart.is_wide]
        rows += [small[i : i + 3] for i in range(0, len(small), 3)]
        with plain_text(_STYLE):
            # The charts are placed by hand, in points, since a layout engine would draw everything twice.
            figure = Figure(dpi=72)
            places = {}
            depth = 0  # from the figure's top
            for row in rows:
                width, height = (_WIDTH, 240) if row[0].is_wide else (_WIDTH // 3, 130)
                row_axes = [figure.add_axes((0, 0, 1, 1)) for _ in row]
                heading = max(self._draw(axes, chart) for axes, chart in zip(row_axes, row, strict=True))
                depth += heading + height
                for column, axes in enumerate(row_axes):
                    places[axes] = (column * width + 60, depth, width - 80, height)
                depth += 2 * _LINE
            total = depth + _LINE
            for axes, (left, bottom, width, height) in places.items():
                axes.set_position((left / _WIDTH, 1 - bottom / total, width / _WIDTH, height / total))
            if len(charts) > _MOST_CHARTS:
                figure.text(0, 4 / total, f"{len(charts) - _MOST_CHARTS:,} more charts left out.")
            figure.set_size_inches(_WIDTH / 72, total / 72)
            figure.savefig(file, **options)

    def _draw(self, axes: Any, chart: Chart) -> int:
        """Returns the height of the title and the legend, which stand above the axes."""
        handles = []
        labels = []
        curves = [(i, name, points) for i, (name, points) in enumerate(chart.curves.items()) if points]
        for i, name, points in curves[:_MOST_CURVES]:
            handles.append(_plot(axes, points, COLOURS[i % 6], "--" if i >= 6 else "-"))
            labels.append(name if len(points) <= _MOST_POINTS else f"{name}, mean and range")
        for line in self._events[:_MOST_EVENTS]:
            mark = axes.axvline(line["update"], color=_SOFT, linestyle="--", linewidth=1.2)
            if chart.is_wide:
                handles.append(mark)
                labels.append(f"{line['event']}, at update {line['update']:,}")
        axes.set_xlim(0, self._last)
        if chart.is_rate:
            axes.set_ylim(0, 1)
        axes.locator_params("x", integer=True, nbins=10 if chart.is_wide else 3)
        axes.locator_params("y", nbins=4)
        axes.xaxis.set_major_formatter(lambda update, _: f"{update:,.0f}" if update else "update 0")
        axes.yaxis.set_major_formatter("{x:,.6g}")
        # With fixed places for its (empty) labels, matplotlib does not measure every tick to find one.
        axes.xaxis.set_label_coords(0, 0)
        axes.yaxis.set_label_coords(0, 0)

        legend_rows = 0
        if labels != ["training"]:
            letters = 140 if chart.is_wide else 44  # that fit in a row
            labels = [_label(label, letters // 2 + 10) for label in labels]
            widths = [len(label) + 6 for label in labels]
            columns = len(labels) if sum(widths) <= letters else max(letters // max(widths), 1)
            legend_rows = math.ceil(len(labels) / columns)
            axes.legend(handles, labels, loc=(0, 1.03), ncols=columns, frameon=False, borderpad=0, labelspacing=0.4)
        title = _label(chart.title, 100 if chart.is_wide else 36)
        if len(curves) > _MOST_CURVES:
            title += f" (first {_MOST_CURVES} of {len(curves):,} curves)"
        if chart.is_wide and len(self._events) > _MOST_EVENTS:
            title += f" (first {_MOST_EVENTS} of {len(self._events):,} events)"
        axes.set_title(title, loc="left", y=1, pad=10 + _LINE * legend_rows, fontsize=13, fontweight="bold")
        return 10 + _LINE * (legend_rows + bool(title))


def draw_curve(folder: Path) -> None:
    curves = Curves(folder)
    pictured = [curves.together(part["curves"], part["title"]) for part in curves.sections if "curves" in part]
    charts = [*curves.main(), *pictured, curves.of("valid_actions"), curves.of("loss")]
    curves.save(charts, folder / "curve.png", dpi=80)


@contextmanager
def plain_text(style: dict[str, Any] | None = None) -> Iterator[None]:
    """Make and save a figure in this, and its labels are never read as TeX, whatever the user's matplotlibrc says."""
    import matplotlib.style

    with matplotlib.style.context(["default", {"text.parse_math": False}, style or {}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a PNG shows a box for it, and a browser has more fonts
        yield


def _points(lines: list[Record], name: str) -> Points:
    return [(line["update"], line[name]) for line in lines if is_number(line.get(name))]


def _label(text: str, longest: int) -> str:
    text = " ".join(printable(text).split())
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[-longest // 2 :]}"


def _plot(axes: Any, points: Points, colour: str, dashes: str) -> Any:
    """A long curve becomes the means of even parts, with their range shaded so that no spike is lost."""
    curve = np.array(points, float)  # (points, 2)
    if len(curve) > _MOST_POINTS:
        parts = np.array_split(curve, _MOST_POINTS)
        curve = np.array([part.mean(0) for part in parts])
        lows = [part[:, 1].min() for part in parts]
        highs = [part[:, 1].max() for part in parts]
        axes.fill_between(curve[:, 0], lows, highs, color=colour, alpha=0.18, linewidth=0)
    marker = "o" if len(curve) <= 40 else ""
    (line,) = axes.plot(*curve.T, color=colour, linestyle=dashes, marker=marker, markersize=4, clip_on=False)
    return line


class Trackers:
    """Sends each line of the logs once. Make it after the logs were taken back to the checkpoint of update `done`."""

    def __init__(self, cfg: Settings, folder: Path, done: int) -> None:
        self._wandb: Any = None
        self._tensorboard: Any = None
        if cfg.wandb:
            self._open_wandb(cfg, folder, done)
            for line in read_lines(folder / "metrics.jsonl"):  # whatever the page lacks
                self.log(line["update"], line)
            for line in read_lines(folder / "evaluations.jsonl"):
                for split, metrics in line["splits"].items():
                    self.log(line["update"], metrics, f"{split}/")
        if cfg.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # It hides the updates that were taken back. A first start needs it too: TensorBoard skips the first mark.
            self._tensorboard = SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1)

    def _open_wandb(self, cfg: Settings, folder: Path, done: int) -> None:
        """wandb cannot take a line back, so a resumed run keeps its page and skips the updates that it has sent."""
        import wandb

        def init() -> Any:
            settings = redact(asdict(cfg))
            return wandb.init(
                project=cfg.wandb, name=folder.name, id=self._page["id"], resume="allow", dir=folder, config=settings
            )

        # `sent` has the last update by prefix. A copy of the folder, or another project, gets a page of its own.
        new: Record = {"id": uuid.uuid4().hex[:16], "of": [cfg.wandb, str(folder.resolve())], "sent": {}}
        self._page_file = folder / "wandb.json"
        stored = read_json(self._page_file) if done and self._page_file.exists() else new
        self._page = stored if stored["of"] == new["of"] else new
        try:
            self._wandb = init()
        except wandb.Error:  # the id of a page that was deleted cannot be used again
            if self._page is new:
                raise
            self._page = new
            self._wandb = init()
        self._wandb.define_metric("*", step_metric="update")

    def log(self, update: int, values: Record, prefix: str = "") -> None:
        numbers = {prefix + name: value for name, value in values.items() if isinstance(value, int | float)}
        if self._wandb and update > self._page["sent"].get(prefix, -1):
            self._wandb.log({**numbers, "update": update})
            self._page["sent"][prefix] = update
            draft = self._page_file.with_name(".wandb.json")
            draft.write_text(json.dumps(self._page))
            draft.replace(self._page_file)
        if self._tensorboard:
            for name, value in numbers.items():
                self._tensorboard.add_scalar(name, value, update)
            self._tensorboard.flush()  # or a killed run would leave a gap before its checkpoint

    def close(self) -> None:
        if self._wandb:
            self._wandb.finish()
        if self._tensorboard:
            self._tensorboard.close()
