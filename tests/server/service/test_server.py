"""A real server's library, withdrawal and set-up, without its link."""

import io
import json
import pkgutil
import shutil
import stat
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
from flwr.cli.build import build_fab_from_disk
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

import dpvger
from dpvger import InputError
from dpvger.federation import protocol
from dpvger.federation.study_file import StudyFile, load_study
from dpvger.release import parse_release
from server.core.exchange import Exchange
from server.core.library import Library
from server.operate import upkeep
from server.operate.new_server import create_server
from server.service.config import load_config
from server.service.host import RealHost
from server.simulate.consortium import LocalGrid
from tests.support import toy
from tests.support.commands import ROOT, run_here
from tests.support.forgery import altered, release
from tests.support.rig import STUDY, rows
from tests.support.ward import shared_files


@pytest.fixture
def server(tmp_path):
    (tmp_path / "public.csv").write_text(rows(range(20)))
    choices = {"listen": "127.0.0.1:1", "validation": "../public.csv"}
    return load_config(create_server(tmp_path / "hub", shared_files(tmp_path)[0], ["127.0.0.1"], choices))


class CountingGrid(LocalGrid):
    sent = 0

    def push_messages(self, messages):
        self.sent += 1
        return super().push_messages(messages)


def exchange_with(ward, server):
    warnings, grid = [], CountingGrid({2: ward.folder})
    library = Library(server.releases, load_config(server.path).study, warnings.append)
    return Exchange(grid, library, {2: "north"}.get, warnings.append), library, warnings, grid


def turns(exchange, count=1):
    for _ in range(count):
        exchange.ask_for_releases()
        exchange.settle(0)


def test_a_real_library_refuses_what_is_not_private_or_beyond_the_last_round(tmp_path):
    library = Library(tmp_path, StudyFile(**STUDY, rounds=3), print)
    with pytest.raises(InputError, match="marked not private"):
        library.add("north", altered(release("north", 1), private=False))
    with pytest.raises(InputError, match="after the study's last"):
        library.add("north", release("north", 4))
    library.add("north", release("north", 3))
    assert list(library.replay.releases) == [("north", 3)]


def test_a_malformed_release_is_refused_once_and_blocks_no_later_one(ward, server, monkeypatch):
    ward.tick()
    junk = dpvger.Release(parse_release(release("north", 1), "").header, {}, b"junk")
    ward.ask(lambda ledger: ledger.commit(junk, [], 0))
    ward.pass_round(2)
    monkeypatch.setattr(protocol, "REPLY_BYTES", 1)
    exchange, library, warnings, grid = exchange_with(ward, server)
    turns(exchange, 3)
    assert (list(library.known("north")), len(warnings), grid.sent) == ([2], 1, 4)
    assert ward.status()["state"] == "open"


def test_another_study_is_named_once_and_a_failing_offer_is_repeated_ever_less(ward, server):
    ward.pass_round(1)
    path = server.folder / "study.yaml"
    path.write_text(path.read_text().replace("1 hour", "1 day"))
    exchange, library, warnings, grid = exchange_with(ward, server)
    turns(exchange, 3)
    for _ in range(20):
        exchange.offer_model(b"a model")
        exchange.settle(0)
    assert warnings == ["north has another study: its period differs. Use the same study file."]
    assert (library.known("north"), grid.sent) == ({}, 3 + 6)


def test_a_withdrawn_release_leaves_no_trace_and_never_comes_back(ward, server, tmp_path):
    for round in (1, 2, 3):
        ward.pass_round(round, rows(range(round * 30, round * 30 + 30)))
        turns(exchange_with(ward, server)[0])
        RealHost(server).catch_up()
    assert run_here("server.admin", "withdraw", server.path, "north", "--round", 2) == 2
    assert run_here("server.admin", "withdraw", server.path, "north", "--round", 9, "--yes") == 2
    assert run_here("server.admin", "withdraw", server.path, "north", "--round", 2, "--yes") == 0
    exchange, library, warnings, _ = exchange_with(ward, server)
    turns(exchange)
    assert (list(library.known("north")), warnings) == ([1, 3], [])
    with pytest.raises(InputError, match="was withdrawn"):
        library.add("north", ward.ask(lambda ledger: ledger.release(2)))
    results = json.loads((server.folder / "results.json").read_text())
    assert [(each["round"], each["releases"]) for each in results["rounds"]] == [(1, 1), (3, 2)]
    assert (results["withdrawn"], results["sites"]["north"]["releases"]) == ({"north": [2]}, [1, 3])

    never = tmp_path / "never"
    shutil.copytree(server.folder, never, ignore=shutil.ignore_patterns("model.*", "*.json"))
    RealHost(load_config(never)).catch_up()
    assert (never / "model.safetensors").read_bytes() == (server.folder / "model.safetensors").read_bytes()


def test_a_withdrawn_site_loses_its_key_and_its_releases_but_may_come_back(ward, server):
    ward.pass_round(1)
    upkeep.admit(server, "north", ward.folder / "site.pub")
    exchange, library, *_ = exchange_with(ward, server)
    turns(exchange)
    upkeep.withdraw(server, "north", [])
    library.refresh()
    ward.pass_round(2)
    turns(exchange)
    assert (library.known("north"), server.admitted(print), list(server.releases.glob("north*"))) == (
        {},
        {},
        [],
    )
    upkeep.admit(server, "north", ward.folder / "site.pub")
    exchange, library, *_ = exchange_with(ward, server)
    turns(exchange)
    assert list(library.known("north")) == [2]


