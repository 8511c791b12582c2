"""Rounds, their labels and sums, and their place on a real clock. Times are as `time.time` gives them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from typing import Annotated, Any, Literal, Self

from dateutil.relativedelta import relativedelta
from pydantic import BeforeValidator, Field, PlainSerializer

from dpvger.base.settings import Settings


@dataclass(frozen=True)
class Moment:
    """A time, in rounds. Intake has closed for rounds up to `closed`, and rounds up to `ended` are over.

    Between the two lies a round's fitting window, where `closed` is `ended + 1`.
    """

    closed: int
    ended: int


@dataclass(frozen=True)
class Timetable:
    """`last` is None for a study with no end. Rounds that `labels` omits, or gives None, declare all.

    `trained` is the last round before those that validate the model. No release or sum reaches across it.
    """

    last: int | None
    labels: Sequence[Sequence[str] | None] = ()
    trained: int = 0

    def declared(self, first: int, last: int, every: Sequence[str]) -> tuple[str, ...]:
        """Those of `every` label that any round from `first` to `last` declares."""
        rounds = self.labels[first - 1 : last]
        if last > len(self.labels) or None in rounds:
            return tuple(every)
        return tuple(label for label in every if any(label in each for each in rounds if each))

    def new_labels(self) -> list[int]:
        """The first round, and each that declares a label which no earlier one did."""
        seen, found = set[str](), [1]
        for round, labels in enumerate(self.labels, 1):
            if round > 1 and (labels is None or not seen.issuperset(labels)):
                found.append(round)
            if labels is None:
                break
            seen.update(labels)
        return found

    def next_release(self, after: int, release_every: int | None) -> int | None:
        """A batch closes with each round, or with every `release_every`-th and the last."""
        release_every = release_every or 1
        if self.last is not None and after >= self.last:
            return None
        regular = (after // release_every + 1) * release_every
        return min(end for end in (regular, self.last or 0, self.trained) if end > after)

    def latest_due(self, ended: int, every: int | None = None) -> int:
        """The latest round, of those that have ended, at whose end shares are due to leave; or 0.

        Without `every`, shares hold 1, 1, 2, 4, 8 and then 12 rounds: each costs the same noise, however few
        records it holds. That schedule starts again with each round that declares a new label.
        """
        if self.last is not None and ended >= self.last:
            return self.last
        return max(self._regular(ended, every), self.trained * (self.trained <= ended))

    def _regular(self, ended: int, every: int | None) -> int:
        if every or ended < 1:
            return max(ended, 0) // (every or 1) * (every or 1)
        before = max(round for round in self.new_labels() if round <= ended) - 1
        rounds = ended - before
        return before + (
            1 << rounds.bit_length() - 1 if rounds < DOUBLING else rounds - (rounds - DOUBLING) % LONGEST_SUM
        )

    def next_due(self, round: int, every: int | None = None) -> int:
        """The round at whose end the share that holds this one's batch is due to leave."""
        return next(it for it in count(round) if self.latest_due(it, every) in (it, self.last))

    @property
    def grows(self) -> bool:
        """Whether the default schedule has any share that spans rounds."""
        return self.last is None or any(self.latest_due(it) != it for it in range(1, self.last))


DOUBLING, LONGEST_SUM = 16, 12  # In rounds.
FEWEST_FOR_A_LOSS = 6  # Among fewer sites, tolerating a loss would cost too much noise.
_MEAN_MONTH = 2_629_746
_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604_800}
_MONTHS = {"month": 1, "quarter": 3, "year": 12}
_SHORT = {"s": "second", "sec": "second", "min": "minute", "h": "hour", "hr": "hour", "d": "day", "w": "week"}
_SPAN = re.compile(r"(\d{1,9}(?:\.\d{1,6})?) *([a-z]+)", re.ASCII)


@dataclass(frozen=True)
class Period:
    """So many seconds, or so many calendar months."""

    seconds: float = 0.0
    months: int = 0

    def __str__(self) -> str:
        if self.months:
            count, unit = float(self.months), "month"
        else:
            unit = next((name for name in reversed(_SECONDS) if self.seconds % _SECONDS[name] == 0), "second")
            count = self.seconds / _SECONDS[unit]
        return f"{count:.15g} {unit}{'' if count == 1 else 's'}"

    @property
    def shortest(self) -> float:
        """A lower bound on its length in seconds."""
        return self.seconds or self.months * 28.0 * 86400


