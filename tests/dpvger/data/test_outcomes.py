"""Times to an event, numbers, follow-up and the order of a patient's rows, as files give them."""

import json
from datetime import date

import numpy as np
import pandas as pd
import pytest
import yaml

from dpvger.base.yaml_file import validated
from dpvger.data.notes import DROPPED, notes_on, suspect_causes
from dpvger.data.reading import WAITING, as_records, read_records, read_unlabelled
from dpvger.errors import InputError
from dpvger.federation.study_file import load_study
from dpvger.studies.records import joined
from dpvger.studies.schema import Schema
from dpvger.studies.study import Study
from tests.support.commands import run_here

COLUMNS = {"age": {"min": 0, "max": 100}, "arm": {"values": ["a", "b"]}}
SURVIVAL = {"kind": "survival", "time": "days", "event": "died", "horizon": 100}
DATED = {"kind": "survival", "start": "in", "end": ["death", "seen"], "event": "died", "horizon": 400}
NUMBER = {"kind": "number", "column": "days", "min": 1, "max": 60, "scale": "log"}
CLASSES = {"label": "died", "labels": [0, 1], "patient": "id"}


def study_of(encoder="curves", **data):
    keys = {"name": "ward", "data": {"columns": COLUMNS, **data}, "encoder": encoder}
    return validated(Study, keys, "study.yaml")


@pytest.fixture
def read(tmp_path):
    def reading(header, rows, today=None, **data):
        lines = [f"age,arm,{header}", *(f"{age},a,{row}" for age, row in rows)]
        (path := tmp_path / "ward.csv").write_text("\n".join(lines))
        return read_records(path, study_of(**data).data, today=today)

    return reading


def dropped(reading):
    causes = {cause: count for cause, count in reading.tally.items() if cause.startswith(DROPPED)}
    return {cause.removeprefix(DROPPED).partition(";")[0]: count for cause, count in causes.items()}


def test_a_bad_time_or_event_drops_its_row_alone(read):
    rows = ["5,1", "-1,1", "7,2", "100,1", "101,1", ",0", "0,TRUE", "9,", "inf,0", "2.5,0.0", "3,yes"]
    reading = read("days,died", enumerate(rows), outcome=SURVIVAL)
    assert reading.records.outcomes.tolist() == [[5, 1], [100, 1], [100, 0], [0, 1], [2.5, 0]]
    assert reading.records.values[:, 0].tolist() == [0, 3, 4, 6, 9]
    assert dropped(reading) == {"a negative time": 1, "no time in days": 2, "an event that is not 0 or 1": 3}


def test_events_may_have_other_codes(read):
    outcome = SURVIVAL | {"codes": {"1": 0, "2": 1, "Dead": 1}}
    reading = read("days,died", enumerate(["5,1", "5,2", "5,dead"]), outcome=outcome)
    assert reading.records.outcomes[:, 1].tolist() == [0, 1, 1]


def test_two_dates_give_days(read):
    rows = [
        "2020-02-27,2020-03-01,2021-01-01,1",
        "1 Jan 2020,,2020-12-31 23:59,0",
        "43831,,20220101,0",
        "2020-01-02,2020-01-01,,1",
        "2020-01-01,,,0",
        "2020-01-01,9999-12-31,,0",
        "2020-01-01,,31/12/2020,0",
        "21915,,22000,0",
    ]
    reading = read("in,death,seen,died", enumerate(rows), outcome=DATED)
    assert reading.records.outcomes.tolist() == [[3, 1], [365, 0], [400, 0]]
    assert dropped(reading) == {
        "an end before its start": 1,
        "in is not a date": 1,
        "no date in death or seen": 2,
        "death or seen may have the day or the month first": 1,
    }
    for order, days in (("dmy", 31), ("mdy", 1)):
        pinned = read("in,death,seen,died", [(1, "01/01/20,01/02/20,,1")], outcome=DATED, date_order=order)
        assert pinned.records.outcomes.tolist() == [[days, 1]]


def test_a_placeholder_for_no_death_loses_no_survivor(read):
    rows = [
        f"2020-01-01,{it},2020-01-11,0" for it in ("9999-12-31", "1900-01-01 00:00", "0000-00-00", "NULL")
    ]
    reading = read("in,death,seen,died", enumerate(rows), outcome=DATED)
    assert (reading.records.outcomes.tolist(), reading.tally) == ([[10, 0]] * 4, {})


def test_doubtful_dates_are_kept_and_counted(read):
    rows = [
        "2020-03-15,2020-03,,1",
        "2020-03-01,Apr 2020,,1",
        "2020-01-01,,2099-12-31,0",
        "2020-01-01,,20200103,1",
    ]
    reading = read("in,death,seen,died", enumerate(rows), outcome=DATED)
    assert reading.records.outcomes.tolist() == [[0, 1], [31, 1], [400, 0], [2, 1]]
    assert list(reading.tally.values()) == [2, 1, 1]
    keys = CLASSES | {"follow_up": {"index": "in", "period": "1 year"}}
    late = read("id,in,died", enumerate(["1,2022,0", "2,2023,0", "3,02/2023,0"]), date(2024, 2, 9), **keys)
    assert late.records.ids.tolist() == ["1"]


