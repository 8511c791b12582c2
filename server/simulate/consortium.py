"""The simulated sites, the Grids that carry messages to them, and the rounds that pass."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

import torch
from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from dpvger.base.devices import CPU
from dpvger.errors import Failure
from dpvger.measure.batch import fit_batch
from dpvger.secagg.keys import own_key, save_approved
from dpvger.secagg.masks import public_of
from dpvger.studies.calendar import Moment
from dpvger.studies.records import Records
from server.core.library import Library
from server.core.results import Json
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream
from server.service.link.in_process import Run, begin_run, over_the_wire
from server.simulate.backend import Backend, Step
from server.simulate.disks import recover
from sites.core.app import client_app
from sites.core.site import Setup, Site
from sites.core.store import DISK, Disk

RUN = 1
SERVER_NODE = 1


class LocalGrid(Grid):
    """Sites answer at once, and messages travel as on the wire.

    `folders` maps each node to its site's folder. Nodes in `offline` cannot be reached.
    """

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


class _BackendGrid(LocalGrid):
    """Sites answer side by side, as the server asks for the replies. So only a few are in memory at once."""

    def __init__(self, folders: dict[int, Path], disk: Disk, backend: Backend) -> None:
        super().__init__(folders, disk)
        self._disk, self._backend, self._sent = disk, backend, dict[str, Message]()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message in messages:
            ids.append(str(next(self._numbers)))
            if (node := message.metadata.dst_node_id) in self._folders and node not in self.offline:
                vars(message.metadata)["_message_id"] = ids[-1]  # As Flower's own grid in memory does.
                self._sent[ids[-1]] = message
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        steps: dict[int, Step[Message]] = {}
        for each in filter(self._sent.__contains__, message_ids):
            if (node := self._sent[each].metadata.dst_node_id) not in steps:
                steps[node] = Step(self._folders[node], partial(_answer, self._sent.pop(each)))
        return self._backend.run(list(steps.values()), self._disk)


def _answer(message: Message, folder: Path, disk: Disk, device: torch.device) -> Message:
    begin_run(RUN, SERVER_NODE)
    node = message.metadata.dst_node_id
    return client_app(disk)(message, Context(RUN, node, {"folder": str(folder)}, RecordDict(), {}))


@dataclass(frozen=True)
class _Finished:
    data: bytes

    def result(self) -> bytes:
        return self.data

    def cancel(self) -> None:
        """Nothing is running."""


@contextmanager
def _opened(folder: Path, setup: Setup, disk: Disk, device: torch.device = CPU) -> Iterator[Site]:
    """Only damage makes a simulated site halt or lose records, and the results would then mislead."""
    anew = "Start anew with another --out."
    try:
        with closing(Site(folder, setup, lambda job: _Finished(fit_batch(job, device)), disk)) as site:
            if (reason := site.ledger.fact("halted")) and not site.ledger.fact("closed"):
                raise Failure(f"{folder}: has stopped releasing: {reason}. {anew}")
            if site.ledger.execute("SELECT 1 FROM events WHERE kind IN ('lost', 'unreadable')").fetchone():
                raise Failure(f"{folder}: has lost records, as its files were damaged. {anew}")
            yield site
    except sqlite3.DatabaseError as error:
        full = isinstance(error, sqlite3.OperationalError)
        raise Failure(f"{folder}: {error}. {'Check the disk, and resume.' if full else anew}") from None


@dataclass(frozen=True)
class _Round:
    """One site's. The server has no more use for what it sent in the `spare` rounds."""

    setup: Setup
    round: int
    records: Records
    spare: list[int]
    leaves: bool

    def __call__(self, folder: Path, disk: Disk, device: torch.device) -> None:
        round = self.round
        with _opened(folder, self.setup, disk, device) as site:
            site.ledger.drop_payloads(self.spare)
            if len(self.records) and round > site.ledger.closed_round():
                site.deliver(f"round {round}", self.records, round)
            site.advance(Moment(closed=round, ended=round - 1))
            site.advance(Moment(closed=round, ended=round))
            if self.leaves:
                site.leave()