def _span(given: Any) -> Period:
    if isinstance(given, Period):
        return given
    if found := _SPAN.fullmatch(str(given).strip().lower()):
        count, unit = float(found[1]), found[2]
        unit = _SHORT.get(unit) or _SHORT.get(unit.removesuffix("s")) or unit.removesuffix("s")
        if unit in _SECONDS:
            return Period(seconds=count * _SECONDS[unit])
        if unit in _MONTHS and count.is_integer():
            return Period(months=int(count) * _MONTHS[unit])
    raise ValueError(
        f"{given!r:.40} is no length of time. Write a number and a unit, as in 30 seconds, 10 minutes, "
        "1.5 hours, 2 weeks or 3 months; months come whole."
    )


def _period(given: Any) -> Period:
    period = _span(given)
    if not 1 <= period.shortest <= 10 * 366 * 86400:
        raise ValueError(f"{given!r:.40} is no usable period. Choose from 1 second to 10 years.")
    return period


def _seconds(given: Any) -> float:
    if isinstance(given, int | float) or given == "0":
        return float(given)
    span = _span(given)
    if span.months:
        raise ValueError("cannot be in months, whose length varies. Write it in days.")
    return span.seconds


def _instant(given: Any) -> datetime:
    try:
        time = datetime.fromisoformat(re.sub(r" ?(UTC|z)$", "Z", str(given).strip()))
    except ValueError:
        raise ValueError(
            f"{given!r:.40} is no date. Write it year first, as in 2027-01-01 or 2027-01-01T08:00+01:00."
        ) from None
    if not 2000 <= time.year < 3000:
        raise ValueError(f"{given!r:.40} is not in this millennium. Correct the year.")
    return time if time.tzinfo else time.replace(tzinfo=UTC)


PeriodSetting = Annotated[Period, BeforeValidator(_period), PlainSerializer(str)]
Seconds = Annotated[float, BeforeValidator(_seconds)]
Instant = Annotated[datetime, BeforeValidator(_instant)]
"""A time with no offset is in UTC, so that all parties read it alike."""


@dataclass(frozen=True)
class Calendar:
    """Round 1 begins at `start`. Intake for a round closes `window` seconds before its end."""

    start: datetime
    period: Period
    window: float = 0.0

    def end(self, round: int) -> float:
        if self.period.months:
            return (self.start + relativedelta(months=round * self.period.months)).timestamp()
        return self.start.timestamp() + round * self.period.seconds

    def closing(self, round: int) -> float:
        return self.end(round) - self.window

    def moment(self, time: float) -> Moment:
        return Moment(closed=self._ended(time + self.window), ended=self._ended(time))

    def _ended(self, time: float) -> int:
        length = self.period.seconds or self.period.months * _MEAN_MONTH
        round = max(0, int((time - self.start.timestamp()) / length) - 1)
        while self.end(round + 1) <= time:
            round += 1
        return round

    def terms(self) -> dict[str, str]:
        """Months are counted in the start's own offset, so only for them does that matter."""
        start = self.start if self.period.months else self.start.astimezone(UTC)
        return {"start": start.isoformat(), "period": str(self.period)}

    @classmethod
    def from_terms(cls, terms: dict[str, Any]) -> Self:
        return cls(_instant(terms["start"]), _period(terms["period"]))


def written(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="seconds")


class Aggregation(Settings):
    """A secure sum, private against the server and `colluders` sites together.

    Every site gets the model and knows its own noise, so there is always one colluder. A sum is due `every`
    so many rounds, or on the default schedule. It has the least noise unless it loses more than `losses`
    members on the way.
    """

    kind: Literal["secure"]
    colluders: int = Field(ge=1, le=10**6)
    every: int | None = Field(default=None, ge=1, le=10**6)
    losses: int | None = Field(default=None, ge=0, le=1000)

    def tolerated(self, participants: int) -> int:
        return int(participants >= FEWEST_FOR_A_LOSS) if self.losses is None else self.losses

    def as_begun(self, begun: Mapping[str, Any] | None) -> Self:
        """A study that has started keeps its calendar. `begun` is what its folder stored of these keys."""
        return self.model_copy(update={"every": self.every or (begun or {}).get("every")})
