"""A simulation study: tables whose truth is known, through the real sites and server.

python -m benchmarks.effects [KIND]... [--runs 10] [--first-seed 100]

It runs the kinds with a class. `times` and `number` stand for all kinds with those outcomes.

The estimator's constants were chosen on the real tables, and on seeds under 100.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import typer
from scipy.optimize import brentq
from scipy.special import expit, logit

from benchmarks.results import record
from dpvger import Study
from dpvger.base import console
from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.learning.explanation import explanation
from dpvger.learning.training import train_model
from dpvger.models.model import Model
from dpvger.models.outcome_scores import kaplan_meier, outcome_scores
from dpvger.models.scores import Json, Z, auc
from dpvger.models.steps import terms_of
from dpvger.studies.records import Records
from server.scenarios.arrivals import Arrivals
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream
from server.simulate.trial import Trial

GRADES, GRADE_SHARES, GRADE_EFFECTS = list("abcd"), [0.85, 0.125, 0.017, 0.008], np.array([0, 0.7, 1.4, 2.5])
NUMBERS = {  # A column, its value for a standard normal score, and that score for a value.
    "level": ({"min": 20, "max": 100}, lambda z: 60 + 10 * z, lambda x: (x - 60) / 10),
    "ratio": ({"min": 0.05, "max": 20, "scale": "log"}, lambda z: np.exp(0.7 * z), lambda x: np.log(x) / 0.7),
    "skewed": ({"min": 0, "max": 1500}, lambda z: 120 * np.exp(0.6 * z), lambda x: (x - 144) / 95),
}
TEST_ROWS = 20_000
Drawn = tuple[Array, Json, Records]


@dataclass(frozen=True)
class Kind:
    """`every` is None for plain releases, and 0 for sums by the default schedule.

    With `differing`, sites and rounds differ in their patients, and the last site lacks the first column.
    `outcome` is the share with the label, or with an event by the horizon if none were censored. `censoring`
    is a hazard, which follows a patient's site and risk if they differ. `errors` asks for a number.
    """

    columns: int = 10
    rows: int = 40_000
    outcome: float = 0.07
    sites: int = 3
    rounds: int = 24
    every: int | None = 0
    epsilon: float = 1
    differing: bool = False
    missing: float = 0
    censoring: float | None = None
    shape: float = 1.5
    errors: str | None = None


KINDS = {
    "schedule": Kind(sites=8),
    "one column": Kind(columns=1, rows=2000, outcome=0.5, sites=1, rounds=1, every=None),
    "plain, once": Kind(sites=3, rounds=1, every=None, differing=True, outcome=0.3),
    "plain, 12 rounds": Kind(columns=5, rounds=12, every=None, missing=0.2, outcome=0.2),
    "one sum": Kind(rounds=1),
    "two sums": Kind(rounds=2, differing=True, outcome=0.2),
    "24 sums": Kind(every=1, columns=2, differing=True, outcome=0.2),
    "small": Kind(rows=4000, rounds=4, every=1, outcome=0.3, missing=0.2),
    "rare outcome": Kind(rows=200_000, outcome=0.01, rounds=8, columns=6),
    "wide": Kind(columns=60, rounds=2, outcome=0.3, missing=0.1),
    "four sums, epsilon 1,000": Kind(rounds=4, every=1, epsilon=1000, differing=True),
    "one sum, epsilon 1,000": Kind(rounds=1, epsilon=1000),
    "plain, epsilon 1,000": Kind(rounds=1, every=None, epsilon=1000, differing=True),
    "drowned": Kind(rows=2000, outcome=0.3, sites=40, rounds=2, every=None, epsilon=0.3),
}
KINDS |= {
    "times: plain, once": Kind(rows=5000, rounds=1, sites=1, every=None, outcome=0.4, censoring=0.5),
    "times: heavy censoring": Kind(rows=20_000, rounds=8, outcome=0.3, censoring=3, shape=0.6),
    "times: sites differ": Kind(rounds=8, outcome=0.5, censoring=1.5, differing=True),
    "times: plain, sites differ": Kind(rounds=1, every=None, outcome=0.8, censoring=1, differing=True),
    "times: one sum": Kind(rounds=1, outcome=0.3, censoring=2, differing=True),
    "times: small": Kind(rows=4000, rounds=4, every=1, outcome=0.5, censoring=1, missing=0.2),
    "times: epsilon 1,000": Kind(rounds=4, every=1, outcome=0.5, censoring=2, differing=True, epsilon=1000),
    "number: plain, once": Kind(rows=5000, rounds=1, sites=1, every=None, errors="skewed"),
    "number: sites differ": Kind(rounds=8, differing=True, errors="normal"),
    "number: skewed": Kind(rounds=8, differing=True, errors="skewed"),
    "number: one sum": Kind(rounds=1, differing=True, errors="skewed"),
    "number: small": Kind(rows=4000, rounds=4, every=1, missing=0.2, errors="normal"),
    "number: epsilon 1,000": Kind(rounds=4, every=1, differing=True, epsilon=1000, errors="skewed"),
}


class Table:
    """Correlated numbers and flags; and from five columns on, a rare grade and a harmless drug for the sick.

    `parts` holds what each column truly adds to the log odds, as a function of its cells.
    """

    scaled = staticmethod(np.log)

    def __init__(self, kind: Kind, seed: int) -> None:
        random, size = np.random.default_rng(seed), kind.rows + TEST_ROWS
        sites, rounds = random.integers(kind.sites, size=size), 1 + random.integers(kind.rounds, size=size)
        frailty = random.normal(size=size) + kind.differing * (sites / kind.sites + rounds / kind.rounds - 1)
        columns, cells, self.parts = {}, {}, {}
        for at in range(free := kind.columns - 2 * (kind.columns >= 5)):
            form = (*NUMBERS, "flag")[at % 4]
            name, score = f"{form}{at}", 0.5 * frailty + 0.87 * random.normal(size=size)
            weight = 0.8 if at == 0 else random.normal() * 0.7 / math.sqrt(free)
            columns[name], value, inverse = NUMBERS.get(form, ({"values": [0, 1]}, lambda z: z > 1, abs))
            cells[name] = (
                np.clip(value(score), columns[name].get("min", 0), columns[name].get("max", 1)) * 1.0
            )
            lacking = kind.differing and at == 0 and sites == kind.sites - 1
            cells[name][lacking | (random.random(size) < kind.missing * (at % 2))] = np.nan
            self.parts[name] = lambda x, weight=weight, inverse=inverse: np.nan_to_num(weight * inverse(x))
        if free < kind.columns:
            columns["grade"], cells["grade"] = {"values": GRADES}, random.choice(4, size, p=GRADE_SHARES)
            self.parts["grade"] = lambda x: GRADE_EFFECTS[np.int64(x)]
        odds = sum(self.parts[name](own) for name, own in cells.items())
        if free < kind.columns:
            columns["drug"], cells["drug"] = {"values": [0, 1]}, random.logistic(size=size) < odds - 1.6
            self.parts["drug"] = lambda x: 0 * x
        self.kind, values = kind, np.float32(list(cells.values())).T
        risks, keys, records = self.draw(values, odds, sites, random)
        data = keys | {"columns": columns}
        summed = {"kind": "secure", "colluders": 1, "every": kind.every or None}
        self.study = Study(name="table", data=data, encoder="curves")
        self.scenario = Scenario(
            name="table",
            data={"source": "none.csv", **data},
            encoder="curves",
            privacy={"epsilon": kind.epsilon, "delta": 1e-6},
            aggregation=None if kind.every is None else summed,
            rounds=kind.rounds,
            sites=kind.sites,
            seed=seed,
        )
        train, self.test = np.arange(size) < kind.rows, records.take(slice(kind.rows, None))
        self.arrivals, self.risks = Arrivals(records, sites, rounds).take(train), risks[~train]
        self._expected = risks[train]

    def draw(self, values: Array, odds: Array, sites: Array, random: np.random.Generator) -> Drawn:
        """Each record's true risk, the study's keys for the outcome, and the records."""
        risks = expit(odds + brentq(lambda it: expit(odds + it).mean() - self.kind.outcome, -20, 20))
        keys = {"label": "outcome", "labels": ["no", "yes"]}
        return risks, keys, Records(values, np.int64(random.random(len(odds)) < risks))

    def effects(self, explained: Json, terms: Array) -> tuple[Json, Array, Array, Array]:
        """Those explained; the weights and covariance of a fit to all records; and the best weights."""
        pooled, (best, _) = logistic(terms, self.arrivals.records.labels), logistic(terms, self._expected)
        return explained["odds_ratios"]["yes"], *pooled, best

    def judged(self, model: Model, explained: Json) -> dict[str, float]:
        values, truth = self.test.values, self.test.labels
        risks = model.predict_values(values).probabilities[:, 1].clip(1e-9, 1 - 1e-9)
        low, high = model.ends(values, np.ones(len(values), int)).T
        losses = (-np.log(np.where(truth, it, 1 - it)).mean() for it in (risks, truth.mean()))
        rare = (
            {"rare risk": abs((risks - self.risks)[values[:, -2] == 3].mean())}
            if "grade" in self.parts
            else {}
        )
        return rare | {
            "risks covered": np.mean((low <= self.risks) & (self.risks <= high)),
            "auc lost": auc(self.risks, truth == 1) - auc(risks, truth == 1),
            "slope": logistic(np.c_[logit(risks), np.ones(len(risks))], truth)[0][0],
            "loss": np.divide(*losses),
        }

    def fitted(self) -> tuple[Model, Json]:
        """The model, and what `explain` says of it. The noise is seeded."""
        stream = Stream(self.study, self.arrivals, self.test, np.full(TEST_ROWS, -1), None)
        replay = Trial(self.scenario, stream, reproducible=True).play().replay
        model = train_model(replay, self.scenario.classifier, 0, CPU)
        return model, explanation(model, replay)

    def ratios(self, explained: Json) -> Iterator[tuple]:
        """For each point: its column and place, and on the log scale its truth, that of the best curve
        of the encoder's terms, its value and ends, and the value and half-width of a fit to all the records.
        """
        effects, weights, covariance, best = self.effects(
            explained, terms_of(self.study, self.arrivals.records.values)
        )
        for index, (name, effect) in enumerate(effects.items()):
            names, rows = self.study.data.columns[name].categories, np.zeros((2, len(self.parts)))
            for point in effect["points"]:
                if point["at"] not in (None, effect["reference"]):
                    ats = point["at"], effect["reference"]
                    rows[:, index] = [names.index(it) if names else it for it in ats]
                    change = np.subtract(*terms_of(self.study, rows))
                    yield (
                        (name, point["at"] if names else None),
                        np.subtract(*self.parts[name](rows[:, index])),
                        change @ best,
                        *self.scaled([point[key] for key in ("value", "low", "high")]),
                        change @ weights,
                        Z * math.sqrt(change @ covariance @ change),
                    )


class Times(Table):
    """The parts are of a log hazard, whose baseline is Weibull's. The first flag is the curves' group."""

    def draw(self, values: Array, odds: Array, sites: Array, random: np.random.Generator) -> Drawn:
        kind = self.kind
        level = brentq(lambda it: -np.expm1(-np.exp(odds + it)).mean() - kind.outcome, -20, 20)
        self._hazards, self._groups = np.exp(odds + level), values[:, 3]
        self._leaving = kind.censoring * np.exp(kind.differing * (0.4 * odds + sites / kind.sites - 0.4))
        keys = {"kind": "survival", "time": "days", "event": "died", "horizon": 1000, "group": "flag3"}
        records = Records(values, np.zeros(len(odds), int), outcomes=self._lives(random))
        return -np.expm1(-self._hazards), {"outcome": keys}, records

    def _lives(self, random: np.random.Generator) -> Array:
        times = random.exponential(1 / self._hazards) ** (1 / self.kind.shape)
        ends = random.exponential(1 / self._leaving).clip(max=1)
        return np.float32([1000 * np.minimum(times, ends), times < ends]).T

    def effects(self, explained: Json, terms: Array) -> tuple[Json, Array, Array, Array]:
        """The fits are Poisson regressions that know the baseline."""
        times, events = self.arrivals.records.outcomes.T.astype(float)
        exposure = (times / 1000) ** self.kind.shape * self._hazards.mean()
        link = lambda logs: [exposure * np.exp(logs.clip(max=8))] * 2  # noqa: E731
        expected = exposure * self._hazards[: len(times)] / self._hazards.mean()
        return (
            explained["hazard_ratios"],
            *logistic(terms, events, link=link),
            logistic(terms, expected, link=link)[0],
        )

    def judged(self, model: Model, explained: Json) -> dict[str, float]:
        """Bands aim at the curve that Kaplan-Meier's estimate tends to."""
        forecast, random = model.forecast(self.test.values), np.random.default_rng(0)
        lives, groups, inside = (
            np.vstack([self._lives(random) for _ in range(8)]),
            np.tile(self._groups, 8),
            [],
        )
        curves = [explained["survival"], *explained["survival_by"]["flag3"].values()]
        for curve, own in zip(curves, (lives, lives[groups == 0], lives[groups == 1]), strict=True):
            truths = kaplan_meier(own, [point["at"] for point in curve])
            inside += [
                it["low"] <= truth.value <= it["high"] for it, truth in zip(curve, truths, strict=True)
            ]
        found = outcome_scores(self.study.data.outcome, forecast.value, self.test.outcomes, detail=False)
        covered = np.mean((forecast.low <= self.risks) & (self.risks <= forecast.high))
        return {"risks covered": covered, "slope": found["calibration_slope"], "bands cover": np.mean(inside)}


