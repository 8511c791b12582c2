"""The simulated sites, the Grid that carries messages to them as on the wire, and the rounds that pass."""

from collections import Counter, deque
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import count
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from dpvger.base import stopping
from dpvger.errors import Failure
from dpvger.secagg.keys import own_key, save_approved
from dpvger.secagg.share import public_of
from dpvger.studies.calendar import Moment
from server.core.results import Json
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream
from server.service.link.in_process import Run, begin_run, over_the_wire
from server.simulate.backend import Backend
from sites.core.app import client_app
from sites.core.site import Setup, Site
from sites.core.store import DISK, Disk

RUN = 1
SERVER_NODE = 1


class LocalGrid(Grid):
    """`folders` maps each node to its site's folder. Nodes in `offline` cannot be reached."""

    def __init__(self, folders: dict[int, Path], disk: Disk = DISK) -> None:
        self.offline: set[int] = set()
        self._folders, self._app = folders, client_app(disk)
        self._run = begin_run(RUN, SERVER_NODE)
        self._numbers = count(1)
        self._replies: dict[str, Message] = {}

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def context(self, node: int = SERVER_NODE) -> Context:
        folder = self._folders.get(node)
        return Context(RUN, node, {"folder": str(folder)} if folder else {}, RecordDict(), {})

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return [node for node in self._folders if node not in self.offline]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message in messages:
            ids.append(str(next(self._numbers)))
            node = message.metadata.dst_node_id
            if node in self._folders and node not in self.offline:
                reply = self._app(over_the_wire(message, ids[-1]), self.context(node))
                self._replies[ids[-1]] = over_the_wire(reply, str(next(self._numbers)))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return (self._replies.pop(each) for each in message_ids if each in self._replies)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return list(self.pull_messages(self.push_messages(messages)))


class Consortium:
    def __init__(
        self,
        folder: Path,
        scenario: Scenario,
        stream: Stream,
        backend: Backend,
        reproducible: bool,
        disk: Disk = DISK,
    ) -> None:
        self._scenario, self._stream, self._backend = scenario, stream, backend
        self.sites: list[Site] = []
        timetable = scenario.timetable
        with ExitStack() as opened:
            for each in scenario.sites:
                policy = scenario.policy(each)
                public = stream.public if policy.generator.uses_public_data else None
                setup = Setup(stream.study, policy, timetable, 1, public, scenario.seed, reproducible)
                setup = replace(setup, aggregation=scenario.aggregation, evaluation=scenario.evaluation)
                self.sites.append(
                    opened.enter_context(closing(Site(folder / each.name, setup, backend.start, disk)))
                )
            self.close = opened.pop_all().close
        self._seed, self._introduced = scenario.seed if reproducible else None, False
        self.nodes = {SERVER_NODE + 1 + index: each for index, each in enumerate(scenario.sites)}
        self.grid = LocalGrid({node: folder / each.name for node, each in self.nodes.items()}, disk)

    def pass_round(self, round: int) -> None:
        """Records arrive, sites release what is due, and the round ends. Doing it twice changes nothing."""
        self._check_ledgers(self.sites)
        if not self._introduced:
            self._exchange_keys({site.folder.name: site.folder for site in self.sites if site.shares})
            self._introduced = True
        closing_time = Moment(closed=round, ended=round - 1)
        waiting, busy = deque(enumerate(self.sites)), list[Site]()
        while waiting or busy:
            stopping.check()
            if waiting and len(busy) < self._backend.slots:
                index, site = waiting.popleft()
                if (
                    len(records := self._stream.arrivals.at(index, round))
                    and round > site.ledger.closed_round()
                ):
                    site.deliver(f"round {round}", records, round)
                busy += [] if site.advance(closing_time) else [site]
            else:
                self._backend.wait()
                busy = [site for site in busy if not site.advance(closing_time)]
        for site in self.sites:
            site.advance(Moment(closed=round, ended=round))
        self.grid.offline = {node for node, each in self.nodes.items() if round in each.offline}

    def _exchange_keys(self, folders: dict[str, Path]) -> None:
        """Each site makes a key and approves the others', as the operators of real sites do."""
        study = self._stream.study.name
        keys = {name: public_of(own_key(folder, study, name, self._seed)) for name, folder in folders.items()}
        for name, folder in folders.items():
            save_approved(folder, {other: key for other, key in keys.items() if other != name})

    def _check_ledgers(self, sites: list[Site]) -> None:
        for site in sites:
            if reason := site.ledger.fact("halted"):
                raise Failure(
                    f"{site.folder}: has stopped releasing: {reason}. Start anew with another --out."
                )

    def finish(self) -> None:
        """The study is over, so nothing is kept that could tell who was a patient. It may be repeated."""
        self._check_ledgers([site for site in self.sites if not site.ledger.fact("closed")])
        for site in self.sites:
            site.destroy_secrets(len(self._scenario.rounds) + site.setup.policy.retention - 1)

    def accounts(self) -> dict[str, Json]:
        """What each site did, from its own ledger. The counts are exact, and so not private."""
        return {
            each.name: self._account(site, each.offline)
            for each, site in zip(self._scenario.sites, self.sites, strict=True)
        }

    def _account(self, site: Site, offline: tuple[int, ...]) -> Json:
        policy, last = site.setup.policy, len(self._scenario.rounds)
        totals: Counter[str] = Counter()
        by_round: Counter[tuple[str, int]] = Counter()
        for event in site.ledger.events():
            totals[event.kind] += event.records
            by_round[event.kind, min(event.round, last)] += event.records
        released = [receipt.round for receipt in site.ledger.receipts()]
        timeline = [
            {
                "round": round,
                "arrived": by_round["arrived", round],
                "released": round in released,
                "deleted": by_round["deleted", round],
                "offline": round in offline,
            }
            for round in range(1, last + 1)
        ]
        return {
            **policy.privacy.model_dump(),
            "unit": self._stream.study.data.unit,
            "generator": policy.generator.kind,
            "public_data": site.setup.public is not None,
            "retention": policy.retention,
            "release_every": policy.release_every,
            "releases": released,
            "arrived": totals["arrived"],
            "used": totals["released"],
            "deleted": totals["deleted"],
            "timeline": timeline,
            **({"aggregation": "secure"} if self._scenario.aggregation and policy.joins_sums else {}),
        }
