"""Effects are not biased where noise hides the correlations of columns, or how rare a category is."""

from dataclasses import replace

import numpy as np
import torch

from benchmarks.effects import KINDS, Kind, Table
from dpvger.base.devices import CPU
from dpvger.estimate.pool import Replay
from dpvger.learning.explanation import explanation
from dpvger.learning.settings import ClassifierSettings
from dpvger.learning.training import train_model
from dpvger.measure.table import Score
from dpvger.models.steps import NAMES
from tests.support.tallies import release_of


def exact_scores(study, records, epsilon, information, **given):
    """A release whose scores, and maybe `information`, are exact, though its receipt states their noise."""
    release = release_of(study, records.values.T, records.labels, epsilon, **given)
    arrays, rows = dict(release.joint.arrays), torch.tensor(np.c_[records.values, records.labels]).float()
    for name in NAMES.keys() & arrays.keys():
        query = Score(study, 2, arrays.get(NAMES[name], ()))
        size = query.size if information else query.probe.shape[0]
        arrays[name] = np.r_[query.exact(rows)[:size], arrays[name][size:]].astype("<f4")
    return replace(release, joint=replace(release.joint, arrays=arrays))


def excess(table, replay, key):
    """A log odds ratio, less that of a fit to all the records."""
    points = table.ratios(explanation(train_model(replay, ClassifierSettings(), 0, CPU), replay))
    *_, value, _, _, pooled, _ = next(it for it in points if it[0] == key)
    return value - pooled


def test_a_small_table_adjusts_for_correlations_that_noise_hides():
    """The denoised information alone leaves 0.27. Replay and the nearly flat prior leave the rest."""
    found = []
    for table in (Table(KINDS["small"], seed) for seed in range(4)):
        replay, arrivals, probe = Replay(table.study), table.arrivals, ()
        for round in range(1, 5):
            records = arrivals.records.take(arrivals.rounds == round)
            replay.add(exact_scores(table.study, records, 0.8, True, round=round, probe=probe))
            probe = replay.cohort.probe()
        found.append(excess(table, replay, ("drug", "1")))
    assert abs(np.mean(found)) < 0.2


def test_a_rare_category_keeps_its_effect_when_many_sites_place_their_own_steps():
    """Each site's histogram and information hardly show it. Taken as they are, they cost it 0.53 of 2.5."""
    table = Table(Kind(columns=5, rows=36_000, outcome=0.3, sites=12, rounds=1, every=None), 0)
    replay, arrivals = Replay(table.study), table.arrivals
    for at in range(12):
        records = arrivals.records.take(arrivals.sites == at)
        replay.add(exact_scores(table.study, records, 1, False, round=1 + at, seed=1 + at))
    assert abs(excess(table, replay, ("grade", "d"))) < 0.3
