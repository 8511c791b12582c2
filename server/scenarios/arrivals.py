"""Splits records among sites and rounds by a hash, so that no record or patient moves any other."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dpvger.base.files import Array
from dpvger.data.cells import each, each_day
from dpvger.data.dates import ORDERS, date_readings, day_at, day_of, follow_up_end, slack_of
from dpvger.data.source import Data
from dpvger.errors import InputError
from dpvger.studies.records import Records
from dpvger.studies.spelling import Lookup, captured, tidy
from server.scenarios.scenario import Round, Scenario

NO_SITE = UNREADABLE = -1


@dataclass(frozen=True)
class Arrivals:
    """Per record, its site's position in the scenario (NO_SITE for none) and its round (0 for never)."""

    records: Records
    sites: Array
    rounds: Array

    def at(self, site: int, round: int) -> Records:
        return self.records.take(np.flatnonzero((self.sites == site) & (self.rounds == round)))

    def take(self, rows: Array) -> Self:
        """`rows` is a mask."""
        return (
            self if rows.all() else type(self)(self.records.take(rows), self.sites[rows], self.rounds[rows])
        )


class HashedSplit:
    """Draws that follow a record's id, or else its content, so that adding a record moves no other.

    `given` holds the sites and rounds that the data gives. They are part of a record's content.
    """

    def __init__(self, records: Records, seed: int, *given: Array | None) -> None:
        self._seed = seed
        if records.ids is not None:
            self._tickets = _hashed(text.encode(errors="replace") for text in records.ids.tolist())
            return
        contents = _hashed(map(_content, records.values))
        outcomes = () if records.outcomes is None else records.outcomes.T.view(np.uint32)
        for column in (records.labels, *outcomes, *given):
            if column is not None:
                contents = _mixed(contents + column.astype(np.uint64))
        # Equal records are numbered, or they would all share one fate.
        order = np.argsort(contents, kind="stable")
        copies = np.empty(len(order), np.uint64)
        copies[order] = np.arange(len(order)) - np.searchsorted(contents[order], contents[order])
        self._tickets = _mixed(contents + copies)

    def draw(self, purpose: str) -> Array:
        """A number in [0, 1) for each record."""
        salt = _hashed([f"{self._seed} {purpose}".encode()])
        return (_mixed(self._tickets ^ salt) >> np.uint64(11)) * 2.0**-53


def _content(row: Array) -> bytes:
    """An 8-bit image stays the same when a 16-bit neighbour has widened the array."""
    if row.dtype == np.uint16 and not (row % 257).any():
        row = (row // 257).astype(np.uint8)
    return row.tobytes()


def _hashed(contents: Iterable[bytes]) -> Array:
    return np.frombuffer(b"".join(hashlib.sha256(content).digest()[:8] for content in contents), "<u8")


def _mixed(numbers: Array) -> Array:
    """The finaliser of SplitMix64."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(numbers ^ (numbers >> np.uint64(31)))


def assign(
    scenario: Scenario,
    records: Records,
    sites: Array | None = None,
    rounds: Array | None = None,
    split: HashedSplit | None = None,
) -> Arrivals:
    """Draws the sites and rounds that the data does not give."""
    split = split or HashedSplit(records, scenario.seed, sites, rounds)
    if sites is None:
        sites = np.searchsorted(np.cumsum(scenario.shares), split.draw("site"), side="right")
        sites[sites == len(scenario.sites)] = NO_SITE
    return Arrivals(
        records, sites, _rounds_by_hash(scenario, records.labels, split) if rounds is None else rounds
    )


def sites_from(texts: Array, scenario: Scenario) -> Array:
    lookup = Lookup([(), *(site.takes for site in scenario.sites)])
    return each(texts.tolist(), lambda text: (lookup.find(text) or 0) - 1, np.int64)


def declared(scenario: Scenario) -> Array:
    """Whether each label arrives in each round; row 0 stands for no round."""
    every = scenario.data.labels
    rows = [[it.labels is None or label in it.labels for label in every] for it in scenario.rounds]
    return np.array([[False] * len(every), *rows])


def _rounds_by_hash(scenario: Scenario, labels: Array, split: HashedSplit) -> Array:
    """A label that several rounds declare is spread evenly over them."""
    draws, rounds = split.draw("round"), np.zeros(len(labels), np.int64)
    for index, arrives in enumerate(declared(scenario).T):
        if len(when := np.flatnonzero(arrives)):
            own = labels == index
            rounds[own] = when[(draws[own] * len(when)).astype(int)]
    return rounds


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

    days = (
        (each if data.round_pattern else each_day)(texts.tolist(), days_of, np.int64)
        .reshape(-1, len(ORDERS))
        .T
    )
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


def after_follow_up(numbers: Array, texts: Array, rounds: Sequence[Round], data: Data) -> Array:
    """Each row's round, put off until its follow-up has passed, as by a hospital that exports it again.

    It is 0 if the study ends first. `texts` holds the index dates.
    """
    assert data.follow_up is not None
    period, today = data.follow_up.period, day_at()
    passed = each_day(
        texts.tolist(),
        lambda it: follow_up_end(day_of(it, data.date_order, today) + slack_of(it), period) + 1,
        int,
    )
    first = np.searchsorted([it.end.toordinal() for it in rounds if it.end], passed) + 1
    return np.where(numbers > 0, np.maximum(numbers, first) * (first <= len(rounds)), numbers)


def first_rows(arrivals: Arrivals, site: int) -> Array:
    """A site's rows as they arrive. As at a real site, an id gives its first row and no other."""
    rows = np.flatnonzero((arrivals.sites == site) & (arrivals.rounds > 0))
    if arrivals.records.order is not None:
        rows = rows[arrivals.records.take(rows).ranked()]
    rows = rows[np.argsort(arrivals.rounds[rows], kind="stable")]
    if arrivals.records.ids is None:
        return rows
    return rows[np.sort(np.unique(arrivals.records.ids[rows], return_index=True)[1])]
