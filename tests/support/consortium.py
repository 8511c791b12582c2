"""A few sites and a server in this process, with a secure sum, and the means to play a server that lies."""

import json
import math

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict

from dpvger import Budget, Study
from dpvger.base.files import kind_of
from dpvger.estimate.sums import open_sum
from dpvger.federation import protocol
from dpvger.secagg.keys import own_key, save_approved
from dpvger.secagg.masks import public_of
from dpvger.secagg.messages import KIND, Call, Offer, Roster, parse_answer, parse_masked
from dpvger.secagg.opening import added
from dpvger.secagg.share import new_key
from dpvger.studies.calendar import Aggregation, Timetable
from dpvger.studies.records import Records
from server.core.exchange import Exchange
from server.core.library import Library
from server.simulate.consortium import LocalGrid
from sites.core.site import Policy, Setup, Site
from tests.support.hospital import Fits, pass_round

COLUMNS = {f"x{index}": {"min": -1, "max": 1} for index in range(16)}
STUDY = Study(name="sums", data={"labels": ["well", "ill"], "columns": COLUMNS}, encoder="table")
VECTORS = Study(
    name="sums", data={"labels": STUDY.labels}, encoder={"kind": "vectors", "length": 16, "bound": 2}
)
BUDGET = Budget(epsilon=4, delta=1e-6)


def records(count, seed=0, ids=None):
    random = np.random.default_rng(seed)
    labels = random.integers(0, 2, count)
    values = (random.normal(0, 0.2, (count, 16)) + 0.2 * labels[:, None]).astype(np.float32)
    return Records(values, labels, None if ids is None else np.array(ids, str))


def summed(study, shares, keys):
    """Both passes without a site or a server. `shares` are pairs of a share and its words."""
    approved = {site: public_of(key) for site, key in keys.items()}
    shares = {share.header.site: (share.with_keys(approved, 0), words) for share, words in shares}
    offers = {site: share.offer(share.header.last) for site, (share, _) in shares.items()}
    first, members = next(iter(offers.values())), {site: offer.nonce for site, offer in offers.items()}
    roster = Roster(round=first.round, agreement=first.agreement, members=members, binning=first.binning)
    sent = [share.mask(words, roster, keys[site], approved) for site, (share, words) in shares.items()]
    answers = [kept.answer(Call(roster=roster.digest, final=True), approved)[1] for _, kept in sent]
    return open_sum(study, added((parse_masked(it.data, "") for it, _ in sent), answers))


class Ring:
    def __init__(
        self,
        folder,
        names="abcd",
        colluders=1,
        every=1,
        last=None,
        policies=None,
        study=STUDY,
        evaluation=None,
        losses=None,
    ):
        """With no `colluders`, the study has no sum."""
        self.study, self.evaluation = study, evaluation
        self.folder, self.names, self.warnings = folder, list(names), []
        summing = {"kind": "secure", "colluders": colluders, "every": every, "losses": losses}
        self.aggregation, self.seal_keys = Aggregation(**summing) if colluders else None, [new_key("seal")]
        self.timetable, self.policies = Timetable(last), policies or {}
        self.sites = {name: self.open(name) for name in names}
        self.approve(names)
        self.start_server()

    def open(self, name, study=None):
        policy = Policy(name=name, **{"privacy": BUDGET, **self.policies.get(name, {})})
        return Site(
            self.folder / name,
            Setup(
                study or self.study,
                policy,
                self.timetable,
                aggregation=self.aggregation,
                evaluation=self.evaluation,
            ),
            Fits(),
        )

    def reopen(self, name, **more):
        self.sites[name].close()
        self.sites[name] = self.open(name, **more)

    def approve(self, names):
        keys = {name: public_of(own_key(self.folder / name, self.study.name, name)) for name in names}
        for name in names:
            save_approved(self.folder / name, {other: key for other, key in keys.items() if other != name})

    def start_server(self, grace=0, study=None, lost_after=math.inf):
        self.nodes = {name: index + 2 for index, name in enumerate(self.sites)}
        self.grid = LocalGrid({node: self.folder / name for name, node in self.nodes.items()})
        warn = self.warnings.append
        self.library = Library(
            self.folder / "releases",
            study or self.study,
            warn,
            self.aggregation,
            self.timetable.last,
            grace,
            None,
            lost_after,
            self.seal_keys,
        )
        self.exchange = Exchange(self.grid, self.library, {v: k for k, v in self.nodes.items()}.get, warn)

    def fold(self, round, count=0):
        for index, site in enumerate(self.sites.values()):
            pass_round(site, round, records(count, 100 * round + index) if count else None)

    def hear_offers(self, offline=""):
        self.grid.offline = {self.nodes[name] for name in offline}
        self.exchange.ask_for_releases()
        self.exchange.settle(0)

    def turn(self, offline=""):
        self.hear_offers(offline)
        while self.exchange.advance_sums():
            self.exchange.settle(0)

    def sums(self):
        """Each opened sum's members, with the first and last round of their shares."""
        receipts = sorted(
            (each.sum for each in self.library.totals.values()), key=lambda it: (it.round, *it.members)
        )
        return [{site: (own.first, own.last) for site, own in each.members.items()} for each in receipts]

    def ask(self, name, **fields):
        request = {"version": protocol.VERSION, "study": json.dumps(self.study.terms()), "have": [], **fields}
        message = Message(
            RecordDict({protocol.RECORD: ConfigRecord(request)}), self.nodes[name], protocol.RELEASES
        )
        [reply] = self.grid.send_and_receive([message])
        return dict(reply.content[protocol.RECORD])

    def offer(self, name):
        return Offer.model_validate_json(self.ask(name)["offers"][0])

    def roster(self, names, **changes):
        offers = {name: self.offer(name) for name in names}
        first = offers[names[0]]
        members = {name: offer.nonce for name, offer in offers.items()}
        return Roster(**{"round": first.round, "agreement": first.agreement, "members": members, **changes})

    def answer(self, name, roster):
        """The site's masked share for this roster, or None if it refuses."""
        sent = self.ask(name, rosters=[roster.model_dump_json()]).get("releases", ())
        shares = [parse_masked(data, name) for data in sent if kind_of(data) == KIND]
        return next((each for each in shares if each.header.roster == roster), None)

    def call(self, name, roster, lost="", final=False):
        """The site's answer, or None."""
        call = Call(roster=roster.digest, lost=tuple(lost), final=final).model_dump_json()
        sent = self.ask(name, calls=[call]).get("releases", ())
        return next((parse_answer(data, name) for data in sent if kind_of(data) != KIND), None)

    def close(self):
        for site in self.sites.values():
            site.close()
