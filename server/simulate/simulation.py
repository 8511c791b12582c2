"""Runs or resumes a scenario in a folder that says how far it has come, and prints the outcome."""

import hashlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np

from dpvger.base.console import say, show, show_table, working
from dpvger.base.devices import pick_device
from dpvger.base.disk import PARTIAL, exclusive, remove_partial_files
from dpvger.errors import InputError
from dpvger.studies.encoder_settings import FrozenSettings
from dpvger.studies.study import Study, first_difference
from server.core.app import server_app
from server.core.library import Library
from server.core.results import FILE as RESULTS_FILE
from server.core.results import Json, results_of, write_json
from server.core.scoring import Scorer
from server.core.trainer import Trainer
from server.report.figures import (
    counted,
    decimal,
    estimate,
    exact,
    headline,
    interval,
    percent,
    private_headline,
    ranges,
    score,
    titled,
)
from server.report.guarantee import Summed, against, summed
from server.report.page import FILE as REPORT
from server.report.page import write_report
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream
from server.simulate.backend import Backend, LocalBackend, backend_for, is_heavy
from server.simulate.consortium import Consortium
from server.simulate.disks import ShelfOn, Unflushed
from sites.core.ledger import FILE as LEDGER_FILE
from sites.core.store import DISK

FORMAT = 3
FILE = "run.json"
LOCK = "run.lock"
MOST_SITES = 20
MOST_FLUSHED = 20  # Sites. More would mostly wait for the disk, unless their fits are long.
VALIDATED = ("auc", "calibration_slope", "accuracy", "c_index", "r2")
MOST_FINDINGS = 3
NEAR_CHANCE = {"auc": 0.56, "c_index": 0.54, "r2": 0.01}


def identity_of(scenario: Scenario, stream: Stream, reproducible: bool) -> Json:
    """What must not change while a run lasts: else a record could be assigned, and paid for, twice."""
    free: Json = {"resources": True, "sites": {"__all__": {"resources"}}}
    free |= dict.fromkeys(("positive", "threshold", "card"), True)
    arrivals, digest = stream.arrivals, hashlib.sha256()
    records = arrivals.records
    arrays = (records.values, records.labels, arrivals.sites, arrivals.rounds, stream.test.values)
    for array in (*arrays, *(it for it in (records.outcomes, records.order) if it is not None)):
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    if records.ids is not None:
        digest.update("\n".join(records.ids.tolist()).encode())
    settings = scenario.model_dump(mode="json", exclude_defaults=True, exclude=free)
    if isinstance(encoder := scenario.encoder, FrozenSettings) and encoder.features != "grid":
        settings["encoder.features"] = encoder.features  # A dump leaves out either value.
    return {**settings, "--reproducible": reproducible, "records": digest.hexdigest()}


@dataclass
class RunFolder:
    """`rounds` holds the scores. If the server has `heard` one more, the sites may be in the next.

    A run stays in `format` 2 if it began when `release_every` was 1 by default, and `frozen` had only a grid.
    """

    path: Path
    identity: Json
    rounds: list[Json]
    heard: int = 0
    format: int = FORMAT

    def as_begun(self, scenario: Scenario, stream: Stream) -> tuple[Scenario, Stream]:
        """With the defaults that the run began with."""
        changes: dict[str, Any] = {}
        if scenario.aggregation:
            changes["aggregation"] = scenario.aggregation.as_begun(self.identity["aggregation"])
        if self.format < FORMAT:
            sites = (it.model_copy(update={"release_every": it.batch_rounds}) for it in scenario.sites)
            changes["sites"] = tuple(sites)
            if isinstance(scenario.encoder, FrozenSettings):
                changes["encoder"] = grid = stream.study.encoder.model_copy(update={"features": "grid"})
                stream = replace(stream, study=Study(**{**dict(stream.study), "encoder": grid}))
        return scenario.model_copy(update=changes), stream

    def save(self) -> None:
        stored = {
            "format": self.format,
            "identity": self.identity,
            "rounds": self.rounds,
            "heard": self.heard,
        }
        write_json(self.path / FILE, stored)


def default_folder(identity: Json) -> Path:
    """runs/NAME, unless another scenario has it; then runs/NAME-2, and so on."""
    first = Path("runs", identity["name"])
    paths = chain([first], (first.with_name(f"{first.name}-{number}") for number in count(2)))
    return next(path for path in paths if _is_free(path, identity))


