"""The secure sums under way: their rosters and the masked shares that have come, on disk."""

import shutil
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from dpvger.base.disk import read_limited, remove_partial_files, sync_folder, write_atomically
from dpvger.base.files import MAX_BYTES
from dpvger.base.settings import Settings
from dpvger.errors import InputError
from dpvger.federation.protocol import Held
from dpvger.secagg.coordinator import Coordinator
from dpvger.secagg.messages import MaskedShare, Roster, parse_masked

FOLDER = "pending"
ROSTER_FILE = "roster.json"


class _RosterFile(Settings):
    format: Literal[1] = 1
    roster: Roster


@dataclass
class PendingSum:
    """`shares` holds the members' that have come."""

    folder: Path
    roster: Roster
    shares: dict[str, Held] = field(default_factory=dict)
    spoiled: bool = False

    @property
    def missing(self) -> list[str]:
        """A sum that stays pending with none missing was spoiled: its masks do not cancel."""
        return sorted(self.roster.members.keys() - self.shares.keys())

    def path_of(self, site: str) -> Path:
        return self.folder / f"{site}.safetensors"

    def read(self, site: str) -> MaskedShare:
        return parse_masked(read_limited(self.path_of(site), MAX_BYTES), str(self.path_of(site)))


def _held(share: MaskedShare) -> Held:
    return Held(share.header.first, share.header.last, share.sha256, pending=True)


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
                found.shares[site] = _held(found.read(site))
            except InputError as error:
                warn(f"{error} The site will send it again.")
        yield found


class Sums:
    """Stores what the `coordinator` must not forget."""

    def __init__(self, library: Path, last: int | None, grace: float, warn: Callable[[str], None]) -> None:
        self._folder = library / FOLDER
        self.pending = {each.roster.name: each for each in pending_in(library, warn)}
        self.coordinator = Coordinator(last, grace)
        self._note_rosters()

    def name_rosters(self, connected: Collection[str]) -> None:
        named, rosters = self.coordinator.name_rosters(connected, time.monotonic())
        for roster in rosters:
            self._begin(roster)
        self.coordinator = named

    def _note_rosters(self) -> None:
        rosters = {name: each.roster for name, each in self.pending.items()}
        self.coordinator = replace(self.coordinator, rosters=rosters)

    def keep(self, share: MaskedShare, data: bytes) -> PendingSum:
        """A roster that is not known here was named before the server was restored from a backup."""
        header = share.header
        found = self.pending.get(header.roster.name) or self._begin(header.roster)
        if header.site in found.shares or found.roster.digest != header.roster.digest:
            raise InputError(f"A share from {header.site}: is its second for one sum. The first stays.")
        write_atomically(found.path_of(header.site), data)
        found.shares[header.site] = _held(share)
        return found

    def drop(self, name: str) -> None:
        if found := self.pending.pop(name, None):
            self._note_rosters()
            (found.folder / ROSTER_FILE).unlink()
            shutil.rmtree(found.folder)

    def _begin(self, roster: Roster) -> PendingSum:
        folder = self._folder / roster.name
        folder.mkdir(parents=True, exist_ok=True)
        remove_partial_files(folder)
        write_atomically(folder / ROSTER_FILE, _RosterFile(roster=roster).model_dump_json().encode())
        sync_folder(self._folder)
        self.pending[roster.name] = PendingSum(folder, roster)
        self._note_rosters()
        return self.pending[roster.name]
