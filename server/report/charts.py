"""Line charts, laid out for the `parts` template. Unlike matplotlib, a browser draws any script."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from matplotlib.ticker import Locator, LogLocator, MaxNLocator

LEFT, RIGHT, TOP, BOTTOM = 48, 288, 10, 170
MOST_LINES = 8  # Of one chart. The style sheet has colours for two charts' worth of labels.


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    log: bool = False

    @classmethod
    def over(cls, title: str, low: float, high: float, unit: str = "", whole: bool = False) -> Self:
        """With up to six ticks at round values, or at `whole` numbers. The `unit` % multiplies by 100."""
        if high <= low:
            low, high = low - 0.5, high + 0.5
        locator = MaxNLocator(5, steps=(1, 2, 5, 10), integer=whole, min_n_ticks=2 - whole)
        return cls(title, low, high, _ticks(locator, low, high, unit))

    @classmethod
    def shares(cls, title: str, values: Iterable[float] = (0.0,)) -> Self:
        """Up to 100%, from a round value under the smallest of `values`."""
        low = MaxNLocator(5, steps=(1, 2, 5, 10)).tick_values(min(0.96, *values), 1)[0]
        return cls.over(title, float(low), 1, "%")

    @classmethod
    def ratios(cls, title: str, low: float, high: float) -> Self:
        """On a log scale, unless the ends are too close for it to show."""
        if high < 4 * low:
            return cls.over(title, low, high)
        marks = (1, 2, 5) if high <= 200 * low else (1, 3) if high <= 3000 * low else (1,)
        return cls(title, low, high, _ticks(LogLocator(subs=marks, numticks=7), low, high), log=True)

    def place(self, value: float, start: int, end: int) -> float:
        """A value beyond the axis is put at its end."""
        scale = math.log if self.log else float
        low, value, high = map(scale, (self.low, min(max(value, self.low), self.high), self.high))
        return round(start + (end - start) * (value - low) / (high - low), 1)


def _ticks(locator: Locator, low: float, high: float, unit: str = "") -> list[tuple[float, str]]:
    """Those between the two ends, each to six digits, or to as many more as tell it from the next."""
    marks = (float(f"{mark:.12g}") for mark in locator.tick_values(low, high))
    digits = max(6, 3 + math.ceil(math.log10(max(-low, high) / (high - low))))
    return [
        (mark, f"{mark * (100 if unit == '%' else 1):z,.{digits}g}{unit}")
        for mark in marks
        if low - abs(low) * 1e-11 <= mark <= high + abs(high) * 1e-11
    ]


@dataclass(frozen=True)
class Line:
    """The line of a `label` has that label's colour, all through the page. Other lines are black or grey."""

    name: str
    xs: Sequence[float]
    ys: Sequence[float]
    dots: bool = False
    label: str | None = None
    band: tuple[Sequence[float], Sequence[float]] | None = None  # The low and high ends of an interval.
    steps: bool = False  # Each value holds until the next, and the last to the end of the axis.


@dataclass(frozen=True)
class Chart:
    """`diagonal` draws the reference line from corner to corner, and `level` one across at that height."""

    title: str
    x: Axis
    y: Axis
    lines: Sequence[Line]
    diagonal: bool = False
    level: float | None = None

    frame = (LEFT, RIGHT, TOP, BOTTOM)

    def across(self, value: float) -> float:
        return self.x.place(value, LEFT, RIGHT)

    def up(self, value: float) -> float:
        return self.y.place(value, BOTTOM, TOP)

    def outline(self, line: Line) -> list[tuple[float, float]]:
        """Of the line's band."""
        assert line.band is not None
        low, high = (list(zip(line.xs, ys, strict=True)) for ys in line.band)
        return [(self.across(x), self.up(y)) for x, y in (*low, *reversed(high))]

    def points(self, line: Line) -> list[tuple[float, float]]:
        """Without those that fall within half a unit of the one before, which keeps the page small."""
        kept: list[tuple[float, float]] = []
        for x, y in zip(line.xs, line.ys, strict=True):
            point = (self.across(x), self.up(y))
            if not kept or math.dist(point, kept[-1]) >= 0.5:
                kept.append(point)
        return kept

    def path(self, line: Line) -> list[tuple[float, float]]:
        points = self.points(line)
        if not line.steps:
            return points
        return [(x, a[1]) for a, b in pairwise([*points, (RIGHT, 0)]) for x in (a[0], b[0])]
