"""A scenario's rounds, and the round that a record's date or text puts it in."""

import re
from calendar import monthrange
from collections.abc import Sequence
from datetime import date, timedelta
from itertools import pairwise
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from dpvger.base.files import Array
from dpvger.base.settings import Settings, problem_at
from dpvger.data.cells import each
from dpvger.data.source import ORDERS, Data, date_readings
from dpvger.errors import InputError
from dpvger.studies.schema import Texts
from dpvger.studies.spelling import Lookup, captured, tidy

MAX_ROUNDS = 10_000
UNREADABLE = -1
_DAYS, _MONTHS = {"day": 1, "week": 7}, {"month": 1, "quarter": 3, "year": 12}


def _iso(given: Any) -> date:
    try:
        return date.fromisoformat(str(given))
    except ValueError:
        raise ValueError(f"is {given!r:.40}. Write the date year first, as in 2021-04-03.") from None


Day = Annotated[date, BeforeValidator(_iso)]


class Round(Settings):
    """Without `labels`, all of them arrive. `values`, or `start` and `end`, refer to `data.round_column`."""

    labels: Texts | None = None
    values: Texts | None = None
    start: Day | None = None
    end: Day | None = None

    @model_validator(mode="after")
    def _values_or_dates(self) -> Self:
        if (self.start is None) != (self.end is None) or (self.start and self.values is not None):
            raise ValueError("should have both `start` and `end`, or `values`. Keep one of the two forms.")
        if self.start and self.end and self.end < self.start:
            raise problem_at("end", "is before `start`. Correct the dates.")
        return self


class RoundSeries(Settings):
    """Short for a list of rounds that follow one another."""

    start: Day
    period: str
    count: int = Field(ge=1, le=MAX_ROUNDS)

    def rounds(self) -> list[Round]:
        found = re.fullmatch(r"([1-9]\d{0,3})? ?(day|week|month|quarter|year)s?", self.period.casefold())
        if not found:
            raise problem_at("period", f"is {self.period!r:.40}. Write it as in 1 year, 3 months or 7 days.")
        try:
            edges = [self._after(n * int(found[1] or 1), found[2]) for n in range(self.count + 1)]
        except (ValueError, OverflowError):
            raise problem_at("count", "runs past the year 9999. Lower it.") from None
        return [Round(start=first, end=following - timedelta(1)) for first, following in pairwise(edges)]

    def _after(self, steps: int, unit: str) -> date:
        if unit in _DAYS:
            return self.start + timedelta(steps * _DAYS[unit])
        year, month = divmod(self.start.year * 12 + self.start.month - 1 + steps * _MONTHS[unit], 12)
        return date(year, month + 1, min(self.start.day, monthrange(year, month + 1)[1]))


def check_rounds(rounds: Sequence[Round], column: str | None) -> None:
    """For a validator: every round picks its records in the same way, and no two pick the same."""
    ways = {"dates" if round.start else "lots" if round.values is None else "values" for round in rounds}
    if not column and ways != {"lots"}:
        raise problem_at("data.round_column", "is missing. Name the column that the rounds refer to.")
    if column and ways not in ({"dates"}, {"values"}):
        raise problem_at(
            "rounds",
            "does not say which records each round takes from `data.round_column`. Give every round "
            "`values`, or write {start: 2021-01-01, period: 1 year, count: 3}.",
        )
    for number, (earlier, later) in enumerate(pairwise(rounds), start=1):
        if earlier.end and later.start and later.start <= earlier.end:
            raise problem_at(f"rounds.{number}.start", "is not after the round before. Correct the dates.")
    check_apart("rounds", [round.values or () for round in rounds])


def check_apart(key: str, groups: Sequence[Sequence[str]]) -> None:
    first: dict[str, int] = {}
    for index, group in enumerate(groups):
        for value in group:
            if first.setdefault(tidy(value), index) != index:
                raise problem_at(f"{key}.{index}.values", f"{value!r} is listed earlier too. Keep it in one.")


def rounds_from(texts: Array, rounds: Sequence[Round], data: Data, source: str) -> Array:
    """Each record's round; 0 for none, and UNREADABLE for a text that is no date."""

    def wanted(text: str) -> str:
        return captured(data.round_pattern, tidy(text)) if data.round_pattern else text

    if rounds[0].start is None:
        lookup = Lookup([(), *(round.values or () for round in rounds)])
        return each(texts.tolist(), lambda text: lookup.find(wanted(text)) or 0, np.int64)
    near = rounds[len(rounds) // 2].start or rounds[0].start

    def days_of(text: str) -> list[int]:
        found = date_readings(wanted(text), near.year, data.date_order)
        return [found[order].toordinal() if order in found else 0 for order in ORDERS]

    days = each(texts.tolist(), days_of, np.int64).reshape(-1, len(ORDERS)).T
    starts, ends = np.array([[day.toordinal() for day in (it.start, it.end) if day] for it in rounds]).T
    latest = np.searchsorted(starts, days, side="right")
    numbers = np.where(days == 0, UNREADABLE, np.where(days <= ends[latest - 1], latest, 0))
    fits = ((days > 0) == (days > 0).any(0)).all(1)
    # Year first fits almost any date such as 31-04-21, so one typo must not be able to choose it.
    possible = numbers[fits & (fits[:2].any() or bool(data.date_order))]
    if not len(possible) or (possible != possible[0]).any():
        cause = (
            "nothing in the file settles which" if len(possible) else "no one order clearly fits all dates"
        )
        raise InputError(
            f"{source}: column {data.round_column!r}: a date such as 03/04/2021 is ambiguous: it may have "
            f"the day, month or year first, and {cause}. Set `data.date_order` to dmy, mdy or ymd."
        )
    chosen: Array = possible[0]
    return chosen
