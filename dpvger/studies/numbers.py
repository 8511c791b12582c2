"""What one cell of a column of numbers means, given the study's bounds and codes and nothing else."""

import math
import re
from collections.abc import Iterable

import numpy as np

from dpvger.base.files import Array
from dpvger.studies.schema import Column
from dpvger.studies.spelling import SIGNS, Lookup, number_readings, tidy

MISSING = "missing"
NOT_A_NUMBER = "not a number, read as missing"
AMBIGUOUS = "ambiguous mark before three digits, as in 1,234; set data.decimal to point or comma"
BEYOND = "a value beyond a limit, as in <0.1, read as that limit; list it under codes to choose another"
UNIT = "a unit or flag beside the number, left out; check that the unit is the study's"
PERCENT = "a percent sign or percent format: 55% is read as 55, or as 0.55 where max is at most 1"

_NEGATIVE = re.compile(r"\(([\d.,' ]+)\)|([\d.,' ]+)-").fullmatch  # As accounts have them.
# Digits after the number make a range, a ratio or a date of it, unless they are part of a unit.
# Groups are atomic, not possessive: Debian 12's Python 3.11.2 mismatches a possessive repeat of a group.
_RESULT = re.compile(
    r"(?P<limit>[<>]=?|=[<>]|&[lg]t;=?|(?:less|greater|more) than|below|above|under|over)? ?"
    r"(?P<flag>[hl]{1,2} |[*!~=$€£↑↓] ?)?"
    r"(?P<number>[+-]?[.,]?\d(?>(?:[.,']?\d| \d{3})*)(?>(?:e[+-]?\d+)?))(?P<plus>\+(?![^ ]))? ?+"
    r"(?!k$|e$|\.\.)(?P<unit>(?>(?:10[\^*e]\d+|[x\u00d7] ?10[\^*e]?\d+|/1[.,]73|/(?:24|100) ?(?=[hmgw])"
    r"|(?<=m)\^?[23]|h2o|[^\W\d]|[ %‰°/*!()\[\]↑↓.])*))"
).fullmatch

Meaning = tuple[float, tuple[str, ...]]
"""An unclamped value, or NaN, and what is to be remarked of it."""


class NumberReader:
    """`decimal` is the mark that the study sets, which is `certain`, or else the one that suits the file.

    It is empty for a workbook, where nothing says how text writes a number: a point is only likelier.
    """

    def __init__(self, column: Column, missing: Iterable[str], decimal: str, certain: bool) -> None:
        (self._low, self._high), self._certain = column.bounds, certain
        self._decimal, self._known = decimal or ".", bool(decimal)
        codes = {**dict.fromkeys(("", *missing, *column.missing), math.nan), **column.codes}
        self._lookup, self._meanings = Lookup([code] for code in codes), list(codes.values())
        self.numeric_codes = {
            number: meaning for code, meaning in codes.items() for number in number_readings(code, ".", True)
        }

    def usual(self, texts: Iterable[str]) -> Array:
        """Quickly, what `read` makes of bare numbers within the bounds. All other texts get NaN."""
        three_places = rf"|[{self._decimal}]\d{{3}}" * self._known
        bare = re.compile(rf"-?\d+(?:[.,](?:\d{{4,}}|\d\d?){three_places})?(?:[eE][+-]?\d+)?", re.A).fullmatch
        numbers = np.array([float(text.replace(",", ".")) if bare(text) else math.nan for text in texts])
        sure = (self._low <= numbers) & (numbers <= self._high) & ~np.isin(numbers, list(self.numeric_codes))
        return np.where(sure, numbers, math.nan)

    def read(self, text: str) -> Meaning:
        if meaning := self._plain(tidy(text)):
            return meaning
        if (found := self._lookup.find(text)) is not None:
            return _coded(self._meanings[found])
        text = tidy(text).casefold().translate(SIGNS)
        if self._low < 0 and (negative := _NEGATIVE(text)):
            return self._plain(f"-{negative[1] or negative[2]}") or (math.nan, (NOT_A_NUMBER,))
        result = _RESULT(text)
        beyond = bool(result and (result["limit"] or result["plus"]))
        if not result or not (meaning := self._plain(result["number"], coded=not beyond)):
            return math.nan, (NOT_A_NUMBER,)
        (number, remarks), unit = meaning, result["unit"]
        remarks += (BEYOND,) * beyond + (PERCENT,) * ("%" in unit)
        remarks += (UNIT,) * bool(result["flag"] or unit.strip("% "))
        return number / 100 if "%" in unit and self._high <= 1 else number, remarks

    def _plain(self, text: str, coded: bool = True) -> Meaning | None:
        readings = number_readings(text, self._decimal, self._certain)
        usual_mark = text[-4:-3] == self._decimal
        for number in readings[: 1 if usual_mark else 2] if coded else ():
            if number in self.numeric_codes:
                return _coded(self.numeric_codes[number])
        if len(readings) < 2:
            return (readings[0], ()) if readings else None
        usual, other = readings if usual_mark else readings[::-1]
        low, high = self._low, self._high
        if not low <= other <= high or (usual_mark and self._known and low <= usual <= high):
            # A missing code such as 9.999 for 9999 is out of bounds on purpose.
            if coded and other in self.numeric_codes and not low <= usual <= high:
                return _coded(self.numeric_codes[other])
            return usual, ()
        if not usual_mark and max(-low, high) < 100:
            return other, ()
        # Values do pass their bounds, so only a reading that is far outside them gives way.
        near = low - max(low / 2, -9 * low) <= usual <= high + 9 * abs(high)
        return usual if near else other, (AMBIGUOUS,)


def _coded(meaning: float) -> Meaning:
    return meaning, (MISSING,) * math.isnan(meaning)
