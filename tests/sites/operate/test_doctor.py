"""The doctor against a real gateway: each fault fails its own check, and nothing is left behind."""

import shutil
import socket
import ssl
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest

from dpvger.federation import credentials
from server.service.link import gateway as gateway_module
from server.service.link.gateway import Gateway
from sites.operate.doctor import findings
from sites.service.config import load_config
from tests.sites.service.test_keeper import edit
from tests.support.commands import run_here
from tests.support.hosts import tinyproxy
from tests.support.rig import free_address, rows
from tests.support.summing import approve_all
from tests.support.ward import MARKER, holders


@pytest.fixture
def clinic(ward_with, tmp_path):
    ward, sample = ward_with(server=(address := free_address())), tmp_path / "sample.csv"
    sample.write_text(rows(range(40)).replace("\np", f"\n{MARKER}"))
    study, (host, port) = ward.config.study, address.split(":")
    gateway = Gateway(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), study.all_terms())
    key = credentials.on_the_wire(credentials.load_public_key(ward.folder / "site.pub"))
    gateway.admitted, gateway.upstream = {key: "north"}, "never asked"

    def examine():
        return {each.check: each for each in findings(load_config(ward.folder), ward.worker, sample)}

    identity = tmp_path / "server.crt", tmp_path / "server.key"
    with socket.create_server((host, int(port))) as listener, gateway.serving(listener, *identity):
        yield SimpleNamespace(ward=ward, folder=ward.folder, gateway=gateway, sample=sample, examine=examine)


def add(path, line):
    path.write_text(f"{path.read_text()}{line}\n")


def test_a_sound_site_passes_every_check_and_keeps_nothing(clinic):
    before = set(clinic.folder.rglob("*"))
    found = clinic.examine()
    assert {each.result for each in found.values()} == {"ok"}, found
    assert "40 records" in found["export"].text
    assert (set(clinic.folder.rglob("*")), holders(clinic.folder, MARKER)) == (before, [])
    assert clinic.sample.exists()


def server_clock(clinic, patch, seconds):
    patch.setattr(gateway_module, "time", SimpleNamespace(time=lambda: time.time() + seconds))


def other_certificate(clinic, patch, days):
    patch.setattr(credentials, "LIFETIME", timedelta(days))
    credentials.write_certificate(clinic.folder / "server.crt", clinic.sample.with_name("k"), ["127.0.0.1"])


def misnamed(clinic, patch):
    clinic.gateway.admitted = dict.fromkeys(clinic.gateway.admitted, "south")


def nearly_full(clinic, patch):
    patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=9))


def halted(clinic, patch):
    clinic.ward.tick()
    clinic.ward.ask(lambda ledger: ledger.halt("a test"))
    (clinic.folder / "witness.json").unlink()


FAULTS = {
    "not admitted": ("connection", lambda c, _: c.gateway.admitted.clear()),
    "as 'south'": ("connection", misnamed),
    "cannot be reached": (
        "connection",
        lambda c, _: add(c.folder / "site.yaml", f"proxy: http://{free_address()}"),
    ),
    "chmod 600": ("connection", lambda c, _: (c.folder / "site.key").chmod(0o644)),
    "certificate is refused": ("connection", lambda c, patch: other_certificate(c, patch, 9999)),
    "It ended on": ("certificate connection", lambda c, patch: other_certificate(c, patch, -1)),
    "ahead of": ("clock", lambda c, patch: server_clock(c, patch, -60)),
    "behind": ("clock", lambda c, patch: server_clock(c, patch, 3600)),
    "data.columns.age": ("study", lambda c, _: edit(c.folder / "study.yaml", "max: 100", "max: 120")),
    "cannot be written": ("disk", lambda c, _: add(c.folder / "site.yaml", "metrics: gone/site.prom")),
    "Make room": ("disk", nearly_full),
    "stopped releasing": ("ledger", halted),
    "column sex": ("export", lambda c, _: c.sample.write_text(rows(range(40)).replace(",F,", ",Female,"))),
    "has no column 'patient'": ("export", lambda c, _: edit(c.sample, "patient", "mrn")),
    "Leave room": ("fit", lambda c, _: add(c.folder / "site.yaml", "fitting_window: 0.001 s")),
    "cuda:7": ("fit", lambda c, _: add(c.folder / "site.yaml", "device: cuda:7")),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_fails_its_own_check_and_is_named(clinic, monkeypatch, words):
    checks, cause = FAULTS[words]
    cause(clinic, monkeypatch)
    failed = {check: each.text for check, each in clinic.examine().items() if each.result == "FAILED"}
    assert list(failed) == checks.split()
    assert words in failed[checks.split()[0]]


@pytest.mark.skipif(not shutil.which("tinyproxy"), reason="needs tinyproxy")
@pytest.mark.parametrize(
    ("login", "port", "words"),
    [
        ("ward:secret@", None, "through the proxy"),
        ("", None, "proxy refuses"),
        ("ward:secret@", 443, "CONNECT"),
    ],
)
def test_a_real_proxy_is_passed_or_named_as_the_cause(clinic, tmp_path, login, port, words):
    port = port or clinic.ward.config.settings.server.partition(":")[2]
    with tinyproxy(tmp_path, address := free_address(), "BasicAuth ward secret", f"ConnectPort {port}"):
        add(clinic.folder / "site.yaml", f"proxy: http://{login}{address}")
        assert words in clinic.examine()["connection"].text


@pytest.mark.skipif(not shutil.which("tinyproxy"), reason="needs tinyproxy")
def test_a_proxy_is_not_blamed_for_a_server_that_is_down(ward_with, tmp_path):
    with tinyproxy(tmp_path, address := free_address()):
        ward = ward_with(server=free_address(), proxy=f"http://{address}")
        found = next(each for each in findings(ward.config, ward.worker) if each.check == "connection")
    assert "the proxy cannot reach it" in found.text


def test_a_site_in_the_secure_sum_needs_its_key_and_enough_other_sites(dpvger, worker, tmp_path):
    def result():
        return next(it for it in findings(load_config(tmp_path / "north"), worker) if it.check == "cohort")

    assert result().result == "FAILED"
    heard = approve_all(dpvger)
    assert (result().result, heard in result().text) == ("ok", True)
    dpvger("site revoke north west")
    assert result().result == "warning"
    (tmp_path / "north/sum.key").unlink()
    assert (result().result, (tmp_path / "north/sum.key").exists()) == ("FAILED", False)


@pytest.mark.slow
def test_the_command_fails_on_an_encoder_that_does_not_load_and_tries_the_rest(ward, capsys):
    study = "name: s\nstart: 2030-01-01\nperiod: 1 day\n"
    study += "data: {id: file, labels: [a, b], image: {height: 8, width: 8}}"
    (ward.folder / "study.yaml").write_text(f"{study}\nencoder: {{kind: pretrained, model: {ward.folder}}}")
    (ward.folder / "config.json").write_text('{"model_type": "vit"}')
    assert run_here("dpvger", "site", "doctor", ward.folder) == 1
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert ["FAILED" in lines[check] for check in ("disk", "encoder")] == [False, True]
    assert "not tried" in lines["export"]
