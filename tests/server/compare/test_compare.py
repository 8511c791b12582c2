import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from opacus.accountants import PRVAccountant
from PIL import Image
from scipy import stats

from dpvger import Budget, Study
from dpvger.privacy.accounting import gaussian_mu
from server.compare import fedavg
from server.compare.comparison import MASKED, PLAIN, publish, verdict
from server.compare.fedavg import EncodedBatch, FedAvg, Hyperparameters, noise_multiplier
from server.compare.rivals import (
    DISCRIMINANT,
    POOLED,
    PRODUCT,
    TREES,
    discriminant,
    run_seed,
    sites_to_train_alone,
)
from server.core.scoring import Scorer
from server.scenarios.arrivals import assign
from server.simulate.simulation import simulate
from server.simulate.trial import releases_of, replay_of
from server.trials import intervals, over_seeds
from tests.support import toy
from tests.support.commands import run_here
from tests.support.pages import loaded

EVERY = torch.ones(4, dtype=torch.bool)
ONE_STEP = Hyperparameters(steps=1, sample_rate=1)


def test_trials_make_the_very_releases_of_a_simulation(tmp_path):
    sites = [{"name": "a", "retention": 2, "release_every": 2, "offline": [2]}, {"name": "b", "offline": [3]}]
    scenario, stream = loaded(tmp_path, sites=sites, rounds=[{"labels": [0, 1]}, {"labels": [1, 2]}, {}])
    patients = replace(stream.arrivals.records, ids=(np.arange(4000) % 1500).astype(str))
    stream = replace(stream, arrivals=replace(stream.arrivals, records=patients))
    simulate(scenario, stream, tmp_path / "run", reproducible=True)
    real = {path.read_bytes() for path in (tmp_path / "run" / "releases").iterdir()}
    assert len(real) == 4
    assert {release.data for release in releases_of(scenario, stream, reproducible=True)} == real


def test_dp_fedavg_spends_its_whole_budget_and_no_more():
    budget, settings, accountant = Budget(epsilon=1, delta=1e-6), Hyperparameters(), PRVAccountant()
    accountant.history = [(noise_multiplier(budget, settings), settings.sample_rate, settings.steps)]
    assert 0.97 < accountant.get_epsilon(1e-6, eps_error=0.005) <= 1.001
    assert noise_multiplier(budget, Hyperparameters(sample_rate=1, steps=64)) == pytest.approx(
        8 / gaussian_mu(1, 1e-6)
    )


def test_dp_fedavg_takes_just_the_steps_that_it_is_charged(monkeypatch):
    samples, forward = [], torch.nn.Linear.forward
    monkeypatch.setattr(
        torch.nn.Linear, "forward", lambda *args: samples.append(len(args[1])) or forward(*args)
    )
    weights([batch(torch.zeros(4000, 64))], Hyperparameters(steps=16, exchanges=3))
    assert len(samples) == 16
    assert len(set(samples)) > 4
    assert np.mean(samples) == pytest.approx(1000, rel=0.03)


def weights(batches, settings, study=toy.STUDY, opacus=True):
    state = FedAvg(study, settings, 0, opacus).fit(batches).state()
    return torch.cat([each.flatten() for each in state.values()])


def batch(vectors, declared=EVERY):
    return EncodedBatch(1, toy.BUDGET, vectors, torch.zeros(len(vectors), dtype=torch.int64), declared)


def test_dp_fedavg_clips_each_record_and_adds_the_noise_that_it_is_charged():
    study = Study(
        name="big", data={"labels": range(4), "image": {"height": 32, "width": 32}}, encoder="pixels"
    )
    blank = torch.zeros(10, 1024)
    per_clip = ONE_STEP.learning_rate / ONE_STEP.scale / 10  # How far one clipped gradient moves the weights.
    noise = weights([batch(blank)], ONE_STEP, study)
    assert noise[:-4].std() / per_clip == pytest.approx(noise_multiplier(toy.BUDGET, ONE_STEP), rel=0.05)
    blank[0] = 1e4
    assert (weights([batch(blank)], ONE_STEP, study) - noise)[:-4].norm() == pytest.approx(per_clip, rel=0.01)


