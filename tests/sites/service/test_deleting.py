"""A site that cannot start goes on deleting."""

import subprocess
from dataclasses import replace

import pytest

from sites.operate.status import status, status_lines
from sites.service.config import load_config
from sites.service.expiry import Expiry, schedule_in_ledger
from tests.sites.service.test_keeper import edit
from tests.support.commands import environment, line, run_here, wait_until
from tests.support.rig import rows


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("study.yaml", "max: 100", "max: 120"),
        ("study.yaml", "1 hour", "1 minute"),
        ("study.yaml", "1 hour", "1 year"),
        ("study.yaml", "labels:", "labels: ]"),
        ("site.yaml", "name: north", "name: south"),
    ],
)
def test_deletion_keeps_to_the_ledgers_calendar_whatever_became_of_the_study(ward, name, old, new):
    ward.take_in(rows(range(10)))
    ward.stop()
    edit(ward.folder / name, old, new)
    expiry = Expiry(replace(schedule_in_ledger(ward.folder), clock=ward.clock))
    ward.drop(rows(range(10, 20)))
    expiry.tick()
    ward.close_intake(1)
    expiry.tick()
    assert len(ward.files()) == 2
    ward.open_round(2)
    expiry.tick()
    assert (ward.files(), ward.counts("lost"), ward.receipts()) == ([], [10, 0], {})


def test_a_site_that_never_ran_has_nothing_to_delete_and_is_refused(ward, capsys):
    edit(ward.folder / "study.yaml", "labels:", "labels: ]")
    assert run_here("dpvger", "site", "run", ward.folder) == 2
    assert "study.yaml" in capsys.readouterr().err


@pytest.mark.slow
def test_the_client_of_a_changed_study_deletes_and_the_status_says_so(ward):
    edit(ward.folder / "study.yaml", "2030-01-01", "2020-01-01")
    ward = type(ward)(ward.config.path, ward.worker)
    ward.take_in(rows(range(10)))
    ward.stop()
    edit(ward.folder / "study.yaml", "max: 100", "max: 120")
    command = line("dpvger", "site", "run", ward.folder)
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as client:
        try:
            wait_until(lambda: ward.counts("lost") or client.poll() is not None)
            found = status(load_config(ward.folder))
        finally:
            client.terminate()
        output = client.communicate()[1]
    assert (ward.files(), client.returncode) == ([], 0)
    assert "data.columns.age differs" in output
    assert "State      ONLY DELETING" in status_lines(found)
    codes = {alert["code"] for alert in found["alert_details"]}
    assert {"only-deleting", "settings-changed", "records-lost"} <= codes
