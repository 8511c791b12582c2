"""The secure sums that are under way: sites' offers, the rosters, and the masked shares that have come."""

import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import multimode
from typing import Literal

from dpvger.base.disk import read_limited, remove_partial_files, sync_folder, write_atomically
from dpvger.base.files import MAX_BYTES
from dpvger.base.settings import Settings
from dpvger.errors import InputError
from dpvger.summing.roster import MaskedShare, Offer, Roster, parse_masked

FOLDER = "pending"
ROSTER_FILE = "roster.json"


class _RosterFile(Settings):
    format: Literal[1] = 1
    roster: Roster


@dataclass
class PendingSum:
    """`shares` holds the last round and the SHA-256 of each member's that has come."""

    folder: Path
    roster: Roster
    shares: dict[str, tuple[int, str]] = field(default_factory=dict)
    spoiled: bool = False

    @property
    def missing(self) -> list[str]:
        """A sum that stays pending with none missing was spoiled: its masks do not cancel."""
        return sorted(self.roster.members.keys() - self.shares.keys())

    def path_of(self, site: str) -> Path:
        return self.folder / f"{site}.safetensors"

    def read(self, site: str) -> MaskedShare:
        return parse_masked(read_limited(self.path_of(site), MAX_BYTES), str(self.path_of(site)))


def pending_in(library: Path, warn: Callable[[str], None]) -> Iterator[PendingSum]:
    """What cannot be read is passed over. Sites send their shares again, and each names its roster."""
    for path in sorted((library / FOLDER).glob(f"*/{ROSTER_FILE}")):
        try:
            found = PendingSum(path.parent, _RosterFile.model_validate_json(path.read_bytes()).roster)
        except (OSError, ValueError):
            warn(f"{path}: is damaged, or of a later format. The sites will send their shares again.")
            continue
        for site in filter(lambda site: found.path_of(site).exists(), found.roster.members):
            try:
                share = found.read(site)
                found.shares[site] = (share.header.last, share.sha256)
            except InputError as error:
                warn(f"{error} The site will send it again.")
        yield found


class Sums:
    """A roster is on disk before any site sees it, and a share is never put on a second one.

    `last` is the study's last round. The first offer for a round waits `grace` seconds for the others.
    """

    def __init__(self, library: Path, last: int | None, grace: float, warn: Callable[[str], None]) -> None:
        self._folder, self._last, self._grace = library / FOLDER, last, grace
        self.pending = {each.roster.name: each for each in pending_in(library, warn)}
        self.offers: dict[str, list[Offer]] = {}
        self.served: Counter[int] = Counter()  # How many shares each round's opened sums hold.
        self._since: dict[int, float] = {}

    def name_rosters(self, connected: Collection[str]) -> None:
        """Latecomers keep their shares for the next sum, unless they are more than came in time."""
        taken = self._taken()
        rounds: defaultdict[int, list[tuple[str, Offer]]] = defaultdict(list)
        self.offers = {site: offers for site, offers in sorted(self.offers.items()) if site in connected}
        for site, offers in self.offers.items():
            for offer in offers:
                rounds[offer.round] += [] if offer.nonce in taken else [(site, offer)]
        self._since = {round: self._since.get(round, time.monotonic()) for round in rounds if rounds[round]}
        for round, since in self._since.items():
            sites = len({site for site, _ in rounds[round]})
            named = self.served[round] + sum(
                len(each.roster.members) for each in self.pending.values() if each.roster.round == round
            )
            complete = named + sites >= max(offer.cohort_size for _, offer in rounds[round])
            if (complete or time.monotonic() >= since + self._grace) and (
                round == self._last or sites > named
            ):
                for roster in _rosters(round, rounds[round]):
                    self._begin(roster)

    def over(self, sites: int) -> int:
        """The latest round for which the latecomers among so many sites can get no roster; or 0."""
        rounds = [round for round, shares in self.served.items() if 2 * shares >= sites]
        return max((round for round in rounds if round != self._last), default=0)

    def put_off(self, site: str, over: int) -> list[str]:
        """Forgets the site's offers that came too late, and returns their nonces, so that its shares grow."""
        offers = self.offers.get(site, [])
        late = {each.nonce for each in offers if each.round <= over}
        late -= self._taken() if late else set()
        offers[:] = [each for each in offers if each.nonce not in late]
        return sorted(late)

    def _taken(self) -> set[str]:
        return {nonce for each in self.pending.values() for nonce in each.roster.members.values()}

    def rosters_for(self, site: str) -> list[Roster]:
        """Those that wait for a share that the site still offers."""
        nonces = {offer.nonce for offer in self.offers.get(site, ())}
        return [each.roster for each in self.pending.values() if each.roster.members.get(site) in nonces]

    def keep(self, share: MaskedShare, data: bytes) -> PendingSum:
        """A roster that is not known here was named before the server was restored from a backup."""
        header = share.header
        found = self.pending.get(header.roster.name) or self._begin(header.roster)
        if header.site in found.shares or found.roster.digest != header.roster.digest:
            raise InputError(f"A share from {header.site}: is its second for one sum. The first stays.")
        write_atomically(found.path_of(header.site), data)
        found.shares[header.site] = (header.last, share.sha256)
        return found

    def drop(self, name: str) -> None:
        if found := self.pending.pop(name, None):
            (found.folder / ROSTER_FILE).unlink()
            shutil.rmtree(found.folder)

    def _begin(self, roster: Roster) -> PendingSum:
        folder = self._folder / roster.name
        folder.mkdir(parents=True, exist_ok=True)
        remove_partial_files(folder)
        write_atomically(folder / ROSTER_FILE, _RosterFile(roster=roster).model_dump_json().encode())
        sync_folder(self._folder)
        self.pending[roster.name] = PendingSum(folder, roster)
        return self.pending[roster.name]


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
