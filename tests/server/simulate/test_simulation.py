"""Whole runs, with fits in this process."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import dpvger
from dpvger.base.disk import exclusive
from server.scenarios.arrivals import assign
from server.scenarios.scenario import load_scenario
from server.simulate.demo_federation import DemoFederation
from sites.core.ledger import Ledger
from sites.core.site import Site
from tests.support import toy
from tests.support.commands import ROOT, line, run_here, wait_until
from tests.support.ward import holders


def simulate(path, out, *more):
    return run_here("server.simulate", path, "--backend", "local", "--out", out, *more)


def results(out):
    return json.loads((out / "results.json").read_text())


def releases(out):
    return {path.stem: path.read_bytes() for path in (out / "releases").glob("*.safetensors")}


def committed(out):
    found = {}
    for folder in (out / "sites").iterdir():
        with closing(Ledger(folder)) as ledger:
            found |= {
                f"{folder.name}-{each.round:04d}": ledger.release(each.round) for each in ledger.receipts()
            }
    return found


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert (
        simulate(
            toy.scenario(folder), folder / "run", "--set", "sites.valley.privacy={epsilon: 3, delta: 1e-7}"
        )
        == 0
    )
    return folder / "run"


def test_the_model_learns_late_labels_and_keeps_early_ones(finished):
    outcome = results(finished)
    assert (outcome["format"], outcome["private"]) == (1, True)
    assert [len(each["seen"]) for each in outcome["rounds"]] == [2, 3, 4]
    assert outcome["final"]["accuracy"] > 0.9
    assert outcome["final"].keys() >= {"balanced_accuracy", "auc", "ece", "brier", "forgetting", "labels"}


def test_without_replay_of_old_rounds_the_model_forgets(finished):
    last = [dpvger.load_release(path) for path in (finished / "releases").glob("*-0003.safetensors")]
    images, labels = toy.images(400, seed=1)
    assert (
        dpvger.train(last, classifier=toy.QUICK).predict(images).predictions == labels.astype(str)
    ).mean() < 0.4


def test_sites_follow_their_own_calendar_and_budget(finished):
    outcome = results(finished)
    assert [each["releases"] for each in outcome["rounds"]] == [2, 4, 8]
    assert {
        name: (site["epsilon"], site["delta"], site["releases"]) for name, site in outcome["sites"].items()
    } == {
        "north": (4, 1e-6, [1, 2, 3]),
        "harbour": (4, 1e-6, [2, 3]),
        "valley": (3, 1e-7, [1, 2, 3]),
    }
    assert dpvger.load_release(finished / "releases/valley-0002.safetensors").header.epsilon == 3


def test_every_record_is_used_once_and_deleted_and_every_site_has_the_model(finished):
    sites = results(finished)["sites"]
    assert sum(site["arrived"] for site in sites.values()) == 4000
    for name, site in sites.items():
        assert site["arrived"] == site["used"] == site["deleted"]
        assert not list((finished / "sites" / name / "records").iterdir())
        with closing(Ledger(finished / "sites" / name)) as ledger:
            assert ledger.fact("key") is None
        assert (finished / "sites" / name / "model.safetensors").read_bytes() == (
            finished / "model.safetensors"
        ).read_bytes()
    assert releases(finished) == committed(finished)


def test_the_seed_never_reaches_the_noise_unless_the_run_is_marked_not_private(tmp_path, capsys):
    path = toy.scenario(tmp_path, rounds=1)
    path.write_text(path.read_text().replace("offline:\n  - 2", "offline: []"))
    for name, flags in {"a": [], "b": [], "c": ["--reproducible"], "d": ["--reproducible"]}.items():
        assert simulate(path, tmp_path / name, *flags) == 0
        assert ("NOT PRIVATE" in capsys.readouterr().out) == bool(flags)
    assert not set(releases(tmp_path / "a").values()) & set(releases(tmp_path / "b").values())
    assert releases(tmp_path / "c") == releases(tmp_path / "d")
    assert not results(tmp_path / "c")["private"]
    assert not dpvger.load_model(tmp_path / "c").private
    assert not dpvger.load_release(tmp_path / "c/releases/north-0001.safetensors").header.private


KILLED_AT_A_COMMIT = """
import os, runpy, signal, sys
from sites.core.ledger import Ledger
moment, log, commit = sys.argv.pop(1), Ledger.log, Ledger.commit

