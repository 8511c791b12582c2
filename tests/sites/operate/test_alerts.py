"""A site loses nothing, and misreports nothing, in silence."""

import pytest

from dpvger import InputError
from dpvger.base.disk import exclusive
from dpvger.data.notes import suspect_causes
from dpvger.data.reading import read_records
from sites.core.ledger import Ledger
from sites.operate import maintenance
from sites.operate.status import acknowledge, status_lines
from sites.service.config import CLIENT_LOCK
from tests.support.commands import run_here
from tests.support.rig import rows
from tests.support.ward import MARKER, holders

MISSPELT = rows(range(30)).replace(",F,", f",{MARKER}F,").replace(",M,", f",{MARKER}M,")


def alerts(ward, code):
    return [each["text"] for each in ward.status()["alert_details"] if each["code"] == code]


def site(ward, command, *arguments):
    return run_here("dpvger", "site", command, ward.folder, *arguments)


def test_a_lost_batch_raises_an_alert_until_it_is_acknowledged(ward, caplog):
    caplog.set_level("INFO")
    ward.take_in(rows(range(15)))
    ward.stop()
    ward.open_round(2)
    ward.pass_round(2, rows(range(20, 25)))
    ward.answer(have=ward.mentions())
    assert "15 records were deleted unreleased" in caplog.text
    assert "release of round 1. It used 0 records" in caplog.text
    assert alerts(ward, "records-lost") == [
        "15 records of round 1 were lost: deleted before any release used them"
    ]
    with exclusive(ward.folder / CLIENT_LOCK, ""):
        assert (site(ward, "status"), site(ward, "status", "--check")) == (0, 1)
        assert (site(ward, "acknowledge", "halted"), acknowledge(ward.config, "file-rejected")) == (2, [])
        assert (site(ward, "acknowledge"), site(ward, "status", "--check")) == (0, 0)
    ward.drop(rows([99]), "forgotten.part")
    ward.pass_round(3)
    assert alerts(ward, "records-lost") == [
        "files of round 3 were lost: expired in the inbox, never taken in"
    ]


def test_a_misspelt_export_is_flagged_at_once_and_can_be_replaced_even_during_the_fit(ward, caplog):
    ward.take_in(MISSPELT)
    [export] = [each["export"] for each in ward.status()["exports"]]
    [alert] = alerts(ward, "export-suspect")
    for text in (alert, caplog.text):
        assert "30 x column sex" in text
        assert f"take-back SITE.yaml {export}" in text
        assert MARKER not in text
    ward.take_in(rows(range(100, 104)))
    ward.close_intake(1)
    ward.tick()
    assert ward.scheduler.busy
    assert (site(ward, "take-back", "12345678"), site(ward, "take-back", export)) == (2, 0)
    ward.release(1)
    ward.pass_round(2, rows(range(30)))
    assert (ward.counts("released"), ward.counts("lost"), alerts(ward, "export-suspect")) == ([4, 30], [], [])
    assert (ward.status()["arrived"], ward.status()["deleted"], holders(ward.folder, MARKER)) == (64, 64, [])


def test_a_suspect_export_is_released_on_time_and_then_cannot_be_taken_back(ward):
    ward.take_in(MISSPELT)
    [export] = ward.status()["exports"]
    ward.release(1)
    assert (ward.counts("released"), ward.answer().keys()) == ([30], {"status", "releases", "more"})
    assert "too late" in alerts(ward, "export-suspect")[0]
    with pytest.raises(InputError, match="only be withdrawn"):
        maintenance.take_back(ward.config, export["export"])


@pytest.mark.parametrize(
    ("row", "bad", "good", "suspect"),
    [
        ("q{},5000,F,home", 30, 0, True),
        ("q{},50,F,Readmitted to hospital", 10, 90, True),
        (",50,F,home", 50, 50, True),
        ("q{},,F,home", 30, 0, True),
        ("q{},,F,home", 90, 10, False),
        ("q{},50,X,home", 2, 98, False),
    ],
)
def test_an_export_is_suspect_when_one_fault_touches_many_rows(ward, tmp_path, row, bad, good, suspect):
    (tmp_path / "a.csv").write_text(rows(range(good)) + "".join(f"{row.format(n)}\n" for n in range(bad)))
    assert bool(suspect_causes(read_records(tmp_path / "a.csv", ward.config.study.data))) == suspect


def test_the_rest_of_a_file_written_in_parts_is_rejected_for_that_cause_with_one_alert(ward):
    text = rows(range(30))
    ward.take_in(text[:200])
    ward.take_in(text[200:])
    [reason] = [path.read_text() for path in ward.folder.glob("rejected/*/why-rejected.txt")]
    assert "written in parts under its final name" in reason
    assert "data.header" not in reason
    ward.pass_round(1)
    assert "written in parts" in alerts(ward, "file-rejected")[0]
    assert alerts(ward, "records-lost") == []


def test_a_restored_ledger_reads_as_halted_and_calls_lost_only_what_no_release_used(ward_with, tmp_path):
    ward = ward_with(retention=2)
    ward.take_in(rows(range(10)))
    maintenance.back_up(ward.config, tmp_path / "old")
    ward.pass_round(1)
    ward.take_in(rows(range(10, 14)))
    (tmp_path / "old").replace(ward.folder / "ledger.sqlite")
    ward.tick()
    ward.open_round(4)
    ward.tick()
    with exclusive(ward.folder / CLIENT_LOCK, ""):
        assert "State      HALTED: it releases nothing" in status_lines(ward.status())
    notes = {each.records: each.note for each in ward.ask(Ledger.events) if each.kind == "deleted"}
    assert notes == {
        10: "arrived in round 1, before a release that this ledger lacks",
        4: "arrived in round 2, unreleased",
    }
    assert ward.counts("lost") == [4]


def test_a_release_that_a_resumption_strands_counts_as_lost(ward):
    ward.pass_round(1, rows(range(10)))
    ward.answer(have=ward.mentions())
    ward.pass_round(2, rows(range(10, 14)))
    ward.ask(lambda ledger: ledger.halt("a test"))
    maintenance.resume(ward.config)
    [alert] = alerts(ward, "records-lost")
    assert alert.startswith("4 records of round 2 were lost")
