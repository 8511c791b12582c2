"""The many ways in which a cell holds a date. Each function sees a single cell."""

import math
import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta

from dateutil.relativedelta import relativedelta

from dpvger.studies.calendar import Period
from dpvger.studies.schema import DateOrder
from dpvger.studies.spelling import is_no_id, number_readings, tidy

NO_DATE, AMBIGUOUS, UNREADABLE = 0, -1, -2
WAITING = "its follow-up has not passed, so it uses up no patient; export it again later"
ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy", "ymd")

_MONTHS = "january february march april may june july august september october november december"
_NOISE = re.compile(
    r"(?<![t ,:])[t ,:]+\d\d?:\d\d.*|(?<=\d) \d\d?(\.\d\d)+$"
    r"|\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b"
)
_CLOCK = re.compile(
    r"(?<![t ,:])[t ,:]+(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap](?=\.?m))?", re.A | re.I
).search
_NEEDS_ORDER = re.compile(r"([^\W\d]+\W+)?\d\d?\W+\d\d?\W+\d").match
_PARTIAL = re.compile(r"(?P<year>\d{4}([.,]0)?)|\d{4}\W+\w{1,9}|(\d\d?\W+|[^\W\d]{3,9}\W*)\d{2,4}").fullmatch
_SERIAL = re.compile(r"\d{5}([.,]\d+)?", re.ASCII).fullmatch
_SPREADSHEET_EPOCH = date(1899, 12, 30)


def date_readings(text: str, near: int, pinned: DateOrder | None = None) -> dict[DateOrder, date]:
    """The date under each order that can read `text`. A two-digit year is the one closest to `near`.

    A time of day and its zone are ignored. A date that lacks its day, or month too, means the first.
    """
    text = _NOISE.sub("", tidy(text).casefold())
    orders = (pinned,) if pinned else ORDERS
    if _SERIAL(text):
        return dict.fromkeys(orders, _SPREADSHEET_EPOCH + timedelta(int(text[:5])))
    if compact := re.fullmatch(r"((?:19|20)\d\d)(\d\d)(\d\d)(?:t?\d{4,6}z?|[.,]0)?", text):
        text = "-".join(compact.groups())
    parts = re.findall(r"[0-9]+|[^\W\d]+", text)
    found = {}
    for order in orders:
        with suppress(ValueError, OverflowError):
            fields = _fields(parts, order, year_may_lead=bool(pinned) or bool(re.fullmatch(r"[-\d]+", text)))
            found[order] = date(
                _year(fields["y"], near), _month(fields.get("m", "1")), int(fields.get("d", 1))
            )
    return found


def _fields(parts: list[str], order: DateOrder, year_may_lead: bool) -> dict[str, str]:
    words = [index for index, part in enumerate(parts) if not part.isdigit()]
    if not parts or (len(parts) < 3 and not words and max(map(len, parts)) != 4):
        raise ValueError
    roles: str = order
    if len(parts[0]) == 4 and 0 not in words:
        roles = "ymd"[: len(parts)]
    elif len(parts) == 2:
        roles = "my"
    elif words == [0]:
        roles = "mdy"
    elif words == [1] and not (order == "ymd" and year_may_lead and len(parts[-1]) == 2):
        roles = "dmy"
    elif order == "ymd" and not year_may_lead:
        raise ValueError
    return dict(zip(roles, parts, strict=True))


def _year(text: str, near: int) -> int:
    if len(text) not in (2, 4):
        raise ValueError
    return int(text) if len(text) == 4 else near + (int(text) - near + 50) % 100 - 50


def _month(text: str) -> int:
    if text.isdigit():
        return int(text)
    return [len(text) > 2 and name.startswith(text) for name in _MONTHS.split()].index(True) + 1


def day_at(time: float | None = None) -> date:
    """In UTC, as the study's calendar is. By default, today."""
    return (datetime.now(UTC) if time is None else datetime.fromtimestamp(time, UTC)).date()


def day_of(text: str, order: DateOrder | None, today: date) -> int:
    """A date's ordinal, or why there is none. Databases write NO_DATE as NULL, 0000-00-00 or 9999-12-31.

    Without an `order`, 31/12/2021 is as ambiguous as 03/04/2021. Else those censored on a year's last day
    would be kept more often than those who died.
    """
    if is_no_id(tidy(text).casefold().replace("0", "")):
        return NO_DATE
    if not order and _NEEDS_ORDER(tidy(text)):
        return AMBIGUOUS
    day = next(iter(date_readings(text, today.year - 45, order or "dmy").values()), None)
    # SAS counts days from 1960 and R from 1970, so today's would pass for serial numbers of long ago.
    if day is None or (_SERIAL(tidy(text)) and day.year < 1980):
        return UNREADABLE
    return day.toordinal() if 1900 < day.year < 2200 else NO_DATE


def slack_of(text: str) -> int:
    """How many days after the first a date may be that lacks its day, or its month too."""
    found = _PARTIAL(tidy(text))
    return 0 if not found else 365 if found["year"] else 30


def follow_up_end(day: int, period: Period) -> int:
    """The last day of the period that begins on `day`. What is no date stays as it is."""
    step = relativedelta(months=period.months, days=math.ceil(period.seconds / 86400))
    return (date.fromordinal(day) + step).toordinal() if day > NO_DATE else day


def rank_of(text: str, order: DateOrder | None, decimal: str, today: date) -> float:
    """A number as it is, and a date as a spreadsheet counts it. All else comes last."""
    if numbers := number_readings(text, decimal, True):
        return numbers[0]
    day = day_of(text, order, today)
    return day - _SPREADSHEET_EPOCH.toordinal() if day > NO_DATE else math.inf


def without_time(text: str) -> str:
    """Many cells share a day, which is then read once."""
    return text[: found.start()] if (found := _CLOCK(text)) else text


def time_of(text: str) -> float:
    """The part of its day that has passed."""
    hour, minute, second, half = found.groups() if (found := _CLOCK(text)) else (0, 0, 0, None)
    hours = int(hour) % 12 + 12 * (half in "pP") if half else int(hour)
    return (hours * 3600 + int(minute) * 60 + float(second or 0)) / 86400
