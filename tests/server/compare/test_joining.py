"""The secure sum among the methods, and the answer for one site."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from dpvger.models.scores import auc
from server.compare.comparison import with_sampling_error
from server.compare.fedavg import batches_of, summed
from server.compare.rivals import PRODUCT, WITH_SUM, last_held, resampled
from tests.server.compare.test_compare import ONE_STEP, batch, weights
from tests.support import toy
from tests.support.commands import run_here
from tests.support.pages import loaded


def test_summed_dp_fedavg_has_the_records_and_the_noise_of_a_sum(tmp_path):
    sites = [*"abcde", {"name": "wary", "aggregation": "plain"}]
    scenario, stream = loaded(tmp_path, rounds=1, sites=sites, aggregation={"kind": "secure", "colluders": 2})
    total, wary = summed(batches_of(scenario, stream.arrivals), scenario)
    assert (total.variance, wary.variance) == pytest.approx((5 / 3, 1))
    assert sorted(total.rows) == np.flatnonzero(stream.arrivals.sites < 5).tolist()
    blank = batch(torch.zeros(10, 64))
    noise = [weights([replace(blank, variance=each)], ONE_STEP)[:-4].std() for each in (1, total.variance)]
    assert noise[1] / noise[0] == pytest.approx(math.sqrt(5 / 3), rel=1e-4)


@pytest.mark.parametrize(("retention", "rounds"), [(1, {2}), (2, {2, 3}), (9, {1, 2, 3})])
def test_a_site_alone_trains_on_what_it_may_still_hold(tmp_path, retention, rounds):
    _, stream = loaded(
        tmp_path, rounds=[{"labels": [0]}, {"labels": [1, 2]}, {"labels": [3]}, {"labels": []}]
    )
    arrivals = stream.arrivals
    expected = (arrivals.sites == 1) & np.isin(arrivals.rounds, list(rounds))
    assert np.array_equal(last_held(arrivals, 1, retention), expected)


def test_a_paired_interval_is_as_wide_as_fresh_patients_make_the_lead_vary():
    random = np.random.default_rng(0)

    def patients():
        truth = (random.random(200) < 0.3).astype(int)
        risk = truth + random.normal(size=200)
        return truth, [np.c_[-each, each] for each in (risk, risk + random.normal(0, 0.3, 200))]

    leads = [
        auc(a[:, 1], truth == 1) - auc(b[:, 1], truth == 1)
        for truth, (a, b) in (patients() for _ in range(300))
    ]
    truth, methods = patients()
    ours, theirs = (resampled("auc", each, truth) for each in methods)
    paired = with_sampling_error([ours - theirs] * 3)
    assert paired["margin"] == pytest.approx(1.96 * np.std(leads), rel=0.25)
    assert with_sampling_error([ours] * 3)["margin"] > 2 * paired["margin"]
    assert with_sampling_error([resampled("auc", methods[0][:8], truth[:8])] * 3)["margin"] is None


@pytest.mark.slow
def test_joining_pays_for_a_site_that_must_forget(tmp_path, capsys):
    sites = [{"name": "North", "share": 0.5}, "b", "c", {"name": "empty", "share": 0}]
    path = toy.scenario(tmp_path, rounds=[{"labels": [0, 1]}, {"labels": [2, 3]}], sites=sites)
    flags = ["--site", "north", "--site", "empty", "--methods", "sum,own-releases", "--seeds", 2]
    assert run_here("server.compare", path, *flags, "--backend", "local", "--out", tmp_path / "out") == 0
    results = json.loads((tmp_path / "out" / "comparison.json").read_text())
    north, printed = results["sites"]["North"], capsys.readouterr().out
    assert {name: round(each["accuracy"]["mean"] * 2) / 2 for name, each in north["methods"].items()} == {
        PRODUCT: 1,
        WITH_SUM: 1,
        "Site alone, within retention: North": 0.5,
        "Site alone, own releases: North": 1,
    }
    assert north["test_records"][0] == (loaded(tmp_path, sites=sites)[1].test_sites == 0).sum()
    assert not results["tuning"]
    assert "Joining PAYS for North" in printed
    assert "for empty cannot be told: it has too few test records" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--site", "nort"], "not a site of toy"), (["--methods", "sum,x"], "not a method")],
)
def test_unknown_sites_and_methods_are_refused(tmp_path, capsys, flags, message):
    assert run_here("server.compare", toy.scenario(tmp_path), *flags) == 2
    assert message in capsys.readouterr().err
