"""Encoders and generators of other packages: they run where they are allowed, and load nowhere else."""

import json
import os
import subprocess
from contextlib import closing

import numpy as np
import pytest
import torch

import dpvger
from dpvger.federation import protocol
from dpvger.measure.job import FitJob, Plan
from dpvger.release import Generator, parse_release
from server.core.library import Library
from server.operate.new_server import create_study
from server.scenarios.scenario import load_scenario
from sites.operate.new_site import create_site
from sites.service.config import load_config
from sites.service.worker import Worker, fit_request
from tests.support import plugins, toy
from tests.support.commands import ROOT, environment, line, loopback_only, run_here, wait_until
from tests.support.ward import shared_files

THUMBNAIL, SPHERES = "encoder thumbnail (dpvger-thumbnail 1.0)", "generator spheres (dpvger-spheres 1.0)"
BOTH = {
    "plugins": ["thumbnail", "spheres"],
    "encoder": {"kind": "thumbnail", "side": 4},
    "generator": "spheres",
}
pytestmark = pytest.mark.usefixtures("examples")


def thumbnails():
    dpvger.allow_plugins("thumbnail")
    return dpvger.Study(name="toy", data=toy.STUDY.data, encoder={"kind": "thumbnail", "side": 4})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "code"), [("encoder", THUMBNAIL), ("generator", SPHERES)])
def test_an_example_runs_and_its_receipts_and_report_say_that_it_is_trusted(tmp_path, name, code):
    scenario = ROOT / "examples" / name / "scenario.yaml"
    assert run_here("dpvger", "simulate", scenario, "--backend=local", "--out", tmp_path) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["final"]["accuracy"] > 0.85
    assert results["outside_code"] == [code]
    assert dpvger.load_release(tmp_path / "releases/north-0001.safetensors").header.outside_code == (code,)
    assert f"is trusted:</strong> <bdi>{code}" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.skipif(not loopback_only(), reason="needs `unshare` and `ip` for a network namespace")
@pytest.mark.parametrize("words", [["simulate"], ["plan", "--epsilon=0.001,4", "--seeds=1"]])
def test_the_examples_run_on_ray(tmp_path, examples, words):
    path = toy.scenario(tmp_path, **BOTH, rounds=1, sites=2)
    command = [*loopback_only(), *line("dpvger", *words, path, "--out", tmp_path / "run")]
    variables = environment(PYTHONPATH=f"{ROOT}{os.pathsep}{examples}")
    run = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "Starting Ray" in run.stderr
    if words == ["simulate"]:
        results = json.loads((tmp_path / "run/results.json").read_text())
        assert results["final"]["accuracy"] > 0.9
        assert results["outside_code"] == [THUMBNAIL, SPHERES]
    else:
        strict, loose = json.loads((tmp_path / "run/plan.json").read_text())["sweeps"]["epsilon"]
        assert strict["accuracy"]["mean"] < 0.9 < loose["accuracy"]["mean"]


def test_a_scenario_must_allow_what_it_names(tmp_path):
    with pytest.raises(dpvger.InputError, match=r"line \d+: generator: .*`plugins: \[spheres\]`"):
        load_scenario(toy.scenario(tmp_path, generator="spheres"))
    with pytest.raises(dpvger.InputError, match=r"line \d+: plugins: .*Did you mean 'spheres'"):
        load_scenario(toy.scenario(tmp_path, plugins=["sphere"]))
    assert not plugins.imported()
    with pytest.raises(dpvger.InputError, match=r"encoder\.sides: unknown key. Did you mean 'side'"):
        load_scenario(toy.scenario(tmp_path, **BOTH), ["encoder.sides=3"])
    plugins.forget()
    assert run_here("dpvger", "data", "check", tmp_path / "toy.yaml") == 0


def test_no_release_or_model_loads_an_encoder(tmp_path, capsys):
    release = dpvger.fit_release(thumbnails(), *toy.images(400), toy.BUDGET)
    dpvger.train([release], classifier=toy.QUICK).save(tmp_path / "model")
    plugins.forget()
    np.savez(tmp_path / "new.npz", images=toy.images(3)[0])
    predict = ["predict", tmp_path / "model", tmp_path / "new.npz", "--out", tmp_path / "out.csv"]
    with pytest.raises(dpvger.InputError, match="not allowed"):
        Library(tmp_path / "library", toy.STUDY, print).add("site", release.data)
    assert run_here("dpvger", *predict) == 2
    assert "dpvger --plugin thumbnail" in capsys.readouterr().err
    assert not plugins.imported()
    assert run_here("dpvger", "--plugin", "thumbnail", *predict) == 0


