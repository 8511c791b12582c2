"""The batches that a scenario's sites would release, without their folders and ledgers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dpvger.base.files import Array
from dpvger.errors import InputError
from dpvger.measure.settings import GeneratorSettings
from dpvger.privacy.budget import Budget
from server.scenarios.arrivals import Arrivals
from server.scenarios.scenario import Scenario, SiteSettings


@dataclass(frozen=True)
class Window:
    """The rounds that feed one release, which is made at the end of the last."""

    first: int
    last: int


@dataclass(frozen=True)
class Batch:
    """`labels` are those declared, and `rows` index the arrivals. `variance` is its noise over one site's."""

    site: str
    budget: Budget
    generator: GeneratorSettings
    round: int
    labels: tuple[str, ...]
    rows: Array
    variance: float = 1


def windows(scenario: Scenario, site: SiteSettings) -> Iterator[Window]:
    """Those whose release reaches the server: not the last ones of a site that stays offline."""
    timetable, closed = scenario.timetable, 0
    last_online = max(set(range(1, len(scenario.rounds) + 1)) - set(site.offline), default=0)
    while (round := timetable.next_release(closed, site.release_every)) and round <= last_online:
        yield Window(closed + 1, round)
        closed = round


def first_rows(arrivals: Arrivals, site: int) -> Array:
    """A site's rows as they arrive. As at a real site, an id gives its first row and no other."""
    rows = np.flatnonzero((arrivals.sites == site) & (arrivals.rounds > 0))
    rows = rows[np.argsort(arrivals.rounds[rows], kind="stable")]
    if arrivals.records.ids is None:
        return rows
    return rows[np.sort(np.unique(arrivals.records.ids[rows], return_index=True)[1])]


def batches_of(scenario: Scenario, arrivals: Arrivals) -> list[Batch]:
    """By round, then by site."""
    batches, timetable, every = [], scenario.timetable, tuple(scenario.data.labels)
    for index, site in enumerate(scenario.sites):
        rows = first_rows(arrivals, index)
        rounds, policy = arrivals.rounds[rows], scenario.policy(site)
        for window in windows(scenario, site):
            own = rows[(window.first <= rounds) & (rounds <= window.last)]
            labels = timetable.declared(window.first, window.last, every)
            batches.append(Batch(site.name, policy.privacy, policy.generator, window.last, labels, own))
    if not any(batch.labels for batch in batches):
        raise InputError(
            "sites: no release reaches the server. Take the last round out of a site's `offline`."
        )
    return sorted(batches, key=lambda batch: batch.round)
