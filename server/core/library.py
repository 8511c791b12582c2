"""The server's collection of releases: a folder of files, pooled as they come."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dpvger.base import files
from dpvger.base.disk import remove_partial_files
from dpvger.errors import InputError
from dpvger.federation.protocol import Held
from dpvger.federation.study_file import StudyFile
from dpvger.generators.gaussian.hints import Hinter
from dpvger.generators.gaussian.opening import open_sum
from dpvger.learning.replay import Replay, recent_replay
from dpvger.release import Header, Release, load_release, parse_release
from dpvger.secagg import messages
from dpvger.studies.calendar import Aggregation
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.study import Study
from server.core.findings.summaries import Summary, summary_of
from server.core.sums import PendingSum, Sums
from server.core.withdrawn import Withdrawn, is_sum, shelved


class Library:
    """`headers` holds what each plain release says of itself, by site and round, and `totals` what each
    opened sum does, by name. The caller holds the folder.

    A StudyFile makes it a real server's, which takes only private releases of the calendar's rounds.
    `last` and `grace` are for `Sums`.
    """

    def __init__(
        self,
        folder: Path,
        study: Study,
        warn: Callable[[str], None],
        aggregation: Aggregation | None = None,
        last: int | None = None,
        grace: float = 0.0,
        evaluation: Evaluation | None = None,
    ) -> None:
        self.folder, self._warn, self.aggregation = folder, warn, aggregation
        self._real = study if isinstance(study, StudyFile) else None
        self.evaluation = self._real.evaluation if self._real else evaluation
        self.study = self._real.study if self._real else study
        self.terms = {**study.terms(), **(self._real.calendar_terms() if self._real else {})}
        folder.mkdir(parents=True, exist_ok=True)
        remove_partial_files(folder)
        self.sums = Sums(folder, last, grace, warn)
        self._discarded: defaultdict[str, dict[int, str]] = defaultdict(dict)
        self._read(Withdrawn.load(folder))

    def refresh(self) -> None:
        """Acts on new withdrawals. Pools cannot forget, so they are built again."""
        if (withdrawn := Withdrawn.load(self.folder)) != self.withdrawn:
            self._read(withdrawn)

    def _read(self, withdrawn: Withdrawn) -> None:
        self.withdrawn = withdrawn
        for site, round, path in shelved(self.folder):
            if withdrawn.covers(site, round):
                path.unlink(missing_ok=True)
        self.replay = Replay(self.study)
        self.headers: defaultdict[str, dict[int, Header]] = defaultdict(dict)
        self.totals: dict[str, Header] = {}
        self.summaries: list[Summary] = []
        self._hinter = Hinter(self.study)
        self.sums.coordinator = replace(self.sums.coordinator, served={}, hints="{}")
        # Hints follow from the sums in the order of their rounds.
        rounds = {path: round for name, round, path in shelved(self.folder) if is_sum(name)}
        for path in sorted(self.folder.glob("*.safetensors"), key=lambda path: (rounds.get(path, 0), path)):
            try:
                self._load(path)
            except InputError as error:
                path.replace(path.with_name(f"{path.name}.refused"))
                self._warn(f"{error} It is set aside as .refused; a site that has it will send it again.")
        self.open_sums()

    def open_sums(self) -> None:
        """Finishes what a kill or a full disk interrupted after a sum's last share had come."""
        for name, pending in list(self.sums.pending.items()):
            if name in self.totals or self.withdrawn.bars(pending.roster):
                self.sums.drop(name)
            else:
                self._open(pending)

    def _load(self, path: Path) -> None:
        release = load_release(path)
        header = release.header
        if header.sum and any(
            self.withdrawn.covers(site, own.last) for site, own in header.sum.members.items()
        ):
            path.unlink()
            return
        self._check(release, str(path))
        if path != self.path_of(header.site, header.round):
            raise InputError(f"{path}: holds another site's or round's release than its name says.")
        self._pool(release)

    def _check(self, release: Release, source: str) -> None:
        self.replay.check(release, source)
        self._check_real(release.header.private, release.header.round, source)

    def _check_real(self, private: bool, round: int, source: str) -> None:
        if self._real and not private:
            raise InputError(f"{source}: is marked not private. A real study takes only secret noise.")
        if self._real and (last := self._real.timetable.last) and round > last:
            raise InputError(f"{source}: is of a round after the study's last. Check the study's `rounds`.")

    def path_of(self, site: str, round: int) -> Path:
        return self.folder / f"{site}-{round:04d}.safetensors"

    @property
    def sites(self) -> list[str]:
        """Those that have a part in the model."""
        members = (site for header in self.totals.values() if header.sum for site in header.sum.members)
        return sorted({*self.headers, *members})

    def receipts(self, site: str) -> dict[int, Header]:
        """The site's plain releases by round, and the sums that it is in by the last round of its share."""
        sums = (each for each in self.totals.values() if each.sum and site in each.sum.members)
        return {
            **self.headers.get(site, {}),
            **{each.sum.members[site].last: each for each in sums if each.sum},
        }

    def favouring_recent(self, half_life: float) -> Replay:
        """Each round changes every weight, so the releases are read again."""
        headers = [*self.totals.values(), *(each for own in self.headers.values() for each in own.values())]
        paths = sorted(self.path_of(each.site, each.round) for each in headers)
        return recent_replay(self.study, headers, map(load_release, paths), half_life)

    def holds(self, site: str, round: int) -> bool:
        """Whether what the site released in that round is in the model."""
        return any(
            (header.sum.members[site].first if header.sum else last) <= round <= last
            for last, header in self.receipts(site).items()
        )

    def known(self, site: str) -> dict[int, str]:
        """The SHA-256 of each release and masked share of the site that counts, by round."""
        return {each.round: each.sha256 for each in self.held(site) if not each.withdrawn}

    def held(self, site: str) -> list[Held]:
        """All that the site has sent, and need not send again."""
        withdrawn = self.withdrawn.releases.get(site, {}) | self._discarded[site]
        found = {round: Held(round, round, sha256, withdrawn=True) for round, sha256 in withdrawn.items()}
        for round, header in sorted(self.receipts(site).items()):
            first = max((earlier for earlier in found if earlier < round), default=0) + 1
            own = header.sum and header.sum.members[site]
            found[round] = (
                Held(own.first, round, own.sha256)
                if own
                else Held(first, round, self.replay.releases[site, round])
            )
        pending = (each.shares[site] for each in self.sums.pending.values() if site in each.shares)
        return list((found | {each.round: each for each in pending}).values())

    def add(self, site: str, data: bytes) -> None:
        """Keeps a release or a masked share that `site` sent. The same bytes again change nothing."""
        if files.kind_of(data) == messages.KIND:
            self._add_share(site, data)
            return
        source = f"A release from {site}"
        release = parse_release(data, source)
        header = release.header
        if header.sum:
            raise InputError(f"{source}: claims to be the total of a sum, which only the server makes.")
        if self._is_new(site, header.site, header.round, release.sha256, source):
            self._shelve(release, source)

    def _add_share(self, site: str, data: bytes) -> None:
        source = f"A share from {site}"
        share = messages.parse_masked(data, source)
        header, terms = share.header, share.header.terms
        if not self._is_new(site, header.site, header.last, share.sha256, source):
            return
        ours = (self.study.name, self.study.digest, self.aggregation and self.aggregation.colluders)
        if (terms.study, terms.digest, terms.colluders) != ours or header.roster.name in self.totals:
            raise InputError(
                f"{source}: is of another study, or of a sum that is over. Use the same study file."
            )
        if self.withdrawn.bars(header.roster):
            self._discarded[site][header.last] = share.sha256  # It was on its way when its sum was withdrawn.
            return
        self._check_real(terms.private, header.last, source)
        self._open(self.sums.keep(share, data))

    def _is_new(self, site: str, owner: str, round: int, sha256: str, source: str) -> bool:
        if owner != site:
            raise InputError(f"{source}: is in the name of {owner!r}. A site may send only its own.")
        if self.withdrawn.covers(site, round):
            raise InputError(f"{source}: is of round {round}, which was withdrawn.")
        if (known := self.known(site).get(round)) not in (None, sha256):
            raise InputError(
                f"{source}: differs from the one already held for round {round}, which stays. "
                "Check whether the site's ledger was rolled back."
            )
        return known is None

    def _open(self, pending: PendingSum) -> None:
        """Once every share is in. A spoiled sum stays pending, so that its shares are not sent again."""
        if not (pending.missing or pending.spoiled):
            name = pending.roster.name
            try:
                self._shelve(open_sum(self.study, map(pending.read, pending.shares)), name)
                self.sums.drop(name)
            except InputError as error:
                pending.spoiled = True
                self._warn(f"A sum is spoiled, and the server cannot tell by which member. {error!s:.300}")

    def _shelve(self, release: Release, source: str) -> None:
        self._check(release, source)
        release.save(self.path_of(release.header.site, release.header.round))
        self._pool(release)

    def _pool(self, release: Release) -> None:
        self.replay.add(release)
        self.summaries.append(summary_of(release, self.study))
        header = release.header.model_copy(update={"study": self.study})
        if not header.sum:
            self.headers[header.site][header.round] = header
            return
        self.totals[header.site] = header
        self._hinter.add_sum(release)
        hints = json.dumps({label: each.model_dump() for label, each in sorted(self._hinter.hints.items())})
        served = Counter(self.sums.coordinator.served) + Counter({header.sum.round: len(header.sum.members)})
        self.sums.coordinator = replace(self.sums.coordinator, served=served, hints=hints)