@pytest.mark.parametrize(("hidden", "mask"), [((), "drop"), ((8, 4), "zero")])
def test_the_tuning_takes_the_steps_that_opacus_takes(hidden, mask):
    vectors = torch.rand(50, 64, generator=torch.Generator().manual_seed(0))
    batches = [batch(vectors, torch.arange(len(EVERY)) != 1), batch(vectors[:1] / 100)]
    settings = Hyperparameters(learning_rate=3, hidden=hidden, steps=8, momentum=0.7, mask=mask)
    torch.testing.assert_close(weights(batches, settings), weights(batches, settings, opacus=False))


def test_sites_count_by_their_size():
    large, small = torch.zeros(3000, 64), torch.zeros(1000, 64)
    large[:, 0] = small[:, 1] = 1
    moved = weights([batch(large), batch(small)], ONE_STEP)
    assert moved[0] / moved[1] == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize(("mask", "touched"), [("none", 4), ("drop", 2), ("zero", 2)])
def test_masking_leaves_absent_labels_alone(mask, touched):
    only_two = batch(torch.ones(3, 64), torch.tensor([True, True, False, False]))
    settings = Hyperparameters(mask=mask, steps=4, sample_rate=0.06)  # Most of these samples are empty.
    moved = weights([only_two], settings)
    assert moved.isfinite().all()
    assert moved[-4:].count_nonzero() == touched


def test_validation_records_are_training_records_that_tuning_never_trains_on(tmp_path):
    scenario, stream = loaded(tmp_path)
    split = fedavg.split_of(scenario, replace(stream, test=None))
    trained = {row.numpy().tobytes() for each in split.batches for row in each.vectors}
    assert len(trained) + len(split.truth) == 4000
    assert 700 < len(split.truth) < 900
    assert not trained & {row.numpy().tobytes() for row in split.vectors}


def test_the_search_finds_a_far_peak_on_every_ladder():
    peak = Hyperparameters(
        learning_rate=3000, clip=1, steps=4, sample_rate=1, exchanges=16, momentum=0.7, decay=1, scale=1
    )

    def score(settings):
        rungs = fedavg.LADDERS.items()
        return -sum(
            abs(it.index(getattr(settings, name)) - it.index(getattr(peak, name))) for name, it in rungs
        )

    assert fedavg.Search(score).best([Hyperparameters()]) == peak


def test_the_discriminant_from_samples_agrees_with_that_from_moments(tmp_path):
    scenario, stream = loaded(tmp_path, rounds=[{"labels": [0, 1, 3]}], sites=1)
    replay, scorer = replay_of(scenario, stream), Scorer(stream.study, stream.test)
    for all_gaussian in (True, False):
        probabilities = discriminant(replay, scorer.vectors, all_gaussian).probabilities
        assert not probabilities[:, 2].any()
        assert (probabilities.argmax(1) == scorer.truth)[scorer.truth != 2].mean() > 0.9


def test_a_site_alone_knows_only_its_own_records(tmp_path):
    scenario, stream = loaded(tmp_path, rounds=1, sites=3)
    homes = np.where(stream.arrivals.records.labels == 0, 0, 1)
    stream = replace(stream, arrivals=assign(scenario, stream.arrivals.records, homes))
    assert sites_to_train_alone(stream, 3, 2) == [1, 2]
    found = {
        name: each["balanced_accuracy"] for name, each in run_seed(scenario, stream, {}, [0, 1, 2]).items()
    }
    assert [found[f"Site alone: site{n}"] for n in (1, 2, 3)] == pytest.approx([0.25, 0.75, 0.25], abs=0.02)
    assert found[POOLED] > 0.95


