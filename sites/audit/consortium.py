"""Real sites in a temporary folder. The audit plays their server, and the sites that collude with it."""

import json
import logging
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ConfigRecord, Context, Message, Metadata, RecordDict

from dpvger.base import files, stopping
from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.errors import InputError
from dpvger.federation import protocol
from dpvger.measure import batch as fitting
from dpvger.measure.job import FitJob
from dpvger.privacy.budget import step_of
from dpvger.privacy.curator import Curator
from dpvger.release import parse_release
from dpvger.secagg.keys import own_key, save_approved
from dpvger.secagg.masks import public_of
from dpvger.secagg.messages import (
    ANSWER,
    KIND,
    Answer,
    Call,
    MaskedHeader,
    MaskedShare,
    Offer,
    Roster,
    ShareHeader,
    parse_answer,
    parse_masked,
)
from dpvger.secagg.opening import Opening, Total, added
from dpvger.secagg.share import Share, ShareKeys, new_key
from dpvger.studies.calendar import Moment
from dpvger.studies.records import Records
from sites.audit.accountant import Breach, require, sigma_of
from sites.core import app
from sites.core.site import Setup, Site

SEAL_KEY = new_key("the audit's server")


@dataclass
class _InPlace:
    """It is found to be running once, as a fit in another process would be."""

    job: FitJob
    curator: type[Curator]
    running: bool = True

    def result(self) -> bytes | None:
        running, self.running = self.running, False
        return None if running else fitting.fit_batch(self.job, CPU, self.curator)

    def cancel(self) -> None:
        pass


class Sent(NamedTuple):
    """A release, or a share that was masked for a roster of one. Its `values` are in standard deviations."""

    rounds: range
    values: dict[tuple[str | None, str], Array]
    masked: MaskedHeader | None


def _read(data: bytes) -> Sent:
    if files.kind_of(data) == KIND:
        share = parse_masked(data, "a share")
        places, words = share.header.terms.layout.places(), added([share], seal_keys=[SEAL_KEY]).words
        values = {(label, it.name): words[at] * step_of(it) / sigma_of(it) for label, it, at in places}
        return Sent(range(share.header.first, share.header.last + 1), values, share.header)
    release, values = parse_release(data, "a release"), {}
    for label, generator in (
        *release.generators.items(),
        *([(None, release.joint)] if release.joint else []),
    ):
        values |= {(label, name): it.value.ravel() / it.sigma for name, it in generator.measurements.items()}
        if label is not None and (scores := release.header.scores):
            values[label, scores.mechanism.name] = release.scores[label].ravel() / sigma_of(scores.mechanism)
    return Sent(range(release.header.round, release.header.round + 1), values, None)


class Watched:
    """A site that is started afresh for every round. `jobs` are the fits that it has asked for.

    `replies` holds every field of every record that it has replied with, and `sent` each release or share.
    `before` is called with the name of each step of a round.
    """

    def __init__(self, folder: Path, setup: Setup, curator: type[Curator]) -> None:
        self.folder, self.setup, self.name, self._curator = folder, setup, setup.policy.name, curator
        self.jobs: list[FitJob] = []
        self.replies: list[dict[str, Any]] = []
        self.sent: dict[bytes, Sent] = {}
        self.before: Callable[[str], object] = lambda step: None
        self._round = 1
        Site(folder, setup, self._start).close()

    def _start(self, job: FitJob) -> _InPlace:
        self.jobs.append(job)
        return _InPlace(job, self._curator)

    def pass_round(self, round: int, deliveries: Iterable[Records] = ()) -> None:
        stopping.check()
        self._round = round
        with closing(Site(self.folder, self.setup, self._start)) as site:
            self.before(f"the arrivals of round {round}")
            for number, records in enumerate(deliveries):
                site.deliver(f"{round} {number}", records, round)
            self.before(fit := f"the fit of round {round}")
            while not site.advance(Moment(round, round - 1)):
                self.before(fit)
            self.before(f"the end of round {round}")
            site.advance(Moment(round, round))

    def restore(self, copy: Path) -> None:
        shutil.rmtree(self.folder)
        shutil.copytree(copy, self.folder)

    def ask(self, early: bool = False, kind: str = protocol.RELEASES, **fields: Any) -> dict[str, Any]:
        """By default as a server that never admits to having anything. An `early` round has not ended."""
        terms = json.dumps(self.setup.terms())
        usual: dict[str, Any] = {
            "version": protocol.VERSION,
            "study": terms,
            "have": [],
            "seal": public_of(SEAL_KEY),
        }
        request = ConfigRecord(usual | fields)
        metadata = Metadata(1, "1", 1, 2, "", "", 0.0, 1e12, kind)
        window = {"ended": self._round - 1} if early else {}
        context = Context(1, 2, {"folder": str(self.folder), **window}, RecordDict(), {})
        message = Message(content=RecordDict({protocol.RECORD: request}), metadata=metadata)  # type: ignore[call-overload]
        content = app.app(message, context).content
        self.replies.append({f"{name}.{key}": it for name, own in content.items() for key, it in own.items()})
        reply: dict[str, Any] = dict(content.config_records[protocol.RECORD])
        try:
            new = (data for data in reply.get("releases", ()) if data not in self.sent)
            self.sent |= {data: _read(data) for data in new if files.kind_of(data) != ANSWER}
        except InputError:
            raise Breach("bytes left that are no release and no masked share") from None
        return reply

    def check_sent(self) -> None:
        rounds = Counter(round for each in self.sent.values() for round in each.rounds)
        require(max(rounds.values()) == 1, "a round got a second answer")
        kinds = {bool(each.masked and each.masked.terms.colluders) for each in self.sent.values()}
        require(kinds == {bool(self.setup.aggregation)}, "a site in the sum sent a plain release")

    def offers(self, **fields: Any) -> list[Offer]:
        return [Offer.model_validate_json(each) for each in self.ask(**fields).get("offers", ())]

    def answers(self, roster: Roster) -> list[MaskedShare]:
        sent = self.ask(rosters=[roster.model_dump_json()]).get("releases", ())
        shares = (parse_masked(data, self.name) for data in sent if files.kind_of(data) == KIND)
        return [each for each in shares if each.header.roster == roster]

    def called(self, roster: Roster, lost: Iterable[str] = (), final: bool = True) -> Answer | None:
        call = Call(roster=roster.digest, lost=tuple(sorted(lost)), final=final)
        sent = self.ask(calls=[call.model_dump_json()]).get("releases", ())
        return next((parse_answer(it, self.name) for it in sent if files.kind_of(it) == ANSWER), None)


