"""Bugs in calibration, accounting and receipts."""

from dpvger import release
from dpvger.measure import batch as fitting
from dpvger.measure import gaussian
from dpvger.privacy import accounting
from dpvger.privacy.budget import Mechanism
from dpvger.privacy.curator import Curator
from tests.sites.audit.planted.tools import Middleman, wrap, wrap_everywhere


def curve_bent_by(patch, bend):
    """Calibration and account share the curve, so they agree with each other."""
    wrap(patch, accounting, "gaussian_delta", lambda curve, mu, epsilon: curve(*bend(mu, epsilon)))
    wrap_everywhere(patch, accounting, "gaussian_mu", lambda mu, *budget: mu.__wrapped__(*budget))


def all_noise_halved_by_the_curve(patch):
    curve_bent_by(patch, lambda mu, epsilon: (mu / 2, epsilon))


def curve_off_by_a_thousandth(patch):
    curve_bent_by(patch, lambda mu, epsilon: (mu / 1.001, epsilon))


def small_epsilon_raised(patch):
    wrap_everywhere(patch, accounting, "gaussian_mu", lambda mu, epsilon, delta: mu(max(epsilon, 0.5), delta))
    patch.setattr(fitting, "spent_epsilon", lambda mechanisms, delta: 0)


def delta_ignored(patch):
    wrap_everywhere(patch, accounting, "gaussian_mu", lambda mu, epsilon, delta: mu(epsilon, 1e-6))
    patch.setattr(fitting, "spent_epsilon", lambda mechanisms, delta: 0)


def shares_from_two_counts(patch):
    """What is left for the sum comes from the pilot's tier, and the others from the count's."""

    class Counting(Middleman):
        def count(self, mechanism, size):
            counts.append(self.curator.count(mechanism, size))
            return counts[-1]

    class Mixed:
        def __init__(self, tier):
            self.tier = tier

        def __getattr__(self, name):
            return getattr(self.tier(counts[-2 if name == "left" else -1]), name)

    counts = []
    Counting.plant(patch)
    wrap(
        patch,
        gaussian.Recipe,
        "shares",
        lambda shares, self, _, *rest: Mixed(lambda n: shares(self, n, *rest)),
    )
    patch.setattr(fitting, "spent_epsilon", lambda mechanisms, delta: 0)


def sigma_halved(patch):
    patch.setattr(Mechanism, "sigma", property(lambda self: self.sensitivity * self.noise_multiplier / 2))


def sampled_steps_undercounted(patch):
    def multiplier(honest, budget, rate, steps):
        return honest(budget, rate, steps - 1)

    wrap_everywhere(patch, accounting, "training_multiplier", multiplier)
    patch.setattr(fitting, "spent_epsilon", lambda mechanisms, delta: 0)


def header_changed(patch, **changes):
    wrap(
        patch, release, "validated", lambda valid, kind, fields, source: valid(kind, fields | changes, source)
    )


def header_understates_epsilon(patch):
    header_changed(patch, epsilon=1.0)


def header_always_private(patch):
    header_changed(patch, private=True)


def header_claims_patients(patch):
    header_changed(patch, unit="patient")


def unwatched_fit_has_no_noise(patch):
    class Quiet(Curator):
        def release(self, mechanism, exact):
            super().release(mechanism, exact)
            return exact

    patch.setattr(fitting.fit_batch, "__defaults__", (Quiet, None))