@pytest.mark.parametrize(("keys", "low", "high"), [({}, 0.4, 0.6), ({"bins": 8}, 0.95, 1)])
def test_trees_show_what_a_linear_model_misses_and_bins_recover_it(tmp_path, keys, low, high):
    levels = np.random.default_rng(0).uniform(0, 8, 8000)
    lines = [f"{level:.2f},{int(abs(level - 4) > 2)}\n" for level in levels]
    (tmp_path / "a.csv").write_text("potassium,ill\n" + "".join(lines))
    data = {
        "source": "a.csv",
        "label": "ill",
        "labels": [0, 1],
        "columns": {"potassium": {"min": 0, "max": 8, **keys}},
    }
    found = run_seed(*loaded(tmp_path, data=data, encoder="table", rounds=1, sites=1, classifier={}), {}, [])
    assert low < found[PRODUCT]["auc"] <= high
    assert found[TREES]["auc"] > 0.99


def test_intervals_and_verdicts():
    values = [0.011, 0.02, 0.014, 0.017]
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    lead = over_seeds(values)
    assert (lead["mean"] - lead["margin"], lead["mean"] + lead["margin"]) == pytest.approx((low, high))
    assert [verdict("auc", lead), verdict("ece", lead)] == ["wins", "loses"]
    assert verdict("auc", over_seeds([-x for x in values])) == "loses"
    assert verdict("auc", over_seeds([0.01, -0.005, 0.02])) == "ties"
    assert verdict("auc", over_seeds([0.5, None])) == "unjudged"


def test_a_loss_is_spelt_out_and_names_stay_text(tmp_path, capsys):
    def figures(*values):
        return intervals([{"accuracy": x, "balanced_accuracy": x, "auc": None, "ece": 0} for x in values])

    rival = {"private": True, **figures(0.9, 0.91), "lead": figures(-0.1, -0.101), "verdict": "loses"}
    methods = {PRODUCT: {"private": True, **figures(0.8, 0.809)}, "=$\\bad$ 肺": rival}
    results = {"name": "x", "metric": "accuracy", "seeds": [0, 1], "sites_not_run_alone": 0}
    publish({**results, "methods": methods}, tmp_path)
    assert "LOSES to '=$\\bad$ 肺' on: Accuracy, Balanced accuracy." in capsys.readouterr().out
    assert (tmp_path / "comparison.csv").read_text("utf-8").splitlines()[2].startswith("'=$")


@pytest.mark.slow
def test_the_command_writes_a_table_a_plot_and_json(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fedavg, "FEW_RECORDS", 0)
    monkeypatch.setattr(fedavg, "LADDERS", {"learning_rate": fedavg.SCANNED_RATES})
    path = toy.scenario(tmp_path, rounds=[{"labels": [0, 1]}, {"labels": [2, 3]}], sites=2)
    assert run_here("server.compare", path, "--seeds", 2, "--alone", 1, "--backend", "local") == 0
    out = tmp_path / "runs" / "toy-comparison"
    assert sorted(path.suffix for path in out.iterdir()) == [".csv", ".json", ".png"]
    results = json.loads((out / "comparison.json").read_text())
    methods = results["methods"]
    assert [name for name, each in methods.items() if each["private"]] == [
        PRODUCT,
        DISCRIMINANT,
        PLAIN,
        MASKED,
    ]
    assert len(methods) == 7
    assert min(methods[name]["accuracy"]["mean"] for name in (PRODUCT, DISCRIMINANT, MASKED, POOLED)) > 0.9
    for record in results["tuning"].values():
        chosen = next(each for each in record["tried"] if record["chosen"].items() <= each.items())
        assert chosen["accuracy"] >= max(each["accuracy"] for each in record["tried"]) - fedavg.LEAST_GAIN
    rows = list(csv.DictReader((out / "comparison.csv").open(encoding="utf-8-sig")))
    assert float(rows[2]["accuracy"]) == pytest.approx(methods[PLAIN]["accuracy"]["mean"], abs=1e-5)
    assert Image.open(out / "comparison.png").width > 600
    assert results["private"] is False
    assert "NOT PRIVATE" in capsys.readouterr().out


def test_sites_that_never_send_are_refused(tmp_path, capsys):
    path = toy.scenario(tmp_path, rounds=1, sites=[{"name": "a", "offline": [1]}])
    assert run_here("server.compare", path, "--backend", "local", "--out", tmp_path / "out") == 2
    assert "no release reaches the server" in capsys.readouterr().err
