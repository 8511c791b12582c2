"""A real site's scheduler in this process, with real child processes, on a clock that the test sets."""

import json
from dataclasses import replace

from flwr.app import ConfigRecord, Message, RecordDict

from dpvger.federation import credentials, protocol
from server.operate.new_server import create_study
from server.simulate.consortium import LocalGrid
from sites.core.ledger import Ledger
from sites.operate.new_site import create_site
from sites.operate.status import status
from sites.service.config import load_config
from sites.service.scheduler import Scheduler
from sites.service.watermarks import Clock
from tests.support.commands import wait_until
from tests.support.rig import SITE, STUDY, Hospital

MARKER = "Zq7Xmarker"


def shared_files(folder):
    if not (folder / "study.yaml").exists():
        create_study(folder / "study.yaml", STUDY)
        credentials.write_certificate(folder / "server.crt", folder / "server.key", ["127.0.0.1"])
    return folder / "study.yaml", folder / "server.crt"


def holders(folder, *needles):
    """The files under `folder` whose name or bytes hold any of `needles`, in any case."""
    needles = [each.lower().encode() if isinstance(each, str) else each.lower() for each in needles]
    found = []
    for path in folder.rglob("*"):
        try:
            data = str(path).encode() + (path.read_bytes() if path.is_file() else b"")
        except FileNotFoundError:
            continue
        found += [path] if any(needle in data.lower() for needle in needles) else []
    return found


class Ward(Hospital):
    def __init__(self, path, worker):
        self.worker, self.scheduler, self.behind = worker, None, 0.0
        self.clock = Clock(lambda: self.time - self.behind, lambda: self.time)
        self.config = self.load(path)
        self.folder = self.config.folder
        self.open_round(1)

    def load(self, path):
        return replace(load_config(path), clock=self.clock)

    @classmethod
    def create(cls, folder, worker, name, **choices):
        choices = {**SITE, "poll": "0.05 s", "name": name, "server": "127.0.0.1:1", **choices}
        return cls(create_site(folder / name, *shared_files(folder), choices), worker)

    def open_round(self, round):
        self.time = self.config.calendar.end(round - 1) + 1200

    def close_intake(self, round):
        self.time = self.config.calendar.end(round) - 10

    def tick(self):
        self.scheduler = self.scheduler or Scheduler(self.load(self.config.path), self.worker)
        return self.scheduler.tick()

    def stop(self):
        if self.scheduler:
            self.scheduler.close()
            self.scheduler = None

    def until(self, condition):
        return wait_until(lambda: self.tick() and condition())

    def take_in(self, text, name="export.csv"):
        self.drop(text, name)
        self.until(lambda: not (self.folder / "inbox" / name).exists())

    def release(self, round):
        self.close_intake(round)
        self.until(lambda: round in self.receipts())

    def pass_round(self, round, text=None):
        self.open_round(round)
        self.tick()
        if text:
            self.take_in(text)
        self.release(round)
        self.open_round(round + 1)
        self.tick()

    def counts(self, kind):
        return [event.records for event in self.ask(Ledger.events) if event.kind == kind]

    def status(self):
        return status(self.config)

    def answer(self, kind=protocol.RELEASES, study=None, **fields):
        """The ClientApp's reply to one message."""
        grid, study = LocalGrid({2: self.folder}), study or self.config.study
        terms = json.dumps(study.all_terms())
        record = ConfigRecord({"version": protocol.VERSION, "study": terms, "have": [], **fields})
        [reply] = grid.send_and_receive([Message(RecordDict({protocol.RECORD: record}), 2, kind)])
        return dict(reply.content[protocol.RECORD])

    def mentions(self):
        return [protocol.mention(*each) for each in self.receipts().items()]
