"""How often the intervals of `dpvger explain` hold the value that is fitted without privacy.

python -m benchmarks.intervals [RUNS] [SCENARIO ...]
"""

import math
import sys
from collections import defaultdict

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from benchmarks.results import record
from dpvger.base.devices import CPU
from dpvger.base.yaml_file import validated
from dpvger.encoders.choice import encoder_of
from dpvger.estimate.cohort.marginals import supports_of
from dpvger.learning.explanation import explanation
from dpvger.learning.training import train_model
from server.scenarios.scenario import Scenario, find_scenario, load_scenario
from server.scenarios.sources import load_stream
from server.simulate.trial import replay_of

SETTINGS = [
    *((name, "curves", rounds) for name in ("stroke_trial", "sepsis", "adult") for rounds in (1, 12)),
    ("stroke_trial", "table", 1),
    ("stroke_trial", "table", 12),
]
FEWEST = 5  # Records of each label in a category. With fewer, the fit without privacy means little.


def loaded(name, encoder, rounds):
    """The shipped schema on all of its data, at one site."""
    path = find_scenario(name)
    given = load_scenario(path)
    data = given.data.model_copy(update={"site_column": None, "round_column": None, "round_pattern": None})
    keys = {"name": name, "data": data, "encoder": encoder, "privacy": given.privacy}
    scenario = validated(Scenario, {**keys, "rounds": rounds, "sites": 1}, name)
    return scenario, load_stream(scenario, path)


class Exact:
    """A logistic regression on the encoder's terms, and the columns' own means, from the records."""

    def __init__(self, study, records):
        self.study, self.records, self.supports = study, records, supports_of(study)
        vectors = encoder_of(study).encode(records.values, CPU).double().numpy()
        self.weights = (
            LogisticRegression(C=100, solver="newton-cholesky").fit(vectors, records.labels).coef_[0]
        )

    def odds_ratios(self, found):
        """Each column's name, and the logs of the exact value and of the interval's ends, point by point."""
        ((label, columns),) = found["odds_ratios"].items()
        weights = self.weights if label == self.study.labels[1] else -self.weights
        for name, support, cells in zip(columns, self.supports, self.records.values.T, strict=True):
            block = support.block
            reference, names = columns[name]["reference"], block.column.categories
            for point in columns[name]["points"]:
                ats = (point["at"], reference)
                at, base = (math.nan if it is None else names.index(it) if names else it for it in ats)
                rare = names and np.bincount(self.records.labels[cells == at], minlength=2).min() < FEWEST
                if at != base and not (rare and not math.isnan(at)):
                    terms = block.encode(torch.tensor([at, base]).float()).numpy()
                    yield (
                        name,
                        (terms[0] - terms[1]) @ weights[block.span],
                        *np.log([point["low"], point["high"]]),
                    )

    def characteristics(self, found):
        for index, label in enumerate(self.study.labels):
            values, shown = (
                self.records.values[self.records.labels == index],
                found["cohort"]["labels"][label],
            )
            for (name, column), cells in zip(self.study.data.columns.items(), values.T, strict=True):
                own = shown["columns"][name]
                pairs = [(np.mean(cells == at), own["shares"][it]) for at, it in enumerate(column.categories)]
                if "mean" in own:
                    pairs.append((np.nanmean(cells), own["mean"]))
                if "geometric_mean" in own:
                    pairs.append((np.exp(np.nanmean(np.log(cells))), own["geometric_mean"]))
                if name in found["incomplete"]:
                    pairs.append((np.isnan(cells).mean(), own["missing"]))
                yield from ((name, exact, each["low"], each["high"]) for exact, each in pairs)


def explained(scenario, stream, seed):
    replay = replay_of(scenario, stream)
    return explanation(train_model(replay, scenario.classifier, seed, CPU), replay)


def summary(rows):
    """Coverage; how many times narrower they could be and cover 90%; the worst column's coverage and name."""
    names, exact, low, high = map(np.array, zip(*rows, strict=True))
    needed = np.abs(2 * exact - low - high) / (high - low)
    held = needed <= 1 + 1e-6
    worst = min(set(names), key=lambda name: held[names == name].mean())
    return held.mean(), 1 / np.quantile(needed, 0.9), held[names == worst].mean(), worst


def main(runs=20, *only):
    print(
        "Data | Encoder | Releases | Odds ratios: covered | worst | width | Cohort: covered | worst | width"
    )
    for setting in (each for each in SETTINGS if not only or each[0] in only):
        scenario, stream = loaded(*setting)
        exact, rows = Exact(stream.study, stream.arrivals.records.first_per_id()), defaultdict(list)
        for seed in range(int(runs)):
            found = explained(scenario, stream, seed)
            rows["odds"] += exact.odds_ratios(found)
            rows["cohort"] += exact.characteristics(found)
        odds, cohort = map(summary, rows.values())
        record("intervals", ": ".join(map(str, setting)), *odds[:3], *cohort[:2])
        cells = ("{0:.1%} | {2:.0%}, {3} | {1:.2f}".format(*each) for each in (odds, cohort))
        print(*setting, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
