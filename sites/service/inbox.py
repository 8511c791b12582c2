"""The folder into which a hospital drops its exports, and the one for those that cannot be used.

A file's name may be a patient's, so no name is logged. Everything here expires, finished or not.
"""

import fcntl
import os
import re
import secrets
import shutil
import signal
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dpvger.base.disk import UNFINISHED, sync_folder
from dpvger.errors import InputError
from dpvger.studies.calendar import Calendar

INBOX = "inbox"
REJECTED = "rejected"
REASON = "why-rejected.txt"
AFTER_THE_END = "after-the-end"  # Marks a file that was rejected only because the study had ended.
_REJECTED_NAME = re.compile(r"(\d+)-[0-9a-f]{8}")

Signature = tuple[int, int, int]


@dataclass
class InboxEntry:
    """A file or folder in the inbox. `first` is when it appeared; `changed`, when it last changed."""

    path: Path
    mark: str
    first: float
    round: int
    signature: Signature | None = None
    changed: float = 0.0
    retry_at: float = 0.0
    taken: bool = False


class Inbox:
    def __init__(self, folder: Path, calendar: Calendar, settle: float, memory: dict[str, float]) -> None:
        """`memory` is what `remembered` gave before a restart."""
        self.folder, self.rejected = folder / INBOX, folder / REJECTED
        self._calendar, self._settle, self._memory = calendar, settle, memory
        self._entries: dict[tuple[str, int], InboxEntry] = {}
        self._looked: float | None = None

    def look(self, now: float) -> None:
        if self.folder.is_symlink():
            self._entries = {}
            raise InputError(f"{self.folder}: is a link, and files in it get deleted. Make it a real folder.")
        self.folder.mkdir(exist_ok=True)
        entries = {}
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                status = path.lstat()
                key = (path.name, status.st_ino)
                entry = entries[key] = self._entries.get(key) or self._appeared(path, status, now)
                entry.mark = _mark(status)
                if (signature := _signature(path)) != entry.signature:
                    entry.signature, entry.changed, entry.taken = signature, now, False
        self._entries, self._looked = entries, now

    def _appeared(self, path: Path, status: os.stat_result, now: float) -> InboxEntry:
        first = now
        if self._looked is None:  # It came while the site was down.
            first = self._memory.get(_mark(status), now - max(0.0, time.time() - status.st_ctime))
        return InboxEntry(path, _mark(status), first, self.round_of(first))

    def round_of(self, finished: float) -> int:
        return self._calendar.moment(finished + self._settle).closed + 1

    def remembered(self) -> dict[str, float]:
        return {entry.mark: entry.first for entry in self._entries.values()}

    def waiting(self) -> list[InboxEntry]:
        """Oldest first, without those whose names say that they are unfinished."""
        entries = (entry for entry in self._entries.values() if entry.signature and not entry.taken)
        return sorted(entries, key=lambda entry: (entry.first, entry.path.name))

    def unfinished(self, through: int) -> bool:
        """Whether a file of round `through` or before still has an unfinished name."""
        return any(entry.signature is None and entry.round <= through for entry in self._entries.values())

    def ready(self, now: float) -> InboxEntry | None:
        """The oldest that has stood still for long enough, and that nobody has open for writing."""
        for entry in self.waiting():
            settled = now >= entry.changed + self._settle and time.monotonic() >= entry.retry_at
            if settled and self.unchanged(entry):
                return entry
        return None

    def unchanged(self, entry: InboxEntry) -> bool:
        files = (path for path, status in _tree(entry.path) if stat.S_ISREG(status.st_mode))
        return not any(map(_being_written, files)) and _signature(entry.path) == entry.signature

    def discard(self, entry: InboxEntry) -> None:
        entry.taken = True
        remove(entry.path)
        self._entries = {key: each for key, each in self._entries.items() if each is not entry}
        sync_folder(self.folder)

    def reject(self, entry: InboxEntry, reason: str, ended: bool = False) -> str:
        """Moves it aside until it expires, with the reason, which may quote its name. Returns the place."""
        place = self.rejected / f"{entry.round:06d}-{secrets.token_hex(4)}"
        place.mkdir(parents=True)
        try:
            (place / REASON).write_text(f"{reason}\n", "utf-8", "backslashreplace")
            if ended:
                (place / AFTER_THE_END).touch()
            entry.path.rename(place / entry.path.name)
        except OSError:
            remove(place)
            raise
        entry.taken = True
        return f"{REJECTED}/{place.name}"

    def readmit(self, rounds: range, now: float) -> list[tuple[int, str]]:
        """Brings back the files that came after the study's end, if it now has their `rounds`.

        Each keeps its round of arrival, and so its expiry. Returns those rounds, with the files' places.
        """
        found = []
        for round, place in rejected_in(self.rejected):
            if round in rounds and (place / AFTER_THE_END).exists():
                for path in set(place.iterdir()) - {place / REASON, place / AFTER_THE_END}:
                    name = f"{place.name}-{path.name}" if (self.folder / path.name).exists() else path.name
                    status = (path := path.rename(self.folder / name)).lstat()
                    first = self._calendar.closing(round - 1)
                    self._entries[name, status.st_ino] = InboxEntry(path, _mark(status), first, round)
                remove(place)
                found.append((round, f"{REJECTED}/{place.name}"))
        if found:
            self.look(now)
        return found

    def overdue(self, through: int) -> list[tuple[int, Path]]:
        """What arrived in round `through` or before, with that round."""
        found = [(entry.round, entry.path) for entry in self._entries.values()]
        return [(round, path) for round, path in found + rejected_in(self.rejected) if round <= through]


