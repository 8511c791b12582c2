"""Real sites in a temporary folder. The audit plays their server, and the sites that collude with it."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Message, Metadata, RecordDict

from dpvger.base import stopping
from dpvger.base.devices import CPU
from dpvger.federation import protocol
from dpvger.measure import batch as fitting
from dpvger.measure.job import FitJob
from dpvger.privacy.curator import Curator
from dpvger.secagg.keys import own_key, save_approved
from dpvger.secagg.messages import MaskedShare, Offer, Roster, ShareHeader, parse_masked
from dpvger.secagg.share import Share, ShareKeys, new_key, public_of
from dpvger.studies.calendar import Moment
from dpvger.studies.records import Records
from sites.core import app
from sites.core.site import Setup, Site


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


class Watched:
    """A site that is started afresh for every round. `jobs` are the fits that it has asked for.

    `replies` holds every field of every record that it has replied with, and `sent` each release or share.
    """

    def __init__(self, folder: Path, setup: Setup, curator: type[Curator]) -> None:
        self.folder, self.setup, self.name, self._curator = folder, setup, setup.policy.name, curator
        self.jobs: list[FitJob] = []
        self.replies: list[dict[str, Any]] = []
        self.sent: list[bytes] = []
        self.started().close()

    def started(self) -> Site:
        def start(job: FitJob) -> _InPlace:
            self.jobs.append(job)
            return _InPlace(job, self._curator)

        stopping.check()
        return Site(self.folder, self.setup, start)

    def pass_round(self, round: int, deliveries: Iterable[Records] = ()) -> None:
        with closing(self.started()) as site:
            for number, records in enumerate(deliveries):
                site.deliver(f"{round} {number}", records, round)
            while not site.advance(Moment(round, round - 1)):
                pass
            site.advance(Moment(round, round))

    def restore(self, copy: Path) -> None:
        shutil.rmtree(self.folder)
        shutil.copytree(copy, self.folder)

    def ask(self, closing: bool = False, kind: str = protocol.RELEASES, **fields: Any) -> dict[str, Any]:
        """By default as a server that never admits to having anything."""
        terms = json.dumps(self.setup.terms())
        request = ConfigRecord({"version": protocol.VERSION, "study": terms, "have": [], **fields})
        metadata = Metadata(1, "1", 1, 2, "", "", 0.0, 1e12, kind)
        context = Context(1, 2, {"folder": str(self.folder), "closing": closing}, RecordDict(), {})
        message = Message(content=RecordDict({protocol.RECORD: request}), metadata=metadata)  # type: ignore[call-overload]
        content = app.app(message, context).content
        self.replies.append({f"{name}.{key}": it for name, own in content.items() for key, it in own.items()})
        reply: dict[str, Any] = dict(content.config_records[protocol.RECORD])
        self.sent += [data for data in reply.get("releases", ()) if data not in self.sent]
        return reply

    def offers(self) -> list[Offer]:
        return [Offer.model_validate_json(each) for each in self.ask().get("offers", ())]

    def answers(self, roster: Roster) -> list[MaskedShare]:
        sent = self.ask(rosters=[roster.model_dump_json()]).get("releases", ())
        return [it for it in (parse_masked(data, self.name) for data in sent) if it.header.roster == roster]


class Consortium:
    """The cohort has the `sites`, and `others` more whose keys the audit holds."""

    def __init__(
        self, folder: Path, setups: Sequence[Setup], others: int, curator: type[Curator] = Curator
    ) -> None:
        self.sites = [Watched(folder / each.policy.name, each, curator) for each in setups]
        self._keys = {
            f"other-{number}": (new_key("site", number), new_key("share", number)) for number in range(others)
        }
        self._cohort = {name: public_of(key) for name, (key, _) in self._keys.items()}
        for site in self.sites:
            self._cohort[site.name] = public_of(own_key(site.folder, site.setup.study.name, site.name))
        for site in self.sites:
            save_approved(site.folder, {name: it for name, it in self._cohort.items() if name != site.name})

    def pass_round(self, round: int) -> None:
        for site in self.sites:
            site.pass_round(round)

    def roster(self, others: int) -> Roster:
        """Of every site's newest share and so many others. It takes the first site's terms."""
        return self.roster_of({site.name: site.offers()[-1] for site in self.sites}, others)

    def roster_of(self, offers: dict[str, Offer], others: int) -> Roster:
        members = {name: offer.nonce for name, offer in offers.items()}
        members |= {name: public_of(key) for name, (_, key) in list(self._keys.items())[:others]}
        first = offers[self.sites[0].name]
        return Roster(round=first.round, agreement=first.agreement, members=members, binning=first.binning)

    def collect(self, roster: Roster) -> list[MaskedShare]:
        """The sites' shares, and then the others'. Those add no noise: they would take it off again."""
        shares = [share for site in self.sites for share in site.answers(roster)]
        fields = {name: getattr(shares[0].header, name) for name in ShareHeader.model_fields}
        for name in roster.members.keys() & self._keys.keys():
            keys = ShareKeys(cohort=self._cohort, site=self._keys[name][0], share=self._keys[name][1])
            share = Share(ShareHeader(**{**fields, "site": name, "part": 1}), keys=keys)
            shares.append(parse_masked(share.mask(np.zeros_like(shares[0].words), roster), name))
        return shares


def files_of(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder for sites. They would log each lie that they refuse."""
    with TemporaryDirectory(prefix="dpvger-audit-") as folder, ExitStack() as stack:
        stack.callback(app.log.setLevel, app.log.level)
        app.log.setLevel(logging.CRITICAL)
        yield Path(folder)
