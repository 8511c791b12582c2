"""The server's collection of releases: a folder of files, pooled as they come."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from dpvger.disk import remove_partial_files
from dpvger.errors import InputError
from dpvger.learning.replay import Replay
from dpvger.release import Header, Release, load_release, parse_release
from dpvger.study import Study


class Library:
    """`headers` holds what each release says of itself, by site and round. The caller holds the folder."""

    def __init__(self, folder: Path, study: Study, warn: Callable[[str], None]) -> None:
        self.folder, self.study = folder, study
        self.replay = Replay(study)
        self.headers: defaultdict[str, dict[int, Header]] = defaultdict(dict)
        folder.mkdir(parents=True, exist_ok=True)
        remove_partial_files(folder)
        for path in sorted(folder.glob("*.safetensors")):
            try:
                self._load(path)
            except InputError as error:
                path.replace(path.with_name(f"{path.name}.refused"))
                warn(f"{error} It is set aside as .refused; a site that has it will send it again.")

    def _load(self, path: Path) -> None:
        release = load_release(path)
        self.replay.check(release, str(path))
        if path != self.path_of(release.header.site, release.header.round):
            raise InputError(f"{path}: holds another site's or round's release than its name says.")
        self._pool(release)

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
        if (known := self.replay.releases.get((site, header.round))) == release.sha256:
            return
        if known:
            raise InputError(
                f"{source}: differs from the one already held for round {header.round}, which stays. "
                "Check whether the site's ledger was rolled back."
            )
        self.replay.check(release, source)
        release.save(self.path_of(site, header.round))
        self._pool(release)

    def _pool(self, release: Release) -> None:
        self.replay.add(release)
        header = release.header
        self.headers[header.site][header.round] = header.model_copy(update={"study": self.study})
