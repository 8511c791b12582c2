"""What a folder of releases holds: releases, sums under way, and tombstones.

An `Index` changes nothing, so a server may be running in the folder. The `Library` adds the writing.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from dpvger.base.disk import read_limited, remove_partial_files, sync_folder, write_atomically
from dpvger.base.files import MAX_BYTES
from dpvger.base.settings import Settings
from dpvger.errors import InputError
from dpvger.release import Contribution, Header, Release, parse_release
from dpvger.secagg.messages import Answer, MaskedShare, Roster, parse_answer, parse_masked
from dpvger.secagg.opening import NOTHING, Opening, Total

TOMBSTONES = "withdrawn.json"
ROSTER_FILE = "roster.json"
SUM_NAME = re.compile(r"sum-[0-9a-f]{16}")
_FILE_NAME = re.compile(r"(.+)-(\d+)\.safetensors(\.refused)?")


class Shelf:
    """The files under a folder of releases, by their relative names."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def names(self, pattern: str) -> list[str]:
        return sorted(path.relative_to(self.folder).as_posix() for path in self.folder.glob(pattern))

    def read(self, name: str) -> bytes:
        return read_limited(self.folder / name, MAX_BYTES)

    def write(self, name: str, data: bytes) -> None:
        if not (path := self.folder / name).parent.is_dir():
            path.parent.mkdir(parents=True)
            sync_folder(path.parent.parent)
        write_atomically(path, data)

    def remove(self, name: str) -> None:
        shutil.rmtree(path) if (path := self.folder / name).is_dir() else path.unlink(missing_ok=True)

    def tidy(self) -> None:
        """Only the folder's sole writer may call this."""
        self.folder.mkdir(parents=True, exist_ok=True)
        remove_partial_files(self.folder)

    def release(self, name: str) -> Release:
        return parse_release(self.read(name), str(self.folder / name))


def file_name(name: str, round: int) -> str:
    """`name` is a site's or a sum's."""
    return f"{name}-{round:04d}.safetensors"


class Withdrawn(Settings):
    """Tombstones, which only the operator writes. `sites` may send nothing.

    `releases` keeps each SHA-256, so that a rollback is still noticed. A withdrawn sum is among `sites`, by
    its name, and its shares are among their members' `releases`.
    """

    format: Literal[1] = 1
    sites: tuple[str, ...] = ()
    releases: dict[str, dict[int, str]] = Field(default_factory=dict)

    @classmethod
    def load(cls, library: Path) -> Self:
        return cls.of(Shelf(library))

    @classmethod
    def of(cls, shelf: Shelf) -> Self:
        try:
            return (
                cls.model_validate(json.loads(shelf.read(TOMBSTONES))) if shelf.names(TOMBSTONES) else cls()
            )
        except ValueError:
            raise InputError(
                f"{shelf.folder / TOMBSTONES}: is damaged, or of a later format. Restore it: without it, "
                "withdrawn releases would come back."
            ) from None

    def save(self, library: Path) -> None:
        write_atomically(library / TOMBSTONES, self.model_dump_json(indent=1).encode())

    def covers(self, site: str, round: int) -> bool:
        return site in self.sites or round in self.releases.get(site, ())

    def bars(self, roster: Roster) -> bool:
        """Whether its sum can never enter the library."""
        return roster.name in self.sites


class RosterFile(Settings):
    """The roster, and what the server has decided of its sum: see `Opening`."""

    format: Literal[1, 2] = 2
    roster: Roster
    since: float = 0.0
    lost: tuple[str, ...] = ()
    final: bool = False


