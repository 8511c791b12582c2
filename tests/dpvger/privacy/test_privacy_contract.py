"""The privacy contract, as far as it concerns the making of one release, for every kind of generator."""

import math
import random
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dpvger.base.devices import CPU
from dpvger.estimate.pool import Replay
from dpvger.measure import table
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob
from dpvger.measure.kinds import fit_of
from dpvger.measure.settings import GENERATORS
from dpvger.privacy.accounting import share_of
from dpvger.privacy.budget import Budget
from dpvger.privacy.curator import Curator
from dpvger.release import parse_release
from dpvger.studies.records import NO_LABEL, Records
from sites.audit.cases import all_cases, with_patient
from sites.audit.curators import record, replay
from tests.dpvger.privacy.test_privacy_accounting import independent_epsilon

TABLES = {
    kind: next(c for c in all_cases() if (c.generator["kind"], c.encoder) == (kind, "table"))
    for kind in GENERATORS
} | {"moments": next(each for each in all_cases() if each.encoder == "vectors")}


@pytest.fixture(params=list(TABLES))
def case(request):
    return TABLES[request.param]


def job(case, records=None, **plan):
    return FitJob(case.plan.model_copy(update=plan), case.batch() if records is None else records)


def released(job):
    return parse_release(fit_batch(job, CPU), "the release")


def inputs(case, records):
    """All that the records put into mechanisms, under one fixed stream of noise."""
    logs = record(case.fit(records), count=12, seed=0)[1]
    return [[step.exact.tolist() for step in log.steps] for log in logs]


def test_each_labels_receipt_spends_most_of_the_budget_by_an_independent_account(case):
    budget = Budget(epsilon=1, delta=1e-6)
    data = record(lambda curators: fit_batch(job(case, budget=budget), CPU, curators), count=200, seed=0)[0]
    header = parse_release(data, "the release").header
    assert (header.epsilon, header.delta, header.unit) == (1, 1e-6, "patient")
    for entry in header.labels.values():
        assert 0.85 < independent_epsilon(entry.mechanisms, budget.delta) < 1.002


def test_a_fit_that_overspends_releases_nothing(case, monkeypatch):
    kind = table if case.tallied else sys.modules[fit_of(case.plan.generator.kind).__module__]

    def greedy(vectors, task, curator, fit=kind.fit):
        curator.count(share_of(task.budget, 0.2, "one more", 1), len(vectors))
        return fit(vectors, task, curator)

    monkeypatch.setattr(kind, "fit", greedy)
    with pytest.raises(RuntimeError, match="more than the budget"):
        fit_batch(job(case), CPU)


@pytest.mark.parametrize("kind", list(TABLES))
@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(data=st.data())
def test_any_vector_added_to_any_batch_moves_each_input_by_at_most_its_sensitivity(kind, data):
    case = TABLES[kind]
    shape = (data.draw(st.integers(1, 6)), case.vectors(case.ordinary(1)).shape[1])
    cells = st.floats(-9, 9, width=32) | st.floats(width=32)
    vectors = torch.from_numpy(data.draw(arrays(np.float32, shape, elements=cells)))
    count = data.draw(st.sampled_from(case.held_counts))
    before, logs = record(case.fit_vectors(vectors[1:]), count=count, seed=0)
    after, replayers = replay(case.fit_vectors(vectors), logs, seed=0)
    assert after == before
    for log, replayer in zip(logs, replayers, strict=True):
        for step, moved in zip(log.steps, replayer.inputs, strict=True):
            assert (moved - step.exact).norm() <= step.mechanism.sensitivity * (1 + 1e-4)


def test_a_record_reaches_its_own_label_only(case):
    batch = case.batch()
    before, after = inputs(case, batch), inputs(case, with_patient(batch, case.ordinary(1, seed=5), [1]))
    assert before[0] == after[0]
    assert before[1] != after[1]


@pytest.mark.parametrize("labels", [[0, 0, 0], [0, 1, 1], [1, 0, 1], [NO_LABEL, 0, 1]])
def test_a_patient_gives_their_first_row_alone_whatever_its_label(case, labels):
    batch, rows = case.batch(), case.ordinary(3, seed=5)
    first_only = with_patient(batch, rows[:1], labels[:1])
    assert inputs(case, with_patient(batch, rows, labels)) == inputs(case, first_only)