def test_a_short_horizon_makes_no_decimal_of_a_thousands_mark(read):
    reading = read("days,died", enumerate(['"1,234",1', "1.234,1"]), outcome=SURVIVAL | {"horizon": 30})
    np.testing.assert_allclose(reading.records.outcomes, [[30, 0], [1.234, 1]])


def test_a_number_is_clamped_and_a_missing_one_drops_its_row(read):
    reading = read("days", enumerate(["3.5", "0", "99", "?", "soon"]), outcome=NUMBER, missing=["?"])
    assert reading.records.outcomes.tolist() == [[3.5], [1], [60]]
    assert dropped(reading) == {"no number in days": 2}
    assert reading.tally["column days: clamped to its bounds"] == 2


def test_outcomes_in_memory_take_any_usual_form():
    frame = pd.DataFrame({"age": [1, 2, 3], "arm": "a", "days": [5, -1, 200.0], "died": [True, True, True]})
    pair = frame[["days", "died"]]
    schema = study_of(outcome=SURVIVAL).data
    forms = [frame, pair.to_numpy(), pair.to_records(), pair.to_dict("records"), pair.to_dict("list")]
    for given in [*forms, (frame.days, frame.died), pair.to_numpy().tolist()]:
        records = as_records(schema, frame, given).records
        np.testing.assert_array_equal(records.outcomes, [[5, 1], [np.nan, np.nan], [100, 0]])
        assert records.labels.tolist() == [0, -1, 0]
    with pytest.raises(InputError, match="labels: needs days and died for each of the 3 records"):
        as_records(schema, frame, frame.days)
    for given in (frame, frame.days, list(frame.days), tuple(frame.days)):
        assert as_records(study_of(outcome=NUMBER).data, frame, given).records.outcomes[:, 0].tolist() == [
            5,
            1,
            60,
        ]


def test_a_row_waits_for_its_follow_up_whatever_its_outcome(read):
    rows = ["1,2023-02-28,0", "2,2023-03-01,1", "3,2023-03-01,", "4,2024-01-01,0", "5,,1"]
    keys = CLASSES | {"follow_up": {"index": "in", "period": "1 year"}}
    reading = read("id,in,died", enumerate(rows), date(2024, 3, 1), **keys)
    assert reading.records.ids.tolist() == ["1"]
    assert reading.tally[DROPPED + WAITING] == 3
    assert suspect_causes(reading) == ["1 x dropped: no date in in"]
    assert read("id,in,died", enumerate(rows), date(2024, 3, 2), **keys).records.ids.tolist() == ["1", "2"]


@pytest.mark.parametrize(
    "spelt",
    [["9", "10"], ["31/01/2020", "01/02/2020"], ["2020-01-01 11:30 AM", "2020-01-01 1:00 PM"], ["7", ""]],
)
def test_the_order_picks_a_patients_row_within_and_across_files(read, spelt):
    rows = [(1, f"p,{spelt[1]},1"), (2, f"p,{spelt[0]},0")]
    keys = CLASSES | {"order": "at", "date_order": "dmy"}
    apart = joined(study_of(**keys).data, [read("id,at,died", [row], **keys).records for row in rows])
    for records in (apart, *(read("id,at,died", it, **keys).records for it in (rows, rows[::-1]))):
        assert records.first_per_id().values[:, 0].tolist() == [2]


def test_ties_favour_neither_a_place_in_the_file_nor_an_outcome(read):
    rows = [(patient / 4, f"{patient},1,{died}") for patient in range(400) for died in (0, 1)]
    chosen = [
        read("id,at,died", it, **CLASSES, order="at").records.first_per_id() for it in (rows, rows[::-1])
    ]
    assert chosen[0].labels.tolist() == chosen[1].labels[::-1].tolist()
    assert 170 < chosen[0].labels.sum() < 230


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"outcome": SURVIVAL, "label": "x"}, "data.outcome: stands in place of"),
        ({"outcome": "days"}, "data.outcome: should be {kind: survival"),
        ({"outcome": SURVIVAL | {"start": "in"}}, "needs either `time`"),
        ({"outcome": SURVIVAL | {"horizon": 0}}, "data.outcome.horizon"),
        ({"outcome": SURVIVAL | {"tim": 0}}, "data.outcome.tim: unknown key"),
        ({"outcome": SURVIVAL | {"group": "age"}}, "data.outcome.group: 'age' is no category"),
        ({"outcome": SURVIVAL | {"time": "Age"}}, "data.columns.age: is part of the outcome"),
        ({"outcome": SURVIVAL | {"time": "died"}}, "names one column twice"),
        ({"outcome": NUMBER | {"min": 0}}, "data.outcome.min: 0 has no logarithm"),
        ({"outcome": NUMBER, "encoder": "table"}, "For `data.outcome`, use curves"),
        ({"outcome": NUMBER, "order": "at"}, "data.order: orders a patient's rows"),
        ({"labels": ["all"]}, "data.labels: has 1 labels"),
    ],
)
def test_bad_keys_are_named(keys, said):
    with pytest.raises(InputError) as error:
        study_of(**keys)
    assert said in str(error.value)


