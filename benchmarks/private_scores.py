"""Private scores beside the exact scores of the same predictions, under the secure sum; and the drift alarm.

python -m benchmarks.private_scores scores [--runs 20]
python -m benchmarks.private_scores drift [--runs 20]
"""

from dataclasses import replace

import numpy as np

from benchmarks.results import record
from benchmarks.tables import Table, table_of
from dpvger.base import console
from dpvger.base.devices import CPU
from dpvger.estimate.drift import findings_of
from dpvger.estimate.pool import Replay
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob, Plan
from dpvger.models.scores import auc
from dpvger.privacy.budget import Budget
from dpvger.release import parse_release
from dpvger.studies.evaluation import Evaluation
from server.compare.fedavg import batches_of
from server.scenarios.arrivals import assign
from server.scenarios.scenario import Round
from server.simulate.trial import Trial

EVALUATION, SITES = Evaluation(share=0.1), 6
OTHER_UNITS = {
    "stroke_countries": ("RSBP", lambda mmhg: mmhg / 7.5),
    "sepsis": ("Temp", lambda celsius: 1.8 * celsius + 32),
}


def study_of(name: str, seed: int, rounds: int) -> Table:
    table = table_of(name, seed).split(SITES, secure=True)
    scenario = table.scenario.model_copy(update={"rounds": (Round(),) * rounds})
    return Table(scenario, replace(table.stream, arrivals=assign(scenario, table.train)))


def played(table: Table, last: int) -> tuple[dict, float, float]:
    """The findings, the exact AUC of what the sites scored, and the last model's AUC on the test records."""
    arrivals = table.stream.arrivals
    values, scored = arrivals.records.values, []
    batches = batches_of(table.scenario, arrivals)

    class Watched(Trial):
        def after_turn(self, round: int) -> None:
            for batch in (each for each in batches if each.round == round + 1 <= last):
                risks = self.trainer.model.predict_values(values[batch.rows]).probabilities[:, 1]
                scored.append(np.c_[risks, arrivals.records.labels[batch.rows]])

    scenario = table.scenario.model_copy(update={"evaluation": EVALUATION})
    trial = Watched(scenario, table.stream)
    library = trial.play(last, every_round=True)
    risks, labels = np.concatenate(scored).T
    final = table.auc(trial.trainer.model.predict_values(table.stream.test.values).probabilities[:, 1])
    return findings_of(library.replay, EVALUATION), auc(risks, labels == 1), final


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


def alarms(name: str, rounds: int, changed: int) -> list[dict]:
    """Of one release a round. From the round `changed`, a third of the records change a unit."""
    table, (column, convert) = table_of(name, 0), OTHER_UNITS[name]
    study, order = table.stream.study, np.random.default_rng().permutation(len(table.train))
    replay, budget = Replay(study), Budget(epsilon=1, delta=1e-6)
    for round, rows in enumerate(np.array_split(order, rounds), 1):
        batch = table.train.take(rows)
        if round >= changed:
            cells = batch.values[::3, list(study.data.columns).index(column)]
            cells[:] = convert(cells)
        plan = Plan(
            study=study, site="all", round=round, labels=study.labels, budget=budget, generator="gaussian"
        )
        replay.add(parse_release(fit_batch(FitJob(plan, batch), CPU), name))
    return findings_of(replay, None)["drift"]


def drift(runs: int = 20, rounds: int = 24) -> None:
    """Half as many studies change a unit halfway through."""
    for name, (column, _) in OTHER_UNITS.items():
        false, middle = sum(bool(alarms(name, rounds, rounds + 1)) for _ in range(runs)), rounds // 2 + 1
        found = [
            [it["round"] for it in alarms(name, rounds, middle) if it["what"] == column]
            for _ in range(runs // 2)
        ]
        soon, ever = (
            sum(any(middle <= it <= last for it in own) for own in found) for last in (middle + 1, rounds)
        )
        record("drift", name, false, runs, soon, len(found), ever)
        console.show(
            f"{name}: {false} of {runs} steady studies raised an alarm; "
            f"{column} in other units was caught in {ever} of {len(found)}, and within two rounds in {soon}."
        )


if __name__ == "__main__":
    console.run(scores, drift)