def _is_free(path: Path, identity: Json) -> bool:
    try:
        _stored(path, identity)
    except InputError:
        return False
    return True


@contextmanager
def open_run(path: Path, identity: Json) -> Iterator[RunFolder]:
    _stored(path, identity)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be created ({error.strerror}). Choose another --out.") from None
    with exclusive(path / LOCK, f"{path}: another run is using this folder. Wait, or choose another --out."):
        run = _stored(path, identity)
        remove_partial_files(path)
        run.save()
        yield run


def _stored(path: Path, identity: Json) -> RunFolder:
    """Raises InputError unless the folder is new, or holds this very run."""
    file = path / FILE
    if not file.exists():
        if path.exists() and (path.is_file() or any(_foreign(entry) for entry in path.iterdir())):
            raise InputError(f"{path}: holds something that is not a run. Choose a new folder with --out.")
        return RunFolder(path, identity, [])
    try:
        stored = json.loads(file.read_bytes())
        version, known, rounds = stored["format"], stored["identity"], list(stored["rounds"])
        heard = int(stored.get("heard", 0))
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{file}: is damaged. Restore it, or choose a new folder with --out.") from None
    if version not in (1, 2, FORMAT):
        raise InputError(f"{file}: has format {version}; this dpvger reads up to {FORMAT}. Upgrade dpvger.")
    if (begun := known.get("aggregation")) and version == 1:  # It left out `every: 1`.
        begun.setdefault("every", 1)
    if begun and begun.get("every") == 1 and "aggregation" in identity:  # A run keeps its calendar.
        identity = {**identity, "aggregation": {"every": 1, **identity["aggregation"]}}
    if version < FORMAT:
        sites = [dict(it for it in site.items() if it != ("release_every", 1)) for site in identity["sites"]]
        identity = {key: it for key, it in identity.items() if key != "encoder.features"} | {"sites": sites}
    if key := first_difference(identity, known):
        other = "on other data" if key == "records" else f"of a scenario that differs in `{key}`"
        raise InputError(
            f"{path}: holds a run {other}. Undo the change to resume it, or choose a new folder with --out."
        )
    return RunFolder(path, identity, rounds, heard, max(version, 2))


def _foreign(entry: Path) -> bool:
    return entry.name != LOCK and not entry.name.endswith(PARTIAL)


def simulate(
    scenario: Scenario,
    stream: Stream,
    out: Path,
    backend: AbstractContextManager[Backend] | None = None,
    reproducible: bool = False,
) -> Json:
    """Writes the run's folder and returns its results. By default, sites run in this process."""
    with open_run(out, identity_of(scenario, stream, reproducible)) as run:
        scenario, stream = run.as_begun(scenario, stream)
        finished = len(run.rounds) == len(scenario.rounds)
        if finished:
            say(f"{out} already holds this run, finished. For a run with fresh noise, choose another --out.")
        elif run.rounds:
            say(f"Resuming {out} after round {len(run.rounds)}.")
        flushed = len(scenario.sites) <= MOST_FLUSHED or any(is_heavy(scenario, it) for it in scenario.sites)
        with nullcontext(LocalBackend({})) if finished else backend or backend_for(scenario) as steps:
            disk = DISK if flushed else Unflushed()
            consortium = Consortium(out / "sites", scenario, stream, steps, reproducible, disk)
            if finished:  # Before anything that may fail: a kill may have cut it short.
                accounts = consortium.finish()
            host = _SimulatedHost(scenario, stream, run, consortium)
            if finished:
                host.score_again(accounts)
            else:
                server_app(host)(consortium.grid, consortium.grid.context())
                accounts = consortium.finish()
        outcome = host.results(accounts)
        write_json(out / RESULTS_FILE, outcome)
        write_report(out, outcome, host.library, host.scorer)
    return outcome


class _HostsTrainer(Trainer):
    """Leaves it to its host when to train."""

    def __init__(self, around: Callable[[Callable[[], None]], None], *settings: Any) -> None:
        super().__init__(*settings)
        self._around = around

    def update(self, library: Library) -> None:
        self._around(partial(super().update, library))


