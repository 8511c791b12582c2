"""Runs a scenario to its end, or resumes it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path

from dpvger.base.console import say, working
from dpvger.base.devices import pick_device, usable_gpus
from dpvger.errors import InputError
from server.core import results
from server.core.app import server_app
from server.core.library import Library
from server.core.results import Json
from server.core.scoring import Scorer
from server.core.trainer import Trainer
from server.report import write_report
from server.scenarios.scenario import Resources, Scenario
from server.scenarios.sources import Stream
from server.simulate.backend import Backend, LocalBackend, check_gpus
from server.simulate.consortium import Consortium
from server.simulate.ray_backend import RayBackend
from server.simulate.ray_session import joined_ray, private_ray
from server.simulate.run_folder import RunFolder, identity_of, open_run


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
        """A finished run's sites are closed, so all follows from the library."""
        if len(self.library.replay.releases) != (count := self._run.rounds[-1]["releases"]):
            raise InputError(
                f"{self.library.folder}: no longer holds the {count} releases with which the run ended. "
                "Restore them, or choose a new folder with --out."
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
