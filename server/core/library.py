"""The server's collection of releases: it takes them in, opens sums, and pools them as they come."""

import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path

from dpvger.base import files
from dpvger.errors import InputError
from dpvger.estimate.pool import Replay, recent_replay
from dpvger.estimate.sums import Hinter, open_sum
from dpvger.federation.protocol import Held
from dpvger.federation.study_file import StudyFile
from dpvger.models.model import load_model
from dpvger.release import Contribution, Header, Release, parse_release, study_for
from dpvger.secagg import messages
from dpvger.secagg.coordinator import Coordinator
from dpvger.secagg.messages import Roster
from dpvger.studies.calendar import Aggregation
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.study import Study
from server.core.index import ROSTER_FILE, Index, PendingSum, RosterFile, Shelf, Withdrawn, file_name


class Library:
    """`contributions` holds each site's, with the header of the release that each is in, by its last round.
    `totals` holds the headers of opened sums, by name. The caller holds the folder.

    A StudyFile makes it a real server's, which takes only private releases of the calendar's rounds.
    `last` and `grace` are for the `coordinator`.
    """

    def __init__(
        self,
        shelf: Shelf | Path,
        study: Study,
        warn: Callable[[str], None],
        aggregation: Aggregation | None = None,
        last: int | None = None,
        grace: float = 0.0,
        evaluation: Evaluation | None = None,
    ) -> None:
        self.shelf = Shelf(shelf) if isinstance(shelf, Path) else shelf
        self.folder, self._warn, self.aggregation = self.shelf.folder, warn, aggregation
        self._real = study if isinstance(study, StudyFile) else None
        self.evaluation = self._real.evaluation if self._real else evaluation
        self.study = self._real.study if self._real else study
        self.terms = {**study.terms(), **(self._real.calendar_terms() if self._real else {})}
        self.shelf.tidy()
        index = Index(self.shelf, warn)
        self.pending = {each.roster.name: each for each in index.rosters()}
        self.coordinator = Coordinator(last, grace)
        self._discarded: defaultdict[str, dict[int, str]] = defaultdict(dict)
        self._note_rosters()
        self._read(index)

    def refresh(self) -> None:
        """Acts on new withdrawals. Pools cannot forget, so they are built again."""
        if Withdrawn.of(self.shelf) != self.withdrawn:
            self._read(Index(self.shelf))

    def _read(self, index: Index) -> None:
        self.withdrawn, self.replay = index.withdrawn, Replay(self.study)
        self.contributions: dict[str, dict[int, tuple[Contribution, Header]]] = {}
        self.totals: dict[str, Header] = {}
        self._recent: tuple[tuple[float | None, float], Replay] | None = None
        self._hinter = Hinter(self.study)
        self.coordinator = replace(self.coordinator, served={}, hints="{}")
        for entry in filter(index.is_withdrawn, index.entries):
            self.shelf.remove(entry.file)
        for file in dict.fromkeys(
            [*(each.file for each in index.releases), *self.shelf.names("*.safetensors")]
        ):
            path = self.folder / file
            try:
                self._check(release := self.shelf.release(file), str(path))
                if file != file_name(release.header.site, release.header.round):
                    raise InputError(f"{path}: holds another site's or round's release than its name says.")
                self._pool(release)
            except InputError as error:
                path.replace(path.with_name(f"{file}.refused"))
                self._warn(f"{error} It is set aside as .refused; a site that has it will send it again.")
        self.open_sums()

    def _check(self, release: Release, source: str) -> None:
        self.replay.check(release, source)
        self._check_real(release.header.private, release.header.round, source)

    def _check_real(self, private: bool, round: int, source: str) -> None:
        if self._real and not private:
            raise InputError(f"{source}: is marked not private. A real study takes only secret noise.")
        if self._real and (last := self._real.timetable.last) and round > last:
            raise InputError(f"{source}: is of a round after the study's last. Check the study's `rounds`.")

    def path_of(self, name: str, round: int) -> Path:
        return self.folder / file_name(name, round)

    @property
    def sites(self) -> list[str]:
        """Those that have a part in the model."""
        return sorted(self.contributions)

    def receipts(self, site: str) -> dict[int, Header]:
        """Of the releases that the site has contributed to, by the last round of its contribution."""
        return {last: header for last, (_, header) in self.contributions.get(site, {}).items()}

    def favouring_recent(self, half_life: float | None, until: float = math.inf) -> Replay:
        """The pool to train on, of the releases up to a round. Each round changes every weight, so with a
        `half_life` the releases are read again, once for all who ask.
        """
        if half_life is None and until == math.inf:
            return self.replay
        if self._recent is None or self._recent[0] != (half_life, until):
            every = (each for site in self.sites for each in self.receipts(site).values())
            headers = {file_name(each.site, each.round): each for each in every if each.round <= until}
            releases = map(self.shelf.release, sorted(headers))
            pool = recent_replay(self.study, headers.values(), releases, half_life)
            self._recent = (half_life, until), pool
        return self._recent[1]

    def holds(self, site: str, round: int) -> bool:
        """Whether what the site released in that round is in the model."""
        return any(own.first <= round <= own.last for own, _ in self.contributions.get(site, {}).values())

    def known(self, site: str) -> dict[int, str]:
        """The SHA-256 of each release and masked share of the site that counts, by round."""
        return {each.round: each.sha256 for each in self.held(site) if not each.withdrawn}

    def held(self, site: str) -> list[Held]:
        """All that the site has sent, and need not send again. A plain release follows on the one before."""
        withdrawn = self.withdrawn.releases.get(site, {}) | self._discarded[site]
        found = {round: Held(round, round, sha256, withdrawn=True) for round, sha256 in withdrawn.items()}
        before = 0
        for last, (own, header) in sorted(self.contributions.get(site, {}).items()):
            found[last], before = Held(own.first if header.sum else before + 1, last, own.sha256), last
        for own in (each.contributions[site] for each in self.pending.values() if site in each.contributions):
            found[own.last] = Held(own.first, own.last, own.sha256, pending=True)
        return list(found.values())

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
        header, terms, roster = share.header, share.header.terms, share.header.roster
        if not self._is_new(site, header.site, header.last, share.sha256, source):
            return
        ours = (self.study.name, self.study.digest, self.aggregation and self.aggregation.colluders)
        if (terms.study, terms.digest, terms.colluders) != ours or roster.name in self.totals:
            raise InputError(
                f"{source}: is of another study, or of a sum that is over. Use the same study file."
            )
        if self.withdrawn.bars(roster):
            self._discarded[site][header.last] = share.sha256  # It was on its way when its sum was withdrawn.
            return
        self._check_real(terms.private, header.last, source)
        # A roster that is not known here was named before the server was restored from a backup.
        pending = self.pending.get(roster.name) or self._begin(roster)
        if site in pending.contributions or pending.roster.digest != roster.digest:
            raise InputError(f"{source}: is its second for one sum. The first stays.")
        self.shelf.write(f"{pending.place}/{site}.safetensors", data)
        pending.contributions[site] = share.contribution
        self._open(pending)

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

    def name_rosters(self, connected: Collection[str]) -> None:
        named, rosters = self.coordinator.name_rosters(connected, time.monotonic())
        for roster in rosters:
            self._begin(roster)
        self.coordinator = named

    def open_sums(self) -> None:
        """Finishes what a kill or a full disk interrupted after a sum's last share had come."""
        for name, pending in list(self.pending.items()):
            if name in self.totals or self.withdrawn.bars(pending.roster):
                self._drop(pending)
            else:
                self._open(pending)

    def _begin(self, roster: Roster) -> PendingSum:
        pending = PendingSum(self.shelf, roster)
        self.shelf.write(
            f"{pending.place}/{ROSTER_FILE}", RosterFile(roster=roster).model_dump_json().encode()
        )
        self.pending[roster.name] = pending
        self._note_rosters()
        return pending

    def _open(self, pending: PendingSum) -> None:
        """Once every share is in. A spoiled sum stays pending, so that its shares are not sent again."""
        if not (pending.missing or pending.spoiled):
            try:
                self._shelve(
                    open_sum(self.study, map(pending.read, pending.contributions)), pending.roster.name
                )
                self._drop(pending)
            except InputError as error:
                pending.spoiled = True
                self._warn(f"A sum is spoiled, and the server cannot tell by which member. {error!s:.300}")

    def _drop(self, pending: PendingSum) -> None:
        del self.pending[pending.roster.name]
        self._note_rosters()
        self.shelf.remove(f"{pending.place}/{ROSTER_FILE}")
        self.shelf.remove(pending.place)

    def _note_rosters(self) -> None:
        rosters = {name: each.roster for name, each in self.pending.items()}
        self.coordinator = replace(self.coordinator, rosters=rosters)

    def _shelve(self, release: Release, source: str) -> None:
        self._check(release, source)
        self.shelf.write(file_name(release.header.site, release.header.round), release.data)
        self._pool(release)

    def _pool(self, release: Release) -> None:
        self.replay.add(release)
        self._recent = None
        header = release.header.model_copy(update={"study": self.study})
        for site, own in release.contributions.items():
            self.contributions.setdefault(site, {})[own.last] = own, header
        if header.sum:
            self.totals[header.site] = header
            self._hinter.add_sum(release)
            hints = json.dumps(
                {label: each.model_dump() for label, each in sorted(self._hinter.hints.items())}
            )
            served = Counter(self.coordinator.served) + Counter({header.sum.round: len(header.sum.members)})
            self.coordinator = replace(self.coordinator, served=served, hints=hints)


def replay_of(run: Path) -> Replay:
    """The releases in a simulation's or a server's folder, which stays as it is.

    They hold the agreed terms alone. The model has the server's spellings, and its `half_life`.
    """
    index = Index(run / "releases")
    if not (headers := [each.header for each in index.load() if each.header.labels]):
        raise InputError(
            f"{run}: holds no release. Give the folder of a simulation or a server that has run."
        )
    model = load_model(run) if (run / files.MODEL_FILE).exists() else None
    study = study_for(headers, model.study if model else None)

    def checked() -> Iterator[Release]:
        for entry, release in zip(index.releases, index.load(), strict=True):
            if release.header.labels:
                Replay(study).check(release, str(index.shelf.folder / entry.file))
                yield release

    return recent_replay(study, headers, checked(), model.half_life if model else None)
