"""What the report claims of a secure sum."""

import math
import re
from contextlib import closing
from itertools import combinations

import pytest
from scipy.stats import norm

from dpvger.federation.study_file import StudyFile
from server.core.library import Library
from server.core.results import next_model, results_of
from server.report.guarantee import assumptions, overlaps, share_terms
from server.report.page import write_report
from tests.support.consortium import Ring
from tests.support.pages import Page

SUMMED = {"epsilon": 1, "delta": 1e-6, "generator": "gaussian", "aggregation": "secure"}
MU = 0.2367043  # That of (1, 1e-6), rounded down.


def true_delta(mu, epsilon):
    return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon + norm.logcdf(-mu / 2 - epsilon / mu))


@pytest.mark.parametrize("uses", [1, 3])
def test_a_patient_at_many_summed_sites_costs_the_epsilon_of_that_many_mu(uses):
    site = {**SUMMED, "epsilon": uses, "delta": uses * 1e-6, "resumed": uses - 1}
    found = overlaps(dict.fromkeys(map(str, range(40)), site))
    assert found.pop(1).epsilon == uses
    for count, bound in found.items():
        mu = count * uses * MU
        assert true_delta(mu, bound.epsilon) <= bound.delta < true_delta(mu, bound.epsilon - 0.02)
    assert found[40].epsilon > 2 * 40 * uses


def test_the_bound_covers_every_choice_among_plain_and_summed_sites():
    plain = {"generator": "dp-gan", "delta": 1e-6}
    sites = {**dict.fromkeys("abcd", SUMMED), "e": {**plain, "epsilon": 3}, "f": {**plain, "epsilon": 0.1}}
    for count, bound in overlaps(sites).items():
        deltas = []
        for chosen in combinations(sites, count):
            others = [sites[name]["epsilon"] for name in chosen if name in "ef"]
            mu = (count - len(others)) * MU or 1e-9
            deltas.append(true_delta(mu, bound.epsilon - sum(others)) + len(others) * 1e-6)
        assert bound.delta / 2 < max(deltas) <= bound.delta * 1.001


@pytest.mark.parametrize(
    ("terms", "factor"), [(assumptions(2, 1, [SUMMED] * 103), 10), (share_terms([SUMMED]), math.sqrt(2))]
)
def test_the_epsilon_of_a_share_on_disk_is_that_of_its_part_of_the_noise(terms, factor):
    on_disk, restored = map(float, re.findall(r"epsilon up to (\d+\.\d+)", " ".join(terms)))
    for epsilon, mu in ((on_disk, factor * MU), (restored, 2 * MU)):
        assert true_delta(mu, epsilon) <= 1e-6 < true_delta(mu, epsilon - 0.02)
    assert "declines to keep a share with `aggregation: plain`" in terms[-1]


@pytest.mark.parametrize(
    ("keys", "newest", "plain", "due"),
    [
        ({}, 0, [], 1),
        ({}, 8, [[1, 2, 4, 8]], 16),
        ({}, 16, [[1, 2, 4, 8, 16]], 24),
        ({}, 8, [[1, 2, 4, 8], [6, 7, 8]], 9),
        ({}, 9, [[1, 2, 4, 8], [3, 6, 9], [2, 3]], 12),
        ({"aggregation": {"kind": "secure", "colluders": 1, "every": 5}}, 10, [], 15),
        ({}, 24, [[24]], None),
    ],
)
def test_the_next_model_follows_the_schedule_or_a_site_s_own_pace(tmp_path, keys, newest, plain, due):
    data = {"labels": ["a", "b"], "id": "id", "columns": {"age": {"min": 0, "max": 99}}}
    keys = {
        "data": data,
        "encoder": "curves",
        "start": "2027-01-01",
        "period": "1 month",
        "rounds": 24,
        **keys,
    }
    study = StudyFile(name="due", **keys)
    found, library = next_model(study, newest, plain), Library(tmp_path / "releases", study, print)
    assert (found and found["round"]) == due
    text = Page(write_report(tmp_path, results_of(library, []) | {"next_model": found}, library)).text[
        "summary"
    ]
    if due:
        assert f"due by the end of round {due}, at {2027 + due // 12}-{due % 12 + 1:02}-01 00:00 UTC" in text


def test_a_servers_report_states_the_terms_and_names_a_sum_that_waits(tmp_path):
    with closing(Ring(tmp_path, colluders=2)) as ring:
        ring.fold(1, 30)
        ring.turn()
        ring.fold(2, 30)
        ring.hear_offers()
        ring.library.name_rosters(ring.names)
        ring.grid.offline = {ring.nodes["d"]}
        while ring.exchange.advance_sums():
            ring.exchange.settle(0)
        page = Page(write_report(tmp_path, results_of(ring.library, []), ring.library))
    summary, privacy = (" ".join(page.text[name].split()) for name in ("summary", "privacy"))
    assert "the noise of 2.0 plain releases" in summary
    assert "is still waiting, so the model lacks it. It needs the share of d," in summary
    assert "together with up to 2 sites, and no more" in summary
    assert "No more than 2 sites may side with the server" in privacy
    assert "unlimited computing power" not in privacy
