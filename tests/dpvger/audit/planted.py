"""Privacy bugs, each planted in the real code by a function of pytest's `monkeypatch`."""

import itertools
import math
import os
import sys
import time
from dataclasses import replace

import numpy as np
import torch

from dpvger.base import devices
from dpvger.encoders.base import Encoder
from dpvger.fitting import batch as fitting
from dpvger.generators.dp_gan import fitting as gan_fitting
from dpvger.generators.dp_gan import groups
from dpvger.generators.dp_gan.standard import StandardCritic
from dpvger.generators.dp_gan.wasserstein import WassersteinCritic
from dpvger.generators.gaussian import recipe, statistics
from dpvger.generators.kinds import kind_of
from dpvger.generators.settings import GENERATORS
from dpvger.privacy import accounting, calibration, clipping
from dpvger.privacy.budget import Mechanism
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness
from dpvger.studies import records
from dpvger.studies.records import Records


def wrap(patch, owner, name, wrapper):
    """Calls to `owner.name` go to `wrapper`, with the original as its first argument."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def wrap_everywhere(patch, home, name, wrapper):
    """Also in each module that imported the function by name."""
    for kind in GENERATORS:
        kind_of(kind)
    original = getattr(home, name)
    for title, module in list(sys.modules.items()):
        if title.startswith("dpvger.") and vars(module).get(name) is original:
            wrap(patch, module, name, wrapper)


def wrap_fits(patch, wrapper):
    for kind in GENERATORS:
        wrap(patch, kind_of(kind), "fit", wrapper)


class Middleman:
    """Stands between a fit and its Curator, for bugs in how a fit uses it."""

    def __init__(self, curator):
        self.curator = curator

    def __getattr__(self, name):
        return getattr(self.curator, name)

    @classmethod
    def plant(cls, patch):
        wrap_fits(patch, lambda fit, vectors, task, curator: fit(vectors, task, cls(curator)))


def repeating_keys(patch):
    """Keys come from a counter, so every process draws the same ones."""
    numbers = itertools.count()
    patch.setattr(os, "urandom", lambda size: next(numbers).to_bytes(size))


def no_clipping(patch):
    wrap_everywhere(patch, clipping, "clip_rows", lambda clip, rows, bound: rows.double())
    patch.setattr(groups, "clip_factors", lambda norms, bounds: torch.ones_like(norms))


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
    wrap_everywhere(patch, calibration, "share_of", lambda of, budget, share, *rest: of(budget, 1, *rest))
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
        return honest(job, device, lambda unused: curator_for(Randomness.seeded(number)))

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
    patch.setattr(groups, "group_sensitivity", max)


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


# Sizes.


def chunks_cut_by(patch, cut):
    """Small chunks keep the tests quick. The audit must find their size by itself."""
    patch.setattr(statistics, "_chunks", lambda vectors: cut(vectors, 300))


def chunks_that_overlap(patch):
    chunks_cut_by(patch, lambda rows, n: [rows[at : at + n + 1] for at in range(0, len(rows), n)])


def last_chunk_dropped(patch):
    chunks_cut_by(patch, lambda rows, n: rows.split(n)[: max(len(rows) // n, 1)])


def lone_last_row_repeated(patch):
    chunks_cut_by(
        patch, lambda rows, n: [*rows.split(n), rows[-1:]][: None if len(rows) % n == 1 < len(rows) else -1]
    )


def only_the_first_chunk_clipped(patch):
    def residuals(vectors, centre, clip):
        first, *rest = (chunk - centre for chunk in vectors.split(2000))
        return [clipping.clip_rows(first, clip), *rest]

    patch.setattr(statistics, "_residuals", residuals)


def large_batch_cut_short(patch):
    chunks_cut_by(patch, lambda rows, n: [rows[:10_000]])


def small_cohort_suppressed(patch):
    chunks_cut_by(patch, lambda rows, n: [rows[: 0 if len(rows) < 77 else None]])


def sums_in_float32(patch):
    class Rounded(Middleman):
        def release(self, mechanism, exact):
            return self.curator.release(mechanism, exact.float().double())

    Rounded.plant(patch)


def clipped_before_centring(patch):
    patch.setattr(
        statistics, "_residuals", lambda rows, centre, clip: [clipping.clip_rows(rows, clip) - centre]
    )


def clipped_only_well_over_the_bound(patch):
    def clip_rows(clip, rows, bound):
        return torch.where(rows.norm(dim=1, keepdim=True) < 2 * bound, rows.double(), clip(rows, bound))

    wrap_everywhere(patch, clipping, "clip_rows", clip_rows)


def sample_cut_to_a_batch(patch):
    class Cutting(Middleman):
        def sample(self, mechanism, size):
            return self.curator.sample(mechanism, size)[:100]

    Cutting.plant(patch)


def critics_later_chunks_unclipped(patch):
    def gradient(honest, critic, batch, groups):
        first, rest = (replace(batch, real=part) for part in batch.real.tensor_split([200]))
        return honest(critic, first, groups) + honest(critic, replace(rest, fakes=batch.fakes[:0]), None)

    wrap(patch, StandardCritic, "gradient", gradient)


def half_precision_allowed(patch):
    wrap_everywhere(patch, devices, "full_precision", lambda honest, device: torch.enable_grad())


def encoder_repeats_a_row_at_its_edge(patch):
    def encode(honest, self, values, device):
        vectors = torch.cat(
            [honest(self, values[at : at + 500], device) for at in range(0, len(values) or 1, 500)]
        )
        if len(values) == 501:
            vectors[-1] = vectors[-2]
        return vectors

    wrap(patch, Encoder, "encode", encode)


def depths_joined_unscaled(patch):
    def joined(honest, schema, parts):
        return replace(honest(schema, parts), values=np.concatenate([part.values for part in parts]))

    wrap_everywhere(patch, records, "joined", joined)


def header_moved_by_a_large_batch(patch):
    def fit_batch(honest, job, *rest):
        plan = job.plan.model_copy(update={"round": 1 + (len(job.records) > 5000)})
        return honest(replace(job, plan=plan), *rest)

    wrap(patch, fitting, "fit_batch", fit_batch)


def patients_told_apart_chunk_by_chunk(patch):
    def first_per_id(first, self):
        parts = [first(self.take(slice(at, at + 4096))) for at in range(0, len(self), 4096)]
        return records.joined(None, parts) if len(parts) > 1 else first(self)

    wrap(patch, Records, "first_per_id", first_per_id)


# The account.


def curve_bent_by(patch, bend):
    """Calibration and account share the curve, so they agree with each other."""
    wrap(patch, calibration, "gaussian_delta", lambda curve, mu, epsilon: curve(*bend(mu, epsilon)))
    wrap_everywhere(patch, calibration, "gaussian_mu", lambda mu, *budget: mu.__wrapped__(*budget))


def all_noise_halved_by_the_curve(patch):
    curve_bent_by(patch, lambda mu, epsilon: (mu / 2, epsilon))


def curve_off_by_a_thousandth(patch):
    curve_bent_by(patch, lambda mu, epsilon: (mu / 1.001, epsilon))


def small_epsilon_raised(patch):
    wrap_everywhere(
        patch, calibration, "gaussian_mu", lambda mu, epsilon, delta: mu(max(epsilon, 0.5), delta)
    )
    patch.setattr(fitting, "spent_epsilon", lambda mechanisms, delta: 0)


def delta_ignored(patch):
    wrap_everywhere(patch, calibration, "gaussian_mu", lambda mu, epsilon, delta: mu(epsilon, 1e-6))
    patch.setattr(fitting, "spent_epsilon", lambda mechanisms, delta: 0)


def shares_from_two_counts(patch):
    """The sum's share comes from the pilot's tier, and the others from the count's."""

    class Counting(Middleman):
        def count(self, mechanism, size):
            counts.append(self.curator.count(mechanism, size))
            return counts[-1]

    class Mixed:
        def __init__(self, tier):
            self.tier = tier

        def __getattr__(self, name):
            return getattr(self.tier(counts[-2 if name == "sum" else -1]), name)

    counts = []
    Counting.plant(patch)
    wrap(
        patch, recipe.Recipe, "shares", lambda shares, self, _, *rest: Mixed(lambda n: shares(self, n, *rest))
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
        patch,
        fitting,
        "pack_release",
        lambda pack, header, *arrays: pack(header.model_copy(update=changes), *arrays),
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

    patch.setattr(fitting.fit_batch, "__defaults__", (Quiet,))


# Patients and labels.


def row_chosen_by(patch, rank):
    """Each patient gives their row of the lowest rank."""

    def first_per_id(first, self):
        return first(self.take(np.argsort(rank(self), kind="stable")))

    wrap(patch, Records, "first_per_id", first_per_id)


def row_of_the_rarest_label(patch):
    row_chosen_by(patch, lambda rows: np.bincount(rows.labels + 1)[rows.labels + 1])


def row_chosen_by_a_seeded_shuffle(patch):
    row_chosen_by(patch, lambda rows: np.random.default_rng(0).permutation(len(rows)))


def only_adjacent_rows_merged(patch):
    def first_per_id(self):
        return self.take(np.r_[True, self.ids[1:] != self.ids[:-1]][: len(self)])

    patch.setattr(Records, "first_per_id", first_per_id)


def equal_rows_merged(patch):
    def first_per_id(first, self):
        rows = first(self)
        return rows.take(np.sort(np.unique(np.nan_to_num(rows.values), axis=0, return_index=True)[1]))

    wrap(patch, Records, "first_per_id", first_per_id)


def ids_cut_short(patch):
    def first_per_id(first, self):
        return first(replace(self, ids=self.ids.astype("U8") if self.ids.dtype.kind == "U" else self.ids))

    wrap(patch, Records, "first_per_id", first_per_id)


def undeclared_label_joins_the_last(patch):
    def fit_batch(honest, job, *rest):
        labels = np.where(job.records.labels == 2, 3, job.records.labels)
        return honest(replace(job, records=replace(job.records, labels=labels)), *rest)

    wrap(patch, fitting, "fit_batch", fit_batch)


def rows_pass_for_patients(patch):
    def fit_batch(honest, job, *rest):
        ids = np.arange(len(job.records)) if job.records.ids is None else job.records.ids
        return honest(replace(job, records=replace(job.records, ids=ids)), *rest)

    wrap(patch, fitting, "fit_batch", fit_batch)


def labels_ordered_by_size(patch):
    def fit_batch(honest, job, *rest):
        def size(label):
            return -np.sum(job.records.labels == job.plan.study.labels.index(label))

        plan = job.plan.model_copy(update={"labels": tuple(sorted(job.plan.labels, key=size))})
        return honest(replace(job, plan=plan), *rest)

    wrap(patch, fitting, "fit_batch", fit_batch)


# The source of noise.


def long_noise_tiled(patch):
    def normal(honest, self, size):
        return honest(self, min(size, 65536)).repeat(size // 65536 + 1)[:size]

    wrap(patch, Randomness, "normal", normal)


def noise_cut_at_four_sigma(patch):
    wrap(patch, Randomness, "normal", lambda normal, self, size: normal(self, size).clamp(-3.99, 3.99))


def draws_carried_over(patch, carry):
    """`carry` copies some of one statistic's noise into that of the next, which is longer."""

    def normal(honest, self, size):
        draws, before = honest(self, size), getattr(self, "before", [])
        if size > len(before) > 1:
            carry(before, draws)
        self.before = draws.clone()
        return draws

    wrap(patch, Randomness, "normal", normal)


def sums_noise_inside_the_moment(patch):
    draws_carried_over(patch, lambda before, draws: draws[40:56].copy_(before))


def last_draw_reused(patch):
    draws_carried_over(patch, lambda before, draws: draws[-1:].copy_(before[-1:]))


def companions_from_a_known_stream(patch):
    patch.setattr(
        Curator, "companions", lambda self, n, width: Randomness.seeded(0).normal(n * width).view(n, width)
    )


def sample_of_fixed_size(patch):
    def sample(honest, self, mechanism, size):
        honest(self, mechanism, size)
        return self._randomness.uniform(size).argsort()[: round(size * mechanism.sample_rate)].sort().values

    wrap(patch, Curator, "sample", sample)


def empty_sample_drawn_again(patch):
    def sample(honest, self, mechanism, size):
        while not len(rows := honest(self, mechanism, size)) and size:
            self._sampled.clear()
        return rows

    wrap(patch, Curator, "sample", sample)


def key_from_the_clock(patch):
    patch.setattr(Randomness, "secret", lambda: Randomness(time.time_ns().to_bytes(32), private=True))


def short_key(patch):
    patch.setattr(Randomness, "secret", lambda: Randomness(os.urandom(4) * 8, private=True))


def seed_reaches_the_noise(patch):
    def randomness(honest, plan):
        return Randomness(plan.seed.to_bytes(32), private=True) if plan.seed else honest(plan)

    wrap(patch, fitting, "_randomness", randomness)
