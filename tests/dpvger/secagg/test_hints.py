import math

import numpy as np
import pytest
import torch

from dpvger.estimate.hints import Hinter
from dpvger.estimate.moments import sharpened
from dpvger.measure.gaussian import clip_norm, lay_out
from dpvger.release import Generator
from tests.support import toy

BOUND = clip_norm(toy.STUDY)


def hint_after(*sums):
    """Each sum is a count, and the mean distance from the centre that its noisy radius shows, in bounds."""
    hinter = Hinter(toy.STUDY)
    mechanisms = tuple(each.mechanism for each in lay_out(toy.STUDY, toy.BUDGET, None).statistics)
    for round, (count, radius) in enumerate(sums):
        form = {"pilot": count, "radius": count * radius * BOUND}
        arrays = {"sum": np.zeros(64, np.float32)}
        hinter.add(round, "sum", {"0": Generator(count, arrays, form, mechanisms)})
    return hinter.hints["0"]


def test_a_radius_that_noise_could_have_made_gives_no_tight_clip():
    assert hint_after((25, 0.01)).clip == BOUND
    assert hint_after((25_000, 0.1)).clip == pytest.approx(0.1 * BOUND, rel=0.01)


def test_a_clip_that_proves_too_tight_is_widened_and_one_that_fits_stays():
    assert hint_after((5000, 0.3), (5000, 0.6)).clip == pytest.approx(0.6 * BOUND, rel=0.01)
    assert hint_after((5000, 0.3), (5000, 0.33)) == hint_after((5000, 0.3))


def test_a_rare_label_stops_paying_for_a_second_moment():
    layout = lay_out(toy.STUDY, toy.BUDGET, hint_after((2, 0.5)))
    assert "moment" not in [each.mechanism.name for each in layout.statistics]
    layout = lay_out(toy.STUDY, toy.BUDGET, hint_after((2, 0.5), (5000, 0.5)))
    assert "moment" in [each.mechanism.name for each in layout.statistics]


def test_labels_that_drown_one_by_one_share_a_centre_and_one_that_stands_out_has_its_own():
    """Unit vectors have a mean of length 0.8. The noise in one rare label's is longer than that."""
    random, hinter = np.random.default_rng(0), Hinter(toy.STUDY)
    mechanisms = tuple(each.mechanism for each in lay_out(toy.STUDY, toy.BUDGET, None).statistics)
    sigma = next(each.sigma for each in mechanisms if each.name == "sum")
    usual, other = 0.8 * BOUND * np.eye(64)[:2]
    count = round(8 * sigma / BOUND)

    def generator(count, mean):
        total = random.normal(count * mean, sigma).astype(np.float32)
        return Generator(count, {"sum": total}, {"pilot": count, "radius": count * BOUND}, mechanisms)

    hinter.add(1, "sum", {str(label): generator(count, usual) for label in range(40)})
    hinter.add(2, "sum", {"0": generator(100 * count, other)})
    errors = [np.linalg.norm(hinter.hints[str(label)].centre - usual) / BOUND for label in range(1, 40)]
    assert np.median(errors) < 0.25
    assert hinter.hints["1"].clip == pytest.approx(math.hypot(0.6, np.median(errors)) * BOUND, rel=0.2)
    assert np.linalg.norm(hinter.hints["0"].centre - other) < 0.05 * BOUND


@pytest.mark.parametrize(("length", "slant", "most"), [(0.8, 0, 0.6), (0.8, 3, 1.02), (0, 0, 1.02)])
def test_without_hints_the_moment_sharpens_a_long_mean_and_spoils_none(length, slant, most):
    """With a `slant`, the records spread along a line that is askew to their mean."""
    random, errors = torch.Generator().manual_seed(0), torch.zeros(2)
    for _ in range(20):
        vectors = torch.randn(1000, 100, generator=random) / 30
        vectors[:, :2] += slant * torch.randn(1000, 1, generator=random) / 10
        vectors[:, 0] += length
        exact = vectors.sum(0)
        total = exact + 8 * torch.randn(100, generator=random)
        moment = vectors.T @ vectors + 3.5 * torch.randn(100, 100, generator=random)
        errors += torch.stack([(each - exact).norm() for each in (total, sharpened(total, moment, 1000, 8))])
    assert errors[1] < most * errors[0]
