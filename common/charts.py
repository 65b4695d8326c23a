"""Where a run's numbers are drawn: curve.png, and Weights & Biases or TensorBoard if asked for."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from common import folder
from common.settings import Settings


def draw_curve(path: Path) -> None:
    """Success, then the share of valid actions, the loss, and a panel for each of the method's own metrics."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    metrics, evaluations = (folder.read_lines(path / name) for name in ("metrics.jsonl", "evaluations.jsonl"))
    logged = list(metrics[-1]) if metrics else ["seconds"]
    names = ["success", "valid_actions", "loss", *logged[logged.index("seconds") + 1 :]]  # the method's own come last
    figure = Figure(figsize=(7, 1.9 * len(names)), layout="constrained")
    for axes, name in zip(figure.subplots(len(names), sharex=True), names, strict=True):
        series = {"training": [(line["update"], line.get(name)) for line in metrics]}
        for line in evaluations:
            for split, figures in line["splits"].items():
                series.setdefault(split, []).append((line["update"], figures.get(name)))
        for colour, (label, points) in enumerate(series.items()):
            if points := [point for point in points if point[1] is not None]:
                axes.plot(*zip(*points, strict=True), "o--" if colour else ".-", color=f"C{colour}", label=label)
        axes.set_ylabel(name.replace("_", " "))
        axes.grid(alpha=0.3)
        if name in names[:2] and axes.lines:
            axes.set_ylim(-0.03, 1.03)
            axes.legend(loc="upper left", fontsize="small")
    axes.set_xlabel("update")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(path / "curve.png", dpi=110)


class Trackers:
    def __init__(self, cfg: Settings, path: Path, done: int) -> None:
        self._wandb: Any = None
        self._tensorboard: Any = None
        if cfg.wandb:
            import wandb

            identity = hashlib.sha256(str(path.resolve()).encode()).hexdigest()[:16]  # a continued run keeps its page
            self._wandb = wandb.init(
                project=cfg.wandb, name=path.name, id=identity, resume="allow", dir=path, config=asdict(cfg)
            )
            self._wandb.define_metric("*", step_metric="update")
        if cfg.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = SummaryWriter(str(path / "tensorboard"), purge_step=done + 1 if done else None)

    def log(self, update: int, values: dict[str, Any], prefix: str = "") -> None:
        numbers = {prefix + name: value for name, value in values.items() if isinstance(value, int | float)}
        if self._wandb:
            self._wandb.log({**numbers, "update": update})
        if self._tensorboard:
            for name, value in numbers.items():
                self._tensorboard.add_scalar(name, value, update)

    def close(self) -> None:
        if self._wandb:
            self._wandb.finish()
        if self._tensorboard:
            self._tensorboard.close()
