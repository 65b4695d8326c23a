"""Means and 95% intervals over repeated runs, as numbers, curves and tables. `tools.compare` and the lab use them."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate
from statistics import fmean, stdev
from typing import Any

import numpy as np

from envs.redaction import printable


def interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean, and the ends of its 95% interval by Student's t. One value bounds nothing."""
    centre = fmean(values)
    reach = radius(values) if len(values) > 1 else math.inf
    return centre, centre - reach, centre + reach


def radius(values: Sequence[float]) -> float:
    """Half the interval's width, for drawing: one value has none."""
    count = len(values)
    return _t_quantile(count - 1) * stdev(values) / math.sqrt(count) if count > 1 else 0.0


def shown(values: Sequence[float], form: str) -> str:
    """Such as `41.0 (35.2 to 46.8)`."""
    centre, low, high = interval(values)
    return f"{centre:{form}} ({low:{form}} to {high:{form}})" if len(values) > 1 else f"{centre:{form}}"


def spent(metrics: list[dict[str, Any]], cost: str) -> dict[int, float]:
    """By update, the total so far of a cost in metrics.jsonl, such as `env_steps`."""
    totals = accumulate(line.get(cost) or 0 for line in metrics)
    return {0: 0} | {line["update"]: total for line, total in zip(metrics, totals, strict=True)}


def read_at(points: Iterable[Sequence[float]], places: Iterable[float]) -> np.ndarray:
    """A run's values at these places, each on the line between the two nearest of its (place, value) points."""
    known, values = zip(*points, strict=True)
    return np.interp(list(places), known, values)


def draw_mean(axes: Any, places: Any, curves: Sequence[Any], **style: Any) -> None:
    """The mean of some runs' curves on matplotlib's axes, in a band of its interval at each place."""
    mean = np.mean(curves, 0)
    (line,) = axes.plot(places, mean, linewidth=1.2, **style)
    if len(curves) > 1:
        reach = np.array([radius(values) for values in np.transpose(curves).tolist()])
        axes.fill_between(places, mean - reach, mean + reach, color=line.get_color(), alpha=0.18, linewidth=0)


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table that is safe to print. A cell that is None stays empty."""

    def line(cells: Sequence[object]) -> str:
        texts = [" " if cell is None else f" {cell} " for cell in cells]
        return "|" + "".join(printable(text).replace("|", "\\|").replace("\n", " ") + "|" for text in texts)

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


@cache
def _t_quantile(freedom: int) -> float:
    """The 97.5% point. With t = sqrt(freedom) tan(angle), the angle's density goes as cos(angle)^(freedom - 1)."""
    angles = np.linspace(0, math.pi / 2, 200_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles[1:]))
