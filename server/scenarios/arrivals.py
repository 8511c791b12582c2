"""Deals records to sites and rounds. Each record or patient is dealt independently of all others."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from dpvger.base.files import Array
from dpvger.data.cells import each
from dpvger.studies.records import Records
from dpvger.studies.spelling import Lookup
from server.scenarios.scenario import Scenario

NO_SITE = -1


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


class Lots:
    """Draws that follow a record's id, or else its content, so that adding a record moves no other.

    `given` holds the sites and rounds that the data gives. They are part of a record's content.
    """

    def __init__(self, records: Records, seed: int, *given: Array | None) -> None:
        self._seed = seed
        if records.ids is not None:
            self._tickets = _hashed(text.encode(errors="replace") for text in records.ids.tolist())
            return
        contents = _hashed(map(_content, records.values))
        for column in (records.labels, *given):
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


def deal(
    scenario: Scenario,
    records: Records,
    sites: Array | None = None,
    rounds: Array | None = None,
    lots: Lots | None = None,
) -> Arrivals:
    """Draws lots for the sites and rounds that the data does not give."""
    lots = lots or Lots(records, scenario.seed, sites, rounds)
    if sites is None:
        sites = np.searchsorted(np.cumsum(scenario.shares), lots.draw("site"), side="right")
        sites[sites == len(scenario.sites)] = NO_SITE
    return Arrivals(
        records, sites, _rounds_by_lot(scenario, records.labels, lots) if rounds is None else rounds
    )


def sites_from(texts: Array, scenario: Scenario) -> Array:
    lookup = Lookup([(), *(site.takes for site in scenario.sites)])
    return each(texts.tolist(), lambda text: (lookup.find(text) or 0) - 1, np.int64)


def declared(scenario: Scenario) -> Array:
    """Whether each label arrives in each round; row 0 stands for no round."""
    every = scenario.data.labels
    rows = [[it.labels is None or label in it.labels for label in every] for it in scenario.rounds]
    return np.array([[False] * len(every), *rows])


def _rounds_by_lot(scenario: Scenario, labels: Array, lots: Lots) -> Array:
    """A label that several rounds declare is spread evenly over them."""
    draws, rounds = lots.draw("round"), np.zeros(len(labels), np.int64)
    for index, arrives in enumerate(declared(scenario).T):
        if len(when := np.flatnonzero(arrives)):
            own = labels == index
            rounds[own] = when[(draws[own] * len(when)).astype(int)]
    return rounds
