"""Tunes DP-FedAvg on a validation split of the training records. The search is not charged to its budget."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.learning.scores import scores
from dpvger.studies.records import Records
from dpvger.studies.study import Study
from server.compare.fedavg import EncodedBatch, FedAvg, Knobs, lessons_of, summed
from server.core.results import Json
from server.scenarios.arrivals import Lots
from server.scenarios.batches import batches_of
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream
from server.scenarios.variants import with_sum

VALIDATION_SHARE = 0.2
FEW_RECORDS = 20_000
LEAST_GAIN = 0.001
PASSES = 2
SCANNED_REACHES = (3, 30, 300)
LADDERS: dict[str, Sequence[Any]] = {
    "reach": (0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000),
    "scale": (1, 3, 8, 24),
    "clip": (0.01, 0.1, 0.4, 1),
    "decay": (0, 0.5, 1),
    "exchanges": (1, 4, 16),
    "momentum": (0, 0.7),
    "sample_rate": (0.06, 0.25, 1),
    "steps": (4, 16, 64, 128),
}


@dataclass(frozen=True)
class ValidationSplit:
    """The scenario's batches less the validation records, and those records. No test record is here."""

    study: Study
    lessons: list[EncodedBatch]
    vectors: Tensor
    truth: Array

    def score(self, knobs: Knobs, metric: str) -> float:
        """With few records the noise sways a score, and a run is cheap, so three are averaged."""
        few = sum(len(lesson.targets) for lesson in self.lessons) < FEW_RECORDS
        models = (FedAvg(self.study, knobs, seed).fit(self.lessons) for seed in range(3 if few else 1))
        return fmean(scores(model.predict_vectors(self.vectors), self.truth)[metric] or 0 for model in models)


def validation_rows(scenario: Scenario, records: Records) -> Array:
    """A mask. All rows of one id fall on the same side."""
    return Lots(records, scenario.seed).draw("validation") < VALIDATION_SHARE


def split_of(scenario: Scenario, stream: Stream, in_sums: bool = False) -> ValidationSplit:
    records, batches = stream.arrivals.records, batches_of(scenario, stream.arrivals)
    batches = summed(batches, with_sum(scenario)) if in_sums else batches
    held_out = validation_rows(scenario, records)
    rows = np.concatenate([batch.rows[held_out[batch.rows]] for batch in batches])
    rest = [replace(batch, rows=batch.rows[~held_out[batch.rows]]) for batch in batches]
    vectors = encoder_of(stream.study).encode(records.values, CPU)
    lessons = lessons_of(rest, vectors, torch.tensor(records.labels), stream.study)
    return ValidationSplit(stream.study, lessons, vectors[rows], records.labels[rows])


class Search:
    """Climbs one knob's ladder at a time. `tried` holds the score of every setting that was run."""

    def __init__(self, score: Callable[[Knobs], float]) -> None:
        self._score = score
        self.tried: dict[Knobs, float] = {}

    def score(self, knobs: Knobs) -> float:
        if knobs not in self.tried:
            self.tried[knobs] = self._score(knobs)
        return self.tried[knobs]

    def climb(self, best: Knobs, name: str) -> Knobs:
        """Walks down the ladder, or else up, for as long as each rung gains."""
        ladder = LADDERS[name]
        start = ladder.index(getattr(best, name))
        for rungs in (ladder[:start][::-1], ladder[start + 1 :]):
            found = best
            for rung in rungs:
                if self.score(candidate := replace(found, **{name: rung})) < self.score(found) + LEAST_GAIN:
                    break
                found = candidate
            if found != best:
                return found
        return best

    def best(self, starts: Sequence[Knobs]) -> Knobs:
        """The score can have two peaks in `reach`, so the climb begins with a scan of it."""
        best = max(
            (replace(each, reach=reach) for each in starts for reach in SCANNED_REACHES), key=self.score
        )
        for _ in range(PASSES):
            for name in LADDERS:
                best = self.climb(best, name)
        return best


def tune(split: ValidationSplit, masked: bool, hidden: tuple[int, ...], metric: str) -> tuple[Knobs, Json]:
    """The best knobs, and a record of the search. A linear model is tuned, then `hidden` layers are tried."""
    search = Search(lambda knobs: split.score(knobs, metric))
    best = search.best([Knobs(mask="drop"), Knobs(mask="zero")] if masked else [Knobs()])
    best = max(best, search.climb(replace(best, hidden=hidden), "reach"), key=search.score)
    tried = [{**asdict(knobs), metric: score} for knobs, score in search.tried.items()]
    return best, {"chosen": asdict(best), "validation_records": len(split.truth), "tried": tried}
