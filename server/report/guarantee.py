"""What (epsilon, delta) allows an attacker at best.

The attacker knows every other record and must say whether one more was used. Whatever the test, its rate of
hits is at most `e^epsilon * false alarms + delta`, and the same holds with the two answers swapped (Kairouz,
Oh and Viswanath, 2015). The bounds here use nothing else, so they hold for every kind of generator.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dpvger.privacy.accounting import Spent, across_sites, rounded_up, share_epsilon
from dpvger.secagg.masks import noise_part
from dpvger.secagg.share import MOST_STORED
from dpvger.studies.calendar import Aggregation
from server.core.results import Json
from server.report.figures import counted, exact

FALSE_ALARMS = 0.01
RESTORED = 0.25  # One restore costs a patient who is used again up to four times the mu^2 of a release.
WEAK_ABOVE = 0.99  # A budget that lets the attacker guess better than this promises next to nothing.
SEVERAL_SITES = (
    "A patient's records at k sites of one sum move the same total k times as far, under the same noise. "
    "That can cost far more than k times epsilon."
)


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
    """The bound for one who is at so many sites, whichever they are."""
    spent = [_spent(site) for site in sites.values()]
    counts = sorted({count for count in (1, 2, 3, 5, len(sites)) if 1 <= count <= len(sites)})
    return {count: Bound(*across_sites(spent, count)) for count in counts}


def in_sums(site: Json) -> bool:
    return site.get("aggregation") == "secure"


def _spent(site: Json) -> Spent:
    """A site in a sum may have changed its generator, and only `gaussian` is summed."""
    plain = not in_sums(site) or site["generator"] != "gaussian"
    return Spent(site["epsilon"], site["delta"], site.get("resumed", 0), summed=in_sums(site), plain=plain)


@dataclass(frozen=True)
class Summed:
    """`sites` are those in the secure sum. `shares` counts the masked shares in its opened `sums`.

    `noise` is the variance of all of these sums, in plain releases.
    """

    sites: list[str]
    colluders: int
    assumptions: list[str]
    sums: int
    shares: int
    noise: float
    unopened: list[Json]


def summed(results: Json) -> Summed | None:
    if not (aggregation := results.get("aggregation")):
        return None
    sites = {name: site for name, site in results["sites"].items() if in_sums(site)}
    colluders, sums = aggregation["colluders"], aggregation["sums"]
    losses = Aggregation(kind="secure", colluders=1, losses=aggregation.get("losses")).tolerated(len(sites))
    return Summed(
        sites=list(sites),
        colluders=colluders,
        assumptions=assumptions(colluders, losses, list(sites.values())) if sites else [],
        sums=len(sums),
        shares=sum(len(each["members"]) for each in sums),
        noise=sum(each["noise"] for each in sums),
        unopened=aggregation["unopened"],
    )


def assumptions(colluders: int, losses: int, sites: Sequence[Json]) -> list[str]:
    """What the guarantee of these sites, which are in the secure sum, rests on. Each is a paragraph."""
    return [
        f"No more than {counted(colluders, 'site')} may side with the server, over the whole study. One that "
        "has left still counts, and so does one whose key was stolen.",
        "All other sites must add their part of the noise, as the shipped software does. Nobody can check "
        "that they did, and one that does not counts as siding with the server.",
        "The cryptography (X25519, HKDF and AES) must hold, and each site must have checked the others' "
        "keys. Whoever keeps the messages and later breaks it sees each share with only its site's "
        "part of the noise.",
        *share_terms(sites, noise_part(len(sites), colluders, losses), "`aggregation: plain`"),
    ]


def share_terms(
    sites: Sequence[Json], part: float = 1, way_out: str = "`aggregation: plain`, or a `release_every`,"
) -> list[str]:
    """What keeping a share asks of these sites, if it leaves with `part` of a release's variance."""
    worst = max(map(_spent, sites), key=lambda spent: spent.mu)
    on_disk, restored = (
        rounded_up(share_epsilon(worst, each)) for each in (min(part, MOST_STORED), RESTORED)
    )
    return [
        "Until it leaves, a site's share stays on its disk, after the records are deleted and beyond the "
        "reach of erasure. It is hidden under a pad that only the server's sealing key takes off; or the "
        "site's own key, in a simulation and until the site has first reached the server.",
        "Nobody who has that key may see the site's disk. With both, one look at a share has epsilon up to "
        f"{on_disk:,.2f} at delta {exact(worst.delta)}, and two looks give the exact sums of the records in "
        "between.",
        "The site's folder must not be put back from a copy. Doing so once can take a patient to an "
        f"epsilon up to {restored:,.2f}, and each further time adds more.",
        f"A site declines to keep a share with {way_out} in its own file. Each batch then leaves as a plain "
        "release, which needs none of these terms, and adds its own noise to the model.",
    ]


def against(colluders: int) -> str:
    return f"against the server together with up to {counted(colluders, 'site')}, and no more"
