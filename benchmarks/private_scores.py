"""Private scores beside the exact scores of the same predictions, and the drift alarm, under the secure sum.

python -m benchmarks.private_scores scores [--runs 20]
python -m benchmarks.private_scores drift [--runs 30]
"""

from dataclasses import replace

import numpy as np

from benchmarks.results import record
from benchmarks.tables import Table, table_of
from dpvger.base import console
from dpvger.estimate.drift import findings_of
from dpvger.models.scores import auc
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


def played(table: Table, last: int, changed: int | None = None, name: str = "") -> tuple[dict, float, float]:
    """The findings, the exact AUC of what the sites scored, and the last model's AUC on the test records.

    From the round `changed`, a third of the sites give one column in other units.
    """
    study, arrivals = table.stream.study, table.stream.arrivals
    values, scored = arrivals.records.values.copy(), []
    if changed:
        column, convert = OTHER_UNITS[name]
        cells = values[:, list(study.data.columns).index(column)]
        rows = (arrivals.rounds >= changed) & (arrivals.sites < SITES // 3)
        cells[rows] = convert(cells[rows])
    arrivals = replace(arrivals, records=replace(arrivals.records, values=values))
    batches = batches_of(table.scenario, arrivals)

    class Watched(Trial):
        def after_turn(self, round: int) -> None:
            for batch in (each for each in batches if each.round == round + 1 <= last):
                risks = self.trainer.model.predict_values(values[batch.rows]).probabilities[:, 1]
                scored.append(np.c_[risks, arrivals.records.labels[batch.rows]])

    scenario = table.scenario.model_copy(update={"evaluation": EVALUATION})
    trial = Watched(scenario, replace(table.stream, arrivals=arrivals))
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


def drift(runs: int = 30, rounds: int = 24) -> None:
    """A third as many studies change a unit halfway through, and have two rounds to name the column."""
    for name, (column, _) in OTHER_UNITS.items():
        false = sum(bool(played(study_of(name, seed, rounds), rounds)[0]["drift"]) for seed in range(runs))
        middle, caught = rounds // 2 + 1, []
        for seed in range(runs // 3):
            alarms = played(study_of(name, seed, rounds), middle + 1, middle, name)[0]["drift"]
            caught.append(any(each["what"] == column and each["round"] >= middle for each in alarms))
        record("drift", name, false, runs, sum(caught), len(caught))
        console.show(
            f"{name}: {false} of {runs} steady studies raised an alarm; "
            f"{column} in other units was caught in {sum(caught)} of {len(caught)}."
        )


if __name__ == "__main__":
    console.run(scores, drift)
