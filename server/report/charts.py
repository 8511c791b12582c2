"""Line charts, laid out for the `parts` template. Unlike matplotlib, a browser draws any script."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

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
    def over(cls, title: str, low: float, high: float, form: str = "g", least_step: float = 0) -> Self:
        """With up to six ticks at round values between the two ends."""
        if high <= low:
            low, high = low - 0.5, high + 0.5
        step = max(_round_step(high - low), least_step)
        marks = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
        return cls(title, low, high, [(mark * step, format(mark * step, form)) for mark in marks])

    @classmethod
    def shares(cls, title: str, values: Iterable[float] = (0.0,)) -> Self:
        """Up to 100%, from a round value under the smallest of `values`."""
        low = min(0.95, *values)
        step = _round_step(1 - low)
        return cls.over(title, math.floor(low / step) * step, 1, ".0%")

    @classmethod
    def ratios(cls, title: str, low: float, high: float) -> Self:
        """On a log scale."""
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        factors = (1, 2, 5) if high <= 200 * low else (1,)
        marks = [
            mark for power in powers for factor in factors if low <= (mark := factor * 10.0**power) <= high
        ]
        if len(marks) < 2:
            return cls.over(title, low, high)
        return cls(title, low, high, [(mark, f"{mark:g}") for mark in marks], log=True)

    def place(self, value: float, start: int, end: int) -> float:
        """A value beyond the axis is put at its end."""
        scale = math.log if self.log else float
        low, value, high = map(scale, (self.low, min(max(value, self.low), self.high), self.high))
        return round(start + (end - start) * (value - low) / (high - low), 1)


def _round_step(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 5 >= span * (1 - 1e-9))


@dataclass(frozen=True)
class Line:
    """The line of a `label` has that label's colour, all through the page. Other lines are black or grey."""

    name: str
    xs: Sequence[float]
    ys: Sequence[float]
    dots: bool = False
    label: str | None = None
    band: tuple[Sequence[float], Sequence[float]] | None = None  # The low and high ends of an interval.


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
