"""A new statistic is one small class, and works at once in a release, a sum, the audit and a plug-in."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import dpvger
from dpvger.base.devices import CPU
from dpvger.encoders.choice import encoder_of
from dpvger.measure.batch import fit_batch
from dpvger.measure.gaussian import FURTHER, Ball, Count, Further
from dpvger.measure.job import FitJob, Plan
from dpvger.plugin import Curator, Mechanism
from dpvger.privacy.randomness import Randomness
from dpvger.release import parse_release
from dpvger.secagg.messages import Fold
from dpvger.secagg.share import new_key, parse_term
from sites.audit.cases import all_cases, fold_cases
from sites.audit.suite import audit_case
from tests.dpvger.privacy.test_privacy_accounting import independent_epsilon
from tests.support import consortium, scored

RECORDS = scored.records(3000)
VECTORS = encoder_of(scored.STUDY).encode(RECORDS.values[RECORDS.labels == 0], CPU)
OWN = {"study": scored.STUDY, "round": 1, "labels": scored.STUDY.labels, "budget": scored.BUDGET}


@pytest.fixture(autouse=True)
def _moments(monkeypatch):
    """The study's vectors stand for those of images."""
    monkeypatch.setattr("dpvger.measure.table.tallied", lambda study: False)


class Above(Further):
    """For each entry, how many vectors lie above the centre."""

    name = "above"

    def __init__(self, ball):
        self.centre, self.size, self.sensitivity = ball.centre, len(ball.centre), len(ball.centre) ** 0.5

    def share(self, shares):
        return 0.1

    def exact(self, vectors):
        return (vectors > self.centre).sum(0).double()


@pytest.fixture
def _listed():
    FURTHER.append(Above)
    yield
    FURTHER.remove(Above)


def job(site, records, **plan):
    return FitJob(Plan(**OWN, site=site, generator="gaussian", reproducible=True, **plan), records)


def plain():
    return parse_release(fit_batch(job("a", RECORDS), CPU), "a release")


def summed():
    keys, shares = {site: new_key(site) for site in "abc"}, []
    for number, site in enumerate(keys):
        own = job(site, RECORDS.take(slice(number, None, 3)), fold=Fold(part=0.5))
        layout, words = parse_term(fit_batch(own, CPU))
        shares.append((own.plan.new_share(1, 1, layout, None), words))
    return consortium.summed(scored.STUDY, shares, keys)


@pytest.mark.parametrize(("make", "doses"), [(plain, 1), (summed, 1.5)])
@pytest.mark.usefixtures("_listed")
def test_it_is_measured_within_the_budget(make, doses):
    release = make()
    generator = release.generators["well"]
    measured, exact = generator.measurements["above"], VECTORS.numpy() > generator.arrays.get("centre", 0)
    assert measured.sigma == pytest.approx(2 * 4.2247 * (doses / 0.1) ** 0.5, rel=1e-4)
    assert 0 < np.abs(measured.value - exact.sum(0)).max() < 4 * measured.sigma < exact.sum(0).max() / 4
    own = [
        it.model_copy(update={"noise_multiplier": it.noise_multiplier / doses**0.5})
        for it in generator.mechanisms
    ]
    assert independent_epsilon(own, 1e-6) == pytest.approx(1, abs=0.002)
    assert len(dpvger.replay([release], 5)[0]) == 10


@pytest.mark.parametrize("understated", [False, True])
@pytest.mark.usefixtures("_listed")
def test_the_audit_holds_it_to_its_sensitivity(monkeypatch, understated):
    if understated:
        monkeypatch.setattr(Above, "exact", lambda self, vectors: 3 * (vectors > self.centre).sum(0).double())
    case = replace(next(it for it in all_cases() if it.encoder == "vectors"), thorough=False, counts=(300,))
    for each in case, *fold_cases([case]):
        [found] = audit_case(each, 0, ["replay"])
        assert (found.passed, "'above' moved" in found.evidence) == (not understated, understated)


def test_a_plug_in_measures_it_through_its_curator():
    query, curator = Above(Ball(torch.zeros(4), 1)), Curator(Randomness.seeded(0))
    measured = curator.measure(query, VECTORS, query.priced(scored.BUDGET, 1))
    assert measured.sigma == pytest.approx(2 * 4.2247, rel=1e-4)
    assert 0 < np.abs(measured.value - (VECTORS > 0).sum(0).numpy()).max() < 4 * measured.sigma
    assert [each.name for each in curator.mechanisms] == ["above"]


def test_a_mechanism_for_a_smaller_sensitivity_is_refused():
    weak = Mechanism(name="count", sensitivity=0.5, noise_multiplier=9)
    with pytest.raises(RuntimeError, match="its mechanism"):
        Curator(Randomness.seeded(0)).measure(Count("count"), VECTORS, weak)


def test_a_term_cannot_pass_for_a_release():
    with pytest.raises(dpvger.InputError, match="not a dpvger release"):
        parse_release(fit_batch(job("a", RECORDS, fold=Fold(part=0)), CPU), "the term")


def test_a_generator_offers_its_statistics_as_they_were_measured():
    release = plain()
    generator, entry = release.generators["well"], release.header.labels["well"]
    assert ("centre" in generator.arrays, set(entry.measurements)) == (True, {"pilot count", "count"})
    assert set(generator.measurements) == {"pilot count", "count", "sum", "moment"}
    assert entry.measurements["count"].value == generator.count
    assert entry.measurements["count"].sigma == pytest.approx(4.2247 / 0.05**0.5, rel=1e-4)