@dataclass
class PendingSum:
    """A sum under way, and its files. One that is `spoiled` has masks that do not cancel.

    `so_far` adds up the shares that this process has taken in, so that it need not read them again.
    """

    shelf: Shelf
    opening: Opening
    spoiled: bool = False
    so_far: Total = NOTHING

    @property
    def roster(self) -> Roster:
        return self.opening.roster

    @property
    def contributions(self) -> Mapping[str, Contribution]:
        return self.opening.shares

    @property
    def missing(self) -> list[str]:
        """The members that it waits for. A sum that stays pending with none missing was spoiled."""
        opening = self.opening
        return sorted(opening.missing | (opening.lost & opening.shares.keys()))

    @property
    def place(self) -> str:
        return f"pending/{self.roster.name}"

    def file(self, site: str, answer: bool = False) -> str:
        return f"{self.place}/{site}.{'answer' if answer else 'safetensors'}"

    def read(self, site: str) -> MaskedShare:
        return parse_masked(self.shelf.read(name := self.file(site)), str(self.shelf.folder / name))

    def read_answer(self, site: str) -> Answer:
        return parse_answer(self.shelf.read(name := self.file(site, True)), str(self.shelf.folder / name))

    def final_answers(self, group: Iterable[str]) -> Iterator[Answer]:
        """One that was damaged on this disk has no words."""
        for site in group:
            try:
                yield self.read_answer(site)
            except InputError:
                yield Answer(self.opening.answers[site])

    def save(self, opening: Opening) -> None:
        """The decisions are stored before they count."""
        lost = tuple(sorted(opening.lost))
        stored = RosterFile(roster=opening.roster, since=opening.since, lost=lost, final=opening.final)
        self.shelf.write(f"{self.place}/{ROSTER_FILE}", stored.model_dump_json().encode())
        self.opening = opening


@dataclass(frozen=True)
class Entry:
    """A release's file. A site's own is known by its name alone, so it has no `header` and no hash here."""

    file: str
    name: str
    round: int
    contributions: Mapping[str, Contribution]
    header: Header | None = None

    @property
    def refused(self) -> bool:
        return not self.file.endswith(".safetensors")


class Index:
    """`entries` has every release's file, and `releases` those that count. Sums come last, by round."""

    def __init__(self, shelf: Shelf | Path, warn: Callable[[str], None] = lambda warning: None) -> None:
        self.shelf = Shelf(shelf) if isinstance(shelf, Path) else shelf
        self.withdrawn, self._warn = Withdrawn.of(self.shelf), warn
        names = filter(None, map(_FILE_NAME.fullmatch, self.shelf.names("*.safetensors*")))
        entries = [self._entry(each[0], each[1], int(each[2])) for each in names]
        self.entries = sorted(entries, key=lambda each: each.round if each.header else 0)
        self.releases = [each for each in self.entries if not (each.refused or self.is_withdrawn(each))]
        self.totals = {each.name: each.header for each in self.releases if each.header}

    def _entry(self, file: str, name: str, round: int) -> Entry:
        if not SUM_NAME.fullmatch(name):
            return Entry(
                file,
                name,
                round,
                {name: Contribution.model_construct(first=round, last=round, part=1, sha256="")},
            )
        with suppress(InputError):
            release = self.shelf.release(file)
            return Entry(file, name, round, release.contributions, release.header)
        return Entry(file, name, round, {})

    def is_withdrawn(self, entry: Entry) -> bool:
        return self.withdrawn.covers(entry.name, entry.round) or any(
            self.withdrawn.covers(site, own.last) for site, own in entry.contributions.items()
        )

    def load(self, site: str | None = None) -> Iterator[Release]:
        """All releases, or one site's plain ones, one in memory at a time."""
        return (self.shelf.release(each.file) for each in self.releases if site in (None, each.name))

    def rosters(self) -> Iterator[PendingSum]:
        """What cannot be read is passed over. Sites send their shares again, and each names its roster."""
        for name in self.shelf.names(f"pending/*/{ROSTER_FILE}"):
            try:
                stored = RosterFile.model_validate_json(self.shelf.read(name))
            except ValueError:
                self._warn(
                    f"{self.shelf.folder / name}: is damaged, or of a later format. Sites will send again."
                )
                continue
            found = PendingSum(
                self.shelf, Opening(stored.roster, stored.since, frozenset(stored.lost), stored.final)
            )
            present = set(self.shelf.names(f"{found.place}/*"))
            for site in stored.roster.members:
                try:
                    if found.file(site) in present:
                        found.opening = found.opening.with_share(found.read(site))
                    if found.file(site, True) in present:
                        found.opening = found.opening.with_answer(found.read_answer(site).header)
                except InputError as error:
                    self._warn(f"{error} The site will send it again.")
            yield found

    @cached_property
    def pending(self) -> dict[str, PendingSum]:
        """The sums that may yet be opened."""
        found = (each for each in self.rosters() if not self.withdrawn.bars(each.roster))
        return {each.roster.name: each for each in found if each.roster.name not in self.totals}
