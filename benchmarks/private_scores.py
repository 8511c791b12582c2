"""Private scores beside the exact scores of the same predictions; and the drift alarm.

python -m benchmarks.private_scores scores [--runs 20]
python -m benchmarks.private_scores schedule [--runs 5]
python -m benchmarks.private_scores drift [--runs 8]
"""

from dataclasses import replace
from itertools import product

import numpy as np

from benchmarks import outcomes
from benchmarks.results import record
from benchmarks.tables import Table, table_of
from dpvger.base import console
from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.estimate.drift import findings_of
from dpvger.estimate.pool import Replay
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob, Plan
from dpvger.models.model import Model
from dpvger.models.scores import auc
from dpvger.privacy.budget import Budget
from dpvger.release import parse_release
from dpvger.studies.calendar import Timetable
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.records import Records
from server.compare.fedavg import batches_of, scores_of
from server.report.figures import private_headline
from server.scenarios.arrivals import assign
from server.scenarios.scenario import Round, Scenario, with_sites, with_sum
from server.scenarios.sources import Stream
from server.simulate.trial import Trial
from server.trials import headline

EVALUATION, BUDGET, SITES, ROUNDS = Evaluation(share=0.1), Budget(epsilon=1, delta=1e-6), 6, 24
WAYS = {"every round": (1, 1), "default": (1, None), "default, plain": (SITES, None)}  # Sites, and `every`.
OTHER_UNITS = {
    "stroke_countries": ("RSBP", lambda mmhg: mmhg / 7.5),
    "sepsis": ("Temp", lambda celsius: 1.8 * celsius + 32),
}


def study_of(name: str, seed: int, rounds: int) -> Table:
    table = _default_schedule(table_of(name, seed), rounds, summed=False)
    return replace(table, scenario=with_sum(table.scenario, every=1))


def played(table: Table, last: int) -> tuple[dict, float, float]:
    """The findings, the exact score of what the sites scored, and the last model's on the test records."""
    arrivals, study, key = table.stream.arrivals, table.stream.study, headline(None, table.scenario)
    batches, given, rows = batches_of(table.scenario, arrivals), [], []

    def predicted(model: Model, values: Array) -> Array:
        return (
            model.forecast(values).value
            if study.data.outcome
            else model.predict_values(values).probabilities[:, 1]
        )

    def exact(values: Array, records: Records) -> float:
        return (
            scores_of(study, values, records.outcomes)[key]
            if study.data.outcome
            else auc(values, records.labels == 1)
        )

    class Watched(Trial):
        def after_turn(self, round: int) -> None:
            for batch in (each for each in batches if each.round == round + 1 <= last):
                given.append(predicted(self.trainer.model, arrivals.records.values[batch.rows]))
                rows.append(batch.rows)

    scenario = table.scenario.model_copy(update={"evaluation": EVALUATION})
    trial = Watched(scenario, table.stream)
    library = trial.play(last, every_round=True)
    final = exact(predicted(trial.trainer.model, table.stream.test.values), table.stream.test)
    scored = exact(np.concatenate(given), arrivals.records.take(np.concatenate(rows)))
    return findings_of(library.replay, EVALUATION), scored, final


def scores(runs: int = 20, rounds: int = 12) -> None:
    """The model's loss is beside a study of the same records without private scores."""
    for name in OTHER_UNITS:
        rows = []
        for seed in range(runs):
            table = study_of(name, seed, rounds)
            findings, exact, final = played(table, rounds)
            found = findings["private_scores"]["auc"]
            covered, loss = found["low"] <= exact <= found["high"], table.auc(table.risks()) - final
            rows.append([found["value"] - exact, covered, found["high"] - found["low"], loss])
        errors, covered, widths, losses = np.array(rows).T
        error, loss = np.sqrt(np.mean(errors**2)), (losses.mean(), losses.std() / runs**0.5)
        record("private-scores", name, error, covered.sum(), runs, widths.mean(), *loss)
        console.show(
            f"{name}: RMS error {error:.3f}; covered in {covered.mean():.0%}; "
            f"width {widths.mean():.3f}; model loses {loss[0]:.4f} ± {loss[1]:.4f}."
        )


