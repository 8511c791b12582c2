import numpy as np
import pytest
import torch

from dpvger.estimate.hints import Hinter
from dpvger.estimate.moments import sharpened
from dpvger.measure.gaussian import clip_norm, lay_out
from dpvger.release import Generator
from tests.support import toy

BOUND = clip_norm(toy.STUDY)


def hint_after(*sums, centres=(0, 0)):
    """Each sum is a count, and the mean distance from the centre that its noisy radius shows, in bounds."""
    hinter = Hinter(toy.STUDY)
    mechanisms = tuple(each.mechanism for each in lay_out(toy.STUDY, toy.BUDGET, None).statistics)
    for round, ((count, radius), centre) in enumerate(zip(sums, centres, strict=False)):
        form = {"pilot": count, "radius": count * radius * BOUND}
        arrays = {"sum": np.zeros(64, np.float32), "centre": np.full(64, centre, np.float32)}
        hinter.add(round, "sum", {"0": Generator(count, arrays, form, mechanisms)})
    return hinter.hints["0"]


def test_a_radius_that_noise_could_have_made_gives_no_tight_clip():
    assert hint_after((25, 0.01)).clip == BOUND
    assert hint_after((25_000, 0.1)).clip == pytest.approx(0.1 * BOUND, rel=0.01)


def test_a_clip_that_proves_too_tight_is_widened_and_one_that_fits_stays():
    assert hint_after((5000, 0.3), (5000, 0.6)).clip == pytest.approx(0.6 * BOUND, rel=0.01)
    assert hint_after((5000, 0.3), (5000, 0.6), centres=(0.01, 0)).clip < 0.31 * BOUND
    assert hint_after((5000, 0.3), (5000, 0.33)) == hint_after((5000, 0.3))


def test_a_rare_label_stops_paying_for_a_second_moment():
    layout = lay_out(toy.STUDY, toy.BUDGET, hint_after((2, 0.5)))
    assert "moment" not in [each.mechanism.name for each in layout.statistics]
    assert hint_after((2, 0.5), (5000, 0.5)).count == 5000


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
