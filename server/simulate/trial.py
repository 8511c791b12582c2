"""A simulation cut down to its outcome: the real sites and server, with their storage in memory.

The model is a function of the library, so it is trained at the end, unless the sites use it between rounds.
"""

import os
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
from dpvger.secagg.masks import public_of
from dpvger.secagg.share import new_key
from server.core.app import serve
from server.core.index import Index, Shelf
from server.core.library import Library
from server.core.results import Json
from server.core.scoring import Scorer
from server.core.trainer import Trainer
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream
from server.simulate.backend import LocalBackend
from server.simulate.consortium import Consortium
from server.simulate.disks import Memory
from sites.core.site import Setup

NOWHERE = Path(os.devnull)  # No file can be under it, so code that passes the memory by fails at once.
NO_RELEASE = "sites: no release reaches the server. Take the last round out of a site's `offline`."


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
    """Sites measure at the latest model's probe. Private scores cost the same for any: the first serves."""

    every_round = False

    def update(self, library: Library) -> None:
        probed = library.replay.cohort or library.study.encoder.pooled
        if self.every_round or probed or (library.evaluation and not self.model):
            super().update(library)


class Trial(Consortium):
    """The sites, and the host of the server that they talk to. It is played once."""

    patience = 0.0
    trainer: Trainer

    def __init__(
        self, scenario: Scenario, stream: Stream, reproducible: bool = False, keep: bool = False
    ) -> None:
        self._memory = Memory()
        super().__init__(NOWHERE, scenario, stream, LocalBackend({}), reproducible, self._memory)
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

    def _make_keys(self, setups: dict[Path, Setup]) -> None:
        summing: dict[str, str] = {}
        for folder, setup in setups.items():
            key = new_key() if self._seed is None else new_key(self._seed, folder.name)
            participants = summing if setup.joins_sums else {}
            participants[folder.name] = public_of(key)
            self._memory.held_keys[folder.name] = participants, key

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
        self.note_received(self.library, plain=True)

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
