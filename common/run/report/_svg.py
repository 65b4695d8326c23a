"""A chart of curves by update, as inline SVG of a bounded size."""

import math
from statistics import fmean

from common.run.report.text import escape, note, number

Points = list[tuple[float, float]]
_MOST_POINTS, _MOST_CURVES, _MOST_EVENTS = 250, 12, 12
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 14, 10, 22  # margins


def chart(title: str, curves: dict[str, Points], events: list[tuple[float, str]], last: float, large: bool) -> str:
    """From update 0 to `last`. Events are vertical marks, which a large chart names in its legend."""
    curves = {name: points for name, points in curves.items() if points}
    if not curves:
        return ""
    shown, (width, height) = list(curves.items())[:_MOST_CURVES], (1040, 280) if large else (340, 170)
    values = [value for _, points in shown for _, value in points]
    is_rate = all(name.endswith("success") for name in [title] * bool(title) or curves)
    levels, last = _ticks(min(values + [0] * is_rate), max(values + [1] * is_rate), 4), max(last, 1)

    def x(update: float) -> float:
        return round(_LEFT + (width - _LEFT - _RIGHT) * update / last, 1)

    def y(value: float) -> float:
        return round(_TOP + (height - _TOP - _BOTTOM) * (levels[-1] - value) / (levels[-1] - levels[0]), 1)

    def path(points: Points) -> str:
        return " ".join(f"{x(update)},{y(value)}" for update, value in points)

    parts = []
    for level in levels:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(level)}H{width - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(level) + 4}" text-anchor="end">{number(level)}</text>')
    for update in _ticks(0, last, 10 if large else 4):
        if update <= last and update == int(update):
            place = 'x="0"' if update == 0 else f'x="{x(update)}" text-anchor="middle"'
            parts.append(f'<text {place} y="{height - 6}">{number(update) if update else "update 0"}</text>')
    marks = []
    for update, event in events[:_MOST_EVENTS]:
        name = f"{escape(event, 80)}, at update {number(update)}"
        parts.append(f'<path class="event" d="M{x(update)} {_TOP}V{height - _BOTTOM}"><title>{name}</title></path>')
        marks.append(f'<span><i class="event"></i>{name}</span>')
    legend = []
    for i, (name, points) in enumerate(shown):
        style = f"c{i % 6}{' dashed' * (i >= 6)}"
        parts.append(f'<g class="{style}">')
        if len(points) > _MOST_POINTS:
            points, outline = _thin(points)
            parts.append(f'<polygon points="{path(outline)}"/>')
        parts.append(f'<polyline points="{path(points)}"/>')
        for update, value in points if len(points) <= 40 else []:
            tip = f"<title>{number(value)} at update {number(update)}</title>"
            parts.append(f'<circle cx="{x(update)}" cy="{y(value)}" r="2.5">{tip}</circle>')
        parts.append("</g>")
        legend.append(f'<span><i class="{style}"></i>{escape(name, 80)}</span>')
    legend = legend + marks if large else legend * (len(legend) > 1)
    notes = []
    if any(len(points) > _MOST_POINTS for _, points in shown):
        notes.append("Thinned out: means of neighbouring updates, with their range shaded.")
    for count, what in (len(curves) - _MOST_CURVES, "curves"), (len(events) - _MOST_EVENTS, "events"):
        notes += [f"{count:,} more {what} left out."] * (count > 0)
    return (
        f"<figure><figcaption><b>{escape(title, 80)}</b>{''.join(legend)}"
        f'</figcaption><svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title or "curves", 80)}, by '
        f'update">{"".join(parts)}</svg>{note(" ".join(notes)) if notes else ""}</figure>'
    )


def _thin(points: Points) -> tuple[Points, Points]:
    """The means of even parts, and an outline of their highest and lowest values, so that no spike is lost."""
    means, highs, lows = [], [], []
    for i in range(_MOST_POINTS):
        updates, values = zip(
            *points[i * len(points) // _MOST_POINTS : (i + 1) * len(points) // _MOST_POINTS], strict=True
        )
        means.append((middle := fmean(updates), fmean(values)))
        highs.append((middle, max(values)))
        lows.append((middle, min(values)))
    return means, highs + lows[::-1]


def _ticks(low: float, high: float, count: int) -> list[float]:
    """About `count` round steps that cover a range."""
    if high - low < max(abs(low) / 100, 1e-12):  # level, as far as the labels' digits can show
        low, high = (0, 1) if abs(low) < 1e-12 else (min(low, 0), max(high, 0))
    rough = (high - low) / count
    unit = 10.0 ** math.floor(math.log10(rough))
    step = unit * next(factor for factor in (1, 2, 2.5, 5, 10, 20) if unit * factor >= rough)
    return [i * step for i in range(math.floor(low / step), math.ceil(high / step) + 1)]
