"""Dates as exports spell them. They only ever choose a simulated round."""

import re
from contextlib import suppress
from datetime import date, timedelta
from typing import Literal

from dpvger.studies.spelling import tidy

Order = Literal["dmy", "mdy", "ymd"]
ORDERS: tuple[Order, ...] = ("dmy", "mdy", "ymd")

_MONTHS = "january february march april may june july august september october november december"
_NOISE = re.compile(
    r"[t ,:]+\d\d?:\d\d.*|(?<=\d) \d\d?(\.\d\d)+$"
    r"|\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b"
)
_SPREADSHEET_EPOCH = date(1899, 12, 30)


def date_readings(text: str, near: int, pinned: Order | None = None) -> dict[Order, date]:
    """The date under each order that can read `text`. A two-digit year is the one closest to `near`.

    A time of day and its zone are ignored. A date that lacks its day, or month too, means the first.
    """
    text = _NOISE.sub("", tidy(text).casefold())
    orders = (pinned,) if pinned else ORDERS
    if re.fullmatch(r"\d{5}([.,]\d+)?", text, re.ASCII):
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


def _fields(parts: list[str], order: Order, year_may_lead: bool) -> dict[str, str]:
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