class _SimulatedHost:
    """The ServerApp's clock: each turn is a round. It holds the test records, which the app never sees."""

    patience = 0.0

    def __init__(self, scenario: Scenario, stream: Stream, run: RunFolder, consortium: Consortium) -> None:
        self._scenario, self._stream, self._run, self._consortium = scenario, stream, run, consortium
        summing = (scenario.aggregation, len(scenario.rounds))
        shelf = ShelfOn(run.path / "releases", consortium.disk)
        self.library = Library(shelf, stream.study, self.warn, *summing, evaluation=scenario.evaluation)
        settings = (scenario.classifier, scenario.seed, pick_device(), self.warn, scenario.half_life)
        self.trainer: Trainer = _HostsTrainer(self._train, run.path, *settings)
        self.scorer = Scorer(stream.study, stream.test)
        self._ahead = 0  # The round that the sites go through while the server trains.

    def turns(self) -> Iterator[int]:
        last = len(self._scenario.rounds)
        if self._run.heard > len(self._run.rounds):
            self.trainer.update(self.library)
            self.after_turn(self._run.heard)
        study = self._stream.study  # Sites use the model only for its probe, or to score it.
        free = not (study.data.columns or study.encoder.pooled or self._scenario.evaluation)
        for round in range(len(self._run.rounds) + 1, last + 1):
            with nullcontext() if self._ahead else self._working(round):
                self._consortium.pass_round(round)
            self._ahead = round + 1 if free and round < last and self._consortium.backend.elsewhere else 0
            yield round

    def _working(self, round: int) -> AbstractContextManager[None]:
        return working(
            f"Round {round} of {len(self._scenario.rounds)}: sites take in records and fit generators"
        )

    def _train(self, train: Callable[[], None]) -> None:
        self._consortium.note_received(self.library)
        if not self._ahead:
            return train()
        self._run.heard = round = self._ahead - 1
        self._run.save()

        def train_and_score() -> None:
            train()
            self._score(round)

        with ThreadPoolExecutor(1) as server, self._working(self._ahead):
            scored = server.submit(train_and_score)
            self._consortium.work_through(self._ahead)
            scored.result()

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
        if not self._ahead:
            self._score(round)

    def _score(self, round: int) -> None:
        scores = self.scorer.score(self.trainer.model, self._seen(round))
        facts = {
            "round": round,
            "seen": list(self._seen(round)),
            "releases": len(self.library.replay.releases),
        }
        self._run.rounds[round - 1 :] = [{**facts, **scores}]
        self._run.save()

    def score_again(self, accounts: dict[str, Json]) -> None:
        """A finished run's sites are closed, so the model follows from the library as it is."""
        if len(self.library.replay.releases) != (count := self._run.rounds[-1]["releases"]):
            raise InputError(
                f"{self.library.folder}: no longer holds the {count} releases with which the run ended. "
                "Restore them, or choose a new folder with --out."
            )
        for name, account in accounts.items():
            if not self.library.known(name).keys() <= set(account["releases"]):
                raise InputError(
                    f"{self._run.path / 'sites' / name / LEDGER_FILE}: no longer holds the site's releases, "
                    "so its counts are unknown. Restore it, or choose a new folder with --out."
                )
        self.trainer.update(self.library)
        self.after_turn(len(self._run.rounds))

    def results(self, accounts: dict[str, Json]) -> Json:
        outcome = results_of(self.library, self._run.rounds)
        outcome["private"] &= not self._run.identity["--reproducible"]
        outcome["sites"] = accounts
        seen = self._seen(len(self._scenario.rounds))
        for index, (name, site) in enumerate(outcome["sites"].items()):
            site["scores"] = self.scorer.score(self.trainer.model, seen, self._stream.test_sites == index)
            if unsent := [round for round in site["releases"] if not self.library.holds(name, round)]:
                cause = "was offline at the end" if site["timeline"][-1]["offline"] else "missed a sum"
                self.warn(f"{name} {cause}, so {len(unsent)} of its releases are not in the model.")
        return {**outcome, "scenario": self._scenario.model_dump(mode="json", exclude_none=True)}


