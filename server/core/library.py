"""The server's collection of releases: a folder of files, pooled as they come."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from dpvger.base.disk import remove_partial_files
from dpvger.errors import InputError
from dpvger.federation.study_file import StudyFile
from dpvger.learning.replay import Replay
from dpvger.release import Header, Release, load_release, parse_release
from dpvger.studies.study import Study
from server.core.withdrawn import Withdrawn, shelved


class Library:
    """`headers` holds what each release says of itself, by site and round. The caller holds the folder.

    A StudyFile makes it a real server's, which takes only private releases of the calendar's rounds.
    """

    def __init__(self, folder: Path, study: Study, warn: Callable[[str], None]) -> None:
        self.folder, self._warn = folder, warn
        self._real = study if isinstance(study, StudyFile) else None
        self.study = self._real.study if self._real else study
        self.terms = {**study.terms(), **(self._real.calendar_terms() if self._real else {})}
        folder.mkdir(parents=True, exist_ok=True)
        remove_partial_files(folder)
        self._read(Withdrawn.load(folder))

    def refresh(self) -> None:
        """Acts on new withdrawals. Pools cannot forget, so they are built again."""
        if (withdrawn := Withdrawn.load(self.folder)) != self.withdrawn:
            self._read(withdrawn)

    def _read(self, withdrawn: Withdrawn) -> None:
        for site, round, path in shelved(self.folder):
            if withdrawn.covers(site, round):
                path.unlink(missing_ok=True)
        self.replay = Replay(self.study)
        self.headers: defaultdict[str, dict[int, Header]] = defaultdict(dict)
        for path in sorted(self.folder.glob("*.safetensors")):
            try:
                self._load(path)
            except InputError as error:
                path.replace(path.with_name(f"{path.name}.refused"))
                self._warn(f"{error} It is set aside as .refused; a site that has it will send it again.")
        self.withdrawn = withdrawn

    def _load(self, path: Path) -> None:
        release = load_release(path)
        self._check(release, str(path))
        if path != self.path_of(release.header.site, release.header.round):
            raise InputError(f"{path}: holds another site's or round's release than its name says.")
        self._pool(release)

    def _check(self, release: Release, source: str) -> None:
        self.replay.check(release, source)
        if self._real and not release.header.private:
            raise InputError(f"{source}: is marked not private. A real study takes only secret noise.")
        if self._real and (last := self._real.timetable.last) and release.header.round > last:
            raise InputError(f"{source}: is of a round after the study's last. Check the study's `rounds`.")

    def path_of(self, site: str, round: int) -> Path:
        return self.folder / f"{site}-{round:04d}.safetensors"

    def known(self, site: str) -> dict[int, str]:
        """The SHA-256 of each of the site's releases, by round."""
        return {round: self.replay.releases[site, round] for round in self.headers.get(site, ())}

    def add(self, site: str, data: bytes) -> None:
        """Keeps a release that `site` sent. The same bytes again change nothing; any fault raises."""
        source = f"A release from {site}"
        release = parse_release(data, source)
        header = release.header
        if header.site != site:
            raise InputError(f"{source}: is in the name of {header.site!r}. A site may send only its own.")
        if self.withdrawn.covers(site, header.round):
            raise InputError(f"{source}: is of round {header.round}, which was withdrawn.")
        if (known := self.replay.releases.get((site, header.round))) == release.sha256:
            return
        if known:
            raise InputError(
                f"{source}: differs from the one already held for round {header.round}, which stays. "
                "Check whether the site's ledger was rolled back."
            )
        self._check(release, source)
        release.save(self.path_of(site, header.round))
        self._pool(release)

    def _pool(self, release: Release) -> None:
        self.replay.add(release)
        header = release.header
        self.headers[header.site][header.round] = header.model_copy(update={"study": self.study})
