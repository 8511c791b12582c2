"""What a real site and server tell their operators when something is amiss."""

import logging
import ssl
from contextlib import suppress

import pytest

from dpvger import InputError
from dpvger.base.logs import logging_to_stderr
from dpvger.data.images.folders import id_of_file
from dpvger.federation import credentials
from dpvger.studies.schema import Schema
from server.operate.new_server import columns_of
from sites.operate import maintenance
from sites.service.client_process import _with_usable_device
from sites.service.config import load_config
from tests.sites.service.test_keeper import edit
from tests.support.commands import run_here
from tests.support.rig import rows


def shakes_hands(trusted, certificate, key):
    own = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    own.load_cert_chain(certificate, key)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    site = credentials.trusting(trusted).wrap_bio(down, up, server_hostname="localhost")
    for side in (site, own.wrap_bio(up, down, server_side=True), site):
        with suppress(ssl.SSLWantReadError, ssl.SSLCertVerificationError):
            side.do_handshake()
    return site.version() is not None


def test_a_site_that_has_appended_the_next_certificate_accepts_both(tmp_path):
    pairs = [(tmp_path / f"{name}.crt", tmp_path / f"{name}.key") for name in ("old", "new", "other")]
    for pair in pairs:
        credentials.write_certificate(*pair, ["localhost"])
    (tmp_path / "both").write_bytes(pairs[0][0].read_bytes() + pairs[1][0].read_bytes())
    assert [shakes_hands(tmp_path / "both", *pair) for pair in pairs] == [True, True, False]


def test_the_budget_of_a_lost_release_still_counts_after_the_budget_is_lowered(ward):
    ward.pass_round(1, rows(range(10)))
    ward.stop()
    (ward.folder / "ledger.sqlite").unlink()
    edit(ward.config.path, "epsilon: 1000", "epsilon: 1")
    ward = type(ward)(ward.config.path, ward.worker)
    ward.open_round(2)
    ward.tick()
    ward.stop()
    assert (ward.status()["state"], ward.status()["epsilon"]) == ("halted", 1000)
    maintenance.resume(ward.config)
    assert ward.status()["epsilon"] == 2000
    assert maintenance.erase(ward.config, "p3").forgotten


@pytest.mark.parametrize("command", ["status", "erase", "backup"])
def test_an_old_ledger_is_noticed_while_the_client_is_stopped(ward, tmp_path, capsys, command):
    ward.tick()
    maintenance.back_up(ward.config, tmp_path / "old")
    ward.pass_round(1, rows(range(10)))
    ward.stop()
    (tmp_path / "old").replace(ward.folder / "ledger.sqlite")
    run_here(
        "sites.admin", command, ward.folder, *{"erase": ["p1"], "backup": [tmp_path / "new"]}.get(command, [])
    )
    assert " lost " in "".join(capsys.readouterr())


def test_late_and_undelivered_releases_raise_alerts(ward):
    def alerts():
        return " ".join(ward.status()["alerts"][1:])

    ward.pass_round(1)
    assert (ward.status()["undelivered"], "not confirmed" in alerts()) == ([1], True)
    ward.answer(have=ward.mentions())
    assert (alerts(), maintenance.undelivered(ward.config)) == ("", [])
    ward.open_round(3)
    assert "a release is late" in alerts()


def test_erase_names_the_release_to_withdraw_or_says_that_nothing_matched(ward, capsys):
    ward.pass_round(1, rows([1]))
    ward.pass_round(2, rows([2]))
    for identifier, words in (("p2", "release of round 2"), ("q2", "NO MATCH")):
        assert run_here("sites.admin", "erase", ward.folder, identifier) == 0
        assert words in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "path", "expected"),
    [
        ({"id": "file"}, "17.png", "17"),
        ({"id": "file"}, "ill/17.png", "17"),
        ({"id": "file"}, "2027/17.png", "2027/17"),
        ({"patient": "folder"}, "ill\\p7\\scan.dcm", "p7"),
        ({"patient": "PatientID"}, "ill/17.dcm", ""),
        ({"id": "file"}, "17.2", ""),
    ],
)
def test_an_images_path_stands_for_its_id(keys, path, expected):
    assert (
        id_of_file(path, Schema(labels=["well", "ill"], image={"height": 8, "width": 8}, **keys)) == expected
    )


@pytest.mark.parametrize(
    ("new", "words"),
    [
        ("folder: inbox", "has no ledger"),
        ("folder: ~nobody-here/x", "folder: "),
    ],
)
def test_a_client_does_not_start_in_a_second_folder(ward, capsys, new, words):
    ward.tick()
    ward.stop()
    edit(ward.config.path, "folder: .", new)
    assert run_here("sites.client", ward.config.path) == 2
    assert words in capsys.readouterr().err


def test_a_missing_gpu_stops_a_new_site_but_not_one_that_may_hold_records(ward, caplog):
    edit(ward.config.path, "folder: .", "folder: .\ndevice: cuda:99")
    config = load_config(ward.config.path)
    with pytest.raises(InputError, match="no such GPU"):
        _with_usable_device(config)
    ward.tick()
    assert _with_usable_device(config).settings.device == "cpu"
    assert "fits on the CPU" in caplog.text


@pytest.mark.parametrize("path", ["/data/p7/a.png", "2027/ill/p7/a.png"])
def test_a_path_that_could_name_another_patient_is_refused(path):
    with pytest.raises(InputError, match="starts too high"):
        id_of_file(path, Schema(labels=["well", "ill"], image={"height": 8, "width": 8}, patient="folder"))


def test_a_backup_does_not_go_where_it_would_be_deleted(ward):
    ward.tick()
    with pytest.raises(InputError, match="deletes files"):
        maintenance.back_up(ward.config, ward.folder / "inbox" / "copy")


def test_a_second_outage_is_logged(capsys):
    log = logging.getLogger("outages")
    with logging_to_stderr("outages"):
        for _ in range(2):
            log.warning("No connection.")
            log.warning("No connection.")
            log.info("Connected.", extra={"ends": "No connection"})
    assert capsys.readouterr().err.count("No connection") == 2


@pytest.mark.parametrize("options", [["temp=35,5:42,5"], ["age=1:2", "age=1:3"]])
def test_an_ambiguous_or_repeated_column_is_refused(options):
    with pytest.raises(InputError, match="--column"):
        columns_of(options)
