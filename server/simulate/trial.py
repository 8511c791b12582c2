"""A simulation cut down to its outcome: the real sites and server, with their storage in memory.

The model is a function of the library, so it is trained at the end, unless the sites use it between rounds.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from dpvger.base.console import say
from dpvger.base.devices import CPU
from dpvger.errors import Failure, InputError
from dpvger.estimate.pool import Replay
from dpvger.learning.training import train_model
from dpvger.release import Release
from dpvger.secagg.share import Participants, new_key, public_of
from dpvger.studies.records import Records
from server.core.app import serve
from server.core.index import Index, Shelf
from server.core.library import Library
from server.core.results import Json
from server.core.scoring import Scorer
from server.core.trainer import Trainer
from server.scenarios.scenario import Resources, Scenario
from server.scenarios.sources import Stream
from server.simulate.backend import LocalBackend
from server.simulate.consortium import Consortium
from sites.core.store import Disk, RecordFile, Store

NOWHERE = Path(os.devnull)  # No file can be under it, so code that passes the memory by fails at once.
NO_RELEASE = "sites: no release reaches the server. Take the last round out of a site's `offline`."


class _MemoryStore(Store):
    def __init__(self) -> None:
        self._held: dict[RecordFile, Records] = {}

    def record_files(self) -> list[RecordFile]:
        return sorted(self._held)

    def write(self, round: int, delivery: str, records: Records, digest: str, key_mark: str) -> None:
        self._held[RecordFile(round, len(self._held), delivery, len(records), NOWHERE)] = records

    def read(self, record_file: RecordFile, digest: str, key_mark: str) -> Records:
        return self._held[record_file]

    def expire(self, through: int, alone: bool = True) -> None:
        self._held = {key: records for key, records in self._held.items() if key.round > through}


class _LastingConnection(sqlite3.Connection):
    def close(self) -> None:
        """A site opens its ledger for each message, and a database in memory would end here."""


class _Memory(Disk):
    """The folders of all sites."""

    def __init__(self) -> None:
        self.private_keys: dict[str, str] = {}
        self.participants: Participants = {}
        self._files: dict[Path, bytes] = {}
        self._databases: dict[Path, sqlite3.Connection] = {}

    def open(self, folder: Path) -> Store:
        return _MemoryStore()

    def connect(self, path: Path) -> sqlite3.Connection:
        if path not in self._databases:
            self._databases[path] = _LastingConnection(":memory:", isolation_level=None)
            self._databases[path].execute("PRAGMA auto_vacuum = FULL")  # Else deleted shares keep their room.
        return self._databases[path]

    def keys(self, folder: Path, study: str, site: str, seed: int | None) -> tuple[Participants, str]:
        return self.participants, self.private_keys[site]

    def has(self, path: Path) -> bool:
        return path in self._files or path in self._databases

    def read(self, path: Path, most: int = -1) -> bytes:
        if path not in self._files:
            raise FileNotFoundError(path)
        return self._files[path]

    def write(self, path: Path, data: bytes, mode: int = 0o666) -> None:
        self._files[path] = data

    def remove(self, path: Path) -> None:
        self._files.pop(path, None)

    def close(self) -> None:
        for database in self._databases.values():
            sqlite3.Connection.close(database)


class _MemoryShelf(Shelf):
    """Releases may take gigabytes, so it forgets each once it is pooled, unless it is to `keep` them."""

    def __init__(self, keep: bool) -> None:
        super().__init__(NOWHERE)
        self._keep, self._files = keep, dict[str, bytes]()

    def names(self, pattern: str) -> list[str]:
        return sorted(name for name in self._files if (NOWHERE / name).match(str(NOWHERE / pattern)))

    def read(self, name: str) -> bytes:
        return self._files[name]

    def write(self, name: str, data: bytes) -> None:
        if self._keep or "/" in name:
            self._files[name] = data

    def remove(self, name: str) -> None:
        self._files = {key: data for key, data in self._files.items() if not Path(key).is_relative_to(name)}

    def tidy(self) -> None:
        """Nothing here is ever half written."""


class _SparingTrainer(Trainer):
    """A table's sites measure at the latest model. Private scores cost the same for any: the first serves."""

    every_round = False

    def update(self, library: Library) -> None:
        if self.every_round or library.replay.cohort or (library.evaluation and not self.model):
            super().update(library)


class Trial(Consortium):
    """The sites, and the host of the server that they talk to. It is played once."""

    patience = 0.0
    trainer: Trainer

    def __init__(
        self, scenario: Scenario, stream: Stream, reproducible: bool = False, keep: bool = False
    ) -> None:
        self._memory = _Memory()
        on_the_cpu = LocalBackend({site.name: Resources(gpus=0) for site in scenario.sites})
        super().__init__(NOWHERE, scenario, stream, on_the_cpu, reproducible, self._memory)
        shelf, self._until = _MemoryShelf(keep or bool(scenario.half_life)), len(scenario.rounds)
        self.library = Library(
            shelf, stream.study, self.warn, scenario.aggregation, self._until, evaluation=scenario.evaluation
        )

    def play(self, until: int | None = None, every_round: bool = False) -> Library:
        """With `every_round`, the sites get each round's model, as in a simulation."""
        scenario, self._until = self._scenario, min(until or self._until, self._until)
        with closing(self._memory), TemporaryDirectory(prefix="dpvger-model-") as folder:
            trainer = _SparingTrainer(
                Path(folder), scenario.classifier, scenario.seed, CPU, say, scenario.half_life
            )
            self.trainer, trainer.every_round = trainer, every_round
            serve(self.grid, self)
        return self.library

    def _exchange_keys(self, folders: dict[str, Path]) -> None:
        for name in folders:
            key = new_key() if self._seed is None else new_key(self._seed, name)
            self._memory.private_keys[name], self._memory.participants[name] = key, public_of(key)

    def turns(self) -> Iterator[int]:
        for round in range(1, self._until + 1):
            self.pass_round(round)
            yield round

    def site_of(self, node: int) -> str:
        return self.nodes[node].name

    def reference(self) -> str:
        return ""

    def after_turn(self, round: int) -> None:
        """This server loses nothing, so the sites need no copies of what it has."""
        for site in self.sites:
            site.ledger.drop_payloads(self.library.known(site.setup.policy.name))

    def warn(self, message: str) -> None:
        """A score that lacked some releases would mislead."""
        raise Failure(f"A trial went wrong: {message}")


def releases_of(scenario: Scenario, stream: Stream, reproducible: bool = False) -> list[Release]:
    """The plain releases and the opened sums, by round. A `reproducible` simulation makes the very same."""
    every_round = reproducible and bool(scenario.evaluation)
    library = Trial(scenario, stream, reproducible, keep=True).play(every_round=every_round)
    return sorted(Index(library.shelf).load(), key=lambda release: release.header.round)


def replay_of(scenario: Scenario, stream: Stream, until: int | None = None) -> Replay:
    """All that reaches the server up to a round, with fresh secret noise."""
    library = Trial(scenario, stream).play(until)
    if not library.replay.labels and until is None:
        raise InputError(NO_RELEASE)
    return library.favouring_recent(scenario.half_life)


def seen_labels(scenario: Scenario) -> tuple[str, ...]:
    """The labels on which a run is scored."""
    return scenario.timetable.declared(1, len(scenario.rounds), tuple(scenario.data.labels))


def final_scores(scenario: Scenario, stream: Stream) -> Json:
    model = train_model(replay_of(scenario, stream), scenario.classifier, scenario.seed, CPU)
    return Scorer(stream.study, stream.test).score(model, seen_labels(scenario))