def test_no_release_loads_a_generator_at_the_server(tmp_path):
    dpvger.allow_plugins("spheres")
    release = dpvger.fit_release(toy.STUDY, *toy.images(400), toy.BUDGET, generator="spheres")
    assert [each.name for each in release.generators["0"].mechanisms] == ["count", "sum"]
    plugins.forget()
    library = Library(tmp_path, toy.STUDY, print)
    with pytest.raises(dpvger.InputError, match=r"generator: .*`plugins: \[spheres\]`"):
        library.add("site", release.data)
    assert not plugins.imported()
    dpvger.allow_plugins("spheres")
    library.add("site", release.data)
    assert library.known("site") == {1: release.sha256}


def image_site(tmp_path):
    """Set up by an operator who allows the study's encoder."""
    data = {"labels": toy.LABELS, "image": {"height": 8, "width": 8}, "id": "id"}
    study = {"name": "toy", "data": data, "encoder": thumbnails().encoder}
    _, certificate = shared_files(tmp_path)
    create_study(tmp_path / "images.yaml", {**study, "start": "2030-01-01", "period": "1 day"})
    choices = {"name": "north", "server": "127.0.0.1:1", "privacy": toy.BUDGET.model_dump()}
    path = create_site(tmp_path / "north", tmp_path / "images.yaml", certificate, choices)
    plugins.forget()
    return path


def test_a_site_loads_what_its_own_file_allows_and_a_study_cannot(tmp_path):
    path = image_site(tmp_path)
    assert load_config(path).study.encoder.side == 4
    plugins.forget()
    path.write_text(path.read_text().replace("plugins: [thumbnail]", ""))
    with pytest.raises(dpvger.InputError, match=r"study\.yaml, line \d+: encoder: .*not allowed"):
        load_config(path)
    with path.with_name("study.yaml").open("a") as study:
        study.write("plugins: [thumbnail]\n")
    with pytest.raises(dpvger.InputError, match="plugins: unknown key"):
        load_config(path)
    assert not plugins.imported()


def test_no_message_makes_a_site_load_anything(ward):
    release = dpvger.fit_release(thumbnails(), *toy.images(50), toy.BUDGET)
    model = dpvger.train([release], classifier=toy.QUICK).to_bytes()
    plugins.forget()
    ward.tick()
    assert ward.answer(protocol.MODEL, model=model)["status"] == "failed"
    assert not plugins.imported()


@pytest.mark.slow
def test_a_real_sites_worker_fits_with_what_the_site_allows(tmp_path):
    path = image_site(tmp_path)
    path.write_text(path.read_text().replace("[thumbnail]", "[thumbnail, spheres]"))
    study = load_config(path).study.study
    plan = Plan(study=study, site="north", round=1, labels=("0",), budget=toy.BUDGET, generator="spheres")
    with closing(Worker("spheres")) as worker:
        data = wait_until(worker.start(fit_request(FitJob(plan, toy.records(50)), "cpu")).result)
    assert parse_release(data, "the fit").header.outside_code == (THUMBNAIL, SPHERES)


def test_a_generator_that_passes_by_the_curator_releases_nothing(monkeypatch):
    dpvger.allow_plugins("spheres")
    own_noise = Generator(1, {"sum": torch.randn(64).numpy()})
    monkeypatch.setattr("dpvger_spheres.fit", lambda *_: own_noise)
    with pytest.raises(RuntimeError, match="no noise through its curator"):
        dpvger.fit_release(toy.STUDY, *toy.images(10), toy.BUDGET, generator="spheres")


def test_a_release_of_built_in_kinds_names_no_outside_code():
    dpvger.allow_plugins("spheres", "thumbnail")
    release = dpvger.fit_release(toy.STUDY, *toy.images(10), toy.BUDGET)
    assert release.header.outside_code == ()


@pytest.mark.parametrize(
    ("target", "says"),
    [("absent_module:Kind", "cannot be loaded"), ("json:JSONDecoder", "no subclass of .*EncoderKind")],
)
def test_a_broken_package_gets_a_clear_error(tmp_path, monkeypatch, target, says):
    (about := tmp_path / "broken-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (about / "entry_points.txt").write_text(f"[dpvger.encoders]\nodd = {target}\nthumbnail = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(dpvger.InputError, match=rf"encoder odd \(broken 1\).*{says}"):
        dpvger.allow_plugins("odd")
    with pytest.raises(dpvger.InputError, match="two installed packages"):
        dpvger.allow_plugins("thumbnail")
