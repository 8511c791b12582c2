"""Deals records to sites and rounds. Each record or patient is dealt independently of all others."""

import hashlib
from dataclasses import dataclass

import numpy as np

from dpvger.data.records import Records
from dpvger.files import Array
from server.simulate.scenario import Scenario


@dataclass(frozen=True)
class Arrivals:
    """Per record, its site's position in the scenario (-1 for none) and its round (0 for never)."""

    records: Records
    sites: Array
    rounds: Array

    def at(self, site: int, round: int) -> Records:
        return self.records.take(np.flatnonzero((self.sites == site) & (self.rounds == round)))


def lots(records: Records, seed: int, purpose: str) -> Array:
    """A number in [0, 1) for each record; all records of one id draw the same."""
    key = hashlib.sha256(f"{seed} {purpose}".encode()).digest()
    if records.ids is None:
        return np.random.default_rng(list(key)).random(len(records))
    digests = (
        hashlib.blake2b(each.encode(), key=key, digest_size=8).digest() for each in records.ids.tolist()
    )
    return (np.frombuffer(b"".join(digests), "<u8") >> np.uint64(11)) * 2.0**-53


def deal(scenario: Scenario, records: Records) -> Arrivals:
    """A label that several rounds declare is spread evenly over them."""
    sites = np.searchsorted(np.cumsum(scenario.shares), lots(records, scenario.seed, "site"), side="right")
    sites[sites == len(scenario.sites)] = -1
    draws, rounds = lots(records, scenario.seed, "round"), np.zeros(len(records), np.int64)
    for index, label in enumerate(scenario.data.labels):
        when = [n for n, each in enumerate(scenario.rounds, 1) if each.labels is None or label in each.labels]
        if when:
            own = records.labels == index
            rounds[own] = np.array(when)[(draws[own] * len(when)).astype(int)]
    return Arrivals(records, sites, rounds)
