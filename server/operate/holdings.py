"""What a server's folder holds of each site and each secure sum, read while the server runs or not."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dpvger.errors import InputError
from dpvger.release import Header, load_release
from server.core.sums import PendingSum, pending_in
from server.core.withdrawn import Withdrawn, is_sum, shelved


@dataclass(frozen=True)
class Holding:
    """A site's share of the `sum` of that name, with its rounds `first` to `last`."""

    sum: str
    site: str
    first: int
    last: int
    sha256: str


class SumsHeld:
    """Opened sums are in `totals`, and the others in `pending`. None of them is withdrawn."""

    def __init__(self, library: Path, withdrawn: Withdrawn) -> None:
        self.totals: dict[str, Header] = {}
        for name, _, path in shelved(library):
            with suppress(InputError):
                if is_sum(name) and path.suffix != ".refused" and name not in withdrawn.sites:
                    self.totals[name] = load_release(path).header
        self.pending: dict[str, PendingSum] = {
            each.roster.name: each
            for each in pending_in(library, lambda warning: None)
            if each.roster.name not in self.totals and not withdrawn.bars(each.roster)
        }

    def opened(self) -> list[Holding]:
        return [
            Holding(name, site, own.first, own.last, own.sha256)
            for name, header in self.totals.items()
            for site, own in (header.sum.members if header.sum else {}).items()
        ]

    def waiting(self) -> list[Holding]:
        return [
            Holding(name, site, own.first, own.round, own.sha256)
            for name, each in self.pending.items()
            for site, own in each.shares.items()
        ]
