"""What the report claims of a secure sum."""

import math
from contextlib import closing
from itertools import combinations

import pytest
from scipy.stats import norm

from server.core.results import results_of
from server.report import write_report
from server.report.guarantee import assumptions, overlaps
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


def test_the_epsilon_of_a_share_on_disk_is_that_of_its_part_of_the_noise():
    text = " ".join(assumptions(2, [SUMMED] * 102))
    epsilon = float(text.partition("has epsilon up to ")[2].split()[0])
    assert true_delta(10 * MU, epsilon) <= 1e-6 < true_delta(10 * MU, epsilon - 0.02)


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
