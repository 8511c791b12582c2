"""Runs a scenario to its end, or resumes it, in a folder that says whose it is and how far it has come."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

import numpy as np

from dpvger.base.console import say, working
from dpvger.base.devices import pick_device, usable_gpus
from dpvger.base.disk import PARTIAL, exclusive, remove_partial_files
from dpvger.errors import InputError
from dpvger.studies.study import first_difference
from server.core import results
from server.core.app import server_app
from server.core.library import Library
from server.core.results import Json, write_json
from server.core.scoring import Scorer
from server.core.trainer import Trainer
from server.report import write_report
from server.scenarios.scenario import Resources, Scenario
from server.scenarios.sources import Stream
from server.simulate.backend import Backend, LocalBackend, RayBackend, check_gpus, joined_ray, private_ray
from server.simulate.consortium import Consortium

FORMAT = 1
FILE = "run.json"
LOCK = "run.lock"


def identity_of(scenario: Scenario, stream: Stream, reproducible: bool) -> Json:
    """What must not change while a run lasts: else a record could be dealt, and paid for, twice."""
    free: Json = {"resources": True, "sites": {"__all__": {"resources"}}}
    free |= dict.fromkeys(("positive", "threshold", "card"), True)
    arrivals, digest = stream.arrivals, hashlib.sha256()
    records = arrivals.records
    for array in (records.values, records.labels, arrivals.sites, arrivals.rounds, stream.test.values):
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    if records.ids is not None:
        digest.update("\n".join(records.ids.tolist()).encode())
    settings = scenario.model_dump(mode="json", exclude_defaults=True, exclude=free)
    return {**settings, "--reproducible": reproducible, "records": digest.hexdigest()}


@dataclass
class RunFolder:
    path: Path
    identity: Json
    rounds: list[Json]

    def save(self) -> None:
        write_json(self.path / FILE, {"format": FORMAT, "identity": self.identity, "rounds": self.rounds})


def default_folder(identity: Json) -> Path:
    """runs/NAME, unless another scenario has it; then runs/NAME-2, and so on."""
    first = Path("runs", identity["name"])
    paths = chain([first], (first.with_name(f"{first.name}-{number}") for number in count(2)))
    return next(path for path in paths if _is_free(path, identity))


def _is_free(path: Path, identity: Json) -> bool:
    try:
        _stored_rounds(path, identity)
    except InputError:
        return False
    return True


@contextmanager
def open_run(path: Path, identity: Json) -> Iterator[RunFolder]:
    _stored_rounds(path, identity)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be created ({error.strerror}). Choose another --out.") from None
    with exclusive(path / LOCK, f"{path}: another run is using this folder. Wait, or choose another --out."):
        run = RunFolder(path, identity, _stored_rounds(path, identity))
        remove_partial_files(path)
        run.save()
        yield run


def _stored_rounds(path: Path, identity: Json) -> list[Json]:
    """Raises InputError unless the folder is new, or holds this very run."""
    file = path / FILE
    if not file.exists():
        if path.exists() and (path.is_file() or any(_foreign(entry) for entry in path.iterdir())):
            raise InputError(f"{path}: holds something that is not a run. Choose a new folder with --out.")
        return []
    try:
        stored = json.loads(file.read_bytes())
        version, known, rounds = stored["format"], stored["identity"], list(stored["rounds"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{file}: is damaged. Restore it, or choose a new folder with --out.") from None
    if version != FORMAT:
        raise InputError(f"{file}: has format {version}; this dpvger reads {FORMAT}. Upgrade dpvger.")
    if key := first_difference(identity, known):
        other = "on other data" if key == "records" else f"of a scenario that differs in `{key}`"
        raise InputError(
            f"{path}: holds a run {other}. Undo the change to resume it, or choose a new folder with --out."
        )
    return rounds


def _foreign(entry: Path) -> bool:
    return entry.name != LOCK and not entry.name.endswith(PARTIAL)


def backend_for(
    scenario: Scenario, kind: str = "local", address: str | None = None
) -> AbstractContextManager[Backend]:
    """Refuses a missing GPU at once. Nothing starts until the result is entered."""
    wanted = {site.name: site.resources or scenario.resources for site in scenario.sites}
    if address is None:
        check_gpus(wanted, usable_gpus())
    return nullcontext(LocalBackend(wanted)) if kind == "local" else _on_ray(wanted, address)


@contextmanager
def _on_ray(wanted: dict[str, Resources], address: str | None) -> Iterator[Backend]:
    with joined_ray(address) if address else private_ray(usable_gpus()) as ray:
        yield RayBackend(ray, wanted)


def simulate(
    scenario: Scenario,
    stream: Stream,
    out: Path,
    backend: AbstractContextManager[Backend] | None = None,
    reproducible: bool = False,
) -> Json:
    """Writes the run's folder and returns its results. By default, fits run in this process."""
    with open_run(out, identity_of(scenario, stream, reproducible)) as run:
        finished = len(run.rounds) == len(scenario.rounds)
        if finished:
            say(f"{out} already holds this run, finished. For a run with fresh noise, choose another --out.")
        elif run.rounds:
            say(f"Resuming {out} after round {len(run.rounds)}.")
        with (
            nullcontext(LocalBackend({})) if finished else backend or backend_for(scenario) as fits,
            closing(Consortium(out / "sites", scenario, stream, fits, reproducible)) as consortium,
        ):
            if finished:  # Before anything that may fail: a kill may have cut it short.
                consortium.finish()
            host = _SimulatedHost(scenario, stream, run, consortium)
            if finished:
                host.score_again()
            else:
                server_app(host)(consortium.grid, consortium.grid.context())
                consortium.finish()
            outcome = host.results()
        results.write_json(out / results.FILE, outcome)
        write_report(out, outcome, host.library, host.scorer)
    return outcome