def show_results(results: Json, out: Path) -> None:
    final, classes = results["final"], "accuracy" in results["final"]
    names = ["accuracy", "auc"] if classes and not final.get("outcome") else headline(final)[: 2 + classes]
    show_table(
        ["Round", *["Labels so far"] * classes, "Releases", *map(titled, names)],
        (
            [
                each["round"],
                *[len(each["seen"])] * classes,
                each["releases"],
                *(score(each, name) for name in names),
            ]
            for each in results["rounds"]
        ),
    )
    # Where the list is cut, the sites that spend most stay on it.
    sites = sorted(results["sites"].items(), key=lambda pair: -pair[1]["epsilon"])
    show_table(
        ["Site", "Epsilon", "Delta", "Per", "Released in rounds", "Records deleted"],
        (_site_row(name, site) for name, site in sites[:MOST_SITES]),
    )
    if rest := sites[MOST_SITES:]:
        show(f"The report lists {counted(len(rest), 'more site')}, none with a larger epsilon.")
    if sums := summed(results):
        _show_sums(sums, results)
    show("")
    if final.get("outcome"):
        _show_outcome(final)
    if classes:
        forgotten = f", forgetting {percent(final['forgetting'])}" if final.get("stopped", True) else ""
        error = decimal(final["ece"])
        show(f"Final accuracy {percent(final['accuracy'])}, calibration error {error}{forgotten}.")
    else:
        show(f"On the test records, with 95% intervals:{_listed(final, *headline(final))}")
    if any(final.get(name) is not None and final[name] < least for name, least in NEAR_CHANCE.items()):
        table = results["study"]["encoder"]["kind"] == "table"
        hint = " If a number matters at both of its ends, give its column `bins`." if table else ""
        show(
            f"Warning: the model is hardly better than chance. `dpvger compare` shows what is possible.{hint}"
        )
    _show_findings(results)
    if results["private"]:
        show("The releases and the model are private; the scores and counts above are not.")
        if sums and sums.sites:
            show(f"In the secure sum that holds {against(sums.colluders)}. The report has its terms.")
        if any(site["public_data"] for _, site in sites):
            show("The records that data.public_share treats as published have no protection.")
        if results["study"]["encoder"]["kind"] == "reference":
            show("The encoder's reference images must be public: they have no protection.")
    else:
        show("NOT PRIVATE: --reproducible seeded the noise, so no epsilon above holds.")
    show(f"The results, model and releases are in {out}")
    show(f"Open the report: {out / REPORT}")


def _show_sums(sums: Summed, results: Json) -> None:
    show(
        f"\nSecure sum: {counted(len(sums.sites), 'site')} of {len(results['sites']):,} sent "
        f"{counted(sums.shares, 'masked share')}, in {counted(sums.sums, 'sum')} with the noise of "
        f"{sums.noise:.1f} plain releases. A sum counts as one release above."
    )
    if sums.sums and sums.noise >= sums.shares:
        show(
            "Warning: every site added all of the noise itself. A sum saves noise only if it has at least "
            f"{sums.colluders + 2} sites with the same budget."
        )
    for each in sums.unopened:
        cause = f"waits for {', '.join(each['missing'])}" if each["missing"] else "is spoiled"
        show(f"Warning: a sum of round {each['round']} {cause}, so the model lacks it.")


def _listed(final: Json, *names: str) -> str:
    return "".join(f"\n  {titled(it)} {score(final, it)} {interval(final, it)}".rstrip() for it in names)


def _show_outcome(final: Json) -> None:
    listed = partial(_listed, final)
    show(
        f"The outcome {final['outcome']} is in {percent(final['prevalence'])} of the test records. "
        f"With 95% intervals:{listed('auc', 'auprc', 'calibration_slope', 'calibration_intercept')}"
    )
    show(f"At a `threshold` of {final['threshold'] or 0.5:g}:{listed('sensitivity', 'specificity', 'ppv')}")


def _show_findings(results: Json) -> None:
    if scores := results.get("private_scores"):
        forms = {it: ".1%" if it == "accuracy" else ".3f" for it in private_headline(scores)}
        names = [it for it in forms if scores[it]["conclusive"]]
        if parts := [f"{titled(it)} {estimate(scores[it], forms[it])}" for it in names]:
            show(f"Private scores at the sites, over all rounds: {', '.join(parts)}.")
        if final := scores.get("validation"):
            names = [it for it in VALIDATED if it in final and final[it]["conclusive"]]
            parts = [f"{titled(it)} {estimate(final[it])}" for it in names]
            show(f"The final model, on the rounds set aside: {', '.join(parts) or 'too noisy to say'}.")
        if scores["note"]:
            show(scores["note"])
    found = [each["text"] for key in ("drift", "implausible") for each in results.get(key, ())]
    for text in found[:MOST_FINDINGS]:
        show(f"Note: {text}")
    if rest := found[MOST_FINDINGS:]:
        show(f"The report and results.json have {counted(len(rest), 'more such note')}.")


def _site_row(name: str, site: Json) -> list[str]:
    budget = [exact(site["epsilon"]), exact(site["delta"]), site["unit"]]
    return [name, *budget, ranges(site["sent"]), f"{site['deleted']:,} of {site['arrived']:,}"]