def die_inside(self, kind, round, *rest):
    log(self, kind, round, *rest)
    if (moment, kind, round) == ("inside", "released", 2):
        os.kill(os.getpid(), signal.SIGKILL)

def die_after(self, release, *rest):
    commit(self, release, *rest)
    if release.header.round == 2:
        os.kill(os.getpid(), signal.SIGKILL)

Ledger.log, Ledger.commit = die_inside, die_after
runpy.run_module("server.simulate", run_name="__main__")
"""


@pytest.mark.parametrize("moment", ["inside", "after"])
@pytest.mark.slow
def test_a_run_killed_at_a_commit_resumes_and_spends_nothing_twice(tmp_path, moment):
    path, out = toy.scenario(tmp_path), tmp_path / "run"
    command = [sys.executable, "-c", KILLED_AT_A_COMMIT, moment, path, "--backend", "local", "--out", out]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == -signal.SIGKILL
    before = committed(out)
    assert ("north-0002" in before) == (moment == "after")
    assert simulate(path, out) == 0
    assert before.items() <= releases(out).items() == committed(out).items()
    assert sum(site["used"] for site in results(out)["sites"].values()) == 4000


@pytest.mark.parametrize("sites_closed", [0, 1])
def test_a_run_that_has_ended_keeps_no_id_hash_or_key_though_it_was_cut_short(
    tmp_path, monkeypatch, capsys, sites_closed
):
    """With no site closed, the folder is as earlier releases left a finished run."""
    ids = [f"mrn-{n}" for n in range(400)]
    rows = [f"{each},{n % 90},{n % 2}" for n, each in enumerate(ids)]
    (tmp_path / "ward.csv").write_text("\n".join(["mrn,age,y", *rows]))
    columns = {"age": {"min": 0, "max": 100}}
    data = {"source": "ward.csv", "label": "y", "labels": [0, 1], "patient": "mrn", "columns": columns}
    summing = {"kind": "secure", "colluders": 1, "every": 1}
    path = toy.scenario(tmp_path, data=data, encoder="table", rounds=2, aggregation=summing)
    out, destroy, left = tmp_path / "run", Site.destroy_secrets, iter(range(sites_closed))
    with monkeypatch.context() as patch:
        patch.setattr(Site, "destroy_secrets", lambda *given: (next(left), destroy(*given)))
        with pytest.raises(StopIteration):
            simulate(path, out)
    with closing(Ledger(out / "sites/valley")) as ledger:
        hashes, key = list(ledger.used_among(ledger.hashed(ids))), ledger.fact("key")
    secrets = [*hashes, key, json.loads((out / "sites/valley/sum.key").read_text())["key"]]
    assert len(hashes) > 10
    assert all(holders(out, each) for each in secrets)

    assert simulate(path, out) == 0
    first = results(out)
    assert simulate(path, out) == 0
    assert (results(out), first["sites"]["north"]["aggregation"]) == (first, "secure")
    assert holders(out, *secrets, "mrn-") == []
    kept = {each.name for each in out.glob("sites/**/*") if each.is_file()}
    assert kept == {"ledger.sqlite", "model.safetensors", "cohort.json"}
    shutil.rmtree(out / "sites")
    assert (simulate(path, out), results(out)) == (2, first)
    assert "ledger.sqlite: no longer holds" in capsys.readouterr().err
    next(out.glob("releases/*.safetensors")).unlink()
    assert simulate(path, out) == 2
    assert "releases: no longer holds" in capsys.readouterr().err


@pytest.mark.slow
def test_a_federation_that_is_interrupted_keeps_no_record_or_key(tmp_path, monkeypatch):
    def interrupt(federation, sites):
        federation._drop(sites, 1)
        wait_until(lambda: list(out.glob("sites/north/records/*.safetensors")))
        raise KeyboardInterrupt

    monkeypatch.setattr(DemoFederation, "_pass_rounds", interrupt)
    path, out = toy.scenario(tmp_path, sites=["north"]), tmp_path / "run"
    assert run_here("server.simulate.federation", path, "--out", out, "--period", 100) != 0
    assert [*out.glob("sites/*/records/*"), *out.glob("sites/*/inbox/*")] == []
    with closing(Ledger(out / "sites/north")) as ledger:
        assert ledger.fact("key") is None


def test_a_folder_refuses_a_changed_scenario_changed_data_and_a_second_run(tmp_path, capsys):
    path, out = toy.scenario(tmp_path), tmp_path / "run"
    assert simulate(path, out) == 0
    before = releases(out)

    def refusal(*more, into=out):
        capsys.readouterr()
        assert simulate(path, into, *more) == 2
        return capsys.readouterr().err

    assert "privacy.epsilon" in refusal("--set", "privacy.epsilon=5")
    assert "--reproducible" in refusal("--reproducible")
    assert "not a run" in refusal(into=tmp_path)
    with exclusive(out / "run.lock", "held"):
        assert "another run" in refusal()
    assert simulate(path, out, "--set", "resources.cpus=2") == 0
    arrays = dict(np.load(tmp_path / "toy.npz"))
    np.savez(tmp_path / "toy.npz", **{**arrays, "train_images": arrays["train_images"] // 2})
    assert "other data" in refusal()
    assert releases(out) == before


def test_without_out_the_command_can_be_repeated_and_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["server.simulate", toy.scenario(tmp_path), "--backend", "local"]
    assert run_here(*command) == 0
    before = releases(tmp_path / "runs/toy")
    (tmp_path / "runs/toy/model.safetensors").write_bytes(b"damaged")
    assert run_here(*command) == 0
    assert run_here(*command, "--set", "privacy.epsilon=2") == 0
    assert releases(tmp_path / "runs/toy") == before
    assert len(dpvger.load_model(tmp_path / "runs/toy").releases) == 8
    assert results(tmp_path / "runs/toy-2")["sites"]["north"]["epsilon"] == 2


@pytest.mark.parametrize("backend", ["local", "ray"])
def test_asking_for_a_gpu_that_is_not_there_is_an_immediate_error(tmp_path, capsys, backend):
    path = toy.scenario(tmp_path, resources={"gpus": 64})
    assert run_here("server.simulate", path, "--backend", backend, "--out", tmp_path / "run") == 2
    assert "resources.gpus" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_removing_a_patient_moves_nobody_else(tmp_path):
    scenario = load_scenario(toy.scenario(tmp_path, rounds=3))
    records = toy.records(3000, ids=[n // 3 for n in range(3000)])
    whole, less = assign(scenario, records), assign(scenario, records.take(slice(3, None)))
    np.testing.assert_array_equal(whole.sites[3:], less.sites)
    np.testing.assert_array_equal(whole.rounds[3:], less.rounds)
    assert (np.ptp(whole.sites.reshape(-1, 3), axis=1) == 0).all()
    np.testing.assert_allclose(np.bincount(whole.sites) / 3000, [0.5, 0.3, 0.2], atol=0.06)


@pytest.mark.parametrize("module", ["server.simulate", "server.predict"])
def test_help_loads_nothing_heavy(module):
    command = line(module, "--help")
    run = subprocess.run(
        [command[0], "-X", "importtime", *command[1:]], cwd=ROOT, capture_output=True, text=True
    )
    loaded = {each.rpartition("|")[2].strip() for each in run.stderr.splitlines()}
    assert "Usage" in run.stdout
    assert "typer" in loaded
    assert not loaded & {"torch", "ray", "flwr", "pandas"}
