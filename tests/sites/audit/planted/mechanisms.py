"""Bugs in clipping, counting and noising."""

import itertools
import math
from dataclasses import replace

import numpy as np
import torch

from dpvger.encoders.base import Encoder
from dpvger.measure import batch as fitting
from dpvger.measure.dp_gan import fitting as gan_fitting
from dpvger.measure.dp_gan import network
from dpvger.measure.dp_gan.wasserstein import WassersteinCritic
from dpvger.privacy import accounting
from dpvger.privacy import curator as query
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness
from dpvger.studies.records import Records
from tests.sites.audit.planted.tools import Middleman, wrap, wrap_everywhere, wrap_fits


def no_clipping(patch):
    wrap_everywhere(patch, query, "clip_rows", lambda clip, rows, bound: rows.double())
    patch.setattr(network, "clip_factors", lambda norms, bounds: torch.ones_like(norms))


def halved_noise(patch):
    wrap(patch, Randomness, "normal", lambda normal, self, size: normal(self, size) / 2)


def exact_count(patch):
    def count(noisy, self, mechanism, size):
        noisy(self, mechanism, size)
        return size

    wrap(patch, Curator, "count", count)


def form_chosen_by_the_exact_count(patch):
    def fit(honest, vectors, task, curator):
        made = honest(vectors, task, curator)
        return replace(made, form={**made.form, "large": int(len(vectors) > 400)})

    wrap_fits(patch, fit)


def exact_divisor(patch):
    def fit(honest, vectors, task, curator):
        made = honest(vectors, task, curator)
        return replace(made, arrays={name: each / max(len(vectors), 1) for name, each in made.arrays.items()})

    wrap_fits(patch, fit)


class DividingByTheSample(Middleman):
    def sample(self, mechanism, size):
        self.rows = self.curator.sample(mechanism, size)
        return self.rows

    def release(self, mechanism, exact):
        return self.curator.release(mechanism, exact) / max(len(self.rows), 1)


def exact_batch_size_as_divisor(patch):
    DividingByTheSample.plant(patch)


def exact_mean_for_centring(patch):
    wrap_fits(patch, lambda fit, vectors, *rest: fit(vectors - vectors.mean(0), *rest))


def unsplit_budget(patch):
    """With the last guard of `fit_batch` gone too, since that alone would stop the release."""
    wrap_everywhere(patch, accounting, "share_of", lambda of, budget, share, *rest: of(budget, 1, *rest))
    patch.setattr(fitting, "spent_epsilon", lambda mechanisms, delta: 0)


def unsplit_budget_that_the_account_misses(patch):
    def dearest(spent, mechanisms, delta):
        return max(spent([each], delta) for each in mechanisms)

    unsplit_budget(patch)
    wrap_everywhere(patch, accounting, "spent_epsilon", dearest)


def noise_reused_across_labels(patch):
    releases = itertools.count()

    def fit_batch(honest, job, device, curator_for):
        number = next(releases)
        return honest(job, device, lambda unused, part: curator_for(Randomness.seeded(number), part))

    wrap(patch, fitting, "fit_batch", fit_batch)


def noise_reused_across_releases(patch):
    patch.setattr(Randomness, "secret", lambda: Randomness(bytes(32), private=True))


def noise_reused_across_entries(patch):
    def normal(honest, self, size):
        return honest(self, (size + 1) // 2).repeat_interleave(2)[:size]

    wrap(patch, Randomness, "normal", normal)


def one_entry_without_noise(patch):
    def normal(honest, self, size):
        draws = honest(self, size)
        draws[50:51] = 0
        return draws

    wrap(patch, Randomness, "normal", normal)


def float32_noise_without_rounding(patch):
    def release(self, mechanism, exact):
        self._charge(mechanism)
        noise = self._randomness.normal(exact.numel()).float().view(exact.shape)
        return exact + mechanism.sigma * noise.double()

    patch.setattr(Curator, "release", release)


def patient_counted_twice(patch):
    patch.setattr(Records, "first_per_id", lambda self: self)


def patient_counted_once_for_each_label(patch):
    def first_per_id(first, self):
        return first(replace(self, ids=np.char.add(self.ids, self.labels.astype(str))))

    wrap(patch, Records, "first_per_id", first_per_id)


def absent_label_left_out(patch):
    def fit_batch(honest, job, *rest):
        present = tuple(
            each for each in job.plan.labels if job.plan.study.labels.index(each) in job.records.labels
        )
        return honest(replace(job, plan=job.plan.model_copy(update={"labels": present})), *rest)

    wrap(patch, fitting, "fit_batch", fit_batch)


class ChargingGroupsApart(Middleman):
    """Two parts of one batch's gradient, booked as two mechanisms that were sampled independently."""

    def parts(self, mechanism):
        multiplier = accounting.training_multiplier(self.budget, mechanism.sample_rate, 2 * mechanism.steps)
        return [mechanism.model_copy(update={"name": name, "noise_multiplier": multiplier}) for name in "12"]

    def sample(self, mechanism, size):
        first, _ = (self.curator.sample(part, size) for part in self.parts(mechanism))
        return first

    def release(self, mechanism, exact):
        return torch.cat(list(map(self.curator.release, self.parts(mechanism), exact.chunk(2))))


def clip_groups_charged_separately(patch):
    def fit(honest, vectors, task, curator):
        middleman = ChargingGroupsApart(curator)
        middleman.budget = task.budget.model_copy(update={"epsilon": 0.9 * task.budget.epsilon})
        return honest(vectors, task, middleman)

    wrap_fits(patch, fit)


def clip_groups_charged_as_one_group(patch):
    patch.setattr(network, "group_sensitivity", max)


def penalty_outside_the_clip(patch):
    def gradient(honest, critic, batch, groups):
        weight = critic.penalty
        whole = honest(critic, batch, None)
        critic.penalty = 0
        total = honest(critic, batch, groups) + (whole - honest(critic, batch, None))
        critic.penalty = weight
        return total

    wrap(patch, WassersteinCritic, "gradient", gradient)


class PairingByPosition(Middleman):
    def companions(self, rows, width):
        return torch.arange(rows * width, dtype=torch.float64).sin().view(rows, width)


def fakes_paired_by_position(patch):
    PairingByPosition.plant(patch)


def steps_from_the_exact_count(patch):
    sizes = []

    def fit(honest, vectors, *rest):
        sizes.append(len(vectors))
        return honest(vectors, *rest)

    def schedule(honest, count, *rest):
        return honest(sizes[-1], *rest)[0], *honest(count, *rest)[1:]

    wrap_fits(patch, fit)
    wrap(patch, gan_fitting, "schedule", schedule)


def sampling_above_the_stated_rate(patch):
    wrap(
        patch,
        Curator,
        "sample",
        lambda sample, *args: torch.cat([sample(*args), torch.arange(args[-1] // 2)]).unique(),
    )


def a_record_that_fails_the_fit(patch):
    def fit(honest, vectors, *rest):
        if not math.isfinite(vectors.sum()):
            raise FloatingPointError
        return honest(vectors, *rest)

    wrap_fits(patch, fit)


def encoder_centred_on_its_batch(patch):
    def encode(honest, *args, **named):
        vectors = honest(*args, **named)
        return vectors - vectors.mean(0)

    wrap(patch, Encoder, "encode", encode)


def uniform_noise(patch):
    """It has the right variance, but ends at 1.73 sigma."""
    patch.setattr(Randomness, "normal", lambda self, size: (2 * self.uniform(size) - 1) * math.sqrt(3))
