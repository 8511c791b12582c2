"""The Curator, its random stream, and clipping. Statistical tests use seeded streams."""

import copy
import math
import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from dpvger.privacy.budget import Mechanism
from dpvger.privacy.curator import Curator, clip_rows, grid_of
from dpvger.privacy.randomness import Randomness

repeatable = settings(derandomize=True, deadline=None, database=None, max_examples=150)
any_rows = st.sampled_from([np.float32, np.float64]).flatmap(
    lambda dtype: arrays(dtype, st.tuples(st.integers(1, 6), st.integers(1, 5)))
)
bounds = st.floats(1e-6, 1e6)


def mechanism(**changes):
    return Mechanism(**{"name": "sum", "sensitivity": 0.4, "noise_multiplier": 7.0, **changes})


def curator(seed=0):
    return Curator(Randomness.seeded(seed))


def is_normal(draws, scale):
    return stats.kstest(np.asarray(draws), "norm", args=(0, scale)).pvalue > 1e-6


@pytest.mark.parametrize("sensitivity", [1e-5, 0.4, 300.0])
def test_noise_has_the_stated_scale_and_not_one_ten_percent_off(sensitivity):
    exact = torch.linspace(-1000, 1000, 50_000, dtype=torch.float64) * sensitivity
    noise = curator().release(mechanism(sensitivity=sensitivity), exact) - exact
    assert [is_normal(noise, factor * 7 * sensitivity) for factor in (0.9, 1, 1.1)] == [False, True, False]


def test_counts_are_whole_with_noise_of_the_stated_scale():
    counting, gate = mechanism(sensitivity=1, noise_multiplier=30, steps=5000), curator()
    counts = [gate.count(counting, 7) for _ in range(counting.steps)]
    assert {type(count) for count in counts} == {int}
    assert min(counts) < 0
    assert np.mean(counts) == pytest.approx(7, abs=2)
    assert np.std(counts) == pytest.approx(30, rel=0.05)


def test_noise_has_normal_tails_and_independent_halves():
    draws = Randomness.seeded(0).normal(2_000_000)
    for distance in (2, 3, 4):
        beyond = int((draws.abs() > distance).sum())
        assert stats.binomtest(beyond, len(draws), 2 * stats.norm.sf(distance)).pvalue > 1e-6
    first, second = draws.view(2, -1).numpy()
    for power in (1, 2):
        assert abs(np.corrcoef(first**power, second**power)[0, 1]) < 0.005


def test_a_key_is_fresh_from_the_operating_system(monkeypatch):
    assert not torch.equal(Randomness.secret().uniform(4), Randomness.secret().uniform(4))
    asked = []
    monkeypatch.setattr(os, "urandom", lambda size: asked.append(size) or bytes(size))
    assert torch.equal(Randomness.secret().uniform(4), Randomness.secret().uniform(4))
    assert asked == [32, 32]


def test_a_stream_is_aes_256_in_counter_mode():
    block = bytes.fromhex("dc95c078a2408989ad48a21492842087")  # A zero block under the zero key.
    expected = [((word >> 11) + 1) / 2**53 for word in np.frombuffer(block, np.uint64).tolist()]
    assert Randomness(bytes(32), private=False).uniform(2).tolist() == expected


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_key_cannot_be_copied_or_stored(duplicate):
    with pytest.raises(TypeError, match="cannot be copied"):
        duplicate(Randomness.secret())


@repeatable
@given(st.floats(1e-6, 1e6), st.floats(-1e6, 1e6), st.sampled_from([torch.float32, torch.float64]))
def test_outputs_lie_on_a_public_grid_near_a_thousandth_of_the_noise(sensitivity, value, dtype):
    summing = mechanism(sensitivity=sensitivity)
    grid = grid_of(summing)
    assert math.frexp(grid)[0] == 0.5
    assert summing.sigma / 2000 < grid <= summing.sigma / 1000 * (1 + 1e-12)
    noisy = curator().release(summing, torch.full((50,), value, dtype=dtype))
    assert noisy.dtype == torch.float64
    assert torch.equal(noisy / grid, (noisy / grid).round())