class _SimulatedHost:
    """The ServerApp's clock: each turn is a round. It holds the test records, which the app never sees."""

    patience = 0.0

    def __init__(self, scenario: Scenario, stream: Stream, run: RunFolder, consortium: Consortium) -> None:
        self._scenario, self._stream, self._run, self._consortium = scenario, stream, run, consortium
        summing = (scenario.aggregation, len(scenario.rounds))
        self.library = Library(
            run.path / "releases", stream.study, self.warn, *summing, evaluation=scenario.evaluation
        )
        self.trainer = Trainer(
            run.path, scenario.classifier, scenario.seed, pick_device(), self.warn, scenario.half_life
        )
        self.scorer = Scorer(stream.study, stream.test)

    def turns(self) -> Iterator[int]:
        last = len(self._scenario.rounds)
        for round in range(len(self._run.rounds) + 1, last + 1):
            with working(f"Round {round} of {last}: sites take in records and fit generators"):
                self._consortium.pass_round(round)
            yield round

    def site_of(self, node: int) -> str:
        return self._consortium.nodes[node].name

    def reference(self) -> str:
        """A simulated site has no operator to alert."""
        return ""

    def warn(self, message: str) -> None:
        say(f"Warning: {message}")

    def _seen(self, round: int) -> tuple[str, ...]:
        return self._scenario.timetable.declared(1, round, self._stream.study.labels)

    def after_turn(self, round: int) -> None:
        scores = self.scorer.score(self.trainer.model, self._seen(round))
        facts = {
            "round": round,
            "seen": list(self._seen(round)),
            "releases": len(self.library.replay.releases),
        }
        self._run.rounds[round - 1 :] = [{**facts, **scores}]
        self._run.save()

    def score_again(self) -> None:
        """A finished run's sites are closed, so the model follows from the library as it is."""
        if len(self.library.replay.releases) != (count := self._run.rounds[-1]["releases"]):
            raise InputError(
                f"{self.library.folder}: no longer holds the {count} releases with which the run ended. "
                "Restore them, or choose a new folder with --out."
            )
        for site in self._consortium.sites:
            entered = {each.round for each in site.ledger.receipts()}
            if not self.library.known(site.setup.policy.name).keys() <= entered:
                raise InputError(
                    f"{site.ledger.path}: no longer holds the site's releases, so its counts are unknown. "
                    "Restore it, or choose a new folder with --out."
                )
        self.trainer.update(self.library)
        self.after_turn(len(self._run.rounds))

    def results(self) -> Json:
        outcome = results.results_of(self.library, self._run.rounds)
        outcome["private"] &= not self._run.identity["--reproducible"]
        outcome["sites"] = self._consortium.accounts()
        seen = self._seen(len(self._scenario.rounds))
        for index, (name, site) in enumerate(outcome["sites"].items()):
            site["scores"] = self.scorer.score(self.trainer.model, seen, self._stream.test_sites == index)
            if unsent := [round for round in site["releases"] if not self.library.holds(name, round)]:
                cause = "was offline at the end" if site["timeline"][-1]["offline"] else "missed a sum"
                self.warn(f"{name} {cause}, so {len(unsent)} of its releases are not in the model.")
        return {**outcome, "scenario": self._scenario.model_dump(mode="json", exclude_none=True)}
