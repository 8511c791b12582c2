"""Private scores at a site: their sensitivity, their cost, and models from a server that lies."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from dpvger import Budget, InputError, Study
from dpvger.base import files
from dpvger.base.devices import CPU
from dpvger.encoders.base import chunks_of
from dpvger.measure.histograms import histograms
from dpvger.measure.job import held_model
from dpvger.models.model import Model, Prediction, parse_model
from dpvger.privacy.accounting import (
    composed_mu,
    gaussian_delta,
    gaussian_mu,
    spent_epsilon,
    split_epsilon,
    split_mu,
)
from dpvger.release import parse_release
from tests.support.scored import BUDGET, EVALUATION, GROUPED, STUDY, THREE, model_bytes, records, release

RANDOM = np.random.default_rng(0)
HOSTILE = {
    "huge": model_bytes(hidden=[8] * 6, weights=lambda shape: RANDOM.choice([-1e12, 1e12], shape)),
    "tiny": model_bytes(hidden=[8], weights=lambda shape: np.full(shape, 1e-40)),
    "nan": model_bytes(weights=lambda shape: np.full(shape, np.nan)),
    "other shape": model_bytes(sizes=[5, 2]),
    "unknown key": model_bytes(allocate=1),
}
REFUSED = {
    "empty": b"",
    "cut short": model_bytes()[:-3],
    "slow": model_bytes(hidden=[400, 400], weights=np.zeros),
    "narrow, wide and narrow": model_bytes(hidden=[1, 20_000, 1], weights=np.zeros),
    "oversized": model_bytes(releases=[["a", 1, "0" * 64]] * 70_000),
    "other labels": model_bytes(counts={"cat": 1, "dog": 1}),
    "one label": model_bytes(counts={"ill": 1}),
    "other study": model_bytes(
        Study(name="x", data={"labels": ["well", "ill"], "columns": {"a": {"values": [1]}}}, encoder="table")
    ),
    "absurd bins": model_bytes(log_odds=[0, 1e30]),
    "no header": files.pack("model", 1, STUDY.digest, [], {}),
}


def cells_of(batch, model=None, study=STUDY, evaluation=GROUPED):
    return histograms(study, evaluation, held_model(model or model_bytes(study), study), batch, CPU)


def test_the_histograms_hold_the_model_s_own_predictions_by_label_and_subgroup():
    batch = records(700)
    batch.values[:9, 0], batch.values[9:12] = np.nan, np.nan
    chances = parse_model(model_bytes(), "").predict_values(batch.values).probabilities[:, 1]
    bins = np.searchsorted(held_model(model_bytes(), STUDY).binning.edges(4), chances)
    age, sex = batch.values[:, 0], batch.values[:, 2]
    groups = [True, age < 40, (age >= 40) & (age < 60), age >= 60, sex == 0, sex == 1]
    expected = [[np.bincount(bins[(batch.labels == y) & it], minlength=5) for it in groups] for y in (0, 1)]
    assert (cells_of(batch)[:, :, 0] == expected).all()
    assert [name for _, name in GROUPED.groups(STUDY.data)] == [
        "under 40",
        "40 to under 60",
        "60 or more",
        "f",
        "m",
    ]


@pytest.mark.parametrize(("study", "k"), [(STUDY, 3), (THREE, 9)])
def test_a_record_adds_one_to_one_cell_of_each_of_k_histograms_of_its_label(study, k):
    batch = records(40, shares=np.ones(len(study.labels)) / len(study.labels))
    change = cells_of(batch, study=study) - cells_of(batch.take(slice(1, None)), study=study)
    assert set(change.flat) == {0, 1}
    assert change.sum() == change[batch.labels[0]].sum() == k
    assert GROUPED.sensitivity(len(study.labels)) == pytest.approx(math.sqrt(k))


def test_a_model_that_reads_a_row_s_place_in_the_batch_moves_no_other_record(monkeypatch):
    """That is the most that one can gain by blowing up rounding errors."""

    def by_place(self, vectors):
        chance = (np.arange(len(vectors)) + len(vectors)) % 7 / 7
        return Prediction(STUDY.labels, np.stack([1 - chance, chance], 1))

    monkeypatch.setattr(Model, "predict_vectors", by_place)
    batch = records(600)
    whole, rest, alone = (cells_of(batch.take(it)) for it in (slice(None), slice(300, None), slice(300)))
    assert (whole == rest + alone).all()
    assert (whole[:, 0] > 0).sum() >= 8


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_model_fails_no_release_and_each_record_stays_in_its_own_cells(name):
    batch, model = records(6), HOSTILE[name]
    batch.values[0] = [np.inf, -np.inf, 7]
    singly = [cells_of(batch.take([row]), model) for row in range(6)]
    assert max(each.sum() for each in singly) <= 3
    assert (cells_of(batch, model) == sum(singly)).all()
    assert release(batch, model).header.scores == release(batch.take(slice(0)), model).header.scores


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_that_is_refused_leaves_the_release_as_it_is_without_the_key(name):
    assert release(records(50), REFUSED[name]).data == release(records(50), evaluation=None).data


@pytest.mark.parametrize("count", [0, 2000])
def test_the_histograms_take_their_share_of_mu_squared_and_the_generator_the_rest(count):
    made, whole = release(records(count), model_bytes(), GROUPED), gaussian_mu(1, 1e-6) ** 2
    assert files.unpack(made.data, "release", 3, "").format == 3
    for entry in made.header.labels.values():
        *own, scores = entry.mechanisms
        assert scores == made.header.scores.mechanism
        assert scores.sensitivity == pytest.approx(math.sqrt(3))
        assert (composed_mu([scores]) ** 2, composed_mu(own) ** 2) == pytest.approx(
            (0.1 * whole, 0.9 * whole), 1e-5
        )
        assert spent_epsilon(entry.mechanisms, 1e-6) <= 1


def test_the_noise_is_what_the_receipt_says():
    evaluation = GROUPED.model_copy(update={"bins": 32})
    made = [release(records(0), model_bytes(), evaluation, round=round) for round in range(1, 6)]
    noise = np.array([list(each.scores.values()) for each in made]) / made[0].header.scores.mechanism.sigma
    assert noise.std() == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_a_gan_and_its_histograms_add_up_to_the_budget():
    made = release(records(100), model_bytes(), generator={"kind": "dp-gan", "steps": 3})
    *own, scores = made.header.labels["ill"].mechanisms
    assert spent_epsilon(own, 0.9e-6) <= 0.9
    assert spent_epsilon([scores], 0.1e-6) == pytest.approx(0.1, 1e-4)
    assert spent_epsilon([*own, scores], BUDGET.delta) <= 1


@pytest.mark.parametrize("share", [0.001, 0.1, 0.5])
@pytest.mark.parametrize(
    ("epsilon", "delta"), [(0.001, 0.01), (0.001, 1e-15), (1, 1e-6), (1000, 1e-15), (1000, 0.01)]
)
def test_a_split_keeps_within_every_budget(epsilon, delta, share):
    budget = Budget(epsilon=epsilon, delta=delta)
    split = split_mu(budget, share, 2)
    rest = gaussian_mu(split.generator.epsilon, split.generator.delta)
    assert gaussian_delta(math.hypot(rest, composed_mu([split.scores])), epsilon) <= delta
    assert rest == pytest.approx(gaussian_mu(epsilon, delta) * math.sqrt(1 - share), 1e-5)
    split = split_epsilon(budget, share, 2)
    assert split.generator.epsilon + spent_epsilon([split.scores], delta - split.generator.delta) <= epsilon


def test_a_patient_is_scored_once():
    batch = replace(records(30), ids=np.array(["a"] * 30))
    lavish = {
        "budget": Budget(epsilon=1000, delta=0.01),
        "evaluation": EVALUATION.model_copy(update={"share": 0.5}),
    }
    assert round(sum(each.sum() for each in release(batch, model_bytes(), **lavish).scores.values())) == 1


@pytest.mark.parametrize("damage", [{"scores/0": np.zeros(3)}, {"scores/1": np.full((1, 1, 5), np.inf)}])
def test_a_release_whose_scores_do_not_fit_its_receipt_is_refused(damage):
    contents = files.unpack(release(records(5), model_bytes()).data, "release", 3, "")
    with pytest.raises(InputError, match="scores do not agree"):
        parse_release(files.pack("release", 3, STUDY.digest, contents.header, contents.arrays | damage), "it")


@pytest.mark.parametrize(("threshold", "cut"), [(None, 0.5), (0.2, 0.2), ({STUDY.labels[0]: 0.9}, 0.1)])
def test_scores_are_cut_at_the_models_threshold(threshold, cut):
    model = model_bytes(STUDY.model_copy(update={"threshold": threshold}))
    assert held_model(model, STUDY).binning.cut == pytest.approx(cut)


def test_a_16_bit_batch_reaches_the_device_with_the_same_8_bit_images(monkeypatch):
    """A GPU divides by multiplying by the reciprocal."""
    monkeypatch.setattr(torch.Tensor, "__truediv__", lambda tensor, by: tensor * float(np.float32(1 / by)))
    images = np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1)
    narrow, wide = (next(chunks_of(each, "cpu"))[1] for each in (images, images * np.uint16(257)))
    assert torch.equal(narrow, wide)
