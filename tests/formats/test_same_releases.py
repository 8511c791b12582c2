"""A --reproducible run makes the arrays and mechanisms that earlier versions made."""

from pathlib import Path

import numpy as np
import pytest
import torch

from dpvger.base.devices import CPU
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob, Plan
from dpvger.privacy.budget import in_steps
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness
from dpvger.release import load_release
from dpvger.secagg.messages import Fold
from dpvger.secagg.share import _noise, new_key, parse_term
from tests.support import scored
from tests.support.commands import run_here
from tests.support.consortium import summed

SAMPLES = Path(__file__).parent


def contents(release):
    """But for the last digits of the receipt, which follow the machine's maths library."""
    return (
        release.header.study.terms(),
        {label: cells.tobytes() for label, cells in release.scores.items()},
        [
            (label, each.count, each.form, {name: array.tobytes() for name, array in each.arrays.items()})
            for label, each in release.generators.items()
        ],
        [
            f"{it.name} {it.sensitivity:.8g} {it.noise_multiplier:.8g} {it.sample_rate} {it.steps}"
            for each in release.generators.values()
            for it in each.mechanisms
        ],
    )


@pytest.mark.slow
def test_seeded_releases_are_those_of_the_first_version(tmp_path):
    scenario = SAMPLES / "1/simulation/toy.yaml"
    assert (
        run_here("dpvger", "simulate", scenario, "--reproducible", "--backend=local", "--out", tmp_path) == 0
    )
    stored, made = (
        {path.name: contents(load_release(path)) for path in folder.iterdir()}
        for folder in (SAMPLES / "1/reproducible", tmp_path / "releases")
    )
    assert made == stored != {}


def seeded_sum(monkeypatch):
    """Two folds to a share, on a smaller roster. Its further noise is seeded as the second format's was."""
    study, names, shares = scored.STUDY, ("a", "b", "c"), []
    own = {"study": study, "budget": scored.BUDGET, "generator": "gaussian", "reproducible": True}
    for number, site in enumerate(names):
        fold, share, words = Fold(part=1 / 3), None, 0
        for round, labels in (1, study.labels), (2, study.labels[:1]):
            plan = Plan(**own, site=site, round=round, labels=labels, fold=fold)
            layout, term = parse_term(fit_batch(FitJob(plan, scored.records(900, 10 * round + number)), CPU))
            share = share or plan.new_share(1, 1, layout, None)
            share, words, fold = share.extended(round, labels), words + term, Fold(part=0, layout=layout)
        shares.append((share, words))
    seeds = iter(names)

    def noise(statistics, part, seed):
        if part != pytest.approx(1 / 2 - 1 / 3):
            return _noise(statistics, part, seed)
        randomness = Randomness.seeded(0, next(seeds), 1, "top")
        drawn = (Curator(randomness, part).release(it.mechanism, torch.zeros(it.size)) for it in statistics)
        return np.concatenate(
            [in_steps(it.mechanism, own.numpy()) for it, own in zip(statistics, drawn, strict=True)]
        )

    monkeypatch.setattr("dpvger.secagg.share._noise", noise)
    return summed(study, shares, {name: new_key(name) for name in (*names, "absent")})


def test_seeded_sums_and_scores_are_those_of_the_second_format(monkeypatch):
    """Moments of a table's vectors, as a share that an earlier version began still takes."""
    monkeypatch.setattr("dpvger.measure.table.tallied", lambda study: False)
    stored = [load_release(path) for path in sorted((SAMPLES / "2/reproducible").iterdir())]
    plain = scored.release(scored.records(3000), scored.model_bytes(), scored.GROUPED)
    assert [contents(plain), contents(seeded_sum(monkeypatch))] == [contents(each) for each in stored[:2]]
    assert [(bool(each.header.sum), bool(each.scores)) for each in stored] == [(0, 1), (1, 0), (1, 1), (1, 1)]
