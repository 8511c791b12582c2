"""Outcomes that come late, at a real site. Its clock stands on 1 January 2030."""

from server.operate.new_server import create_study
from tests.support.rig import STUDY, rows
from tests.support.ward import shared_files


def alerts(ward):
    return {it["code"]: it["text"] for it in ward.status()["alert_details"] if it["code"] != "not-running"}


def test_an_export_that_is_mostly_skipped_raises_an_alert(ward):
    ward.pass_round(1, rows(range(20)))
    ward.take_in(rows(range(10, 30)))
    assert "export-repeated" not in alerts(ward)
    ward.take_in(rows(range(15, 35)))
    assert "15 of its rows have the id of an earlier export's" in alerts(ward)["export-repeated"]


def test_a_patient_exported_too_soon_is_used_later_with_the_corrected_outcome(tmp_path, ward_with):
    shared_files(tmp_path)[0].unlink()
    follow_up = {"index": "admitted", "period": "1 year"}
    create_study(
        tmp_path / "study.yaml", STUDY | {"data": STUDY["data"] | {"follow_up": follow_up}, "period": "1 day"}
    )
    ward = ward_with()

    def export(outcome):
        lines = (f"p{n},50,F,{outcome},2029-01-01" for n in range(12))
        return "\n".join(["patient,age,sex,outcome,admitted", *lines])

    ward.pass_round(1, export("home"))
    ward.pass_round(2, export("readmitted"))
    assert ward.counts("arrived") == [0, 12]
    assert ward.status()["id_hashes"] == 12
    assert not {"file-rejected", "export-suspect", "export-repeated"} & alerts(ward).keys()
