"""The score and information at a probe, against their definitions and under hostile probes."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy.linalg import helmert
from scipy.special import softmax

from dpvger.encoders.choice import encoder_of
from dpvger.measure.table import Score
from dpvger.models.population import Population
from dpvger.models.posterior import replayed
from dpvger.models.steps import Probe, check, design_of, mixed_in, terms_of, unpacked
from dpvger.privacy.accounting import composed_mu, gaussian_mu
from tests.support.tallies import release_of, study_of, tally_of

COLUMNS = {
    "age": {"min": 0, "max": 100},
    "ck": {"min": 1, "max": 900, "scale": "log"},
    "grade": {"values": list("abcdef")},
}


def table(labels, size=300):
    study, random = study_of(COLUMNS, "xyz"[:labels]), np.random.default_rng(0)
    cells = [random.normal(50, 40, size), random.lognormal(4, 2, size), random.integers(6, size=size)]
    values = np.where(random.random((size, 3)) < 0.1, np.nan, np.array(cells).T)
    rows = torch.tensor(np.c_[values, random.integers(labels, size=size)], dtype=torch.float32)
    mask = mixed_in(study)
    return study, rows, random.normal(size=1 + mask.sum() + len(mask) * (labels - 1))


def seen_by(query, rows):
    return query.probe.see(design_of(query.probe.family, terms_of(query.study, rows[:, :3].numpy())))


@pytest.mark.parametrize("labels", [2, 3])
def test_short_records_give_the_gradient_and_hessian_of_the_likelihood(labels):
    study, rows, vector = table(labels)
    vector[: 1 + mixed_in(study).sum()] = np.abs(vector[: 1 + mixed_in(study).sum()]) / 50 + 0.01
    query, basis = Score(study, labels, vector), torch.tensor(helmert(labels))
    probe, vectors = query.probe, encoder_of(study).encode(rows[:, :-1].numpy(), torch.device("cpu"))
    terms = torch.cat([torch.ones(len(rows), 1), vectors], 1).double()
    white, logits = terms @ torch.tensor(probe.whitening), terms @ torch.tensor(probe.weights).T

    def likelihood(change):
        moved = (logits + white @ change.view(labels - 1, -1).T) @ basis
        return -torch.nn.functional.cross_entropy(moved, rows[:, -1].long(), reduction="sum")

    origin = torch.zeros(probe.weights.size).double()
    score, information = np.split(query.exact(rows).numpy(), [len(origin)])
    assert score == pytest.approx(torch.func.grad(likelihood)(origin).numpy(), abs=1e-4)
    hessian = torch.autograd.functional.hessian(likelihood, origin).numpy()
    assert unpacked(information) / probe.balance == pytest.approx(-hessian, abs=1e-4)


@pytest.mark.parametrize("scale", [0.3, 3, 1e18, 1e-320, np.nan])
@pytest.mark.parametrize("labels", [2, 3])
def test_one_record_moves_the_sums_by_at_most_1_and_no_other_records_terms(labels, scale):
    study, rows, vector = table(labels, 41)
    rows[0, :-1], rows[1, :-1] = torch.inf, -1e38
    for query in Score(study, labels, vector * scale), Score(study, labels, ()):
        whole, seen = query.exact(rows), seen_by(query, rows)
        for at in range(len(rows)):
            own, others = query.exact(rows[[at]]), query.exact(rows[np.arange(len(rows)) != at])
            assert own.norm() <= 1 + 1e-12
            assert (whole - others - own).norm() < 1e-11
            alone = seen_by(query, rows[[at]])
            assert np.array_equal(alone.terms.own[0], seen.terms.own[at])
            assert np.array_equal(alone.fitted[0], seen.fitted[at])


@pytest.mark.parametrize("labels", [2, 3])
def test_bounding_leaves_the_score_unbiased_at_the_true_weights(labels):
    study, rows, vector = table(labels, 20)
    query = Score(study, labels, 2 * vector)
    terms = terms_of(study, rows[:, :-1].numpy())
    chances = softmax(terms @ query.probe.weights.T @ helmert(labels), 1)
    assert seen_by(query, rows).kept(query.probe.balance).max() < 0.5
    for row, own in zip(rows, chances, strict=True):
        scores = [query.exact(torch.cat([row[:-1], torch.tensor([it])])[None]) for it in range(labels)]
        assert np.abs(own @ np.array(scores))[: query.probe.weights.size].max() < 1e-9


def test_a_probe_that_a_site_has_bounded_reads_back_as_itself():
    study, _, vector = table(3)
    once = Probe.of(study, 3, vector * 100).vector(study)
    assert np.array_equal(Probe.of(study, 3, once).vector(study), once)
    assert Probe.of(study, 2, once).weights is None


@pytest.mark.parametrize("failing", ["Population", "Posterior"])
def test_a_step_that_cannot_be_placed_does_not_fail_the_fit(monkeypatch, failing):
    """The site would redo it with new noise until it succeeded, which the budget does not pay for."""
    study, rows, _ = table(2, 2000)
    monkeypatch.setattr(f"dpvger.measure.table.{failing}", Mock(side_effect=np.linalg.LinAlgError))
    release = release_of(study, rows[:, :-1].T.numpy(), rows[:, -1].numpy())
    assert {"moments", "score", "score 2"} <= release.joint.measurements.keys()
    assert composed_mu(release.generators["x"].mechanisms) == pytest.approx(gaussian_mu(1, 1e-6))
    check(release.joint, study, study.labels)


@pytest.mark.parametrize("encoder", ["curves", "table"])
def test_rows_of_many_categories_give_the_same_information_through_their_factors(encoder):
    codes = {"values": list(range(50))}
    study, random = (
        study_of({"a": codes, "age": COLUMNS["age"], "b": codes}, encoder=encoder),
        np.random.default_rng(0),
    )
    values = np.where(random.random((3, 900)) < 0.3, np.nan, random.integers(50, size=(3, 900)))
    rows, mask = (
        replayed(study, Population(study, tally_of(study, values, np.arange(900) % 2, 20))),
        mixed_in(study),
    )
    terms = Probe.of(study, 2, random.normal(size=1 + mask.sum() + len(mask))).see(rows.design).terms
    weights = random.normal(size=len(terms.own))
    assert terms.factors.hot.nnz <= 2 * len(weights)
    assert terms.gram(weights[:, None, None]) == pytest.approx(terms.own.T * weights @ terms.own, abs=1e-8)
