"""A --reproducible run makes the arrays and mechanisms that earlier versions made."""

from pathlib import Path

import pytest

from dpvger.base.devices import CPU
from dpvger.estimate.sums import Hinter, open_sum
from dpvger.measure.batch import fit_batch
from dpvger.measure.job import FitJob, Plan, held_model
from dpvger.release import load_release
from dpvger.secagg.messages import Fold, Roster, parse_masked
from dpvger.secagg.share import new_key, parse_term, public_of
from tests.support import scored
from tests.support.commands import run_here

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


def seeded_releases():
    """Of three sites and three sums: two folds to a share, hints, a smaller roster, and unlike models."""
    study, names = scored.STUDY, ("a", "b", "c")
    keys = {name: new_key(name) for name in (*names, "absent")}
    cohort, hinter = {name: public_of(key) for name, key in keys.items()}, Hinter(study)
    models = [held_model(scored.model_bytes(log_odds=[centre, 1]), study) for centre in (-1, 0)]
    own = {"study": study, "budget": scored.BUDGET, "generator": "gaussian", "reproducible": True}
    yield scored.release(scored.records(3000), scored.model_bytes(), scored.GROUPED)
    for first, evaluation in (1, None), (3, scored.GROUPED), (5, scored.GROUPED):
        shares = []
        for number, site in enumerate(names):
            held = models[first == 5 and site == "c"] if evaluation else None
            fold, share, words = Fold(part=1 / 3, hints=hinter.hints), None, 0
            for round, labels in (first, study.labels), (first + 1, study.labels[:1]):
                plan = Plan(**own, site=site, round=round, labels=labels, fold=fold, evaluation=evaluation)
                job = FitJob(plan, scored.records(900, 10 * round + number), held=held)
                layout, term = parse_term(fit_batch(job, CPU))
                share = share or plan.new_share(first, 1, layout, held and held.binning)
                share, words, fold = share.extended(round, labels), words + term, Fold(part=0, layout=layout)
            shares.append((share.with_keys(cohort, keys[site]), words))
        offers = {share.header.site: share.offer(first + 1) for share, _ in shares}
        roster = Roster(
            round=first + 1,
            agreement=offers["a"].agreement,
            members={site: offer.nonce for site, offer in offers.items()},
            binning=offers["a"].binning,
        )
        release = open_sum(study, (parse_masked(share.mask(words, roster), "") for share, words in shares))
        hinter.add_sum(release)
        yield release


def test_seeded_sums_and_scores_are_those_of_the_second_format(monkeypatch):
    """Moments of a table's vectors, as a share that an earlier version began still takes."""
    monkeypatch.setattr("dpvger.measure.table.tallied", lambda study: False)
    stored = [load_release(path) for path in sorted((SAMPLES / "2/reproducible").iterdir())]
    assert [contents(each) for each in seeded_releases()] == [contents(each) for each in stored]
    assert [(bool(each.header.sum), bool(each.scores)) for each in stored] == [(0, 1), (1, 0), (1, 1), (1, 1)]
