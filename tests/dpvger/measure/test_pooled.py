"""Labels of scans share a centre and a covariance: what that costs, estimates and gains."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import dpvger
from dpvger.base.devices import CPU
from dpvger.estimate.hints import Hinter
from dpvger.estimate.pool import Replay
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob, Plan
from dpvger.release import parse_release
from dpvger.secagg.messages import Fold, Hint
from dpvger.secagg.share import new_key, parse_term
from dpvger.studies.encoder_settings import ColourSettings
from dpvger.studies.records import Records
from server.scenarios.scenario import load_scenario
from server.scenarios.sources import load_stream
from server.simulate.trial import Trial
from sites.audit.cases import all_cases, fold_cases
from sites.audit.suite import audit_case
from tests.dpvger.privacy.test_privacy_accounting import independent_epsilon
from tests.support import consortium, toy

LABELS, SIZE = 6, 81
STUDY = dpvger.Study(
    name="scans", data={"labels": list("abcdef"), "image": {"height": 8, "width": 8}}, encoder="colour"
)
OWN = {"study": STUDY, "round": 1, "labels": STUDY.labels, "generator": "gaussian", "reproducible": True}


def vectors(count, seed=0):
    """Unit vectors far from the origin. A few directions vary widely, and hide how the labels differ."""
    fixed, random = np.random.default_rng(99), np.random.default_rng(seed)
    wide, labels = fixed.normal(size=(4, SIZE)) / 9, np.arange(count) % LABELS
    means = 0.1 + fixed.normal(size=(LABELS, 4)) @ wide * 0.1 + fixed.normal(size=(LABELS, SIZE)) * 0.012
    rows = means[labels] + random.normal(size=(count, 4)) @ wide * 0.2 + random.normal(0, 0.02, (count, SIZE))
    return Records((rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32), labels, None)


def fitted(records, site="a", epsilon=1, **keys):
    plan = Plan(**OWN | keys, site=site, budget={"epsilon": epsilon, "delta": 1e-6})
    return plan, fit_batch(FitJob(plan, records), CPU, encode=lambda values, _: torch.tensor(values))


def plain(records, **keys):
    return parse_release(fitted(records, **keys)[1], "a release")


def summed(records, fold, **keys):
    shares = []
    for number, site in enumerate("ab"):
        plan, term = fitted(records.take(slice(number * 3000, (number + 1) * 3000)), site, fold=fold, **keys)
        layout, words = parse_term(term)
        shares.append((plan.new_share(1, 1, layout, None), words))
    return consortium.summed(STUDY, shares, {site: new_key(site) for site in "ab"})


def pool_of(release):
    replay = Replay(STUDY)
    replay.check(release, "it")
    replay.add(release)
    return replay


def accuracy(*releases):
    test = vectors(3000, 1)
    found = dpvger.train(releases).predict_vectors(torch.from_numpy(test.values)).probabilities
    return np.mean(found.argmax(1) == test.labels)


@pytest.mark.parametrize(
    ("count", "joint", "own"),
    [
        (0, [], ["sum"]),
        (1000, ["joint centre", "joint radius", "scatter"], ["radius", "sum"]),
        (3000, ["joint centre", "joint radius", "scatter"], ["radius", "sum"]),
        (6000, [], ["centre", "radius", "sum", "moment"]),
    ],
)
def test_each_label_pays_for_the_joint_statistics_and_spends_just_the_budget(count, joint, own):
    for entry in plain(vectors(count)).header.labels.values():
        assert [each.name for each in entry.mechanisms] == [*joint, "pilot count", "count", *own]
        assert independent_epsilon(entry.mechanisms, 1e-6) == pytest.approx(1, abs=0.002)


HINTS = {
    label: Hint(centre=[0.07 + 0.005 * at] * SIZE, clip=0.8 + 0.04 * at, count=40)
    for at, label in enumerate(STUDY.labels)
}


@pytest.mark.parametrize("fold", [None, Fold(part=1), Fold(part=1, hints=HINTS)])
def test_the_shared_covariance_is_that_within_labels(fold, monkeypatch):
    monkeypatch.setattr("dpvger.measure.pooled.OWN", 1e9)
    records = vectors(6000)
    release = summed(records, fold, epsilon=50) if fold else plain(records, epsilon=50)
    true = np.mean([np.cov(records.values[records.labels == it].T) for it in range(LABELS)], 0)
    found = pool_of(release).estimate.shared.value.numpy()
    found *= 1 if fold else true.trace() / found.trace()  # A plain release's clip is tight.
    assert not any("moment" in each.arrays for each in release.generators.values())
    assert np.linalg.norm(found - true) < 0.12 * np.linalg.norm(true)
    assert np.linalg.norm(np.cov(records.values.T) - true) > 0.25 * np.linalg.norm(true)


def test_a_label_with_nearly_all_the_records_is_measured_by_itself():
    records = vectors(6000)
    assert not plain(records.take((records.labels == 0) | (np.arange(6000) < 60))).joint


def test_a_middling_batch_gains_on_labels_that_are_measured_apart(monkeypatch):
    together = accuracy(plain(vectors(1500)))
    monkeypatch.setattr(ColourSettings, "pooled", False)
    assert together > accuracy(plain(vectors(1500))) + 0.1


def test_a_small_batch_takes_its_centre_and_clip_from_the_model():
    records, model = vectors(120), dpvger.train([plain(vectors(1500, 2))])
    centre, clip = list(model.probe[:SIZE]), model.probe[SIZE]
    assert 0.95 < clip / np.linalg.norm(records.values[records.labels == 0] - centre, axis=1).mean() < 1.25
    near, far = (plain(records, probe=it).generators["a"] for it in (model.probe, model.probe[1:]))
    assert near.measurements["sum"].sigma == pytest.approx(clip * far.measurements["sum"].sigma)
    assert clip < 0.6
    assert near.arrays["centre"].tolist() == centre
    assert "centre" not in far.arrays


@pytest.mark.parametrize("way", ["at once", "by a probe", "by hints"])
def test_the_mean_of_a_far_label_that_comes_late_is_not_pulled_to_the_others(way):
    records = vectors(6000 if way == "by hints" else 1800)
    far, early = records.labels == 0, records.take(records.labels > 0)
    records.values[far, :15] *= -1
    if way == "by hints":
        (hinter := Hinter(STUDY)).add(1, "sum", summed(early, Fold(part=1)).generators)
        release = summed(records, Fold(part=1, hints=hinter.hints))
    elif way == "by a probe":
        probe = dpvger.train([plain(early)]).probe
        release = plain(records.take(slice(600)), probe=probe)
    else:
        release = plain(records)
    true, others = records.values[far].mean(0), early.values.mean(0)
    found = pool_of(release).estimate.noisy()[0][0].value.numpy()
    assert (found - others) @ (true - others) / np.square(true - others).sum() > 0.85


def test_sites_score_the_model_and_measure_at_its_probe_within_their_budget(tmp_path):
    keys = {"encoder": "colour", "rounds": 2, "classifier": {}, "evaluation": {"share": 0.1}}
    sites = [{"name": "large", "share": 0.3}, {"name": "small", "share": 0.02}]
    path = toy.scenario(tmp_path, **keys, sites=sites, privacy={"epsilon": 1, "delta": 1e-6})
    trial = Trial(scenario := load_scenario(path), load_stream(scenario, path), True)
    library = trial.play()
    large, small = ([*library.receipts(site).values()] for site in ("large", "small"))
    for header, first in (large[1], "joint centre"), (small[1], "pilot count"):
        for entry in header.labels.values():
            assert (entry.mechanisms[0].name, entry.mechanisms[-1].name) == (first, "scores")
            assert independent_epsilon(entry.mechanisms, 1e-6) == pytest.approx(1, abs=0.002)
    before, after = ({it.name: it.sensitivity for it in each.labels["0"].mechanisms}["sum"] for each in small)
    assert after < 0.95 < before


def test_a_share_that_began_with_a_moment_for_each_label_goes_on(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ColourSettings, "pooled", False)
        layout, _ = parse_term(fitted(vectors(0), fold=Fold(part=1))[1])
    release = summed(vectors(6000), Fold(part=1, layout=layout))
    assert not release.joint
    assert "moment" in release.generators["a"].arrays
    assert accuracy(release) > 0.6


def test_a_malformed_scatter_is_refused():
    release = plain(vectors(1000))
    for change in {"arrays": {"scatter": np.zeros(3, "<f4")}}, {"mechanisms": release.joint.mechanisms[:2]}:
        with pytest.raises(dpvger.InputError, match="cannot be used"):
            pool_of(replace(release, joint=replace(release.joint, **change)))


def test_a_scatter_that_its_records_could_not_give_is_noticed():
    release = plain(vectors(1000))
    swollen = replace(release.joint, arrays={"scatter": release.joint.arrays["scatter"] * 10})
    assert pool_of(release).summaries[0].fault is None
    assert "its scatter is larger" in pool_of(replace(release, joint=swollen)).summaries[0].fault


def test_no_record_moves_a_joint_statistic_too_far():
    [case] = (replace(it, counts=(40, 90)) for it in all_cases() if it.name == "gaussian, colour")
    [fold] = fold_cases([case])
    assert fold.term.layout.joint
    assert [it.passed for each in (case, fold) for it in audit_case(each, 0, ["replay"])] == [True, True]