def test_the_digest_holds_the_outcome_but_not_its_spelling():
    plain = study_of(outcome=SURVIVAL)
    assert study_of(outcome=DATED | {"horizon": 100}).digest == plain.digest
    others = [SURVIVAL | {"horizon": 99}, SURVIVAL | {"group": "arm"}, NUMBER, NUMBER | {"scale": None}]
    assert len({plain.digest, *(study_of(outcome=it).digest for it in others)}) == 5
    late = study_of(outcome=DATED, patient="id", follow_up={"index": "in", "period": "1 year"}).data
    assert Schema.model_validate(json.loads(late.model_dump_json())) == late


def test_rows_that_would_mislead_are_pointed_out(read):
    rows = list(enumerate(["1,0,1", "1,1,2", "1,0,3", "2,,4"]))
    notes = "\n".join(notes_on(read("id,died,at", rows, **CLASSES), "f"))
    assert "1 row: a patient's later row with another outcome" in notes
    assert "overstates every risk" in notes
    assert notes_on(read("id,died,at", rows[:3], **CLASSES, order="at"), "f") == []


@pytest.mark.parametrize(
    ("options", "blanks", "shown"),
    [
        (
            ["--time", "Days", "--event", "died"],
            {"horizon": 50},
            "event 1 censored earlier 1 no event by the horizon 2",
        ),
        (["--number", "days"], {"min": 0, "max": 100}, "0 to 20 2 20 to 40 0 40 to 60 1 60 to 80 1"),
    ],
)
def test_a_draft_of_an_outcome_is_filled_in_and_checked(tmp_path, capsys, options, blanks, shown):
    (source := tmp_path / "a.csv").write_text("age,days,died\n1,5,1\n2,6,0\n3,50,0\n4,70,1\n")
    assert run_here("dpvger.data", "draft", source, *options, "--label", "age") == 2
    out = tmp_path / "a.yaml"
    assert run_here("dpvger.data", "draft", source, *options, "--out", out) == 0
    keys = yaml.safe_load(out.read_text())
    assert "days" not in keys["data"]["columns"]
    keys["data"]["outcome"] |= blanks
    keys["data"]["columns"] = {"age": COLUMNS["age"]}
    out.write_text(yaml.safe_dump(keys))
    assert run_here("dpvger.data", "check", out) == 0
    assert shown in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("outcome", [SURVIVAL, NUMBER])
def test_stray_quotes_hide_no_row_that_has_an_outcome(read, outcome):
    rows = [(1, '5,1,"a'), ("old", "6,0,b"), ("old", '7,1,c"')]
    assert read("days,died,note", rows, outcome=outcome).records.outcomes[:, 0].tolist() == [5, 6, 7]


def test_rows_to_predict_with_no_header_may_lack_the_outcome(tmp_path):
    (tmp_path / "new.csv").write_text("50,b\n9,60,1,a\n")
    schema = study_of(outcome=SURVIVAL, header=["days", "age", "died", "arm"]).data
    assert read_unlabelled(tmp_path / "new.csv", schema).records.values.tolist() == [[50, 1], [60, 0]]


def test_typed_dates_are_read_from_memory_and_from_files(tmp_path):
    days = {"in": ["2020-01-01"] * 2, "death": ["2020-01-11", None], "seen": ["2020-02-01"] * 2}
    frame = pd.DataFrame(
        {"age": 1, "arm": "a", "died": [1, 0]} | {k: pd.to_datetime(v) for k, v in days.items()}
    )
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx")
    schema = study_of(outcome=DATED).data
    for reading in (
        as_records(schema, frame, frame),
        *(read_records(it, schema) for it in tmp_path.iterdir()),
    ):
        assert reading.records.outcomes.tolist() == [[10, 1], [31, 0]]


def test_a_deployments_study_is_written_with_an_outcome(tmp_path):
    options = [
        "--name",
        "s",
        "--start",
        "2030-01-01",
        "--period",
        "1 month",
        "--id",
        "id",
        "--column",
        "x=0:1",
    ]
    path, change = tmp_path / "study.yaml", f"data.outcome={json.dumps(DATED)}"
    assert run_here("server.admin", "study", path, *options, "--set", change) == 0
    assert load_study(path).data.outcome == study_of(outcome=DATED).data.outcome
