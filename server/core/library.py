"""The server's collection of releases: it takes them in, opens sums, and pools them as they come."""

import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dpvger.base import files
from dpvger.errors import InputError
from dpvger.estimate.hints import Hinter
from dpvger.estimate.pool import Replay, recent_replay
from dpvger.estimate.sums import open_sum
from dpvger.federation.protocol import Held
from dpvger.federation.study_file import StudyFile
from dpvger.models.model import load_model
from dpvger.release import Contribution, Header, Release, parse_release, study_for
from dpvger.secagg import messages
from dpvger.secagg.coordinator import Coordinator
from dpvger.secagg.masks import public_of
from dpvger.secagg.messages import Hint, Roster
from dpvger.secagg.opening import NOTHING, Opening, added, check_seals
from dpvger.studies.calendar import Aggregation
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.study import Study
from server.core.index import ROSTER_FILE, Index, PendingSum, Shelf, Withdrawn, file_name

RETURN_SECONDS = 86400.0  # That members get after the server has heard none, or `lost_after` if that is less.


class Library:
    """`contributions` holds each site's, with the header of the release that each is in, by its last round.
    `totals` holds the headers of opened sums, by name. The caller holds the folder.

    A StudyFile makes it a real server's, which takes only private releases of the calendar's rounds.
    `last` and `grace` are for the `coordinator`. A step of a sum waits `lost_after` seconds for a member.
    `seal_keys` take the pads off shares, and sites are told the first.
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
        lost_after: float = math.inf,
        seal_keys: Sequence[str] = (),
    ) -> None:
        self.shelf = Shelf(shelf) if isinstance(shelf, Path) else shelf
        self.folder, self._warn, self.aggregation = self.shelf.folder, warn, aggregation
        self._real = study if isinstance(study, StudyFile) else None
        self.evaluation = self._real.evaluation if self._real else evaluation
        self.study = self._real.study if self._real else study
        self.terms = {**study.terms(), **(self._real.calendar_terms() if self._real else {})}
        self.shelf.tidy()
        index = Index(self.shelf, warn)
        self._lost_after, self._seal_keys = lost_after, seal_keys
        self.pending = {each.roster.name: each for each in index.rosters()}
        self._heard = 0.0
        for each in self.pending.values():
            each.opening = replace(each.opening, roll_call=lost_after < math.inf)
        self.coordinator = Coordinator(last, grace, seal=public_of(seal_keys[0]) if seal_keys else None)
        self._discarded: defaultdict[str, dict[int, str]] = defaultdict(dict)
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
        self._hinter, self._hints = Hinter(self.study), dict[str, Hint]()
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
        self.note_hints()

    def _check(self, release: Release, source: str) -> None:
        self.replay.check(release, source)
        self._check_real(release.header.private, release.header.round, source)

    def _check_real(self, private: bool, round: int, source: str) -> None:
        if self._real and not private:
            raise InputError(f"{source}: is marked not private. A real study takes only secret noise.")
        if self._real and (last := self._real.timetable.last) and round > last:
            raise InputError(f"{source}: is of a round after the study's last. Check the study's `rounds`.")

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
            first = own.first if header.sum or header.share else before + 1
            found[last], before = Held(first, last, own.sha256), last
        for own in (each.contributions[site] for each in self.pending.values() if site in each.contributions):
            found[own.last] = Held(own.first, own.last, own.sha256, pending=True)
        return list(found.values())

    def add(self, site: str, data: bytes) -> None:
        """Keeps a release, a masked share or an answer that `site` sent. A repeat changes nothing."""
        if (kind := files.kind_of(data)) in (messages.KIND, messages.ANSWER):
            (self._add_share if kind == messages.KIND else self._add_answer)(site, data)
            return
        source = f"A release from {site}"
        release = parse_release(data, source)
        header = release.header
        if header.sum or header.share:
            raise InputError(f"{source}: claims to be opened from shares, which only the server does.")
        if self._is_new(site, header.site, header.round, release.sha256, source):
            self._shelve(release, source)

    def _add_share(self, site: str, data: bytes) -> None:
        source = f"A share from {site}"
        share = messages.parse_masked(data, source)
        header, terms, roster = share.header, share.header.terms, share.header.roster
        if not self._is_new(site, header.site, header.last, share.sha256, source):
            return
        colluders = self.aggregation and self.aggregation.colluders
        alone = not terms.colluders and len(roster.members) == 1
        ours = (terms.study, terms.digest) == (self.study.name, self.study.digest)
        total = self.totals.get(roster.name)
        if not (ours and (alone or terms.colluders == colluders)) or (total and header.losses is None):
            raise InputError(
                f"{source}: is of another study, or of a sum that is over. Use the same study file."
            )
        check_seals(header, self._seal_keys, source)
        if self.withdrawn.bars(roster):
            self._discarded[site][header.last] = share.sha256  # It was on its way when its sum was withdrawn.
            return
        self._check_real(terms.private, header.last, source)
        if alone:
            self._shelve(open_sum(self.study, added([share], seal_keys=self._seal_keys)), source)
            return
        # A roster that is not known here is over, or was named before the server was restored from a backup.
        pending = self.pending.get(roster.name) or self._begin(roster)
        if site in pending.contributions or pending.roster.digest != roster.digest:
            raise InputError(f"{source}: is its second for one sum. The first stays.")
        self.shelf.write(pending.file(site), data)
        pending.opening = pending.opening.with_share(share)
        pending.so_far = pending.so_far.plus(share, self._seal_keys)
        if pending.opening.survivors <= pending.contributions.keys():  # The next step begins.
            pending.opening = replace(pending.opening, since=time.time())
        self._advance(pending)

    def _add_answer(self, site: str, data: bytes) -> None:
        header = messages.parse_answer(data, source := f"An answer from {site}").header
        if header.site != site:
            raise InputError(f"{source}: is in the name of {header.site!r}. A site may send only its own.")
        pending = next((each for each in self.pending.values() if each.roster.digest == header.roster), None)
        if pending and site in pending.contributions and pending.opening.answers.get(site) != header:
            self.shelf.write(pending.file(site, True), data)
            pending.opening = pending.opening.with_answer(header)
            self._advance(pending)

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
        self._note_openings()

    def note_reply(self) -> None:
        """Waits run only while sites are heard: members cannot answer a server that is down or cut off."""
        if (now := time.time()) - self._heard > 0.75 * self._lost_after:
            since = now - max(self._lost_after - RETURN_SECONDS, 0)
            for each in self.pending.values():
                each.opening = replace(each.opening, since=max(each.opening.since, since))
        self._heard = now

    def open_sums(self) -> None:
        """Gives up on members that are overdue, and finishes what a kill or a full disk interrupted."""
        for pending in list(self.pending.values()):
            self._advance(pending, whole_turn=True)

    def _begin(self, roster: Roster) -> PendingSum:
        pending = PendingSum(self.shelf, Opening(roster, time.time(), roll_call=self._lost_after < math.inf))
        pending.save(pending.opening)
        self.pending[roster.name] = pending
        return pending

    def _advance(self, pending: PendingSum, whole_turn: bool = False) -> None:
        """A spoiled sum stays pending, so that its shares are not sent again.

        Only a `whole_turn`, and not one member's message, gives up on others and goes through every share.
        """
        lost_after = self._lost_after if whole_turn else math.inf
        now, roster, gone = self._heard, pending.roster, self.withdrawn.sites
        opening = pending.opening.moved(now, lost_after, gone)
        barred = self.withdrawn.bars(roster) or (opening.final and not opening.survivors.isdisjoint(gone))
        if opening is not pending.opening:
            pending.save(opening)
        if whole_turn or roster.name in self.totals:
            self._set_aside(pending)
        for group, final in () if barred or pending.spoiled else pending.opening.ready(now, lost_after):
            # A full disk may have stopped the last attempt after the release was pooled.
            if not any(self._has(site, opening.shares[site]) for site in group):
                self._open(pending, opening, group, final)
            self._set_aside(pending)
        if barred or not (pending.opening.survivors or pending.contributions):
            del self.pending[roster.name]
            self.shelf.remove(f"{pending.place}/{ROSTER_FILE}")
            self.shelf.remove(pending.place)
        self._note_openings()

    def _open(self, pending: PendingSum, opening: Opening, group: frozenset[str], final: bool) -> None:
        start = pending.so_far if pending.so_far.members.keys() <= group else NOTHING
        shares, name = map(pending.read, sorted(group - start.members.keys())), opening.name_of(group)
        answers = pending.final_answers(group if final else ())
        try:
            total = added(shares, answers, opening.masks_on(group) or (), self._seal_keys, start)
            self._shelve(open_sum(self.study, total, name), pending.roster.name)
        except InputError as error:
            pending.spoiled = True
            self._warn(f"A sum is spoiled, and the server cannot tell by which member. {error!s:.300}")
        else:
            if final and all(own.part == 1 for _, own in total.members.values()):
                self._warn(f"{name} keeps each member's whole noise, as one's last answer was damaged.")

    def _has(self, site: str, share: Contribution) -> bool:
        return share.last in self.contributions.get(site, ())

    def _set_aside(self, pending: PendingSum) -> None:
        """Drops the shares that need no more opening. Once a sum is open, all its other members are lost."""
        opening = pending.opening
        done = {
            site
            for site, own in opening.shares.items()
            if self._has(site, own) or self.withdrawn.covers(site, own.last)
        }
        after = opening.without(done)
        if pending.roster.name in self.totals:
            after = replace(after, lost=frozenset(pending.roster.members))
        if done or after.lost != opening.lost:
            pending.save(after)
            pending.so_far = NOTHING
            for site in done:
                self.shelf.remove(pending.file(site))

    def _note_openings(self) -> None:
        openings = {name: each.opening for name, each in self.pending.items()}
        self.coordinator = replace(self.coordinator, openings=openings)

    def note_hints(self) -> None:
        """Gives the coordinator those that follow from the releases so far."""
        if (hints := self._hinter.hints) is not self._hints:
            text = json.dumps({label: each.model_dump() for label, each in hints.items()})
            self._hints, self.coordinator = hints, replace(self.coordinator, hints=text)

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
        if header.generator == "gaussian" and (header.sum or not self.aggregation):
            self._hinter.add(header.round, header.site, release.generators)
        if header.sum:
            self.totals[header.site] = header
            served = Counter(self.coordinator.served) + Counter({header.sum.round: len(header.sum.members)})
            self.coordinator = replace(self.coordinator, served=served)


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