def test_a_patients_row_is_chosen_before_undeclared_labels_are_left_out(case):
    records = with_patient(case.batch(0), case.ordinary(2), [1, 0])
    logs = record(case.fit(records, ["a"]), seed=0)[1]
    assert {step.exact.item() for step in logs[0].steps if step.is_count} == {0}
    assert not any(step.exact.any() for log in logs[1:] for step in log.steps)


def test_a_study_of_patients_refuses_records_without_ids(case):
    with pytest.raises(ValueError, match="patient id"):
        fit_batch(job(case, replace(case.batch(), ids=None)), CPU)


@pytest.mark.parametrize("declared", [("a", "b"), ("b",), ()])
@pytest.mark.parametrize("size", [0, 12])
def test_just_the_declared_labels_get_generators_records_or_not(case, declared, size):
    assert tuple(released(job(case, case.batch(size), labels=declared)).generators) == declared


def test_the_form_of_a_release_follows_the_noisy_count_and_not_the_true_one(case):
    def form(size):
        release = parse_release(record(case.fit(case.batch(size)), count=40, seed=0)[0], "the release")
        assert {generator.count for generator in release.generators.values()} == {40}
        # A sensitivity may follow other noisy outputs, such as a radius, which are not held here.
        return [
            (
                generator.form,
                {name: array.shape for name, array in generator.arrays.items()},
                [each.model_dump(exclude={"sensitivity"}) for each in generator.mechanisms],
            )
            for generator in release.generators.values()
        ]

    assert form(0) == form(1) == form(500)


def test_the_count_is_noised_from_a_share_fixed_beforehand(case):
    steps = [record(case.fit(case.batch(size)), seed=size)[1][0].steps[0] for size in (0, 12, 500)]
    assert [(step.is_count, step.exact.item()) for step in steps] == [(True, 0), (True, 12), (True, 500)]
    assert len({step.mechanism for step in steps}) == 1
    assert all(step.noisy != step.exact for step in steps)


@pytest.mark.parametrize("count", [-1000, 0, 1])
def test_bad_rows_and_senseless_counts_still_give_a_generator_that_a_server_accepts(case, count):
    values = np.array(
        [[math.nan] * 3, [math.inf, -math.inf, math.inf], [3e38, -1, 0], [0.5] * 3, [0] * 3], np.float32
    )
    records = Records(values, np.array([0, 0, 0, 0, NO_LABEL]), np.arange(5).astype(str))
    release = parse_release(record(case.fit(records), count=count, seed=0)[0], "the release")
    assert len(release.generators) == 2
    Replay(case.plan.study).check(release, "the release")


def test_a_bad_row_is_dropped_by_itself():
    case = TABLES["moments"]
    vectors = case.encode(case.ordinary(5))
    spoilt = torch.cat([torch.full_like(vectors[:1], math.nan), vectors])
    log = record(case.fit_vectors(vectors), count=300, seed=0)[1]
    for step, given_ in zip(log[0].steps, replay(case.fit_vectors(spoilt), log)[1][0].inputs, strict=True):
        if not step.is_count:
            assert step.exact.any()
            torch.testing.assert_close(given_, step.exact)


def test_no_seed_reaches_the_noise(case):
    """Two attempts at one job, with every global generator in the same state."""
    keys = []

    def curator_for(randomness, part):
        keys.append(tuple(randomness.uniform(4).tolist()))
        return Curator(randomness)

    releases = []
    with torch.random.fork_rng():
        for _ in range(2):
            random.seed(0)
            np.random.seed(0)
            torch.manual_seed(0)
            releases.append(fit_batch(job(case, seed=0), CPU, curator_for))
    assert len(set(keys)) == len(keys) >= 4
    assert releases[0] != releases[1]
    assert parse_release(releases[0], "the release").header.private


def test_reproducible_releases_repeat_are_marked_and_share_no_noise(case):
    def make(**plan):
        return released(job(case, reproducible=True, **plan))

    def first_noise(**plan):
        log = record(lambda curators: fit_batch(job(case, reproducible=True, **plan), CPU, curators))[1][0]
        return tuple(log.steps[1].noise[:2].round(decimals=2).tolist())

    assert make().data == make().data
    assert not make().header.private
    assert len({first_noise(), first_noise(seed=1), first_noise(round=2), first_noise(site="other")}) == 4


def test_a_release_names_no_patient_and_no_seed(case):
    batch = replace(case.batch(2), ids=np.array(["patient-4711", "patient-4712"]))
    data = fit_batch(job(case, batch, seed=987654321012), CPU)
    assert b"patient-47" not in data
    assert b"987654321012" not in data