class Consortium:
    """A site is open only during a step, and all that it knows is in its folder."""

    def __init__(
        self,
        folder: Path,
        scenario: Scenario,
        stream: Stream,
        backend: Backend,
        reproducible: bool,
        disk: Disk = DISK,
    ) -> None:
        self._scenario, self._stream, self.backend, self.disk = scenario, stream, backend, disk
        self._setups: dict[Path, Setup] = {}
        timetable = scenario.timetable
        for each in scenario.sites:
            policy = scenario.policy(each)
            public = stream.public if policy.generator.uses_public_data else None
            setup = Setup(stream.study, policy, timetable, 1, public, scenario.seed, reproducible)
            setup = replace(setup, aggregation=scenario.aggregation, evaluation=scenario.evaluation)
            self._setups[folder / each.name] = setup
            recover(folder / each.name)
        self._seed, self._passed = scenario.seed if reproducible else None, 0
        self._spare: dict[Path, list[int]] = {}
        self.nodes = {SERVER_NODE + 1 + index: each for index, each in enumerate(scenario.sites)}
        self.grid = _BackendGrid(dict(zip(self.nodes, self._setups, strict=True)), disk, backend)

    def pass_round(self, round: int) -> None:
        """Records arrive, sites release what is due, and the round ends. Doing it twice changes nothing."""
        self.work_through(round)
        self.grid.offline = {node for node, each in self.nodes.items() if round in each.offline}

    def work_through(self, round: int) -> None:
        """The sites' part of a round, of which the server sees nothing yet."""
        if not self._passed:
            self._make_keys({folder: it for folder, it in self._setups.items() if it.keeps_shares})
        if round > self._passed:
            steps = []
            for index, (folder, setup) in enumerate(self._setups.items()):
                records, spare = self._stream.arrivals.at(index, round), self._spare.get(folder, [])
                leaves = self._leaves(setup, self._scenario.sites[index].offline, round)
                steps.append(Step(folder, _Round(setup, round, records, spare, leaves), fits=True))
            list(self.backend.run(steps, self.disk))
            self._passed = round

    def _leaves(self, setup: Setup, offline: tuple[int, ...], round: int) -> bool:
        """Whether it is the site's last round online, and its share would otherwise wait for a later one."""
        rest = range(round + 1, len(self._scenario.rounds) + 1)
        due = setup.timetable.latest_due(round, setup.aggregation.every if setup.aggregation else None)
        return bool(rest) and round not in offline and all(it in offline for it in rest) and due != round

    def _make_keys(self, setups: dict[Path, Setup]) -> None:
        """Each site makes a key, and those of a sum approve one another's, as real sites' operators do."""
        keys: dict[str, str] = {}
        for folder, setup in setups.items():
            self.disk.open(folder)
            key = own_key(folder, self._stream.study.name, folder.name, self._seed)
            keys |= {folder.name: public_of(key)} if setup.joins_sums else {}
        for folder in setups:
            if folder.name in keys:
                save_approved(folder, {other: key for other, key in keys.items() if other != folder.name})

    def note_received(self, library: Library, plain: bool = False) -> None:
        """From their next round on, sites keep no copy of a share that was opened, or of `plain` releases."""
        for folder in self._setups:
            receipts = library.receipts(folder.name)
            self._spare[folder] = [
                round for round, header in receipts.items() if plain or header.sum or header.share
            ]

    def finish(self) -> dict[str, Json]:
        """The study is over, so nothing is kept that could tell who was a patient. It may be repeated.

        Returns what each site did, from its own ledger. The counts are exact, and so not private.
        """
        accounts = {}
        for each, (folder, setup) in zip(self._scenario.sites, self._setups.items(), strict=True):
            with _opened(folder, setup, self.disk) as site:
                site.ledger.drop_payloads(self._spare.get(folder, ()))
                site.destroy_secrets(len(self._scenario.rounds) + setup.policy.retention - 1)
                accounts[each.name] = self._account(site, each.offline)
        return accounts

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
            "release_every": policy.batch_rounds,
            "keeps_share": site.setup.keeps_shares,
            "releases": released,
            "sent": [each.round for each in site.ledger.outgoing()],
            "arrived": totals["arrived"],
            "used": totals["released"],
            "deleted": totals["deleted"],
            "timeline": timeline,
            **({"aggregation": "secure"} if self._scenario.aggregation and policy.joins_sums else {}),
        }