class Numbers(Table):
    """Skewed errors are exponential. They widen with the mean, and under the drug."""

    scaled = staticmethod(np.array)

    def draw(self, values: Array, odds: Array, sites: Array, random: np.random.Generator) -> Drawn:
        errors, means = 2 * random.normal(size=len(odds)), 10 + odds
        if self.kind.errors == "skewed":
            errors = (
                (random.exponential(size=len(odds)) - 1)
                * 1.5
                * np.exp(0.2 * odds)
                * (1 + 0.7 * values[:, -1])
            )
        keys = {"kind": "number", "column": "stay", "min": 0, "max": 60}
        outcomes = np.float32(means + errors).clip(0, 60)[:, None]
        return means, {"outcome": keys}, Records(values, np.zeros(len(odds), int), outcomes=outcomes)

    def effects(self, explained: Json, terms: Array) -> tuple[Json, Array, Array, Array]:
        """The fit is least squares, with White's variance."""
        solver = np.linalg.solve(terms.T @ terms + 1e-3 * np.eye(terms.shape[1]), terms.T)
        weights = solver @ (numbers := self.arrivals.records.outcomes[:, 0])
        covariance = solver * (numbers - terms @ weights) ** 2 @ solver.T
        return explained["effects"], weights, covariance, solver @ self._expected

    def judged(self, model: Model, explained: Json) -> dict[str, float]:
        forecast, truth = model.forecast(self.test.values), self.test.outcomes
        found = outcome_scores(self.study.data.outcome, forecast.value, truth, detail=False)
        covered = np.mean((forecast.low <= truth[:, 0]) & (truth[:, 0] <= forecast.high))
        return {"risks covered": covered, "slope": found["calibration_slope"]}


