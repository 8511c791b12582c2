"""Which rounds of which sites a scenario's secure sums hold. It follows from the calendar alone."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from server.scenarios.batches import Window, windows
from server.scenarios.scenario import Scenario, summing_sites


@dataclass(frozen=True)
class Gathering:
    """The shares that the server adds in `round`, by site, for the sum that was `due` then or earlier.

    Shares that differ in budget or hints go into separate sums.
    """

    round: int
    due: int
    colluders: int
    shares: dict[str, Window]


def gatherings(scenario: Scenario) -> Iterator[Gathering]:
    """A site that is offline for a sum waits for the next, unless more sites are late than came in time."""
    if not (aggregation := scenario.aggregation):
        return
    sites, last = summing_sites(scenario), len(scenario.rounds)
    folds = {site.name: {window.last: window for window in windows(scenario, site)} for site in sites}
    shares: dict[str, Window] = {}
    ready: set[str] = set()
    served: Counter[int] = Counter()
    for round in range(1, last + 1):
        for name, own in folds.items():
            if round in own:
                shares[name] = Window(shares.get(name, own[round]).first, round)
        due = aggregation.latest_sum(round, last)
        ready = set(shares) if due == round else ready
        online = [site.name for site in sites if site.name in ready and round not in site.offline]
        if len(online) > served[due]:
            served[due] += len(online)
            ready -= set(online)
            yield Gathering(round, due, aggregation.colluders, {name: shares.pop(name) for name in online})
