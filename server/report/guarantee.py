"""What (epsilon, delta) allows an attacker at best.

The attacker knows every other record and must say whether one more was used. Whatever the test, its rate of
hits is at most `e^epsilon * false alarms + delta`, and the same holds with the two answers swapped (Kairouz,
Oh and Viswanath, 2015). The bounds here use nothing else, so they hold for every kind of generator.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from server.core.results import Json

FALSE_ALARMS = 0.01
WEAK_ABOVE = 0.99  # A budget that lets the attacker guess better than this promises next to nothing.


@dataclass(frozen=True)
class Bound:
    epsilon: float
    delta: float

    @property
    def guess(self) -> float:
        """The share of right answers when "used" and "not used" are equally likely beforehand."""
        return min(1.0, 1 - (1 - self.delta) * math.exp(-self.epsilon) / (1 + math.exp(-self.epsilon)))

    @property
    def weak(self) -> bool:
        return self.guess > WEAK_ABOVE

    def hits(self, false_alarms: float = FALSE_ALARMS) -> float:
        """The share of those used that a test finds, if it wrongly names `false_alarms` of those not used."""
        direct = math.exp(min(self.epsilon, 700)) * false_alarms + self.delta
        swapped = 1 - math.exp(-self.epsilon) * (1 - false_alarms - self.delta)
        return min(1.0, direct, swapped)


def at_most(share: float) -> str:
    """An upper bound as a percentage, rounded up."""
    return f"{math.ceil(share * 1000) / 10:g}%"


def statements(sites: dict[str, Json]) -> dict[Bound, list[str]]:
    """The sites that have each budget."""
    names = defaultdict(list)
    for name, site in sites.items():
        names[Bound(site["epsilon"], site["delta"])].append(name)
    return dict(names)


def overlaps(sites: dict[str, Json]) -> dict[int, Bound]:
    """The bound for one who is at so many sites, whichever they are: epsilons add, and so do deltas."""
    epsilons = sorted((site["epsilon"] for site in sites.values()), reverse=True)
    deltas = sorted((site["delta"] for site in sites.values()), reverse=True)
    counts = sorted({count for count in (1, 2, 3, 5, len(sites)) if 1 <= count <= len(sites)})
    return {count: Bound(math.fsum(epsilons[:count]), math.fsum(deltas[:count])) for count in counts}