def _logit(logs: Array) -> tuple[Array, Array]:
    return (risks := expit(logs)), risks * (1 - risks)


def logistic(terms: Array, truth: Array, ridge: float = 1e-3, link: Callable = _logit) -> tuple[Array, Array]:
    """The weights by Newton's method, and their covariance. A `link` gives each mean and its slope."""
    weights = np.zeros(terms.shape[1])
    for _ in range(25):
        risks, slopes = link(terms @ weights)
        covariance = np.linalg.inv(terms.T * slopes @ terms + ridge * np.eye(len(weights)))
        step = covariance @ (terms.T @ (truth - risks) - ridge * weights)
        weights += step / max(np.std(terms @ step), 1)
        if np.abs(step).max() < 1e-3:
            break
    return weights, covariance


def study(kind: Kind, seeds: Iterable[int]) -> dict[str, float | None]:
    """Coverage is of the best curve. Widths, and the RMS distance `apart`, are in the pooled fit's."""
    points, runs = defaultdict(list), defaultdict(list)
    for seed in seeds:
        table = (Numbers if kind.errors else Table if kind.censoring is None else Times)(kind, seed)
        model, explained = table.fitted()
        for key, *figures in table.ratios(explained):
            points[key].append(figures)
        for name, figure in table.judged(model, explained).items():
            runs[name].append(figure)
    points = {key: np.array(own).T for key, own in points.items()}
    covered, true, widths = defaultdict(list), defaultdict(list), {}
    for key, (truth, best, _, low, high, _, half) in points.items():
        covered[key[0]] += list((low <= best) & (best <= high))
        true[key[0]] += list((low <= truth) & (truth <= high))
        widths[key] = np.median((high - low) / 2 / half)
    _, _, value, _, _, pooled, half = np.hstack(list(points.values()))
    drug, rare = points.get(("drug", "1")), widths.pop(("grade", "d"), None)
    return {
        "covered": np.mean([np.mean(own) for own in covered.values()]),
        "worst column": min(map(np.mean, covered.values())),
        "truth covered": np.mean([np.mean(own) for own in true.values()]),
        "truth, worst column": min(map(np.mean, true.values())),
        "drug": None if drug is None else (float if kind.errors else math.exp)(np.median(drug[2])),
        "width": np.median(list(widths.values())),
        "widest": max(widths.values()),
        "rare width": rare,
        "apart": np.sqrt(np.mean(((value - pooled) / half * Z) ** 2)),
        **{name: np.mean(own) for name, own in runs.items()},
        "slope": np.median(runs["slope"]),
        "worst loss": max(runs["loss"], default=None),
    }


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None, runs: int = 10, first_seed: int = 100
) -> None:
    wanted = names or [""]
    for name in (it for it in KINDS if it in wanted or it.rpartition(": ")[0] in wanted):
        found = study(KINDS[name], range(first_seed, first_seed + runs))
        console.show(
            f"{name}: " + ", ".join(f"{key} {it:.3f}" for key, it in found.items() if it is not None)
        )
        shown = ["covered", "worst column", "truth covered", "drug", "width", "rare width", "risks covered"]
        family, _, own = name.rpartition(": ")
        shown += ["bands cover", "slope"] if family == "times" else ["slope"]
        figures = [*map(found.get, shown)]
        if family == "times":
            record("effects-times", own, *figures)
        elif family:
            record("effects-number", own, *figures)
        else:
            record("effects", own, *figures)


if __name__ == "__main__":
    console.run(main)
