"""Masks cancel exactly over a whole roster, and over nothing less."""

import os
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dpvger.privacy.accounting import share_of
from dpvger.privacy.budget import DITHER, Budget, Mechanism, in_steps, step_of
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness
from dpvger.release import MAX_COUNT, MAX_MEMBERS
from dpvger.secagg import masks
from dpvger.secagg.masks import CHUNK_WORDS, KeyPair, masked, neighbours, pair_keys, public_of


def noisy_steps(mechanism, exact, part, randomness):
    return in_steps(mechanism, Curator(randomness, part).release(mechanism, exact).numpy())


def all_masked(shares, colluders=1, contexts=None):
    own = [KeyPair(os.urandom(32).hex(), os.urandom(32).hex()) for _ in shares]
    members = [KeyPair(public_of(each.site), public_of(each.share)) for each in own]
    contexts, found = contexts or [b"one"] * len(shares), []
    for index, words in enumerate(shares):
        others = {at: members[at] for at in neighbours(index, len(shares), colluders)}
        keys = pair_keys(own[index], index, others, contexts[index].hex())
        found.append(masked(words, [(first, index < at) for at, (first, _) in keys.items()]))
    return np.stack(found)


@given(
    members=st.sampled_from([1, 2, 3, 21, 22, 30]),
    size=st.sampled_from([1, 7, CHUNK_WORDS - 1, CHUNK_WORDS, CHUNK_WORDS + 1]),
    colluders=st.sampled_from([1, 20, 10**6]),
    largest=st.sampled_from([1, 2**31, 2**63 - 1]),
)
def test_the_total_is_exactly_the_sum_of_the_shares(members, size, colluders, largest):
    limit = largest // members
    shares = np.random.default_rng(size).integers(-limit, limit, (members, size), endpoint=True)
    shares[:, 0], shares[:, -1] = limit, -limit
    before = shares.copy()
    total = all_masked(shares, colluders).sum(0)
    assert np.array_equal(total, before.sum(0))
    assert (total[-1], np.array_equal(shares, before)) == (-limit * members, True)


@pytest.mark.slow
def test_the_largest_roster_cancels():
    shares = np.arange(2 * MAX_MEMBERS).reshape(-1, 2)
    assert np.array_equal(all_masked(shares).sum(0), shares.sum(0))


def test_the_most_records_at_the_loosest_budget_cannot_wrap():
    mechanism = share_of(Budget(epsilon=1000, delta=0.01), 1, "count", 1)
    exact = torch.tensor([MAX_COUNT, -MAX_COUNT], dtype=torch.float64)
    steps = noisy_steps(mechanism, exact, 1, Randomness.seeded(0))
    assert steps * step_of(mechanism) == pytest.approx(exact.numpy(), abs=1)
    assert abs(steps).max() < 2**61


def test_a_part_of_the_roster_or_another_context_shows_uniform_words():
    zeros = np.zeros((4, 3 * CHUNK_WORDS), np.int64)
    agreed, split = all_masked(zeros), all_masked(zeros, contexts=[b"one", b"one", b"one", b"two"])
    for words in (agreed[0], agreed[:3].sum(0), split.sum(0)):
        assert stats.kstest(words / 2.0**63, stats.uniform(-1, 2).cdf).pvalue > 1e-9
        assert len(np.unique(words)) == len(words)


@pytest.mark.parametrize(("members", "colluders"), [(9, 1), (10, 2), (11, 3), (12, 4), (6, 4)])
def test_no_colluders_cut_the_ring(monkeypatch, members, colluders):
    monkeypatch.setattr(masks, "NEIGHBOURS", 2)
    links = {index: set(neighbours(index, members, colluders)) for index in range(members)}
    assert all(index in links[other] for index in links for other in links[index])
    for removed in combinations(links, colluders):
        honest = links.keys() - removed
        reached = {min(honest)}
        for _ in honest:
            reached |= set().union(*(links[each] for each in reached)) & honest
        assert reached == honest


@pytest.mark.parametrize("part", [1, 1 / 999, 0])
def test_a_term_has_its_part_of_the_noise_and_never_less_than_the_dither(part):
    mechanism = Mechanism(name="sum", sensitivity=0.7, noise_multiplier=5)
    steps = noisy_steps(
        mechanism, torch.full((40000,), 0.123, dtype=torch.float64), part, Randomness.seeded(1)
    )
    sigma = max(mechanism.sigma * part**0.5 / step_of(mechanism), DITHER)
    noise = (steps - 0.123 / step_of(mechanism)) / sigma
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.02)