def test_rounds_that_a_busy_server_skipped_can_be_scored(server):
    host = RealHost(server)
    for round in (1, 2, 3):
        host.library.add("north", release("north", round))
    host.catch_up()
    host.score_skipped_rounds()
    rounds = json.loads((server.folder / "results.json").read_text())["rounds"]
    assert [(each["round"], each["releases"]) for each in rounds] == [(1, 1), (2, 2), (3, 3)]


def test_a_servers_folder_takes_an_appended_label_but_no_other_study(server):
    RealHost(server).library.add("north", release("north", 1))
    path = server.folder / "study.yaml"
    path.write_text(path.read_text().replace("readmitted]", "readmitted, moved]"))
    assert RealHost(load_config(server.path)).library.known("north")
    path.write_text(path.read_text().replace("max: 100", "max: 120"))
    with pytest.raises(InputError, match=r"data\.columns\.age differs"):
        RealHost(load_config(server.path))


def test_a_new_study_keeps_every_key_that_was_set(tmp_path):
    options = "--name a --start 2030-01-01 --label y --labels no,yes --id nr --column age=0:99"
    changes = ["card.ethics=Approved.", "threshold=0.2", "evaluation.share=0.1", "rounds=3"]
    words = [*options.split(), "--period", "1 day", *(f"--set={each}" for each in changes)]
    assert run_here("server.admin", "study", tmp_path / "study.yaml", *words) == 0
    study = load_study(tmp_path / "study.yaml")
    assert (study.card.ethics, study.cutoff) == ("Approved.", {"yes": 0.2})
    assert (study.evaluation.share, study.rounds) == (0.1, 3)


def test_set_up_keeps_secrets_private_and_overwrites_nothing(ward_with, server, capsys):
    north, south = ward_with().folder, ward_with("south").folder
    modes = [
        stat.S_IMODE(path.stat().st_mode)
        for path in (north, north / "site.key", server.folder / "server.key")
    ]
    assert modes == [0o700, 0o600, 0o600]
    study = north / "study.yaml"
    site = ["--name", "x", "--study", study, "--certificate", north / "server.crt", "--delta", "1e-6"]
    assert run_here("server.admin", "admit", server.path, "north", north / "site.pub") == 0
    (south / "site.key").chmod(0o644)
    refusals = {
        "is in use": ("sites.admin", "init", north, *site, "--server", "a:1", "--epsilon", 1),
        "is no address": ("sites.admin", "init", north / "x", *site, "--server", "a", "--epsilon", 1),
        "no usable epsilon": ("sites.admin", "init", north / "x", *site, "--server", "a:1", "--epsilon", 0),
        "is no host": ("server.admin", "init", north / "x", "--study", study, "--host", "a:1"),
        "is a private key": ("server.admin", "admit", server.path, "south", south / "site.key"),
        "already the key of north": ("server.admin", "admit", server.path, "south", north / "site.pub"),
        "--replace": ("server.admin", "admit", server.path, "north", south / "site.pub"),
        "not safe as a folder name": ("server.admin", "admit", server.path, "../x", south / "site.pub"),
        "Did you mean 'north'": ("server.admin", "withdraw", server.path, "nort", "--yes"),
        "chmod 600": ("sites.client", south),
    }
    for words, command in refusals.items():
        assert run_here(*command) == 2
        assert words in capsys.readouterr().err
    assert not (north / "x").exists()


def test_a_study_can_be_written_from_a_simulation(tmp_path):
    (tmp_path / "results.json").write_text(json.dumps({"study": toy.STUDY.model_dump(mode="json")}))
    options = ["--like", tmp_path, "--id", "file", "--start", "2030-01-01", "--period", "1 week"]
    assert run_here("server.admin", "study", tmp_path / "study.yaml", *options) == 0
    assert load_study(tmp_path / "study.yaml").terms() == toy.STUDY.terms()
    assert run_here("server.admin", "study", tmp_path / "study.yaml", *options) == 2


def test_the_app_bundle_holds_source_code_and_no_data(tmp_path):
    for name in ("dpvger", "sites", "server"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__", "*.npz"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for name in ("patients.json", "sites/patients.jsonl", "server/site.yaml", "north/notes.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    np.savez(tmp_path / "dpvger" / "patients.npz", images=np.zeros(3))
    names = zipfile.ZipFile(io.BytesIO(build_fab_from_disk(tmp_path))).namelist()
    others = {name for name in names if Path(name).suffix != ".py"}
    templates = {str(path.relative_to(ROOT)) for path in (ROOT / "server/report/templates").iterdir()}
    assert others == {"pyproject.toml", ".info/CONTENT", *templates}
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["components"]
    assert {reference.partition(":")[0].replace(".", "/") + ".py" for reference in declared.values()} < set(
        names
    )
    apps = {kind: type(pkgutil.resolve_name(reference)) for kind, reference in declared.items()}
    assert apps == {"serverapp": ServerApp, "clientapp": ClientApp}


def test_a_site_predicts_from_files_in_its_own_spelling(ward, server, tmp_path):
    host = RealHost(server)
    host.library.add("north", release("north", 1))
    host.catch_up()
    shutil.copy(server.folder / "model.safetensors", ward.folder)
    (tmp_path / "plain.csv").write_text("age,sex\n50,F\n50,M\n")
    (tmp_path / "coded.csv").write_text("age,sex\n50,2\n50,1\n")
    assert run_here("server.predict", server.folder, tmp_path / "plain.csv", "--out", tmp_path / "a.csv") == 0
    path = ward.folder / "study.yaml"
    path.write_text(path.read_text().replace("F: [F]", "F: [2]").replace("M: [M]", "M: [1]"))
    assert (
        run_here("sites.admin", "predict", ward.folder, tmp_path / "coded.csv", "--out", tmp_path / "b.csv")
        == 0
    )
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text()
