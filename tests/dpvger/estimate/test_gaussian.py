import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from dpvger import Budget, Study, fit_release
from dpvger.encoders.choice import encoder_of
from dpvger.estimate import gaussian
from dpvger.estimate.moments import Noisy, cleaned_spectrum
from dpvger.measure.gaussian import MAX_NOISE_RATIO, clip_norm, noise_ratio, packed, unpacked
from dpvger.measure.kinds import Task
from dpvger.measure.settings import GaussianSettings
from dpvger.privacy.accounting import composed_mu, gaussian_mu
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness

BUDGET = Budget(epsilon=1, delta=1e-6)
IMAGES = Study(name="x", encoder="pixels", data={"labels": ["a", "b"], "image": {"height": 4, "width": 4}})
TABLE = Study(
    name="x",
    encoder="table",
    data={"labels": ["a", "b"], "columns": {f"c{index}": {"min": 0, "max": 1} for index in range(16)}},
)
MEAN, DEVIATION = torch.linspace(0.1, 0.5, 16), torch.linspace(0.3, 0.1, 16)
either = pytest.mark.parametrize("study", [IMAGES, TABLE], ids=["images", "table"])


def cloud(count, seed=0):
    return MEAN + DEVIATION * torch.randn(count, 16, generator=torch.Generator().manual_seed(seed))


def fitted(study, vectors, seed=0, budget=BUDGET):
    curator = Curator(Randomness.seeded(seed))
    generator = gaussian.fit(vectors, Task(study, GaussianSettings(), budget, 0), curator)
    return replace(generator, mechanisms=curator.mechanisms)


def pooled(study, generators, others=()):
    pool = gaussian.pool(study)
    for label, group in (("a", generators), ("b", others)):
        for generator in group:
            gaussian.check(generator, study)
            pool.add(label, generator)
    return pool.estimate.gaussians


def error(study, generators):
    return (pooled(study, generators)["a"].mean - MEAN).norm().item()


@either
@pytest.mark.parametrize("count", [0, 30, 150, 3000])
def test_every_path_spends_the_whole_budget_and_no_more(study, count):
    spent = composed_mu(fitted(study, cloud(count)).mechanisms)
    assert spent == pytest.approx(gaussian_mu(BUDGET.epsilon, BUDGET.delta), rel=1e-12)


def test_only_a_large_batch_of_images_pays_for_a_covariance():
    assert set(fitted(IMAGES, cloud(0)).arrays) == {"sum"}
    assert set(fitted(IMAGES, cloud(3000)).arrays) == {"centre", "sum", "moment"}


def test_an_empty_release_is_a_small_file():
    data = {"labels": list(range(10)), "image": {"height": 28, "width": 28}}
    study = Study(name="x", encoder="gradients", data=data)
    # A pilot count would have to err by 9.8 standard deviations to pass for a large batch.
    assert len(fit_release(study, np.zeros((0, 28, 28), np.uint8), [], BUDGET).data) < 25_000


def test_packing_keeps_the_norm_that_the_sensitivity_is_stated_in():
    vector = cloud(1)[0].double()
    matrix = torch.outer(vector, vector)
    assert packed(matrix).norm() == pytest.approx(vector.norm() ** 2)
    torch.testing.assert_close(unpacked(packed(matrix)), matrix)


@either
def test_a_large_batch_gives_its_mean_and_the_shape_of_its_covariance(study):
    found = pooled(study, [fitted(study, cloud(50_000))])["a"]
    assert (found.mean - MEAN).norm() < 0.02
    ratios = found.covariance.diagonal() / DEVIATION**2
    assert 0.7 < ratios.min() < ratios.max() < 1.4


def test_the_difference_between_sites_enters_the_covariance():
    apart = torch.eye(16)[15]
    sites = [fitted(IMAGES, cloud(20_000, 1) + apart / 2, 1), fitted(IMAGES, cloud(20_000, 2) - apart / 2, 2)]
    assert pooled(IMAGES, sites)["a"].covariance[15, 15] == pytest.approx(0.1**2 + 0.5**2, rel=0.1)


def test_labels_of_images_keep_their_own_covariance_and_those_of_a_table_share_one():
    def ratio(study):
        wide, narrow = fitted(study, cloud(50_000)), fitted(study, cloud(50_000).flip(1), 1)
        found = pooled(study, [wide], [narrow])
        return found["a"].covariance[0, 0] / found["b"].covariance[0, 0]

    assert ratio(IMAGES) > 3
    assert ratio(TABLE) == 1


@either
def test_the_order_of_arrival_does_not_matter(study):
    generators = [fitted(study, cloud(count, count), count) for count in (0, 20, 400, 5000)]
    forwards, backwards = pooled(study, generators)["a"], pooled(study, generators[::-1])["a"]
    torch.testing.assert_close(forwards.mean, backwards.mean)
    torch.testing.assert_close(forwards.covariance, backwards.covariance)


@either
def test_empty_releases_barely_move_a_good_estimate(study):
    good = [fitted(study, cloud(5000))]
    empty = [fitted(study, cloud(0), seed) for seed in range(1, 41)]
    assert error(study, good + empty) < error(study, good) + 0.02


def test_many_small_releases_add_up_to_the_error_that_the_planner_predicts():
    generators = [fitted(IMAGES, cloud(10, seed), seed) for seed in range(400)]
    predicted = noise_ratio(IMAGES, BUDGET, 10, 400) * clip_norm(IMAGES)
    assert predicted / 2 < error(IMAGES, generators) < 2 * predicted
    assert noise_ratio(IMAGES, BUDGET, 10) > MAX_NOISE_RATIO
    assert noise_ratio(IMAGES, BUDGET, 0) == math.inf


@either
@pytest.mark.parametrize("epsilon", [0.001, 1, 1000])
@pytest.mark.parametrize("fill", [None, 0.0, 1e30, math.nan])
def test_any_batch_gives_a_usable_gaussian(study, epsilon, fill):
    vectors = cloud(0) if fill is None else torch.full((2000, 16), fill)
    budget = Budget(epsilon=epsilon, delta=1e-6)
    found = pooled(study, [fitted(study, vectors, 0, budget)], [fitted(study, cloud(0), 1, budget)])
    for each in found.values():
        assert each.mean.norm() < 2 * encoder_of(study).bound
        assert torch.linalg.eigvalsh(each.covariance).min() > 0


def test_cleaning_the_spectrum_removes_most_of_the_noise():
    truth = torch.diag(1 / torch.arange(1.0, 101).double() ** 2)
    noise = 0.002 * torch.randn(100, 100, generator=torch.Generator().manual_seed(0))
    noise = (noise + noise.T) / math.sqrt(2)
    values, axes = cleaned_spectrum(Noisy(truth + noise, 0.002**2, 1))
    assert ((axes * values) @ axes.T - truth).norm() < 0.5 * noise.norm()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda it: {"arrays": {**it.arrays, "moment": it.arrays["sum"]}}, "shapes"),
        (lambda it: {"arrays": {"moment": it.arrays["moment"]}}, "shapes"),
        (lambda it: {"arrays": {**it.arrays, "centre": it.arrays["centre"] * np.nan}}, "finite"),
        (lambda it: {"form": {}}, "pilot"),
        (lambda it: {"form": {"pilot": 10**400}}, "pilot"),
        (lambda it: {"mechanisms": it.mechanisms[:-1]}, "receipt"),
    ],
)
def test_a_malformed_generator_is_refused(change, cause):
    generator = fitted(IMAGES, cloud(3000))
    with pytest.raises(ValueError, match=cause):
        gaussian.check(replace(generator, **change(generator)), IMAGES)
