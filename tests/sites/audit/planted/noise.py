"""Bugs in the source of noise."""

import os
import time

from dpvger.measure import batch as fitting
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness
from tests.sites.audit.planted.tools import wrap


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