def rejected_in(folder: Path) -> list[tuple[int, Path]]:
    names = ((_REJECTED_NAME.fullmatch(path.name), path) for path in folder.glob("*"))
    return [(int(name[1]), path) for name, path in names if name]


def remove(path: Path) -> None:
    """A link goes; what it points to stays."""
    if path.is_dir() and not path.is_symlink():
        ahead = [path]
        while ahead:
            folder = ahead.pop()
            with suppress(OSError):
                if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                    folder.chmod(0o700)  # A copy of a disc comes with read-only folders.
                if len(os.fsencode(folder.relative_to(path))) > 500:  # `rmtree` cannot go to any depth.
                    folder = folder.rename(path / secrets.token_hex(8))
                ahead += [each for each in folder.iterdir() if stat.S_ISDIR(each.lstat().st_mode)]
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def is_plain(path: Path) -> bool:
    """Whether it is files and folders alone. A link could lead anywhere, and a pipe may never end."""
    return all(stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR) for _, status in _tree(path))


def _mark(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_ctime_ns}"


def _tree(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """What cannot be looked at is left out, as the readers leave it out: it must not hold back the rest."""
    ahead = [path]
    while ahead:
        each = ahead.pop()
        with suppress(OSError):
            yield each, (status := each.lstat())
            ahead += each.iterdir() if stat.S_ISDIR(status.st_mode) else ()


def _signature(path: Path) -> Signature | None:
    """Changes with any write. None if its own name marks it as hidden or unfinished.

    The names inside a folder are those of records, and one record must not hold back the others.
    """
    if path.name.startswith((".", "~$")) or path.name.lower().endswith(UNFINISHED):
        return None
    found = [status for _, status in _tree(path)]
    sizes, times = sum(each.st_size for each in found), sum(each.st_ctime_ns for each in found)
    return (len(found), sizes, times) if found else None


def _being_written(path: Path) -> bool:
    """Linux refuses a read lease on such a file. It answers only for a local file of the same user."""
    if sys.platform != "linux":
        return False
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            # The signal for a broken lease would end this process; SIGURG is ignored.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        finally:
            os.close(descriptor)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
