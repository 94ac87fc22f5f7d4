"""Steps, GPU use and power over a run, in shares of the plot's width and height."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from supervise.model.status import Point
from supervise.report.summary import RunSummary
from supervise.report.wording import clock

COLUMNS = 600
MAX_MARKS = 200
_SERIES = (("Step", "step", ""), ("Mean GPU use", "utilisation", "%"), ("Mean GPU power", "watts", " W"))
_LABEL_GAP = 2.5  # percent of the width


class Mark(NamedTuple):
    """An incident on a plot's time axis."""

    x: float
    label: str  # empty where it would overlap the next
    folder: str


class Plot(NamedTuple):
    """One series, ready to draw."""

    title: str
    description: str
    path: str
    y_ticks: list[tuple[float, str]]
    x_ticks: list[tuple[float, str]]
    marks: list[Mark]


def plots_of(summary: RunSummary, points: Sequence[Point]) -> Iterator[Plot]:
    """A quantity that was never read gets no plot."""
    times = [point.time for point in points] + [case.time for case in summary.incidents]
    if len(points) < 2 or max(times) <= min(times):
        return
    start, span = min(times), max(times) - min(times)
    form = "%H:%M:%S" if span < 600 else "%H:%M" if span < 86400 else "%b %d %H:%M"
    x_ticks = [(share * 100, clock(start + share * span, form)) for share in (0, 0.25, 0.5, 0.75, 1)]
    marks = _marks([((case.time - start) / span * 100, case.folder) for case in summary.incidents[-MAX_MARKS:]])
    for title, name, unit in _SERIES:
        values = [value for point in points if (value := getattr(point, name)) is not None]
        if not values:
            continue
        low, high = (0, 100) if unit == "%" else _round_range(min(values) if name == "step" else 0, max(values))
        placed = [
            (point.attempt, (point.time - start) / span * 100, 100 - (value - low) / (high - low) * 100)
            if (value := getattr(point, name)) is not None
            else (None, 0.0, 0.0)
            for point in points
        ]
        y_ticks = [(100 - share * 100, f"{low + share * (high - low):,.0f}{unit}") for share in (0, 0.5, 1)]
        description = f"{title} over time, between {min(values):,.0f}{unit} and {max(values):,.0f}{unit}"
        yield Plot(title, description, _path(placed), y_ticks, x_ticks, marks)


def _path(placed: Sequence[tuple[int | None, float, float]]) -> str:
    """A line for each attempt. Each column keeps its lowest and highest point, so a short dip stays visible."""
    parts = []
    for attempt, line in itertools.groupby(placed, key=lambda place: place[0]):
        if attempt is not None:
            kept = []
            for _, group in itertools.groupby(line, key=lambda place: int(place[1] * COLUMNS / 100)):
                column = list(group)
                kept += sorted({min(column, key=lambda place: place[2]), max(column, key=lambda place: place[2])})
            parts.append("M" + " ".join(f"{x:.2f},{y:.1f}" for _, x, y in kept) + "h0")
    return "".join(parts)


def _round_range(low: float, high: float) -> tuple[float, float]:
    """Ends whose middle is a round number too."""
    unit = 2 * 10 ** max(math.floor(math.log10(max(high - low, 1) / 4)), 0)
    bottom = math.floor(low / unit) * unit
    return bottom, max(math.ceil(high / unit) * unit, bottom + unit)


def _marks(places: Sequence[tuple[float, str]]) -> list[Mark]:
    marks, free = [], math.inf
    for x, folder in reversed(places):
        labelled = x <= free
        free = x - _LABEL_GAP if labelled else free
        marks.append(Mark(round(x, 2), folder.rpartition("-")[2] if labelled else "", folder))
    return marks[::-1]
