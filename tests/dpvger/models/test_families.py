"""Times to an event and numbers at the site: their queries, against definitions and under hostile input."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy.stats import norm

from dpvger import Study
from dpvger.measure.table import Outcomes, Score
from dpvger.models.families import PERIODS, SQUARES, family_of
from dpvger.models.steps import design_of, mixed_in, terms_of, unpacked

COLUMNS = {"age": {"min": 0, "max": 100}, "arm": {"values": list("abc")}}
OUTCOMES = {
    "survival": {"kind": "survival", "time": "t", "event": "e", "horizon": 100.1, "group": "arm"},
    "number": {"kind": "number", "column": "y", "min": 1, "max": 60},
    "log": {"kind": "number", "column": "y", "min": 1, "max": 60, "scale": "log"},
}
WILD = [np.nan, np.inf, -np.inf, -1, 0, 1e-40, 3e38]


def study_of(kind):
    return Study(name="table", data={"outcome": OUTCOMES[kind], "columns": COLUMNS}, encoder="curves")


def probe_of(study, seed, whitening, weights):
    mask, random = mixed_in(study), np.random.default_rng(seed)
    own = random.normal(size=len(mask) * family_of(study).outputs) * weights
    return np.r_[random.exponential(), np.abs(random.normal(size=mask.sum())) * whitening, own]


def rows_of(values, outcomes):
    return torch.tensor([[*a, *b] for a, b in product(values, outcomes)], dtype=torch.float32)


def hostile_rows(study, values):
    """A record's statistics are linear in its time within a period, so they are longest at an end."""
    if study.data.outcome.kind == "number":
        return rows_of(values, np.c_[[*WILD, 1, 2, 30, 60]])
    ends = family_of(study).ends
    return rows_of(values, [*product([*ends, *ends + 1e-4, *WILD], [0, 1]), (5, np.nan), (5, 7), (5, -1)])


@pytest.mark.parametrize("kind", OUTCOMES)
def test_one_record_moves_the_steps_by_at_most_1_and_no_other_records_terms(kind):
    study, longest = study_of(kind), 0
    scales = [(0.1, 1), (0.1, 0.01), (3, 0.3), (3, 3), (1e18, 1e18), (1e-320, 1e-320), (np.nan, np.nan)]
    for seed, vector in enumerate([(), *(probe_of(study, at, *it) for at, it in enumerate(scales))]):
        query, rows = (
            Score(study, 1, vector),
            hostile_rows(study, [[(97, 2), (np.nan, 0), (np.inf, 9)][seed % 3]]),
        )
        each = torch.stack([query.exact(row[None]) for row in rows])
        assert each.norm(dim=1).max() <= 1 + 1e-12
        assert (query.exact(rows) - each.sum(0)).norm() < 1e-11
        assert not query.exact(rows[:0]).any()
        longest = max(longest, each.norm(dim=1).max())
    assert longest > 0.9


@pytest.mark.parametrize("kind", OUTCOMES)
def test_one_record_moves_the_outcomes_table_by_at_most_1(kind):
    study = study_of(kind)
    query, rows = Outcomes(study, family_of(study)), hostile_rows(study, [(5, 1), (5, np.nan), (5, 9)])
    each = torch.stack([query.exact(row[None]) for row in rows])
    assert each.norm(dim=1).max() == pytest.approx(1, abs=1e-9)
    assert (query.exact(rows) - each.sum(0)).norm() < 1e-9


@pytest.mark.parametrize("horizon", [1e-6, 1, 5, 11, 11.9, 12, 12.4, 24, 365, 1e12])
def test_periods_rise_to_any_horizon(horizon):
    data = {"outcome": OUTCOMES["survival"] | {"horizon": horizon}, "columns": COLUMNS}
    ends = family_of(Study(name="table", data=data, encoder="curves")).ends
    assert (ends[-1], len(ends)) == (horizon, PERIODS)
    assert (np.diff(ends, prepend=0) > 0).all()
    assert horizon > 12 or set(range(1, int(horizon) + 1)) <= set(ends)


def test_short_records_give_the_gradient_and_hessian_of_the_likelihood_of_times():
    study, random = study_of("survival"), np.random.default_rng(0)
    cells = (
        random.uniform(0, 100, 50),
        random.integers(3, size=50),
        random.uniform(0, 100, 50),
        random.integers(2, size=50),
    )
    query, rows = Score(study, 1, probe_of(study, 0, 0.002, 0.3)), torch.tensor(np.array(cells).T).float()
    design, ends = (
        design_of(query.probe.family, terms_of(study, rows[:, :2].numpy())),
        query.probe.family.ends,
    )
    terms, starts = torch.tensor(design.own[:, None] + design.periods), np.r_[0, ends[:-1]]
    times, weights = rows[:, 2:3].double().numpy(), torch.tensor(query.probe.weights[0])
    events = torch.tensor((starts < times) & (times <= ends)) * rows[:, 3:]
    spent = torch.tensor((np.minimum(times, ends) - starts).clip(0) / (ends - starts))

    def likelihood(change):
        logs = terms @ (weights + torch.tensor(query.probe.whitening) @ change)
        return (events * logs - spent * logs.exp()).sum()

    score, information = np.split(query.exact(rows).numpy(), [len(weights)])
    assert score == pytest.approx(
        torch.autograd.functional.jacobian(likelihood, 0 * weights).numpy(), rel=1e-4
    )
    hessian = torch.autograd.functional.hessian(likelihood, 0 * weights).numpy()
    assert unpacked(information) / query.probe.balance == pytest.approx(-hessian, rel=1e-4, abs=1e-9)


def test_bounding_and_censoring_leave_the_score_of_times_unbiased_at_the_true_weights():
    study = study_of("survival")
    query, family = Score(study, 1, probe_of(study, 1, 3, 0.5)), family_of(study)
    seen = query.probe.see(design_of(family, terms_of(study, np.array([[80.0, 1]]))))
    assert seen.kept(query.probe.balance).max() < 0.5
    assert seen.followed[-1] == 0
    hazards = -np.log1p(-(np.arange(4000) + 0.5) / 4000)
    times = np.interp(hazards, np.r_[0, seen.fitted.cumsum()], np.r_[0, family.ends])
    for end in 0.5, 100.1:
        rows = rows_of([(80, 1)], np.c_[times.clip(max=end), times < end])
        assert np.abs(query.exact(rows)[: query.probe.weights.size].numpy()).max() < 1  # Of 4,000 records.


def test_a_numbers_score_is_its_cut_residual_and_the_square():
    study = study_of("number")
    size = len(mask := mixed_in(study))
    weights = np.outer([0.5, np.log(0.1)], np.arange(size) == 0)
    query = Score(study, 1, np.r_[1, np.eye(size)[mask] / 8, weights.ravel()])
    errors = norm.ppf(np.linspace(0.01, 0.9, 50)) * 0.08
    found = query.exact(rows_of([(50, 0)], np.c_[1 + 59 * (0.5 + errors)]))[[0, size]] * 8
    cut = (errors / 0.1).clip(-1, 1)
    assert found.tolist() == pytest.approx([cut.sum(), SQUARES * cut @ cut], rel=1e-4)
