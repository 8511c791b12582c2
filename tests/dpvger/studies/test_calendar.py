from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpvger import InputError
from dpvger.base.yaml_file import validated
from dpvger.federation.study_file import StudyFile
from dpvger.studies.calendar import Aggregation, Moment, Timetable, written
from dpvger.studies.study import disagreement
from tests.support.rig import STUDY


def study(**changes):
    return validated(StudyFile, {**STUDY, **changes}, "study.yaml")


def terms(**changes):
    return study(**changes).all_terms()


def test_months_follow_the_calendar_and_do_not_drift_after_a_short_one():
    calendar = study(start="2028-01-31T08:00+01:00", period="1 month").calendar()
    assert [written(calendar.end(round))[:13] for round in (1, 2, 13)] == [
        "2028-02-29T07",
        "2028-03-31T07",
        "2029-02-28T07",
    ]


def test_intake_closes_a_window_before_the_end():
    calendar = study(period="10 s").calendar(3)
    start = datetime.fromisoformat("2030-01-01T00:00Z").timestamp()
    moments = [calendar.moment(start + seconds) for seconds in (-99, 6.9, 7, 10)]
    assert moments == [Moment(0, 0), Moment(0, 0), Moment(1, 0), Moment(1, 1)]


@given(st.sampled_from(["1.1 s", "90 min", "1 week", "1 month", "1 quarter", "1 year"]), st.integers(1, 3000))
def test_a_round_ends_exactly_at_its_end(period, round):
    calendar = study(period=period).calendar()
    assert [calendar.moment(calendar.end(round) - less).ended for less in (0.01, 0)] == [round - 1, round]


def test_other_spellings_of_one_calendar_agree():
    assert terms(start="2030-01-01 01:00+01:00", period="60min") == terms(start="2030-01-01 00:00 UTC")
    assert terms(period="1 Year", rounds=[{}, {}]) == terms(period="12 months", rounds="2")


@pytest.mark.parametrize(
    ("field", "value"), [("start", "2030-01-02"), ("period", "2 hours"), ("rounds", 5), ("name", "other")]
)
def test_a_mismatch_names_its_field(field, value):
    assert disagreement(terms(), terms(**{field: value})) == field


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"period": "5"}, "period: '5' is no length of time"),
        ({"period": "1 m"}, "no length of time"),
        ({"period": "1.5 months"}, "months come whole"),
        ({"period": "0 s"}, "no usable period"),
        ({"start": "01/02/2030"}, "start: .* year first"),
        ({"rounds": 0}, "rounds: should be a number from 1"),
        ({"rounds": [{"labels": ["hom"]}]}, "rounds.0.labels: .*Did you mean 'home'"),
        ({"rounds": [{"label": ["home"]}]}, "rounds.0.label: unknown key"),
        ({"data": {**STUDY["data"], "patient": None}}, "names no `patient` or `id`"),
    ],
)
def test_a_bad_study_is_refused_with_a_remedy(changes, words):
    with pytest.raises(InputError, match=words):
        study(**changes)


@pytest.mark.parametrize(
    ("every", "timetable", "sums"),
    [
        (None, Timetable(24), [1, 2, 4, 8, 16, 24]),
        (None, Timetable(None), [1, 2, 4, 8, 16, 28, 40, 52]),
        (None, Timetable(9, ["a", "a", "a", "a", "ab", "b", "a", "b", "a"]), [1, 2, 4, 5, 6, 8, 9]),
        (None, Timetable(6, ["a", "a", None, "b", None, None]), [1, 2, 3, 4, 6]),
        (5, Timetable(12, "abcdefghijkl"), [5, 10, 12]),
    ],
)
def test_the_schedule_of_sums(every, timetable, sums):
    summing = Aggregation(kind="secure", colluders=1, every=every)
    for round in range(1, sums[-1] + 1):
        assert timetable.latest_due(round, summing.every) == max(
            [0, *(each for each in sums if each <= round)]
        )
        assert timetable.next_due(round, summing.every) == min(each for each in sums if each >= round)