def _default_schedule(table: Table, rounds: int, summed: bool) -> Table:
    scenario = with_sites(table.scenario, SITES, SITES).model_copy(update={"rounds": (Round(),) * rounds})
    stream = replace(table.stream, arrivals=assign(scenario, table.train))
    return Table(with_sum(scenario) if summed else scenario, stream)


def schedule(runs: int = 5, rounds: int = 8) -> None:
    """Each kind of outcome on the default schedule, beside the exact score of the same predictions."""
    for name, summed in (
        ("stroke_countries", False),
        ("stroke_countries", True),
        ("SUPPORT2", True),
        ("NHANES", True),
    ):
        rows = []
        for seed in range(runs):
            table = table_of(name, seed) if name in OTHER_UNITS else _of_an_outcome(name, seed)
            findings, exact, _ = played(_default_schedule(table, rounds, summed), rounds)
            found = findings["private_scores"][private_headline(findings["private_scores"])[0]]
            rows.append(
                [found["value"] - exact, found["low"] <= exact <= found["high"], found["high"] - found["low"]]
            )
        errors, covered, widths = np.array(rows).T
        figures = np.sqrt(np.mean(errors**2)), covered.sum(), runs, widths.mean()
        record("scheduled-scores", key := f"{name}, {'summed' if summed else 'plain'}", *figures)
        console.show("{}: RMS error {:.3f}; covered in {:.0f} of {}; width {:.3f}.".format(key, *figures))


def _of_an_outcome(name: str, seed: int) -> Table:
    own = outcomes.Table(name, seed)
    keys = {"data": {"source": "none.csv", **own.data}, "encoder": "curves", "privacy": BUDGET}
    scenario = Scenario(name="table", seed=seed, rounds=1, sites=1, **keys)
    return Table(
        scenario, Stream(own.study, assign(scenario, own.train), own.test, np.full(len(own.test), -1), None)
    )


def alarms(name: str, sites: int, every: int | None, changed: int) -> list[dict]:
    """Each site makes one release for each period. One site stands for a sum, which has about its noise.

    From the round `changed`, a third of the records change a column's unit: those of the first sites.
    """
    table, (column, convert), random = table_of(name, 0), OTHER_UNITS[name], np.random.default_rng()
    study, records = table.stream.study, table.train.take(np.arange(len(table.train)))
    rounds, places = random.integers(1, ROUNDS + 1, len(records)), random.random(len(records))
    rows, at = (rounds >= changed) & (places < 1 / 3), list(study.data.columns).index(column)
    records.values[rows, at] = convert(records.values[rows, at])
    replay, keys = (
        Replay(study),
        {"study": study, "labels": study.labels, "budget": BUDGET, "generator": "gaussian"},
    )
    due = np.array([Timetable(ROUNDS).next_due(round + 1, every) for round in range(ROUNDS)])[rounds - 1]
    for round, site in product(np.unique(due).tolist(), range(sites)):
        batch = records.take((due == round) & ((places * sites).astype(int) == site))
        job = FitJob(Plan(site=f"site{site}", round=round, **keys), batch)
        replay.add(parse_release(fit_batch(job, CPU), name))
    return findings_of(replay, None)["drift"]


def drift(runs: int = 8) -> None:
    """So many steady studies, and as many with a change, in rounds spread from 5 to 20."""
    for (name, (column, _)), (title, way) in product(OTHER_UNITS.items(), WAYS.items()):
        false, delays = sum(bool(alarms(name, *way, ROUNDS + 1)) for _ in range(runs)), []
        for changed in np.linspace(5, 20, runs).round():
            found = (it["round"] - changed for it in alarms(name, *way, changed) if it["what"] == column)
            delays += [it for it in found if it >= 0][:1]
        waits = (np.median(delays), max(delays)) if delays else (None, None)
        record("drift", f"{name}, {title}", false, runs, len(delays), runs, *waits)
        console.show(
            f"{name}, {title}: {false} of {runs} false alarms; caught after {np.array(delays)} rounds."
        )


if __name__ == "__main__":
    console.run(scores, schedule, drift)
