"""The server's side of the secure sum, as a state machine. A step returns a new state, and stores nothing."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from statistics import multimode
from typing import Self

from dpvger.secagg.messages import MAX_SUMS, FromMember, Offer, Roster, ToMember, hints_digest
from dpvger.secagg.opening import Opening


@dataclass(frozen=True)
class Coordinator:
    """`last` is the study's last round. The first offer for a round waits `grace` seconds for the others.

    `openings` are the sums under way, and `served` counts the shares in each round's opened sums. The caller
    must store a roster before any site sees it, as a share goes on a second one only if it is called lost.
    """

    last: int | None
    grace: float
    openings: Mapping[str, Opening] = field(default_factory=dict)
    served: Mapping[int, int] = field(default_factory=dict)
    hints: str = "{}"
    seal: str | None = None
    offers: Mapping[str, list[Offer]] = field(default_factory=dict)
    hints_held: Mapping[str, str | None] = field(default_factory=dict)
    first_offered: Mapping[int, float] = field(default_factory=dict)

    def receive(self, site: str, reply: FromMember) -> Self:
        """A site's offers last until its next reply."""
        offers = {**self.offers, site: (reply.offers or [])[:MAX_SUMS]}
        held = self.hints_held if reply.offers is None else {**self.hints_held, site: reply.hints}
        return replace(self, offers=offers, hints_held=held)

    def name_rosters(self, connected: Collection[str], now: float) -> tuple[Self, list[Roster]]:
        """Latecomers keep their shares for the next sum, unless they are more than came in time."""
        offers = {site: own for site, own in sorted(self.offers.items()) if site in connected}
        rounds, taken, new = defaultdict[int, list[tuple[str, Offer]]](list), self._taken(), list[Roster]()
        for site, own in offers.items():
            for offer in own:
                if offer.nonce not in taken:
                    rounds[offer.round].append((site, offer))
        since = {round: self.first_offered.get(round, now) for round in rounds}
        for round, waiting in rounds.items():
            sites = len({site for site, _ in waiting})
            named = self.served.get(round, 0)
            named += sum(len(each.survivors) for each in self.openings.values() if each.roster.round == round)
            complete = named + sites >= max(offer.cohort_size for _, offer in waiting)
            if (complete or now >= since[round] + self.grace) and (round == self.last or sites > named):
                new += _rosters(round, waiting)
        return replace(self, offers=offers, first_offered=since), new

    def news(self, site: str) -> ToMember:
        """The rosters that wait for a share which the site still offers, its calls, and any new hints."""
        nonces = {offer.nonce for offer in self.offers.get(site, ())}
        stale = site in self.hints_held and self.hints_held[site] != hints_digest(self.hints)
        own = [each for each in self.openings.values() if site in each.roster.members]
        rosters = [it.roster for it in own if site in it.survivors and it.roster.members[site] in nonces]
        calls = [call for each in own if (call := each.call(site))]
        return ToMember.model_construct(
            rosters=rosters[:MAX_SUMS], calls=calls[:MAX_SUMS], hints=self.hints if stale else "", late=[]
        )

    def address(self, site: str, sites: int) -> tuple[Self, ToMember]:
        """Adds to the `news` which of the site's offers came too late, and forgets them, so that they grow.

        A round is over once the latecomers among so many `sites` can get no roster for it.
        """
        rounds = (
            round for round, shares in self.served.items() if 2 * shares >= sites and round != self.last
        )
        over, own = max(rounds, default=0), self.offers.get(site, [])
        late = {each.nonce for each in own if each.round <= over}
        late -= self._taken() if late else set()
        state = (
            replace(self, offers={**self.offers, site: [it for it in own if it.nonce not in late]})
            if late
            else self
        )
        return state, self.news(site).model_copy(
            update={"over": over, "late": sorted(late), "seal": self.seal}
        )

    def _taken(self) -> set[str]:
        return {each.roster.members[site] for each in self.openings.values() for site in each.survivors}


def _rosters(round: int, offers: list[tuple[str, Offer]]) -> list[Roster]:
    """One for each agreement. A site with two shares of one agreement is on two rosters.

    A sum holds the scores of the model that most of its members scored.
    """
    seen: Counter[tuple[str, str]] = Counter()
    groups: defaultdict[tuple[str, int], dict[str, Offer]] = defaultdict(dict)
    for site, offer in offers:
        seen[site, offer.agreement] += 1
        groups[offer.agreement, seen[site, offer.agreement]][site] = offer
    return [
        Roster(
            round=round,
            agreement=key,
            members={site: offer.nonce for site, offer in members.items()},
            binning=next(iter(multimode(each.binning for each in members.values() if each.binning)), None),
        )
        for (key, _), members in groups.items()
    ]