class Consortium:
    """The participants are the `sites`, and `others` more whose keys the audit holds."""

    def __init__(self, folder: Path, setups: Sequence[Setup], others: int, curator: type[Curator] = Curator):
        self.sites = [Watched(folder / each.policy.name, each, curator) for each in setups]
        self._keys = {f"other-{it}": (new_key("site", it), new_key("share", it)) for it in range(others)}
        self._participants = {name: public_of(key) for name, (key, _) in self._keys.items()}
        for site in self.sites:
            seed = 0 if site.setup.reproducible else None
            self._participants[site.name] = public_of(
                own_key(site.folder, site.setup.study.name, site.name, seed)
            )
        for site in self.sites:
            save_approved(
                site.folder, {name: it for name, it in self._participants.items() if name != site.name}
            )

    def roster(self, others: int, offer: Offer | None = None) -> Roster:
        """Of so many others, and the `offer` or else each site's newest. It takes the first site's terms."""
        offers = {site.name: offer or site.offers()[-1] for site in self.sites}
        members = {name: each.nonce for name, each in offers.items()}
        members |= {name: public_of(key) for name, (_, key) in list(self._keys.items())[:others]}
        first = offers[self.sites[0].name]
        return Roster(round=first.round, agreement=first.agreement, members=members, binning=first.binning)

    def collect(self, roster: Roster, lost: Sequence[str] = ()) -> tuple[list[Total], list[Array]]:
        """The survivors' total, each share that is `lost` laid bare, and all words that the sites sent.

        The others add no noise: they would take it off again.
        """
        shares = {site.name: site.answers(roster)[0] for site in self.sites}
        answers = [found for it in self.sites if it.name not in lost and (found := it.called(roster, lost))]
        halves = (it.words for it in answers if it.words is not None)  # Two make one word of a share's width.
        sent = [it.words for it in shares.values()] + [it[len(it) % 2 :].view("<i8") for it in halves]
        usual = shares[self.sites[0].name]
        fields = {name: getattr(usual.header, name) for name in ShareHeader.model_fields}
        for name in roster.members.keys() & self._keys.keys():
            key, nonce = self._keys[name]
            keys = ShareKeys(cohort=self._participants, share=nonce, seed=nonce, losses=usual.header.losses)
            share = Share(ShareHeader(**{**fields, "site": name, "part": 1, "seals": ()}), keys=keys)
            (_, data), kept = share.mask(np.zeros_like(usual.words), roster, key, self._participants)
            shares[name] = parse_masked(data, name)
            call = Call(roster=roster.digest, lost=tuple(lost), final=True)
            answers += [kept.answer(call, self._participants)[1]] if kept else []
        opening = Opening(roster, answers={it.header.site: it.header for it in answers}).with_share(usual)
        groups = [(shares.keys() - lost, answers), *(({name}, []) for name in lost)]
        return [
            added(map(shares.__getitem__, sorted(group)), final, opening.masks_on(group) or (), [SEAL_KEY])
            for group, final in groups
        ], sent


def files_of(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder for sites. They would log each lie that they refuse."""
    with TemporaryDirectory(prefix="dpvger-audit-") as folder, ExitStack() as stack:
        stack.callback(app.log.setLevel, app.log.level)
        app.log.setLevel(logging.CRITICAL)
        yield Path(folder)
