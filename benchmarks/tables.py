"""Discrimination and calibration on tables, as their records are split over more releases.

Each run has fresh noise, and draws its own quarter of the records to test on. Adult has its own test file.

python -m benchmarks.tables [TABLE]... [--runs 5] [--validation]
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Self

import numpy as np
import typer
from scipy.special import logit
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.preprocessing import SplineTransformer

from benchmarks.results import record
from dpvger import Study
from dpvger.base import console
from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.errors import InputError, suggest
from dpvger.learning.training import train_model
from dpvger.models.scores import auc
from dpvger.studies.records import Records
from server.compare.fedavg import validation_rows
from server.scenarios.arrivals import assign
from server.scenarios.scenario import (
    Round,
    Scenario,
    find_scenario,
    load_scenario,
    with_sites,
    with_sum,
    without_sum,
)
from server.scenarios.sources import Stream, load_stream
from server.simulate.trial import replay_of

TABLES = ("adult", "sepsis", "stroke_countries", "diabetes", "heart_disease")
SPLITS = {"1 site": (1, False), "12 sites": (12, False), "12 in a secure sum": (12, True)}


@dataclass(frozen=True)
class Table:
    """A scenario's records, in one round at one site."""

    scenario: Scenario
    stream: Stream

    @property
    def train(self) -> Records:
        return self.stream.arrivals.records

    def split(self, releases: int, secure: bool = False) -> Self:
        scenario = with_sites(self.scenario, releases, releases)
        stream = replace(self.stream, arrivals=assign(scenario, self.train))
        return type(self)(with_sum(scenario) if secure else scenario, stream)

    def under(self, encoder: str) -> Self:
        """`table` has no log scale."""
        data = self.stream.study.data.model_dump()
        for column in data["columns"].values() if encoder == "table" else ():
            column["scale"] = None
        study = Study(name=self.stream.study.name, data=data, encoder=encoder)
        return replace(self, stream=replace(self.stream, study=study))

    def risks(self) -> Array:
        """Of the test records, from fresh releases."""
        scenario = self.scenario
        model = train_model(replay_of(scenario, self.stream), scenario.classifier, scenario.seed, CPU)
        return model.predict_values(self.stream.test.values).probabilities[:, 1]

    def auc(self, risks: Array) -> float:
        return auc(risks, self.stream.test.labels == 1)

    def slope(self, risks: Array) -> float:
        odds = logit(risks.clip(1e-6, 1 - 1e-6))[:, None]
        return LogisticRegression(C=1e6).fit(odds, self.stream.test.labels).coef_.item()


@cache
def table_of(name: str, seed: int, validation: bool = False) -> Table:
    """With `validation`, a fifth of the training records take the place of the test records."""
    path = find_scenario(name)
    scenario = load_scenario(path, [f"seed={seed}", *(["data.test_share=0.25"] if name != "adult" else [])])
    stream = load_stream(scenario, path)
    train, test = stream.arrivals.records.first_per_id(), stream.test
    if validation:
        held = validation_rows(scenario, train)
        train, test = train.take(~held), train.take(held)
    scenario = with_sites(without_sum(scenario), 1, 1).model_copy(update={"rounds": (Round(),)})
    stream = replace(stream, arrivals=assign(scenario, train), test=test, test_sites=np.full(len(test), -1))
    return Table(scenario, stream).under("curves")


def additive_risks(table: Table) -> Array:
    """Without privacy: cubic splines, one-hots and marks for missing, with a cross-validated penalty."""
    values, parts = np.r_[table.train.values, table.stream.test.values], []
    for column, cells in zip(table.stream.study.data.columns.values(), values.T[..., None], strict=True):
        if column.categories:
            parts.append(cells == np.arange(len(column.categories)))
        else:
            numbers = cells.clip(column.min, column.max)
            splines = SplineTransformer(n_knots=6, handle_missing="zeros")
            parts.append(splines.fit_transform(np.log(numbers) if column.scale else numbers))
        parts.append(np.isnan(cells))
    train, test = np.split(np.hstack(parts), [len(table.train)])
    model = LogisticRegressionCV(
        Cs=[0.03, 0.3, 3, 30],
        cv=3,
        scoring="neg_log_loss",
        solver="newton-cholesky",
        l1_ratios=(0,),
        use_legacy_attributes=False,
    )
    return model.fit(train, table.train.labels).predict_proba(test)[:, 1]


def unconscious(table: Table, risks: Array) -> Array:
    """Their mean risk, and the share of them who died."""
    columns, test = table.stream.study.data.columns, table.stream.test
    rows = test.values[:, list(columns).index("RCONSC")] == columns["RCONSC"].categories.index("U")
    return np.array([risks[rows].mean(), test.labels[rows].mean()])


def _figures(tables: list[Table]) -> list[float]:
    """The mean AUC and slope, and for stroke the two figures of its unconscious patients."""
    stroke, found = "RCONSC" in tables[0].stream.study.data.columns, [(it, it.risks()) for it in tables]
    runs = [
        [it.auc(risks), it.slope(risks), *(unconscious(it, risks) if stroke else ())] for it, risks in found
    ]
    return np.mean(runs, 0).tolist()


def _cell(figures: list[float]) -> str:
    return ("{:.3f} ({:.2f})" + " {:.0%} of {:.0%}" * (len(figures) > 2)).format(*figures)


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None, runs: int = 5, validation: bool = False
) -> None:
    for name in set(names or ()) - set(TABLES):
        raise InputError(f"{name}: is not one of the tables. {suggest(name, TABLES)}")
    console.say(
        "AUC (calibration slope); for stroke, the unconscious patients' mean risk, of their real one."
    )
    for name in names or TABLES:
        tables = [table_of(name, seed, validation) for seed in range(runs)]
        found = [_figures([each.split(*split) for each in tables]) for split in SPLITS.values()]
        additive = np.mean([each.auc(additive_risks(each)) for each in tables])
        record("tables", f"{name}: curves", *np.array(found)[:, :2].flat, additive)
        if len(found[0]) > 2:
            record("unconscious", f"{name}: curves", found[0][3], *(each[2] for each in found))
        console.show_table([name, *SPLITS, "No privacy"], [["", *map(_cell, found), f"{additive:.3f}"]])


if __name__ == "__main__":
    console.run(main)
