"""A harmless drug that the sick get, in a table so small that noise hides the correlations of columns."""

from dataclasses import replace

import numpy as np
import torch

import dpvger
from benchmarks.effects import KINDS, Table
from dpvger.estimate.pool import Replay
from dpvger.learning.explanation import explanation
from dpvger.measure.table import Score
from tests.support.tallies import release_of


def without_noise(study, records, round, probe):
    """A release whose score and information are exact, though its receipt states their noise."""
    release = release_of(study, records.values.T, records.labels, 0.8, round=round, probe=probe)
    query, rows = Score(study, 2, probe), torch.tensor(np.c_[records.values, records.labels]).float()
    exact = {query.name: query.exact(rows).numpy().astype("<f4")}
    return replace(release, joint=replace(release.joint, arrays=release.joint.arrays | exact))


def excess(seed):
    """The drug's log odds ratio, less that of a fit to all the records."""
    table, made, probe = Table(KINDS["small"], seed), [], ()
    replay, arrivals = Replay(table.study), table.arrivals
    for round in range(1, 5):
        made.append(without_noise(table.study, arrivals.records.take(arrivals.rounds == round), round, probe))
        replay.add(made[-1])
        probe = replay.cohort.probe()
    points = table.ratios(explanation(dpvger.train(made), replay))
    *_, value, _, _, pooled, _ = next(it for it in points if it[0] == ("drug", "1"))
    return value - pooled


def test_a_small_table_adjusts_for_correlations_that_noise_hides():
    """The denoised information alone leaves 0.27. Replay and the nearly flat prior leave the rest."""
    assert abs(np.mean([excess(seed) for seed in range(4)])) < 0.2