def test_an_inputs_low_bits_and_the_sign_of_zero_do_not_survive():
    exact = torch.zeros(20_000, dtype=torch.float64)
    plain, marked = (curator().release(mechanism(), exact + shift) for shift in (0, 2.0**-40))
    assert plain.numpy().tobytes() == marked.numpy().tobytes()
    assert (plain == 0).any()
    assert not plain[plain == 0].signbit().any()


def test_the_input_is_left_as_it_was():
    exact = torch.ones(3, 3, dtype=torch.float64)
    assert curator().release(mechanism(), exact).shape == (3, 3)
    assert torch.equal(exact, torch.ones(3, 3, dtype=torch.float64))


def test_samples_are_poisson():
    stepping, gate = mechanism(sample_rate=0.1, steps=2000), curator()
    drawn = np.zeros((stepping.steps, 100))
    for step in drawn:
        step[gate.sample(stepping, 100).numpy()] = 1
        gate.release(stepping, torch.zeros(1))
    assert drawn.mean() == pytest.approx(0.1, abs=0.004)
    assert drawn.sum(1).var() == pytest.approx(100 * 0.1 * 0.9, rel=0.15)  # A fixed size would give 0.
    assert drawn.sum(0).var() == pytest.approx(2000 * 0.1 * 0.9, rel=0.6)  # So would epochs.


def test_companions_are_fresh_normal_draws():
    gate = curator()
    first, second = gate.companions(5000, 2), gate.companions(5000, 2)
    assert first.shape == (5000, 2)
    assert is_normal((first - second).flatten(), math.sqrt(2))
    assert gate.companions(0, 2).shape == (0, 2)


def test_every_mechanism_that_ran_is_listed_and_none_runs_more_than_it_is_charged():
    gate, once, twice = curator(), mechanism(), mechanism(name="other", steps=2)
    for each in (once, twice, twice):
        gate.release(each, torch.zeros(1))
    assert gate.mechanisms == (once, twice)
    for each in (once, twice):
        with pytest.raises(RuntimeError, match="more often than it is charged"):
            gate.release(each, torch.zeros(1))


def test_a_sample_serves_one_step_of_one_mechanism_and_cannot_be_redrawn():
    gate, stepping = curator(), mechanism(sample_rate=0.5, steps=9)
    gate.sample(stepping, 10)
    with pytest.raises(RuntimeError, match="has not used"):
        gate.sample(stepping, 10)
    with pytest.raises(RuntimeError, match="fresh sample"):
        gate.release(mechanism(name="another group", sample_rate=0.5), torch.zeros(1))
    gate.release(stepping, torch.zeros(1))
    with pytest.raises(RuntimeError, match="fresh sample"):
        gate.release(stepping, torch.zeros(1))


@repeatable
@given(any_rows, bounds)
def test_any_row_moves_a_clipped_sum_and_second_moment_by_at_most_their_sensitivities(rows, bound):
    with_row, without = (clip_rows(torch.from_numpy(each), bound) for each in (rows, rows[1:]))
    assert with_row.dtype == torch.float64
    assert (with_row.sum(0) - without.sum(0)).norm() <= bound * (1 + 1e-12)
    assert (with_row.T @ with_row - without.T @ without).norm() <= bound**2 * (1 + 1e-12)


def test_clipping_shortens_long_rows_only_and_zeroes_bad_ones():
    rows = torch.tensor([[0.3, 0.4], [30, 40], [0, 0], [math.nan, 1], [1, -math.inf]], dtype=torch.float64)
    before = rows.clone()
    expected = torch.tensor([[0.3, 0.4], [0.6, 0.8], [0, 0], [0, 0], [0, 0]], dtype=torch.float64)
    torch.testing.assert_close(clip_rows(rows, 1), expected)
    torch.testing.assert_close(rows, before, equal_nan=True)


def test_clipping_ignores_a_host_programs_reduced_precision():
    rows = torch.randn(20, 3000, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        clipped = clip_rows(rows.half(), 1)
    assert (clipped.norm(dim=1) - 1).abs().max() < 1e-12
