from functools import cache

import numpy as np
import pytest
import torch

import dpvger
from dpvger.data.named import DATA_SETS, fetch
from dpvger.estimate.gaussian import GaussianPool
from dpvger.estimate.moments import Noisy
from dpvger.learning.discriminant import Spread, posterior_of
from dpvger.models.scores import brier
from dpvger.studies.records import Records
from tests.dpvger.learning.test_subspaces import release

STUDY = dpvger.Study(
    name="x", data={"labels": [0, 1], "image": {"height": 28, "width": 28}}, encoder="colour"
)


@cache
def digits():
    with np.load(fetch(DATA_SETS["mnist"])) as file:
        return file["test_images"][:2500, ..., None], (file["test_labels"][:2500] > 2).astype(int)


def over_the_prevalence(count, kept, seed=0):
    """The Brier score on 500 more digits, when all but a share of the labels are shuffled."""
    (images, labels), random = digits(), np.random.default_rng(seed)
    labels = np.where(random.random(len(labels)) < kept, labels, random.permutation(labels))
    made = release(Records(images[:count], labels[:count]), STUDY, STUDY.labels, epsilon=1, seed=seed)
    found, truth = dpvger.train([made]).predict_values(images[-500:]).probabilities, labels[-500:]
    return brier(found, truth) / truth.var()


@pytest.mark.parametrize("count", [300, 1200])
def test_labels_without_signal_give_the_prevalence(count):
    assert np.mean([over_the_prevalence(count, 0, seed) for seed in range(5)]) < 1.03


def test_a_weak_signal_does_no_harm_and_a_clear_one_is_kept():
    assert over_the_prevalence(600, kept=0.4) < 1.02
    assert over_the_prevalence(1500, kept=1) < 0.8


@pytest.mark.parametrize("between", [0, 0.05, 1])
def test_means_shrink_as_they_would_if_their_spread_were_known(between):
    size, noise, random = 1000, 0.1, torch.Generator().manual_seed(0)
    true, error = torch.randn(2, 6, size, generator=random).double()
    seen, ones = between**0.5 * true + noise**0.5 * error, torch.ones(size).double()
    found = posterior_of([Noisy(each, noise, 1e9) for each in seen], Spread(ones.diag(), ones, ones))
    kept = between / (between + noise)
    assert (found.means - seen.mean(0).lerp(seen, kept)).std() < 0.04 * noise**0.5
    assert found.reliability == pytest.approx(kept, abs=0.04)


def test_a_means_stated_noise_holds_where_noise_made_the_clip_too_tight(monkeypatch):
    monkeypatch.setattr(type(STUDY.encoder), "pooled", False)
    images, clips = digits()[0][:200], []
    records, true = Records(images, np.zeros(200, int)), dpvger.encode(STUDY, images).mean(0)
    for seed in range(8):
        made = release(records, STUDY, ["0"], epsilon=1, seed=seed).generators["0"]
        (pool := GaussianPool(STUDY)).add("0", made)
        [mean], _ = pool.estimate.noisy()
        assert np.square(mean.value.numpy() - true).mean() < 2 * mean.noise
        clips += [each.sensitivity for each in made.mechanisms if each.name == "sum"]
    assert min(clips) < 0.4  # Records lie about 0.7 from such a centre.
