from datetime import date

import pytest

from dpvger.data.dates import date_readings


@pytest.mark.parametrize(
    "text",
    [
        "2021-03-14",
        "2021-03-14T23:59:00-05:00",
        "2021-03-14 00:00:00.000000",
        "2021/3/14",
        "20210314",
        "14/03/2021",
        "14.3.2021 08:15",
        "3/14/21 8:15 PM",
        "14 Mar 2021",
        "14-Mar-21",
        "14/03/2021 10.30",
        "14MAR2021:08:15:00",
        "Sunday, March 14th, 2021",
        "44269",
        " 44269.75 ",
    ],
)
def test_spellings(text):
    assert set(date_readings(text, 2020).values()) == {date(2021, 3, 14)}


def test_what_is_ambiguous_has_a_reading_per_order():
    assert date_readings("03/04/2021", 2020) == {"dmy": date(2021, 4, 3), "mdy": date(2021, 3, 4)}
    assert date_readings("03/04/05", 2020, "ymd") == {"ymd": date(2003, 4, 5)}
    assert len(set(date_readings("03-04-05", 2020).values())) == 3
    assert set(date_readings("Jan-91", 1993).values()) == {date(1991, 1, 1)}


@pytest.mark.parametrize("text", ["", "soon", "31/02/2021", "3/4", "7", "sty-91", "1/2/3/4", "9" * 5000, "²"])
def test_what_is_no_date(text):
    assert date_readings(text, 2020) == {}
